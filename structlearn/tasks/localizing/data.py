"""Checks the images and boxes that the localiser is given."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from structlearn.errors import FileFormatError, InputError, InputTypeError, StructlearnError
from structlearn.io.boxes import TrueBoxes
from structlearn.io.images import ImageLike, image_size, read_image
from structlearn.iou import BOX_RULE, as_boxes, is_malformed
from structlearn.tasks.localizing.model import Truth


def as_list(name: str, values: Any) -> list[Any]:
    """`values`, which has an item for each image."""
    if isinstance(values, str | os.PathLike) or not isinstance(values, Iterable):
        kind = type(values).__name__
        raise InputTypeError(f"{name} must be a list with an item for each image, got a {kind}")
    if name == "images" and len(shape := getattr(values, "shape", ())) == 3:
        problem = f"images of shape {tuple(shape)} may be one image or several; pass a list"
        raise InputError(problem)
    return list(values)


def each_image(images: Iterable[ImageLike]) -> Iterator[Image.Image]:
    """The images, read one at a time."""
    for index, image in enumerate(images):
        with _naming(index):
            yield read_image(image)


def relative_boxes(images: list[ImageLike], boxes: Any) -> tuple[list[Truth], Tensor]:
    """Each image's boxes, clipped and as fractions, and its width / height, (n,)."""
    boxes = as_list("boxes", boxes)
    if len(images) != len(boxes):
        raise InputError(f"there are {len(images)} images, but boxes has {len(boxes)} items")
    if not images:
        raise InputError("images is empty")
    relative, aspects = [], []
    for index, (image, own) in enumerate(zip(images, boxes, strict=True)):
        with _naming(index):
            height, width = image_size(image)
        targets = _relative(own, f"boxes[{index}]", width, height)
        ignored = targets[:0]
        if isinstance(own, TrueBoxes) and own.ignored.size:
            ignored = _relative(own.ignored, f"boxes[{index}].ignored", width, height)
        relative.append(Truth(targets, ignored))
        aspects.append(width / height)
    return relative, torch.tensor(aspects)


def _relative(boxes: Any, name: str, width: int, height: int) -> Tensor:
    if isinstance(boxes, list | tuple):  # perhaps of arrays or tensors
        boxes = [box.tolist() if hasattr(box, "tolist") else box for box in boxes]
    elif hasattr(boxes, "tolist"):
        boxes = boxes.tolist()
    if boxes == []:
        raise InputError(f"{name} is empty; leave out images that do not show the object")
    corners = as_boxes(boxes, name).float()
    if corners.dim() > 2:
        raise InputError(f"{name} must have shape (4,) or (k, 4), got {tuple(corners.shape)}")
    corners = corners.view(-1, 4)
    relative = (corners / torch.tensor([width, height] * 2)).clamp(0, 1)
    for wrong, problem in (
        (is_malformed(corners), f"but {BOX_RULE}"),
        (is_malformed(relative), f"which is outside its image, {width} wide and {height} high"),
        ((corners[:, 2:] - corners[:, :2] < 1).all(1), "but boxes are in pixels, not fractions"),
    ):
        if wrong.any():
            raise InputError(f"{name} holds {corners[wrong][0].tolist()}, {problem}")
    distinct: Tensor = relative.unique(dim=0)
    return distinct


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except StructlearnError as error:
        if isinstance(error, FileFormatError):
            raise
        raise type(error)(f"images[{index}]: {error}") from None
