"""YOLO: a text file for each image, and a row for each object: a class number, then fractions."""

import re
import warnings
from collections import Counter
from pathlib import Path

from structlearn.errors import DataWarning, FileFormatError
from structlearn.io.boxes.records import (
    LARGEST_FRACTION,
    Box,
    Entry,
    Place,
    box_around,
    folded,
    make_box,
    parse_number,
)
from structlearn.io.boxes.yolo_settings import NAME_LISTS, YAML_SUFFIXES, Settings
from structlearn.io.text import read_lines

_OTHER_TEXTS = re.compile(
    r"(readme|licen[cs]e|notes|requirements).*|(train|val|valid|test)(val)?\.txt"
)
_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.,\deE]+){4}")
_BOX, _POLYGON, _POSE = "YOLO", "YOLO polygons", "YOLO poses"
_REMEDY = "say which with --format yolo-polygon, or with yolo-pose if each row starts with a box"


def label_files(files: list[Path], encoding: str | None) -> list[Path]:
    """Those of `files` that hold an image's boxes, or lie among such files and so should."""
    texts, homes = [], set()
    for path in files:
        name = folded(path.name)
        if not name.endswith(".txt") or name in NAME_LISTS:
            continue
        if _OTHER_TEXTS.fullmatch(name):  # but license_plate_7.txt may be an image's
            try:
                if not _starts_with_a_row(path, encoding):
                    continue
            except FileFormatError:
                continue
        texts.append(path)
        if path.parent not in homes and _starts_with_a_row(path, encoding):
            homes.add(path.parent)
    return [path for path in texts if path.parent in homes]


def _starts_with_a_row(path: Path, encoding: str | None) -> bool:
    lines = (line for line in read_lines(path, encoding) if line.partition("#")[0].strip())
    return bool(_LINE.match(next(lines, "")[:1000]))


def read_yolo(
    files: dict[Path, str], settings: dict[Path, Settings], format: str | None, encoding: str | None
) -> list[Entry]:
    """The entries in `files`, which are given with their images' names. `settings` go by folder."""
    entries = []
    polygons: Counter[tuple[int, bool]] = Counter()  # by length, and whether they may be poses
    for path, name in files.items():
        entry, own = Entry(_BOX, (name,), Place(path), relative=True), settings[path.parent]
        rows = _rows(path, encoding)
        has_boxes = any(len(values) in (5, 6) for _, values in rows)
        for place, (number, *values) in rows:
            kind = _kind(place, values, own, format, has_boxes)
            entry.boxes.append(_box(place, _label(place, number, own), values, kind))
            entry.format = entry.format if kind == _BOX else kind
            if kind == _POLYGON:
                # A data.yaml would have declared poses, and four points are a rotated box.
                is_open = own.path.suffix not in YAML_SUFFIXES and len(values) != 8
                polygons[len(values), is_open and _may_be_a_pose(values)] += 1
            elif kind == _BOX and not all(0 <= value <= 1 for value in values[4:]):
                entry.warnings.append("box whose sixth number, which is ignored, is no confidence")
        entries.append(entry)
    lengths = {length for length, _ in polygons}
    if not format and len(lengths) == 1 and 2 * polygons[min(lengths), True] > polygons.total():
        place = next(entry.place for entry in entries if entry.format == _POLYGON)
        problem = f"the rows are read as polygons, but may be boxes with key points; {_REMEDY}"
        warnings.warn(f"{place.path.parent}: {problem}", DataWarning, stacklevel=8)
    return entries


def _rows(path: Path, encoding: str | None) -> list[tuple[Place, list[float]]]:
    rows = []
    for line, text in enumerate(read_lines(path, encoding), 1):
        place, fields = Place(path, line), text.partition("#")[0].lstrip("\ufeff").split()
        if 0 < len(fields) < 5:
            raise place.error(f"expected class, x, y, width and height, found {text!r:.60}")
        if fields:
            rows.append((place, [parse_number(place, field) for field in fields]))
    return rows


def _kind(
    place: Place, values: list[float], settings: Settings, format: str | None, has_boxes: bool
) -> str:
    """What a row is, by the numbers after its class."""
    count = len(values)
    if count <= 5:  # a fifth is a detector's confidence
        return _BOX
    if format == "yolo-pose":
        return _POSE
    if format != "yolo-polygon":
        if settings.pose_numbers:
            if count - 4 - settings.pose_numbers in (0, 1):
                return _POSE
            wanted = f"a class, a box and the {settings.pose_numbers} numbers of kpt_shape"
            raise place.error(f"expected {wanted}, found {count + 1} numbers")
        if count % 3 == 1 and min(values[2:4]) > 0 and set(values[6::3]) <= {0, 1, 2}:
            return _POSE  # each key point ends in its visibility
    # A tracker adds two numbers to a box, which then looks like a triangle.
    if count % 2 or (count == 6 and has_boxes and format != "yolo-polygon"):
        expected = "class, x, y, width and height, or a class and a polygon's points"
        raise place.error(f"expected {expected}, found {count + 1} numbers; {_REMEDY}")
    return _POLYGON


def _may_be_a_pose(values: list[float]) -> bool:
    """Whether the first four numbers are a box in the image, around most of the other points."""
    x, y, width, height, *rest = values
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.51:
        return False
    points = [point for point in zip(rest[::2], rest[1::2], strict=True) if any(point)]
    inside = [abs(a - x) <= 0.55 * width and abs(b - y) <= 0.55 * height for a, b in points]
    return sum(inside) >= 0.75 * len(points)


def _label(place: Place, number: float, settings: Settings) -> str:
    """Without names, a class is called by its number."""
    if number < 0 or not number.is_integer():
        raise place.error(f"expected a class number, found {number:g}")
    if settings.names and number not in settings.names:
        raise place.error(
            f"class {number:g} is not among the {len(settings.names)} that have names"
        )
    return settings.names.get(int(number), str(int(number)))


def _box(place: Place, label: str, values: list[float], kind: str) -> Box:
    if kind == _POLYGON:  # a rotated box is written as its four corners
        box = box_around(place, label, values)
    else:
        box = make_box(place, label, values[:4], "centre and size")
    if max(box.corners) > LARGEST_FRACTION:
        remedy = f"; if the row is no polygon, {_REMEDY}" if kind == _POLYGON else ""
        raise place.error(
            f"YOLO coordinates are fractions of the image, but these exceed 1{remedy}"
        )
    return box
