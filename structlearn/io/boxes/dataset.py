"""From annotations in any format to images and their boxes in pixels."""

import unicodedata
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from structlearn.errors import DataWarning
from structlearn.io.boxes.finder import ImageFinder
from structlearn.io.boxes.records import Entry, Place, keyword, listing
from structlearn.io.boxes.sources import read_entries
from structlearn.io.images import image_size
from structlearn.io.text import PathLike

_Corners = NDArray[np.float64]
_FAR_OUTSIDE = 0.5  # a box that keeps less of its area than this was not just a little outside


def read_boxes(
    path: PathLike,
    label: str | None = None,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    encoding: str | None = None,
) -> tuple[list[Path], list[_Corners]]:
    """The annotated images, and for each its boxes (n, 4): x1, y1, x2, y2 in pixels.

    Boxes are clipped to the upright image. Boxes without area, crowd boxes and images without a
    box are left out, and counted in one `DataWarning`.

    Args:
        path: a Pascal VOC or YOLO folder, or a COCO, CSV or CVAT file.
        label: the class to read. By default all classes count as one.
        split: the name of a list in `ImageSets/Main`, of a subfolder, or in a "split" column; or
            the path of a list of images.
        images: the folder of the images, if it is not in a usual place near the annotations.
        encoding: of files that neither have a byte-order mark nor declare one; UTF-8 by default.
    """
    data = Place(Path(path), part="" if split is None else f"split {split}")
    entries = read_entries(data.path, split, encoding)
    labels = Counter(box.label for entry in entries for box in entry.boxes)
    wanted = _matching(data, labels, label)
    finder = ImageFinder(None if images is None else Path(images))
    found: dict[Path, list[list[float]]] = {}
    left_out: Counter[str] = Counter()
    doubts: Counter[str] = Counter()
    for entry in entries:
        boxes = [box for box in entry.boxes if box.label in wanted]
        corners = np.array([box.corners for box in boxes if not box.crowd]).reshape(-1, 4)
        left_out["crowd box"] += len(boxes) - len(corners)
        if len(corners):
            image = finder.find(entry)
            corners = _in_pixels(entry, corners, image_size(image), left_out, doubts)
        if len(corners):
            doubts["image with more than one annotation"] += image in found
            found.setdefault(image, []).extend(corners.tolist())
        else:
            left_out["image with no box" + ("" if label is None else f" of class {label}")] += 1
    for other in labels.keys() - wanted:
        if keyword(other) == keyword(str(label)) != "":
            left_out[f"box of the similar class {other}"] = labels[other]

    notes = [f"left out {_counted(left_out)}"] if left_out.total() else []
    notes += [f"check {_counted(doubts)}"] if doubts.total() else []
    if not found:
        raise data.error(f"no box can be used: {'; '.join(notes)}")
    if notes:
        warnings.warn(f"{data.path}: {'; '.join(notes)}", DataWarning, stacklevel=2)
    return list(found), [np.array(boxes) for boxes in found.values()]


def _matching(data: Place, labels: Counter[str], label: str | None) -> set[str]:
    if not labels:
        raise data.error("there are no boxes")
    if label is None:
        return set(labels)
    composed = unicodedata.normalize("NFC", str(label).strip())
    if wanted := {name for name in labels if unicodedata.normalize("NFC", name) == composed}:
        return wanted
    known = f"the classes are {listing(labels)}" if any(labels) else "the boxes have no classes"
    raise data.error(f"there is no class {label!r}; {known}")


def _in_pixels(
    entry: Entry,
    corners: _Corners,
    size: tuple[int, int],
    left_out: Counter[str],
    doubts: Counter[str],
) -> _Corners:
    limits = np.array(size[::-1] * 2, float)
    if entry.relative:
        corners = corners * limits
    elif entry.size not in (None, size):
        doubts["image of another size than the annotation states"] += 1
    clipped = corners.clip(0, limits)
    specks = (corners[:, 2:] - corners[:, :2] < 1).all(1)  # fractions among pixels, most likely
    before, after = (np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) for boxes in (corners, clipped))
    before[specks] = after[specks] = 0
    left_out["box of no area"] += int(np.sum(before == 0))
    left_out["box outside the image"] += int(np.sum((before > 0) & (after == 0)))
    mostly_outside = (after > 0) & (after < _FAR_OUTSIDE * before)
    doubts["box clipped to less than half"] += int(np.sum(mostly_outside))
    return np.asarray(clipped[after > 0])


def _counted(counts: Counter[str]) -> str:
    """Such as "2 crowd boxes, 1 image with no box"."""
    phrases = []
    for what, count in (+counts).items():
        if count > 1:
            image_first = what.startswith("image")
            what = what.replace(*(("image", "images") if image_first else ("box", "boxes")), 1)
        phrases.append(f"{count:,} {what}")
    return ", ".join(phrases)
