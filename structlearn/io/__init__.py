"""Readers for token files and box annotations."""

from structlearn.io.boxes import read_boxes
from structlearn.io.tokens import read_tagged

__all__ = ["read_boxes", "read_tagged"]
