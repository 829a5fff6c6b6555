import pytest

import structlearn as sl
from tests.detector.scenes import scenes
from tests.localizer.scenes import options


@pytest.fixture(scope="session")
def detector():
    """Tests must not change it."""
    return sl.Detector().fit(*scenes(12))


@pytest.fixture(scope="session")
def with_backbone():
    return sl.Detector(**options("cells")).fit(*scenes(8))
