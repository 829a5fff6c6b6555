"""Chooses a file's format by its mark, and refuses known formats that are not read."""

import re

from structlearn.errors import FileFormatError, InputError
from structlearn.io.tokens.columns import Columns
from structlearn.io.tokens.conllu import Conllu, ConlluPlus
from structlearn.io.tokens.json_lines import JsonTokens
from structlearn.io.tokens.layout import Layout, Sample
from structlearn.io.tokens.rows import SentenceRows
from structlearn.io.tokens.spans import JsonSpans
from structlearn.io.tokens.text import Text, WordTag

# The surest marks come first.
_LAYOUTS = (ConlluPlus, JsonTokens, JsonSpans, Conllu, SentenceRows, WordTag, Text, Columns)
FORMATS = ("auto", *(layout.format for layout in _LAYOUTS))

_AS_COLUMNS = "a word and its label a line"
_FEATURE = r"[ \t][^\s=]+=\S+"
_UNREAD = {  # a mark at the start of a file: what it is, and what to do
    r"#FORMAT=WebAnno|# de\.tudarmstadt|# webanno": ("WebAnno TSV", "Export it as CoNLL 2002"),
    r"T\d+\t\S+ \d+ \d+[\t;]": (
        "a brat annotation file",
        "Write it as JSON Lines of text and spans",
    ),
    r"<\?xml |<!DOCTYPE ": ("XML", f"Write it as {_AS_COLUMNS}"),
    r"\(\s*\(?[A-Z]+\s+\([A-Z]": ("bracketed trees", f"Write the leaves as {_AS_COLUMNS}"),
    r"""(\[\s*\{|\{[ \t]*\n)\s*"[^"\n]+"\s*:|\[\s*\[\s*\[?"\S|\["[^\n]*"\s*,\s*\{"\w+":""": (
        "JSON, but not JSON Lines",
        "Write one object a line, with tokens and tags or with text and spans",
    ),
    rf"\S+[ \t](qid:\d|[^\n]*(?<=[ \t])(__BOS__|\w+\[-?\d\]=))|(\S+({_FEATURE}){{3,}}\s*\n){{3}}": (
        "a file of CRFsuite's or SVM-HMM's features",
        f"Write it as {_AS_COLUMNS}, or give the features to Tagger.fit as dicts",
    ),
}


def detect_layout(sample: Sample, format: str) -> Layout:
    """The layout of a file in `format`, or for "auto" in the first whose mark it has."""
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    if format == "auto":
        _refuse_unread(sample)
    for kind in _LAYOUTS:
        is_asked = format == kind.format
        is_possible = is_asked or format == "auto" or (format, kind) == ("conllu", ConlluPlus)
        if is_possible and (layout := kind.detect(sample, is_asked)):
            return layout
    raise FileFormatError(sample.name, f"this is not in the format {format}")


def _refuse_unread(sample: Sample) -> None:
    start = "\n".join(line[:1000] for line in sample.lines[:20]).lstrip() + "\n"
    for mark, (kind, remedy) in _UNREAD.items():
        if re.match(mark, start):
            problem = f"this is {kind}, which is not read. {remedy}. If it is not, give --format"
            raise FileFormatError(sample.name, problem)
