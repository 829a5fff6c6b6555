"""From annotations in any format to images and their boxes in pixels."""

import re
import unicodedata
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from structlearn.errors import DataWarning, InputError
from structlearn.io.boxes.finder import ImageFinder
from structlearn.io.boxes.records import FORMATS, Box, Entry, Place, keyword, listing
from structlearn.io.boxes.sources import Source
from structlearn.io.images import image_size
from structlearn.io.text import PathLike

_Corners = NDArray[np.float64]
_PLURALS = {"image": "images", "shape": "shapes", "box": "boxes"}
_FAR_OUTSIDE = 0.5  # a box that keeps less of its area than this was not just a little outside


class TrueBoxes(np.ndarray[Any, np.dtype[np.float64]]):
    """An image's boxes (n, 4), with others that are neither targets nor mistakes.

    `Localizer` does not count a prediction on an `ignored` box against the model, in training or
    in scoring. Copies and slices of the array, and sums, keep no `ignored` boxes.

    >>> boxes = TrueBoxes([[20, 16, 60, 48]], ignored=[[80, 60, 95, 75]])
    >>> boxes.shape, boxes.ignored.tolist()
    ((1, 4), [[80.0, 60.0, 95.0, 75.0]])
    """

    ignored: _Corners = np.empty((0, 4))

    def __new__(cls, boxes: ArrayLike, ignored: ArrayLike) -> Self:
        self = np.array(boxes, float).view(cls)
        self.ignored = np.array(ignored, float)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (np.asarray(self), self.ignored)


class BoxSet(NamedTuple):
    """What `read_boxes` gives, and one line that says what was understood."""

    images: list[Path]
    boxes: list[_Corners]
    summary: str


def read_boxes(
    path: PathLike,
    label: str | None = None,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    encoding: str | None = None,
    format: str | None = None,
    keep_difficult: bool = False,
) -> tuple[list[Path], list[_Corners]]:
    """The annotated images, and for each its boxes (n, 4): x1, y1, x2, y2 in pixels.

    Boxes are clipped to the upright image, and a polygon gives the upright box around it. Boxes
    without area, crowd and difficult boxes, and images without a box are left out, and counted in
    one `DataWarning`. An image with crowd or difficult boxes has them in its `TrueBoxes.ignored`.

    Args:
        path: a Pascal VOC, YOLO or LabelMe folder; a YOLO data.yaml; or a COCO, CSV, CVAT, dlib or
            Label Studio file.
        label: the class to read. By default all classes count as one.
        split: the name of a split in a data.yaml, of a list in `ImageSets/Main`, of a subfolder,
            or in a "split" column; or the path of a list of images.
        images: the folder of the images, if it is not in a usual place near the annotations.
        encoding: of files that neither have a byte-order mark nor declare one; UTF-8 by default.
        format: "voc", "coco", "yolo", "yolo-polygon", "yolo-pose", "csv", "cvat", "dlib",
            "labelme" or "labelstudio". By default the files' own marks tell.
        keep_difficult: whether boxes that are marked as difficult are targets like any other.

    >>> sl.io.read_image(torch.zeros(60, 80)).save("a.png")
    >>> with open("boxes.csv", "w") as file:
    ...     print("image,xmin,ymin,xmax,ymax", file=file)
    ...     print("a.png,10,5,40,30", file=file)
    >>> paths, boxes = sl.io.read_boxes("boxes.csv")
    >>> boxes[0].tolist()
    [[10.0, 5.0, 40.0, 30.0]]
    """
    return read_set(path, label, Source(split, format, encoding), images, keep_difficult)[:2]


def read_set(
    path: PathLike, label: str | None, source: Source, images: PathLike | None, keep_difficult: bool
) -> BoxSet:
    """As `read_boxes`."""
    if source.format not in (None, *FORMATS):
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {source.format!r:.40}")
    data = Place(Path(path), part="" if source.split is None else f"split {source.split}")
    entries = source.read(data.path)
    labels = Counter(box.label for entry in entries for box in entry.boxes)
    wanted = _matching(data, labels, label)
    found = _Collector(ImageFinder(None if images is None else Path(images)), label, keep_difficult)
    for entry in entries:
        found.add(entry, [box for box in entry.boxes if box.label in wanted])
    for other in labels.keys() - wanted:
        if keyword(other) == keyword(str(label)) != "":
            found.left_out[f"box of the similar class {other}"] = labels[other]
    boxes = found.finish(data)
    formats = " and ".join(dict.fromkeys(entry.format for entry in entries if entry.boxes))
    counts = _counted(Counter({"image": len(boxes), "box": sum(map(len, boxes))}))
    classes = f"{'class' if len(wanted) == 1 else 'as one class:'} {listing(wanted, 10)}"
    summary = f"read {data.path} as {formats}: {counts}, {classes if any(wanted) else 'no classes'}"
    return BoxSet(list(found.targets), boxes, summary)


