"""COCO: one JSON file, with a corner and a size in pixels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from structlearn.io.boxes.records import (
    Entry,
    Place,
    check_marks,
    check_upright,
    is_set,
    keyword,
    make_box,
    stated_size,
)

_Record = dict[str, Any]
_USED = {
    *("images", "annotations", "categories", "id", "name", "filename", "width", "height"),
    *("imageid", "categoryid", "bbox", "iscrowd", "attributes", "rotation"),
}


def read_coco(path: Path, text: str) -> list[Entry]:
    """The entries in the text of a COCO file."""
    content = _parse(path, text)
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        raise Place(path).error('this JSON is not COCO, which has "images" and "annotations"')
    labels = {
        key: str(_require(place, category, "name"))
        for key, (place, category) in _by_id(path, content, "categories").items()
    }
    entries = {}
    for key, (place, image) in _by_id(path, content, "images").items():
        size = stated_size(place, image.get("height"), image.get("width"))
        entries[key] = Entry((str(_require(place, image, "file_name")),), place, size=size)

    numbers: list[tuple[Place, object]] = []
    for place, annotation in _records(path, content, "annotations"):
        image_key = _key(_require(place, annotation, "image_id"))
        label = _key(_require(place, annotation, "category_id") if labels else "")
        values = _require(place, annotation, "bbox")
        if image_key not in entries:
            raise place.error(f'no image has the id {image_key!r:.40} of its "image_id"')
        if labels and label not in labels:
            raise place.error(f'no category has the id {label!r:.40} of its "category_id"')
        if not isinstance(values, list) or len(values) != 4:
            raise place.error(f'"bbox" must be [x, y, width, height], found {values!r:.60}')
        if isinstance(attributes := annotation.get("attributes"), dict):  # CVAT's addition
            check_upright(place, attributes.get("rotation"))
        numbers += [(place, value) for value in values if isinstance(value, str)]
        label = labels[label] if labels else _key(annotation.get("categoryid", ""))
        crowd = is_set(annotation.get("iscrowd"))
        entries[image_key].boxes.append(make_box(place, label, values, "corner and size", crowd))
    check_marks(numbers)
    return list(entries.values())


def _parse(path: Path, text: str) -> Any:
    keywords: dict[str, str] = {}

    def keep_used(pairs: list[tuple[str, Any]]) -> _Record:  # outlines would fill the memory
        record: _Record = {}
        for key, value in pairs:
            name = keywords.get(key) or keywords.setdefault(key, keyword(key))
            # With `!=`, a NaN would differ from itself.
            if name in _USED and record.setdefault(name, value) not in (value,):
                raise ValueError(f"an object has the key {key!r} twice")
        return record

    try:
        return json.loads(text, object_pairs_hook=keep_used)
    except json.JSONDecodeError as error:
        problem = f"this is not valid JSON: {error.msg} (column {error.colno})"
        raise Place(path, error.lineno).error(problem) from None
    except RecursionError:
        raise Place(path).error("the JSON is nested too deeply") from None
    except ValueError as error:
        raise Place(path).error(f"this is not valid JSON: {error!s:.80}") from None


def _records(path: Path, content: _Record, name: str) -> Iterator[tuple[Place, _Record]]:
    records = content.get(name) or []
    if not isinstance(records, list):
        raise Place(path).error(f'"{name}" must be a list')
    for index, record in enumerate(records):
        place = Place(path, part=f"{name}[{index}]")
        if not isinstance(record, dict):
            raise place.error(f"expected an object, found {record!r:.40}")
        yield place, record


def _by_id(path: Path, content: _Record, name: str) -> dict[str, tuple[Place, _Record]]:
    found: dict[str, tuple[Place, _Record]] = {}
    for place, record in _records(path, content, name):
        key = _key(_require(place, record, "id"))
        first_place, first = found.setdefault(key, (place, record))
        if first != record:
            raise place.error(f"its id, {key:.40}, is also that of {first_place.part}")
    return found


def _require(place: Place, record: _Record, name: str) -> Any:
    value = record.get(name.replace("_", ""))
    if value is None or value == "":
        raise place.error(f'it has no "{name}"')
    return value


def _key(value: object) -> str:
    """An id as text, so that 7, 7.0 and "7" are one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
