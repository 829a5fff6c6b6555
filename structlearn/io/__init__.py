"""Readers for token files, box annotations and images."""

from structlearn.io.boxes import Objects, TrueBoxes, read_boxes, read_objects
from structlearn.io.images import read_image
from structlearn.io.tokenizer import Token, Tokenizer
from structlearn.io.tokens import read_tagged

__all__ = [
    "Objects",
    "Token",
    "Tokenizer",
    "TrueBoxes",
    "read_boxes",
    "read_image",
    "read_objects",
    "read_tagged",
]
