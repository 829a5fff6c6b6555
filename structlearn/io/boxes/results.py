"""Writes detections in COCO's results format."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from structlearn.io.boxes.coco import by_id
from structlearn.io.boxes.objects import as_object, parse_json, require
from structlearn.io.boxes.records import (
    MAX_ANNOTATION_LENGTH,
    Place,
    composed,
    image_id,
    same_ending,
)
from structlearn.io.output import atomic_write
from structlearn.io.text import PathLike, read_text


class CocoResults:
    """Gathers the boxes of `images`, whose labels are among `classes`.

    Their ids are those in the COCO file `annotations`. Without one, both are counted from 1.
    """

    def __init__(
        self, images: Sequence[str], classes: Sequence[Any], annotations: PathLike | None
    ) -> None:
        self._results: list[dict[str, Any]] = []
        self._images: dict[str, Any] = {name: id for id, name in enumerate(images, 1)}
        self._classes: dict[Any, Any] = {name: id for id, name in enumerate(classes, 1)}
        if annotations is not None:
            self._read_ids(Place(Path(annotations)))

    def add(
        self, image: str, boxes: list[list[float]], labels: Sequence[Any], scores: list[float]
    ) -> None:
        """Add one image's boxes, which are x1, y1, x2, y2."""
        for (x1, y1, x2, y2), label, score in zip(boxes, labels, scores, strict=True):
            ids = {"image_id": self._images[image], "category_id": self._classes[label]}
            box = {"bbox": [x1, y1, round(x2 - x1, 6), round(y2 - y1, 6)], "score": score}
            self._results.append(ids | box | {"file_name": image, "category_name": label})

    def save(self, path: PathLike) -> None:
        """Write the file atomically."""
        with atomic_write(path) as file:
            file.write(json.dumps(self._results).encode())

    def _read_ids(self, file: Place) -> None:
        text = read_text(file.path, max_length=MAX_ANNOTATION_LENGTH)
        content = as_object(file, parse_json(file.path, text))
        images, classes = defaultdict(list), defaultdict(list)
        for place, image in by_id(file.path, content, "images").values():
            parts = image_id(str(require(place, image, "file_name")))
            images[parts[-1]].append((parts, image["id"]))
        for place, category in by_id(file.path, content, "categories").values():
            classes[composed(str(require(place, category, "name")).strip())].append(category["id"])
        for name in self._images:
            own = image_id(os.path.abspath(name))
            alike = images[own[-1]]
            ids = [id for parts, id in alike if len(alike) == 1 or same_ending(parts, own)]
            self._images[name] = _only(file, ids, f"image {name}")
        for name in self._classes:
            self._classes[name] = _only(file, classes[str(name)], f"category {name!r}")


def _only(file: Place, ids: list[Any], what: str) -> Any:
    if len(ids) != 1:
        raise file.error(f"there is {'more than one' if ids else 'no'} {what}")
    return ids[0]
