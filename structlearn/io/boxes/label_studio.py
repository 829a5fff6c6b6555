"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with shapes in per cent."""

import cmath
import math
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from structlearn.io.boxes.objects import Record, as_object, as_text, coordinates, records, require
from structlearn.io.boxes.records import (
    Box,
    Entry,
    Place,
    box_around,
    is_set,
    make_box,
    parse_number,
    stated_size,
)
from structlearn.io.images import SUFFIXES

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "labels")
_OTHER_LABEL_KEYS = ("keypointlabels", "ellipselabels", "brushlabels")
_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")
_Regions = Iterable[tuple[Place, Record]]


def read_label_studio(path: Path, tasks: list[Any]) -> list[Entry]:
    """The entries in a list of tasks."""
    entries = []
    for place, task in records(Place(path), tasks):
        is_full = "data" in task
        names = _image_names(place, as_object(place, task["data"]) if is_full else task)
        entry = Entry("Label Studio", names, place, relative=True)
        for where, region in _regions(entry, task) if is_full else _short_regions(place, task):
            size = stated_size(where, region.get("originalheight"), region.get("originalwidth"))
            entry.boxes += _boxes(where, region, size)
        entries.append(entry)
    return entries


def _image_names(place: Place, data: Record) -> tuple[str, ...]:
    """The path in the image's address, and that without the prefix that an upload gains."""
    paths = {key: _path_in(value) for key, value in data.items() if isinstance(value, str)}
    images = [path for path in paths.values() if PurePosixPath(path).suffix.lower() in SUFFIXES]
    images = [paths["image"]] if "image" in paths else images
    if len(images) != 1:
        raise place.error(f'the task names {len(images)} images; put its one image under "image"')
    return tuple(dict.fromkeys([images[0], _UPLOAD_PREFIX.sub("", images[0])]))


def _path_in(address: str) -> str:
    path, _, query = address.partition("?")
    return unquote(query[2:] if query.startswith("d=") else path)  # /data/local-files/?d=a.jpg


def _regions(entry: Entry, task: Record) -> _Regions:
    """Those of the annotation marked as the ground truth, or else of the last."""
    name = "completions" if "completions" in task else "annotations"
    if name not in task:
        raise entry.place.error('the task has no "annotations"')
    done = records(entry.place, task[name], name)
    kept = [(place, each) for place, each in done if not is_set(each.get("wascancelled"))]
    kept = [(place, each) for place, each in kept if is_set(each.get("groundtruth"))] or kept
    entry.annotated = bool(kept)
    if len(kept) > 1:
        entry.warnings.append("image with several annotators, of whom the last counts")
    regions: dict[str, tuple[Place, Record]] = {}
    for place, annotation in kept[-1:]:
        for where, result in records(place, annotation.get("result"), "result"):
            if result.get("type") != "relation":  # a region's shape and label may be two results
                _, region = regions.setdefault(str(result.get("id") or where), (where, {}))
                region |= result | as_object(where, require(where, result, "value"))
    return regions.values()


def _short_regions(place: Place, task: Record) -> _Regions:
    """JSON-MIN lists the regions under the names that the project gave its tools."""
    for name, value in task.items():
        if isinstance(value, list) and all(isinstance(region, dict) for region in value):
            yield from records(place, value, name)


def _boxes(place: Place, region: Record, size: tuple[float, float] | None) -> list[Box]:
    """A box, in fractions, for each of a region's labels."""
    key = next((key for key in _LABEL_KEYS + _OTHER_LABEL_KEYS if region.get(key)), "")
    labels = region[key] if key else [""]
    if "points" in region:
        values = [parse_number(place, v) / 100 for v in coordinates(place, region["points"])]
        box = box_around(place, "", values)
    elif "height" in region or "rectanglelabels" in region:
        box = _rectangle(place, region, size)
    elif key or "x" in region:
        box = Box("", role="shape without a box")
    else:  # an answer about the whole image
        return []
    labels = labels if isinstance(labels, list) else [labels]
    return [box._replace(label=as_text(label)) for label in labels]


def _rectangle(place: Place, region: Record, size: tuple[float, float] | None) -> Box:
    names = ("x", "y", "width", "height")
    x, y, width, height = (parse_number(place, require(place, region, n)) / 100 for n in names)
    degrees = parse_number(place, region.get("rotation") or 0)
    if not degrees:
        return make_box(place, "", (x, y, width, height), "corner and size")
    if size is None:
        raise place.error('a rotated box needs "original_width" and "original_height"')
    # It turns clockwise about (x, y), in pixels and not in per cent.
    turn, (rows, columns) = cmath.rect(1, math.radians(degrees)), size
    corners = [turn * complex(a * columns, b * rows) for a in (0, width) for b in (0, height)]
    values = [v for z in corners for v in (x + z.real / columns, y + z.imag / rows)]
    return box_around(place, "", values)
