"""YOLO: a text file for each image, with a class number, a centre and a size in fractions."""

import re
import warnings
from functools import cache
from pathlib import Path

from structlearn.errors import DataWarning, FileFormatError
from structlearn.io.boxes.records import (
    LARGEST_FRACTION,
    Entry,
    Place,
    folded,
    make_box,
    parse_number,
)
from structlearn.io.text import read_lines

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt")
_NAME_SUFFIXES = (".names", ".yaml", ".yml")
_OTHER_TEXTS = re.compile(
    r"(readme|licen[cs]e|notes|requirements).*|(train|val|valid|test)(val)?\.txt"
)
_LINE = re.compile(r"\s*\d+(\.0*)?(\s+[-+.,\deE]+){4,}\s*(#.*)?")


def label_files(files: list[Path], encoding: str | None) -> list[Path]:
    """Those of `files` that hold an image's boxes, or lie among such files and so should."""
    texts, homes = [], set()
    for path in files:
        name = folded(path.name)
        if not name.endswith(".txt") or name in _NAME_LISTS:
            continue
        if _OTHER_TEXTS.fullmatch(name):  # but license_plate_7.txt may be an image's
            try:
                if not _starts_with_a_box(path, encoding):
                    continue
            except FileFormatError:
                continue
        texts.append(path)
        if path.parent not in homes and _starts_with_a_box(path, encoding):
            homes.add(path.parent)
    return [path for path in texts if path.parent in homes]


def _starts_with_a_box(path: Path, encoding: str | None) -> bool:
    lines = (line for line in read_lines(path, encoding) if line.partition("#")[0].strip())
    return bool(_LINE.fullmatch(next(lines, "")[:1000]))


def read_yolo(path: Path, name: str, labels: dict[int, str], encoding: str | None) -> Entry:
    """The entry in one file. Without `labels`, a class is called by its number."""
    entry = Entry((name,), Place(path), relative=True)
    for line, text in enumerate(read_lines(path, encoding), 1):
        place, fields = Place(path, line), text.partition("#")[0].lstrip("\ufeff").split()
        if not fields:
            continue
        if len(fields) not in (5, 6):  # a sixth is a detector's confidence
            raise place.error(f"expected class, x, y, width and height, found {text!r:.60}")
        number = parse_number(place, fields[0])
        if number < 0 or not number.is_integer():
            raise place.error(f"expected a class number, found {fields[0]!r:.40}")
        if labels and number not in labels:
            raise place.error(f"class {number:g} is not among the {len(labels)} that have names")
        label = labels.get(int(number), str(int(number)))
        box = make_box(place, label, fields[1:5], "centre and size")
        if max(box.corners) > LARGEST_FRACTION:
            raise place.error("YOLO coordinates are fractions of the image, but these exceed 1")
        entry.boxes.append(box)
    return entry


def read_class_names(
    homes: set[Path], files: list[Path], given: Path, encoding: str | None
) -> dict[Path, dict[int, str]]:
    """The classes by number for each folder of labels, from one of `files`.

    That is `given` if it lists them, or else the first in or above the folder, or else the first.
    """
    names_in = cache(lambda file: _names_in(file, encoding))
    if given.is_file() and (names := names_in(given)):
        return dict.fromkeys(homes, names)
    files = [file for file in files if folded(file.name).endswith((*_NAME_LISTS, *_NAME_SUFFIXES))]
    chosen: dict[Path, dict[int, str]] = {}
    for home in homes:
        above = [file for file in files if home.resolve().is_relative_to(file.parent.resolve())]
        lists = ((file, names) for file in above + files if (names := names_in(file)))
        first, chosen[home] = next(lists, (given, {}))
        for file in files:
            if file.parent == first.parent and names_in(file) not in ({}, chosen[home]):
                problem = f"{first}: these class names are used, but {file.name} lists others"
                warnings.warn(problem, DataWarning, stacklevel=5)
    return chosen


def _names_in(path: Path, encoding: str | None) -> dict[int, str]:
    name = folded(path.name)
    if name.endswith(".names") or name in _NAME_LISTS:
        return dict(enumerate(filter(None, map(str.strip, read_lines(path, encoding)))))
    return _yaml_names(path, encoding) if name.endswith((".yaml", ".yml")) else {}


def _yaml_names(path: Path, encoding: str | None) -> dict[int, str]:
    """The `names` of a data.yaml: a list or a mapping, on one line or on many."""
    lines = [re.sub(r"(^|\s)#[^'\"]*$", "", line) for line in read_lines(path, encoding)]
    found = re.search(r"^names *:(.*(?:\n(?:[-\s\]}].*)?$)*)", "\n".join(lines), re.MULTILINE)
    body = found[1].strip() if found else ""
    if body.startswith(("[", "{")):
        items = re.findall(r"""(?:\d+ *: *)?(?:'(?:[^']|'')*'|"[^"]*"|[^,\s][^,]*)""", body[1:-1])
    else:
        items = [line.strip().removeprefix("- ") for line in body.split("\n") if line.strip()]
    names = {}
    for position, item in enumerate(items):
        numbered = re.match(r"(\d{1,9}) *: *(.*)", item := item.strip())
        number, name = (int(numbered[1]), numbered[2]) if numbered else (position, item)
        if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"":
            name = name[1:-1].replace("''", "'")
        names[number] = name
    return names
