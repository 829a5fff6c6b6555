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

_FEATURE = r"[ \t]([^\s=]+=\S+|[^\s=]+:[\d.]+)"
_UNREAD = [  # what a file is, what to do about it, and the marks that it may start with
    (
        "WebAnno TSV",
        "Export it as CoNLL 2002",
        [r"#FORMAT=WebAnno", r"# (de\.tudarmstadt|webanno)\."],
    ),
    ("brat's standoff", "Write it as JSON Lines of text and spans", [r"T\d+\t\S+ \d+ \d+[\t;]"]),
    ("XML", "Write a word and its label a line", [r"<\?xml ", "<!DOCTYPE "]),
    ("a file of trees", "Write a leaf and its label a line", [r"\(\s*\(?[A-Z]+\s+\([A-Z]"]),
    (
        "JSON, but not JSON Lines",
        "Write one object a line, with tokens and tags or with text and spans",
        [
            r'(\[\s*\{|\{[ \t]*\n)\s*"[^"\n]+"\s*:',  # an array of objects, or an indented object
            r'\[\s*\[\s*\[?"\S',  # arrays of arrays
            r'\[".*",\s*\{"\w+":',  # spaCy's pairs of a text and its entities
        ],
    ),
    (
        "a file of CRFsuite's or SVM-HMM's features",
        "Write a word and its label a line, or give the features to Tagger.fit as dicts",
        [
            r"\S+[ \t]qid:\d",
            r".*[ \t](__BOS__|\w+\[-?\d\]=)",
            rf"(([A-Z$]+|[BI]-\S+)({_FEATURE})+\s*\n){{3}}",
        ],
    ),
]


def detect_layout(sample: Sample, format: str) -> Layout:
    """The layout of a file in `format`, or for "auto" in the first whose mark it has."""
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    if format == "auto":
        _refuse_unread(sample)
    for kind in _LAYOUTS:
        is_requested = format == kind.format
        is_possible = is_requested or format == "auto" or (format, kind) == ("conllu", ConlluPlus)
        if is_possible and (layout := kind.detect(sample, is_requested)):
            return layout
    raise FileFormatError(sample.name, f"this is not in the format {format}")


def _refuse_unread(sample: Sample) -> None:
    start = "\n".join(line[:1000] for line in sample.lines[:20]).lstrip() + "\n"
    for kind, remedy, marks in _UNREAD:
        if any(re.match(mark, start) for mark in marks):
            problem = f"this is {kind}, which is not read. {remedy}; or if it is not, give --format"
            raise FileFormatError(sample.name, problem)
