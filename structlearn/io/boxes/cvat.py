"""CVAT for images: one XML file, with corners in pixels."""

from structlearn.io.boxes.markup import Element
from structlearn.io.boxes.records import Entry, make_box, parse_number, stated_size

_CORNERS = ("xtl", "ytl", "xbr", "ybr")


def read_cvat(root: Element) -> list[Entry]:
    """The entries in an <annotations>."""
    entries = []
    for image in root.all("image"):
        size = stated_size(image.place, image.get("height"), image.get("width"))
        entry = Entry((image.require("name"),), image.place, size=size, split=image.get("subset"))
        for box in image.all("box"):
            if parse_number(box.place, box.get("rotation") or 0) % 180:
                raise box.place.error("the box is rotated, but only upright boxes can be read")
            corners = [box.require(corner) for corner in _CORNERS]
            entry.boxes.append(make_box(box.place, box.require("label"), corners, "corners"))
        entries.append(entry)
    return entries
