"""Reads token files, and writes them back with labels. Each format has a `Layout` of its own."""

from structlearn.io.tokens.file import TokenFile, read_tagged
from structlearn.io.tokens.formats import FORMATS
from structlearn.io.tokens.layout import Sentence

__all__ = ["FORMATS", "Sentence", "TokenFile", "read_tagged"]
