import pytest

import structlearn as sl
from tests.localizer.scenes import options, scenes


@pytest.fixture(scope="session")
def models():
    """A fitted localiser of each kind. Tests must not change them."""
    return {kind: sl.Localizer(**options(kind)).fit(*scenes(10)) for kind in ("windows", "cells")}


@pytest.fixture(params=["windows", "cells"])
def kind(request):
    return request.param
