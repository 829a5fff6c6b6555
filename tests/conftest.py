import gc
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

# Torch and Numba hold a million objects, which are slow to search for cycles.
gc.set_threshold(100_000)


def pytest_itemcollected(item):
    if "data" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets. A test that takes it is marked as slow."""
    folder = os.environ.get("STRUCTLEARN_DATA")
    if not folder:
        pytest.skip("STRUCTLEARN_DATA does not name the folder of real data sets")
    return Path(folder)
