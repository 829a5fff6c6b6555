"""`read_objects`, which keeps classes and empty images."""

import json

import numpy as np
import pytest

from structlearn.errors import DataWarning
from structlearn.io import read_boxes, read_objects
from tests.io import box_writers as writers

pytestmark = pytest.mark.filterwarnings("error::structlearn.errors.StructlearnWarning")
SET = {"a.png": [("cat", 20, 10, 60, 50), ("dog", 100, 20, 180, 90)], "b.png": []}
SET["c.png"] = [("dog", 0, 0, 40, 40)]


def read(*arguments, **options):
    return {
        image.name: [
            (label, *box) for box, label in zip(np.round(own.boxes, 6), own.labels, strict=True)
        ]
        for image, own in zip(*read_objects(*arguments, **options), strict=True)
    }


@pytest.mark.parametrize("write", writers.WRITERS)
def test_every_format_keeps_classes_and_empty_images(tmp_path, write):
    path = write(tmp_path, SET)
    if write is writers.write_csv:
        path.write_text(path.read_text() + "b.png,,,,,\n")
    assert read(path) == SET
    assert read(path, ["cat"]) == {"a.png": SET["a.png"][:1], "b.png": [], "c.png": []}


@pytest.mark.parametrize("train", [None, "images", "train.txt"])
def test_a_yolo_image_without_a_label_file_is_empty(tmp_path, train):
    writers.write_yolo(tmp_path, SET)
    writers.write_images(tmp_path, ["chart.png"])
    (tmp_path / "labels" / "b.txt").unlink()
    (tmp_path / "train.txt").write_text("images/a.png\nimages/b.png\n")
    if train:
        (tmp_path / "data.yaml").write_text(f"train: {train}\nnames: [cat, dog]\n")
    listed = {name: SET[name] for name in ("a.png", "b.png")}
    assert read(tmp_path) == (listed if train == "train.txt" else SET)
    assert read(tmp_path, split="train") == (SET if train == "images" else listed)
    assert "b.png" not in [image.name for image in read_boxes(tmp_path)[0]]


def test_ignored_boxes_keep_their_classes_and_an_unknown_image_is_not_empty(tmp_path):
    path = writers.write_coco(tmp_path, SET | {"d.png": [("cat", 5, 5, 30, 30)]})
    content = json.loads(path.read_text())
    content["annotations"][2]["iscrowd"], content["annotations"][3]["bbox"] = 1, []
    path.write_text(json.dumps(content))
    with pytest.warns(DataWarning, match="1 crowd box, 1 shape without a box, 1 image with no box"):
        images, objects = read_objects(path)
    assert [image.name for image in images] == [*SET]
    boxes, labels, ignored, ignored_labels = objects[2]
    assert (boxes.shape, labels, ignored.tolist(), ignored_labels) == (
        (0, 4),
        [],
        [[0, 0, 40, 40]],
        ["dog"],
    )


def test_a_task_that_nobody_annotated_is_not_empty(tmp_path):
    path = writers.write_label_studio(tmp_path, SET)
    tasks = json.loads(path.read_text())
    path.write_text(json.dumps([tasks[0] | {"annotations": []}, *tasks[1:]]))
    with pytest.warns(DataWarning, match="1 image with no annotation"):
        assert list(read(path)) == ["b.png", "c.png"]


def test_a_set_may_have_no_box_or_no_class(tmp_path):
    assert read(writers.write_voc(tmp_path / "none", {"b.png": []})) == {"b.png": []}
    path = writers.write_dlib(tmp_path, {"a.png": [("", 1, 2, 30, 40)]})
    assert read(path) == {"a.png": [("object", 1, 2, 30, 40)]}


def test_a_coco_image_whose_width_is_nan_is_not_its_own_duplicate(tmp_path):
    path = writers.write_coco(tmp_path, SET)
    content = json.loads(path.read_text())
    content["images"][0]["width"] = float("nan")
    path.write_text(json.dumps(content))
    assert read(path) == SET
