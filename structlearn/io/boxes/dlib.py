"""dlib's imglab: one XML file, with a corner and a size in pixels."""

from structlearn.io.boxes.markup import Element
from structlearn.io.boxes.records import Entry, check_marks, make_box, role_of, stated_size

_NUMBERS = ("left", "top", "width", "height")


def read_dlib(root: Element) -> list[Entry]:
    """The entries in a <dataset>."""
    entries, numbers = [], []
    for image in (image for images in root.all("images") for image in images.all("image")):
        size = stated_size(image.place, image.get("height"), image.get("width"))
        entry = Entry("dlib", (image.require("file"),), image.place, size=size)
        for box in image.all("box"):
            values = [box.require(name) for name in _NUMBERS]
            numbers += [(box.place, value) for value in values if "," in value]
            label, role = box.get("label"), role_of(None, box.get("difficult"), box.get("ignore"))
            entry.boxes.append(make_box(box.place, label or "", values, "corner and size", role))
        entries.append(entry)
    check_marks(numbers)
    return entries
