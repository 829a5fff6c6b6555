"""Each format against an independent writer, against the others, and on damaged bytes."""

import random
import subprocess
import sys
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import structlearn as sl
from structlearn.errors import DataWarning, FileFormatError
from structlearn.io.boxes import read_boxes
from tests.io.box_writers import WRITERS, classes_of, write_csv, write_voc

each_format = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__[6:])
SAMPLE = {
    "a.png": [("cat", 10, 20, 30.5, 40), ("dog", 1, 2, 150, 99)],
    "b.png": [("cat", 0, 0, 200, 100)],
}


def words(alphabet):
    return st.text(alphabet, min_size=1, max_size=8).map(str.strip).filter(bool)


@st.composite
def a_box(draw):
    x, y = draw(st.integers(0, 400)) / 4, draw(st.integers(0, 200)) / 4
    sides = st.integers(8, 200).map(lambda quarters: quarters / 4)
    return draw(words("aB7 é猫$#,;\"'<&")), x, y, x + draw(sides), y + draw(sides)


sets = st.dictionaries(
    words("ab7 é猫#,;.'&").map(lambda stem: f"i{stem}i.png"),
    st.lists(a_box(), min_size=1, max_size=3),
    min_size=1,
    max_size=3,
)


@each_format
@pytest.mark.filterwarnings("ignore::structlearn.errors.DataWarning")
@given(boxes=sets)
def test_writing_then_reading_is_the_identity(write, tmp_path_factory, boxes):
    path = write(tmp_path_factory.mktemp("set"), boxes)
    for label in classes_of(boxes):
        expected = {name: [b[1:] for b in own if b[0] == label] for name, own in boxes.items()}
        found = {image.name: own for image, own in zip(*read_boxes(path, label), strict=True)}
        assert found.keys() == {name for name, own in expected.items() if own}
        for name, own in found.items():
            np.testing.assert_allclose(own, expected[name], atol=1e-9)


@each_format
def test_damaged_bytes_give_our_own_error(write, tmp_path):
    path, generator, refused = write(tmp_path, SAMPLE), random.Random(0), 0
    files = sorted(file for file in tmp_path.rglob("*.*") if file.suffix != ".png")
    for _ in range(300):
        file = generator.choice(files)
        content = file.read_bytes()
        start = generator.randrange(len(content))
        end = start + generator.choice([0, 1, 1, 5, len(content)])
        filling = generator.choice(
            [generator.randbytes(2), *rb'" , < [ { - e999 / .. &'.split(), b""]
        )
        file.write_bytes(content[:start] + filling + content[end:])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)
            refused += 1
            with suppress(FileFormatError):
                boxes = np.concatenate(read_boxes(path)[1])
                assert (boxes[:, :2] >= 0).all()
                assert (boxes[:, :2] < boxes[:, 2:]).all()
                refused -= 1
        file.write_bytes(content)
    assert refused > 50


@each_format
def test_the_same_iou_from_any_format(write, tmp_path):
    path = write(tmp_path, {"a.png": [("x", 0, 0, 10, 10), ("x", 5, 0, 15, 10)]})
    assert sl.box_iou(*read_boxes(path)[1][0]).item() == pytest.approx(1 / 3)


@each_format
def test_an_unknown_class_lists_the_known_ones(write, tmp_path):
    with pytest.raises(FileFormatError, match=r"no class 'cow'; the classes are cat, dog$"):
        read_boxes(write(tmp_path, SAMPLE), "cow")


@each_format
def test_a_missing_or_unreadable_image_is_named(write, tmp_path):
    path = write(tmp_path, SAMPLE)
    image = next(tmp_path.rglob("b.png"))
    image.write_text("not a picture")
    with pytest.raises(FileFormatError, match=r"b\.png: this is not an image"):
        read_boxes(path)
    image.unlink()
    with pytest.raises(
        FileFormatError, match=r"the image '(.*-)?b(\.png)?' is not nearby.*--images"
    ):
        read_boxes(path)


@each_format
def test_splits_are_lists_of_images(write, tmp_path):
    path = write(tmp_path, SAMPLE)
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/test.txt").write_text("b\r\n\r\n")
    (tmp_path / "ImageSets/Main/cat_test.txt").write_text("a  1\nb -1\n")
    assert [image.name for image in read_boxes(path, split="test")[0]] == ["b.png"]
    assert len(read_boxes(path, split="cat_test")[0]) == 2
    with pytest.raises(FileFormatError, match="no split 'dev'; the splits are cat_test, test"):
        read_boxes(path, split="dev")


@each_format
def test_a_folder_stands_for_the_annotations_in_it(write, tmp_path):
    write(tmp_path, SAMPLE)
    assert [len(boxes) for boxes in read_boxes(tmp_path)[1]] == [2, 1]


def test_content_counts_and_not_the_suffix(tmp_path):
    path = write_csv(tmp_path, SAMPLE).rename(tmp_path / "set.json")
    assert len(read_boxes(path)[0]) == 2


def test_a_listed_image_without_its_xml_is_an_error(tmp_path):
    write_voc(tmp_path, SAMPLE)
    (tmp_path / "train.txt").write_text("a\nc\n")
    with pytest.raises(FileFormatError, match=r"train.txt:2: 'c' has no annotation file"):
        read_boxes(tmp_path, split="train")


def test_reading_does_not_import_torch(tmp_path):
    code = (
        "import sys; from structlearn.io.boxes import read_boxes;"
        "print(len(read_boxes(sys.argv[1])[0]), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, write_voc(tmp_path, SAMPLE)]
    assert subprocess.check_output(command, text=True) == "2 False\n"


@pytest.mark.parametrize(
    "name",
    [
        "coco_format_v1/instances_default.json",
        "coco_format_v2",
        "cvat_format/annotations.xml",
        "openimages_format/all_bounding_boxes.csv",
        "yolo_format",
        "yolo_format/obj_train_data",
    ],
)
@pytest.mark.parametrize(("label", "count"), [(None, 273), ("person", 91)])
@pytest.mark.filterwarnings("ignore::structlearn.errors.DataWarning")
def test_real_files_agree_with_pascal_voc(data, name, label, count):
    def read(name):
        folder = data / "formats/boxes"
        images, boxes = read_boxes(
            folder / "gts" / name, label, images=folder / "images", keep_difficult=True
        )
        return dict(zip(images, boxes, strict=True))

    expected, found = read("pascalvoc_format"), read(name)
    assert found.keys() == expected.keys()
    assert sum(map(len, found.values())) == count
    for image, boxes in found.items():
        distances = np.abs(boxes[:, None] - expected[image]).max(2)
        assert max(distances.min(0).max(), distances.min(1).max()) < 0.01


def test_blood_cells_from_xml_and_from_columns_in_another_order(data):
    with pytest.warns(DataWarning, match="left out 2 boxes of no area$") as caught:
        images, boxes = read_boxes(data / "bccd")
    assert (len(images), len(caught)) == (364, 1)
    with pytest.warns(DataWarning):
        table = dict(zip(*read_boxes(data / "bccd/boxes.csv"), strict=True))
    assert table[images[0]][0].tolist() == [260, 177, 491, 376]
    assert all(np.array_equal(table[image], own) for image, own in zip(images, boxes, strict=True))
