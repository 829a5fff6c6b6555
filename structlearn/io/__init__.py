"""Readers for token files and box annotations."""

from structlearn.io.tokens import read_tagged

__all__ = ["read_tagged"]
