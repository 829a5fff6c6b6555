"""YOLO: a text file for each image, with a class number, a centre and a size in fractions."""

import re
from pathlib import Path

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
_OTHER_TEXTS = re.compile(
    r"(readme|licen[cs]e|notes|requirements).*|(train|val|valid|test)(val)?\.txt"
)


def is_label_file(path: Path) -> bool:
    """Whether a file's name allows that it holds an image's boxes."""
    name = folded(path.name)
    return name.endswith(".txt") and name not in _NAME_LISTS and not _OTHER_TEXTS.fullmatch(name)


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


def read_class_names(files: list[Path], encoding: str | None) -> dict[int, str]:
    """The classes by number, from the first of `files` that lists them."""
    for path in files:
        name = folded(path.name)
        if name.endswith(".names") or name in _NAME_LISTS:
            lines = [line.strip() for line in read_lines(path, encoding)]
            return dict(enumerate(filter(None, lines)))
        if name.endswith((".yaml", ".yml")) and (names := _yaml_names(path, encoding)):
            return names
    return {}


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
