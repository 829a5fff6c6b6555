import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "structlearn",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=int(os.environ.get("STRUCTLEARN_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("structlearn")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    folder = os.environ.get("STRUCTLEARN_DATA")
    if not folder:
        pytest.skip("STRUCTLEARN_DATA does not name the folder of real data sets")
    return Path(folder)
