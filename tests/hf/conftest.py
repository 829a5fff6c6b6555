import pytest

from tests.hf.encoders import write_encoder


@pytest.fixture(scope="session", params=["distilbert", "roberta"])
def encoder(request, tmp_path_factory):
    """The folder of a base checkpoint of each family."""
    return write_encoder(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_encoder("distilbert", tmp_path_factory.mktemp("bert"))