class _Collector:
    """Gathers each image's boxes in pixels, and counts what is left out or in doubt."""

    def __init__(self, finder: ImageFinder, label: str | None, keep_difficult: bool) -> None:
        self._finder, self._of_class = finder, "" if label is None else f" of class {label}"
        self._target_roles = ("target", "difficult box") if keep_difficult else ("target",)
        self.targets: dict[Path, list[Any]] = {}
        self._ignored: dict[Path, list[list[float]]] = {}
        self.left_out: Counter[str] = Counter()
        self._doubts: Counter[str] = Counter()
        self._image_sized: Counter[bool] = Counter()

    def add(self, entry: Entry, boxes: list[Box]) -> None:
        targets = [box.corners for box in boxes if box.role in self._target_roles]
        others = [box for box in boxes if box.role not in self._target_roles]
        self.left_out.update(box.role for box in others)
        self._doubts.update(entry.doubts)
        if targets:
            size = image_size(image := self._finder.find(entry))
            limits = np.array(size[::-1] * 2, float)
            scale = limits if entry.relative else 1.0
            if entry.size not in (None, size) and not entry.relative:
                self._doubts["image of another size than the annotation states"] += 1
            targets = self._clipped(np.array(targets) * scale, limits).tolist()
        if not targets:
            self.left_out[f"image with no box{self._of_class}"] += 1
            return
        self._doubts["image with more than one annotation"] += image in self.targets
        self.targets.setdefault(image, []).extend(targets)
        for box in others:
            x1, y1, x2, y2 = corners = (np.array(box.corners) * scale).clip(0, limits).tolist()
            if min(x2 - x1, y2 - y1) >= 1:
                self._ignored.setdefault(image, []).append(corners)

    def _clipped(self, corners: _Corners, limits: _Corners) -> _Corners:
        clipped, sides = corners.clip(0, limits), corners[:, 2:] - corners[:, :2]
        before, after = sides.prod(1), (clipped[:, 2:] - clipped[:, :2]).prod(1)
        specks = (sides < 1).all(1)  # fractions among pixels, most likely
        before[specks] = after[specks] = 0
        self.left_out["box of no area"] += int(np.sum(before == 0))
        self.left_out["box outside the image"] += int(np.sum((before > 0) & (after == 0)))
        mostly_outside = (after > 0) & (after < _FAR_OUTSIDE * before)
        self._doubts["box clipped to less than half"] += int(np.sum(mostly_outside))
        shifted = (abs(sides - limits[:2]) < 1e-6).all(1) & (abs(corners[:, :2]) > 1).any(1)
        self._image_sized.update(map(bool, np.asarray(shifted)))
        return np.asarray(clipped[after > 0])

    def finish(self, data: Place) -> list[_Corners]:
        if self._image_sized[True] > self._image_sized[False]:
            raise data.error(
                "the boxes have the width and height of their images, so those are not the boxes' "
                "own. In a CSV file, call the boxes' columns box_width and box_height"
            )
        notes = [f"left out {_counted(self.left_out)}"] if self.left_out.total() else []
        notes += [f"check {_counted(self._doubts)}"] if self._doubts.total() else []
        if not self.targets:
            raise data.error(f"no box can be used: {'; '.join(notes)}")
        if notes:
            warnings.warn(f"{data.path}: {'; '.join(notes)}", DataWarning, stacklevel=4)
        return [
            TrueBoxes(boxes, self._ignored[image]) if image in self._ignored else np.array(boxes)
            for image, boxes in self.targets.items()
        ]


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


def _counted(counts: Counter[str]) -> str:
    """Such as "2 crowd boxes, 1 image with no box"."""
    phrases = []
    for what, count in (+counts).items():
        if count > 1:
            what = re.sub("image|shape|box", lambda noun: _PLURALS[noun[0]], what, count=1)
        phrases.append(f"{count:,} {what}")
    return ", ".join(phrases)
