"""Pascal VOC: an XML file for each image, with corners in pixels."""

from pathlib import Path

from structlearn.io.boxes.markup import Element
from structlearn.io.boxes.records import (
    Entry,
    Place,
    check_marks,
    check_upright,
    make_box,
    stated_size,
)
from structlearn.io.images import SUFFIXES

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Element, name: str) -> Entry:
    """The entry in an <annotation>. `name` is its file's path among the others, without ".xml"."""
    place = Place(root.place.path)
    entry = Entry(_image_names(root, name), place)
    for size in root.all("size"):
        entry.size = stated_size(place, size.get("height"), size.get("width"))
    numbers = []
    for thing in root.all("object"):
        if not thing.all("bndbox"):  # the boxes of its <part>s lie a level deeper
            raise thing.place.error("<object> has no <bndbox>")
        for attribute in (each for group in thing.all("attributes") for each in group.children):
            if attribute.get("name") == "rotation":  # CVAT's addition
                check_upright(attribute.place, attribute.get("value"))
        for box in thing.all("bndbox"):
            numbers.append((thing, box.place, [box.require(corner) for corner in _CORNERS]))
    check_marks((where, value) for _, where, values in numbers for value in values)
    for thing, where, values in numbers:
        entry.boxes.append(make_box(where, thing.require("name"), values, "corners"))
    return entry


def _image_names(root: Element, name: str) -> tuple[str, ...]:
    """The file's own name comes first, since renaming leaves <filename> and <path> stale."""
    stated = [text for text in (root.get("filename"), root.get("path")) if text]
    suffixes = [Path(text).suffix for text in stated if Path(text).suffix.lower() in SUFFIXES]
    return tuple(dict.fromkeys([name + "".join(suffixes[:1]), name, *stated]))
