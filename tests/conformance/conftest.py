import pytest


@pytest.fixture(params=[pytest.param("torch", marks=pytest.mark.slow), "numba"])
def backend(request):
    """Enumeration is slowest on the reference, which the tests of known answers also cover."""
    return request.param
