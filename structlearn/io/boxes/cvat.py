"""CVAT for images: one XML file, with corners in pixels."""

from structlearn.io.boxes.markup import Element
from structlearn.io.boxes.records import Entry, check_upright, make_box, stated_size

_CORNERS = ("xtl", "ytl", "xbr", "ybr")


def read_cvat(root: Element) -> list[Entry]:
    """The entries in an <annotations>."""
    entries = []
    for image in root.all("image"):
        size = stated_size(image.place, image.get("height"), image.get("width"))
        entry = Entry((image.require("name"),), image.place, size=size, split=image.get("subset"))
        for box in image.all("box"):
            check_upright(box.place, box.get("rotation"))
            corners = [box.require(corner) for corner in _CORNERS]
            entry.boxes.append(make_box(box.place, box.require("label"), corners, "corners"))
        entries.append(entry)
    return entries
