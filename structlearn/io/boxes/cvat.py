"""CVAT for images: one XML file, with corners in pixels."""

import re

from structlearn.io.boxes.markup import Element
from structlearn.io.boxes.records import (
    Box,
    Entry,
    box_around,
    check_upright,
    make_box,
    role_of,
    stated_size,
)

_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_SHAPES = ("box", "polygon", "polyline", "points", "ellipse", "mask", "cuboid", "skeleton")


def read_cvat(root: Element) -> list[Entry]:
    """The entries in an <annotations>."""
    for track in root.all("track"):
        raise track.place.error('this is "CVAT for video"; export it as "CVAT for images"')
    entries = []
    for image in root.all("image"):
        size = stated_size(image.place, image.get("height"), image.get("width"))
        boxes = [_box(shape) for shape in image.children if shape.tag in _SHAPES]
        names, split = (image.require("name"),), image.get("subset")
        entries.append(Entry("CVAT", names, image.place, boxes, size, split=split))
    return entries


def _box(shape: Element) -> Box:
    label = shape.require("label")
    flags = {each.get("name"): each.text for each in shape.all("attribute")}
    role = role_of(flags.get("iscrowd"), flags.get("difficult"))
    if shape.tag == "polygon":
        return box_around(shape.place, label, re.split("[,;]", shape.require("points")), role)
    if shape.tag != "box":
        return Box(label, role="shape without a box")
    check_upright(shape.place, shape.get("rotation"))
    return make_box(shape.place, label, [shape.require(c) for c in _CORNERS], "corners", role)
