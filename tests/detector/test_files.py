import json
from pathlib import Path

import numpy as np
import pytest

import structlearn as sl
from structlearn.errors import FileFormatError
from structlearn.io.model_file import ModelFile, write_model_file
from tests.detector.scenes import scenes
from tests.localizer.scenes import small_backbone

RELEASED = Path(__file__).parents[1] / "released"


def load(path, model):
    return sl.Detector.load(path, backbone=None if model == "detector" else small_backbone(seed=1))


@pytest.mark.parametrize("model", ["detector", "with_backbone"])
def test_a_loaded_model_predicts_and_saves_the_same(model, request, tmp_path):
    detector, image = request.getfixturevalue(model), scenes(1, seed=1)[0][0]
    detector.save(tmp_path / "a")
    (loaded := load(tmp_path / "a", model)).save(tmp_path / "b")
    np.testing.assert_equal(loaded.detect(image, 0), detector.detect(image, 0))
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("model", ["detector", "detector-backbone"])
def test_released_models_predict_the_same(model):
    expected = json.loads((RELEASED / f"{model}-v1.json").read_text())
    detector = load(RELEASED / f"{model}-v1.safetensors", model)
    found = detector.detect(RELEASED / "detector-scene.png")
    assert (found.labels, detector.threshold_) == (expected["labels"], expected["threshold"])
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.05)
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": ["a", "a"]}, "its classes are"),
        ({"classes": ["a", ["b"]]}, "its classes are"),
        ({"classes": ["a"]}, "'uses' is bool of shape"),
        ({"sizes": [1e-6]}, "'sizes' are"),
        ({"sizes": [0.024] * 9, "aspects": [1.0] * 9, "spans": [3] * 9}, "need 562,500 cells"),
        ({"spans": [9]}, "spans do not fit"),
        ({"max_boxes": 10**9}, "boxes in an image"),
        ({"limits": np.full((2, 2, 2), 2, "f")}, "overlap limits"),
        ({"mean": np.full(36, np.nan, "f")}, "not finite"),
        ({"confidence.threshold": np.array(2.0)}, "its threshold"),
    ],
)
def test_shapes_and_details_are_checked(detector, tmp_path, change, message):
    detector.save(path := tmp_path / "model")
    file = ModelFile(path, "detector", 1)
    arrays = {name: change.get(name, array) for name, array in file.arrays.items()}
    details = {name: change.get(name, value) for name, value in file.details.items()}
    write_model_file(path, "detector", 1, arrays, details)
    with pytest.raises(FileFormatError, match=message):
        sl.Detector.load(path)


def test_other_files_and_backbones_are_refused():
    with pytest.raises(FileFormatError, match="this is a localizer, not a detector"):
        sl.Detector.load(RELEASED / "localizer-windows-v1.safetensors")
    with pytest.raises(FileFormatError, match="has no backbone"):
        load(RELEASED / "detector-v1.safetensors", "with_backbone")
    with pytest.raises(FileFormatError, match="backbone=module"):
        load(RELEASED / "detector-backbone-v1.safetensors", "detector")
