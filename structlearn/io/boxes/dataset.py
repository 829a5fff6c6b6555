"""From annotations in any format to images and their boxes in pixels."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from structlearn.errors import DataWarning, InputError
from structlearn.io.boxes.finder import ImageFinder
from structlearn.io.boxes.records import FORMATS, Box, Entry, Place, composed, keyword, listing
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


class Objects(NamedTuple):
    """What an image shows: boxes of x1, y1, x2, y2 in pixels, and their classes.

    Attributes:
        boxes, labels: (n, 4) and (n,), the targets. An image may have none.
        ignored, ignored_labels: (m, 4) and (m,), such as crowd and difficult boxes. To find one
            under its own class is no mistake, and nor is it to miss one.

    >>> Objects([[20, 16, 60, 48]], ["cat"], [[80, 60, 95, 75]], ["dog"]).labels
    ['cat']
    """

    boxes: Any
    labels: Sequence[Any]
    ignored: Any = ()
    ignored_labels: Sequence[Any] = ()


class BoxSet(NamedTuple):
    """Images with their objects, and one line that says what was understood."""

    images: list[Path]
    objects: list[Objects]
    summary: str

    def unlabelled(self) -> tuple[list[Path], list[_Corners]]:
        """What `read_boxes` gives."""
        boxes = [TrueBoxes(o.boxes, o.ignored) if len(o.ignored) else o.boxes for o in self.objects]
        return self.images, boxes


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
    source = Source(split, format, encoding)
    labels = None if label is None else [label]
    return read_set(path, labels, source, images, keep_difficult).unlabelled()


def read_objects(
    path: PathLike,
    labels: Sequence[str] | None = None,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    encoding: str | None = None,
    format: str | None = None,
    keep_difficult: bool = False,
) -> tuple[list[Path], list[Objects]]:
    """The images and the `Objects` in each: as `read_boxes`, but with classes and empty images.

    Boxes that have no class are called "object". An image is left out, and counted in the warning,
    if it has not been annotated or if its only objects are shapes that give no box.

    Args:
        labels: the classes to read; all by default. An image with only others is empty.
        path, split, images, encoding, format, keep_difficult: as in `read_boxes`.

    >>> sl.io.read_image(torch.zeros(60, 80)).save("b.png")
    >>> with open("objects.csv", "w") as file:
    ...     print("image,class,xmin,ymin,xmax,ymax", file=file)
    ...     print("b.png,cat,10,5,40,30", file=file)
    >>> paths, objects = sl.io.read_objects("objects.csv")
    >>> objects[0].boxes.tolist(), objects[0].labels
    ([[10.0, 5.0, 40.0, 30.0]], ['cat'])
    """
    source = Source(split, format, encoding, keep_empty=True)
    wanted = [labels] if isinstance(labels, str) else labels
    return read_set(path, wanted, source, images, keep_difficult)[:2]


def read_set(
    path: PathLike,
    labels: Sequence[str] | None,
    source: Source,
    images: PathLike | None,
    keep_difficult: bool,
) -> BoxSet:
    """As `read_objects` if the source keeps empty images, and otherwise as `read_boxes`."""
    if source.format not in (None, *FORMATS):
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {source.format!r:.40}")
    data = Place(Path(path), part="" if source.split is None else f"split {source.split}")
    entries = source.read(data.path)
    counts = Counter(box.label for entry in entries for box in entry.boxes)
    if not (counts or (source.keep_empty and entries)):
        raise data.error("there are no boxes")
    named = (name for label in labels or () for name in _matching(data, counts, label))
    wanted = set(counts if labels is None else named)
    finder = ImageFinder(None if images is None else Path(images))
    found = _Collector(finder, labels, keep_difficult, source.keep_empty)
    for entry in entries:
        found.add(entry, [box for box in entry.boxes if box.label in wanted])
    for other in counts.keys() - wanted:
        if keyword(other) in {keyword(str(label)) for label in labels or ()} - {""}:
            found.left_out[f"box of the similar class {other}"] = counts[other]
    objects = found.finish(data)
    formats = " and ".join(dict.fromkeys(e.format for e in entries if e.boxes or not counts))
    sizes = [len(own.boxes) for own in objects]
    totals = {"image": len(sizes), "box": sum(sizes), "empty image": sizes.count(0)}
    kind = "class" if len(wanted) == 1 else "classes" if source.keep_empty else "as one class:"
    classes = f"{kind} {listing(wanted, 10)}" if any(wanted) else "no classes"
    summary = f"read {data.path} as {formats}: {_counted(Counter(totals))}, {classes}"
    return BoxSet(list(found.boxes), objects, summary)


class _Collector:
    """Gathers each image's boxes in pixels, and counts what is left out or in doubt."""

    def __init__(
        self,
        finder: ImageFinder,
        labels: Sequence[str] | None,
        keep_difficult: bool,
        keep_empty: bool,
    ) -> None:
        self._finder, self._keep_empty = finder, keep_empty
        self._of_class = "" if labels is None else f" of class {listing(map(str, labels))}"
        self._target_roles = ("target", "difficult box") if keep_difficult else ("target",)
        self.boxes: dict[Path, list[Box]] = {}
        self.left_out: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._image_sized: Counter[bool] = Counter()

    def add(self, entry: Entry, boxes: list[Box]) -> None:
        targets = [box for box in boxes if box.role in self._target_roles]
        others = [box for box in boxes if box.role not in self._target_roles]
        self.left_out.update(box.role for box in others)
        self._warnings.update(entry.warnings)
        is_empty = self._keep_empty and entry.annotated and not targets
        if targets or is_empty:
            size = image_size(image := self._finder.find(entry))
            limits = np.array(size[::-1] * 2, float)
            scale = limits if entry.relative else 1.0
            if entry.size not in (None, size) and not entry.relative:
                self._warnings["image of another size than the annotation states"] += 1
            targets = self._clipped(targets, scale, limits)
            inside = (_corners(others) * scale).clip(0, limits)
            visible = np.flatnonzero((inside[:, 2:] - inside[:, :2] >= 1).all(1))
            others = [_placed(others[index], inside[index]) for index in visible]
        # An image whose only objects cannot be used is not empty.
        if not (targets or (is_empty and (others or not boxes))):
            unknown = self._keep_empty and not entry.annotated
            lacks = "annotation" if unknown else f"box{self._of_class}"
            self.left_out[f"image with no {lacks}"] += 1
            return
        self._warnings["image with more than one annotation"] += image in self.boxes
        self.boxes.setdefault(image, []).extend(targets + others)

    def _clipped(self, boxes: list[Box], scale: _Corners | float, limits: _Corners) -> list[Box]:
        corners = _corners(boxes) * scale
        clipped, sides = corners.clip(0, limits), corners[:, 2:] - corners[:, :2]
        before, after = sides.prod(1), (clipped[:, 2:] - clipped[:, :2]).prod(1)
        specks = (sides < 1).all(1)  # fractions among pixels, most likely
        before[specks] = after[specks] = 0
        self.left_out["box of no area"] += int(np.sum(before == 0))
        self.left_out["box outside the image"] += int(np.sum((before > 0) & (after == 0)))
        mostly_outside = (after > 0) & (after < _FAR_OUTSIDE * before)
        self._warnings["box clipped to less than half"] += int(np.sum(mostly_outside))
        shifted = (abs(sides - limits[:2]) < 1e-6).all(1) & (abs(corners[:, :2]) > 1).any(1)
        self._image_sized.update(map(bool, np.asarray(shifted)))
        return [_placed(boxes[index], clipped[index]) for index in np.flatnonzero(after > 0)]

    def finish(self, data: Place) -> list[Objects]:
        if self._image_sized[True] > self._image_sized[False]:
            raise data.error(
                "the boxes have the width and height of their images, so those are not the boxes' "
                "own. In a CSV file, call the boxes' columns box_width and box_height"
            )
        notes = [f"left out {_counted(self.left_out)}"] if self.left_out.total() else []
        notes += [f"check {_counted(self._warnings)}"] if self._warnings.total() else []
        if not self.boxes:
            raise data.error(f"no box can be used: {'; '.join(notes)}")
        if notes:
            warnings.warn(f"{data.path}: {'; '.join(notes)}", DataWarning, stacklevel=4)
        return list(map(self._objects, self.boxes.values()))

    def _objects(self, boxes: list[Box]) -> Objects:
        targets = [box for box in boxes if box.role in self._target_roles]
        others = [box for box in boxes if box.role not in self._target_roles]
        return Objects(_corners(targets), _labels(targets), _corners(others), _labels(others))


def _placed(box: Box, corners: _Corners) -> Box:
    return box._replace(corners=tuple(corners.tolist()))


def _corners(boxes: list[Box]) -> _Corners:
    return np.array([box.corners for box in boxes], float).reshape(-1, 4)


def _labels(boxes: list[Box]) -> list[str]:
    return [composed(box.label) for box in boxes]


def _matching(data: Place, labels: Counter[str], label: str) -> set[str]:
    if wanted := {name for name in labels if composed(name) == composed(str(label).strip())}:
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
