"""Works out from its first lines how a token file is laid out."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from structlearn.errors import InputError

FORMATS = ("auto", "conllu", "columns", "text")
CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_ID = re.compile(r"[0-9]{1,9}([-.][0-9]{1,9})?")
DOCUMENT_START = "-DOCSTART-"
SEPARATOR_NOTE = re.compile("sep=[;,|\t]")  # a first line for spreadsheets

_WORD_HEADER = re.compile("(word|token|form|text)s?")
_LABEL_HEADER = re.compile(r"(\w+[_ ])?(label|tag)s?|[ux]?pos|ner|entity|chunk")
_SENTENCE_HEADER = re.compile("sent(ence)?[_ ]?(id|#|no|number)?")
_ROWS_ABOVE_A_HEADER = 5
_SETTING = re.compile(r"# ?[\w.]+( id)? = ")
_SPACES = re.compile("[ \t]+")


@dataclass(frozen=True)
class Layout:
    """How to split a token file's lines. Columns count from 0 here."""

    format: str  # "conllu", "columns" or "text"
    separator: str = " "  # " " stands for any run of spaces and tabs
    width: int = 1
    word_column: int = 0
    names: tuple[str, ...] = ()  # of the columns, in lower case, where they have any
    header_line: int = 0  # counting from 1. The lines above it are titles

    def split(self, line: str) -> list[str]:
        """The fields of a line, without spaces around them or empty ones beyond the width."""
        if self._is_separator_twice(line):
            return [self.separator] * 2
        if self.separator == " ":
            return _SPACES.split(line.strip(" \t"))
        fields = line.split("\t") if self.separator == "\t" else _split_quoted(line, self.separator)
        if " " in line:
            fields = [field.strip(" ") for field in fields]
        while len(fields) > self.width and not fields[-1]:
            fields.pop()
        return fields

    def _is_separator_twice(self, line: str) -> bool:
        """Whether a line is ",,,": the word "," with the label ",", typed without quotes."""
        return line == 3 * self.separator and self.width == 2 and self.separator in ";,|"

    def is_blank(self, line: str) -> bool:
        """Whether a line holds only separators and white space."""
        if self._is_separator_twice(line):
            return False
        rest = line.replace(self.separator, "").strip()
        return not rest or (self.separator in ";,|" and rest == '""' * self.width)

    def is_comment(self, line: str) -> bool:
        """Whether a line is a comment. It is a word, such as a hashtag, if it can be one."""
        if not line.lstrip(' "').startswith("#"):
            return False
        if self.word_column > 0 or _SETTING.match(line):
            return True
        if self.width == 1:
            return _looks_like_a_comment(line)
        fields = self.split(line)
        return len(fields) != self.width or (not fields[-1] and " " in line.strip())

    def is_header(self, fields: Sequence[str]) -> bool:
        """Whether these fields are the names of the columns."""
        return tuple(field.lower() for field in fields) == self.names

    @property
    def label_column(self) -> int:
        """Where the labels are unless the user says: UPOS, the last so titled, or the last."""
        if self.format == "conllu":
            return CONLLU_COLUMNS.index("upos")
        named = [index for index, name in enumerate(self.names) if _LABEL_HEADER.fullmatch(name)]
        return named[-1] if named else self.width - 1

    @property
    def sentence_column(self) -> int | None:
        """The column, if any, in which a new value starts a new sentence."""
        named = (i for i, name in enumerate(self.names) if _SENTENCE_HEADER.fullmatch(name))
        return next(named, None)

    def name_of(self, column: int) -> str:
        """What `column` finds this column by."""
        return self.names[column] if self.names else str(column + 1)

    def title(self, column: int) -> str:
        """What messages call a column."""
        return f"column {column + 1}" + (f" ({self.names[column].upper()})" if self.names else "")

    def column(self, name: str | int) -> int:
        """The column with this name, or with this number counting from 1."""
        text = str(name).strip().lower()
        if text in self.names:
            return self.names.index(text)
        if text.isdecimal() and 1 <= int(text) <= self.width:
            return int(text) - 1
        known = "".join(f", {name}" for name in self.names)
        raise InputError(f"there is no column {name!r}: the columns are 1 to {self.width}{known}")


def _split_quoted(line: str, separator: str) -> list[str]:
    try:
        fields = next(csv.reader([line], delimiter=separator, strict=True))
    except csv.Error:  # a quotation mark that is a word
        return line.split(separator)
    # The separator as a word, typed without quotation marks.
    return [separator, *fields[2:]] if fields[:2] == ["", ""] else fields


def detect_layout(
    name: str, lines: Sequence[str], format: str, labels: Collection[str] | None
) -> Layout:
    """The layout of the file `name` that starts with `lines`.

    A file can be plain text only if `labels`, those of the model that will tag it, are given.
    """
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    header = _find_header(lines) if format in ("auto", "columns") else None
    if header is not None:
        return header
    lines = [s for s in lines if not (s.startswith(DOCUMENT_START) or SEPARATOR_NOTE.fullmatch(s))]
    filled = [line for line in lines if line.strip()]
    data = [line for line in filled if not _looks_like_a_comment(line)] or filled
    layout = Layout("columns", _detect_separator(data))
    rows = [layout.split(line) for line in data if not layout.is_blank(line)]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 1

    numbered = sum(bool(CONLLU_ID.fullmatch(row[0])) for row in rows) > len(rows) / 2
    named = name.lower().removesuffix(".gz").endswith(".conllu")
    looks_it = numbered and width == 10 and (layout.separator == "\t" or "_" in rows[0])
    if format == "conllu" or (format == "auto" and (named or looks_it)):
        return Layout("conllu", layout.separator if width == 10 else "\t", 10, 1, CONLLU_COLUMNS)
    may_be_text = format == "auto" and labels is not None and layout.separator != "\t"
    if format == "text" or (may_be_text and _is_text(lines, rows, width, labels or ())):
        return Layout("text")

    if width == 1:  # then a word may hold spaces
        return Layout("columns", "\t")
    has_index = numbered and width > (2 if labels is None else 1) and _counts_up(rows)
    return Layout("columns", layout.separator, width, int(has_index))


def _looks_like_a_comment(line: str) -> bool:
    return line.lstrip(' "').startswith("# ") or bool(_SETTING.match(line))


def _find_header(lines: Sequence[str]) -> Layout | None:
    """The layout that a row of column names near the top gives, if there is one."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    for place, (number, line) in enumerate(filled[: _ROWS_ABOVE_A_HEADER + 1]):
        layout = Layout("columns", next((s for s in "\t;,|" if s in line.strip()), " "))
        names = tuple(field.lower() for field in layout.split(line))
        words = [index for index, name in enumerate(names) if _WORD_HEADER.fullmatch(name)]
        if not (words and any(map(_LABEL_HEADER.fullmatch, names))) or _looks_like_a_comment(line):
            continue
        layout = replace(
            layout, width=len(names), word_column=words[0], names=names, header_line=number
        )
        below = [layout.split(s) for _, s in filled[place + 1 :] if not layout.is_blank(s)]
        is_table = (
            layout.separator != " " or sum(len(row) == len(names) for row in below) > len(below) / 2
        )
        if is_table and names != CONLLU_COLUMNS:  # a sentence may hold "word" and "label" too
            return layout
    return None


def _detect_separator(lines: Sequence[str]) -> str:
    def share(separator: str) -> float:
        return sum(separator in line.strip(" \t") for line in lines) / max(len(lines), 1)

    if share("\t") > 0.5:  # with a few lines typed with spaces, unless some word holds one
        tabbed = [line for line in lines if "\t" in line]
        spaced = [line for line in lines if " " in line.strip()]
        return " " if spaced and set(spaced).isdisjoint(tabbed) else "\t"
    for separator in ";,|":
        # Prose has commas too, but with a space after them.
        if share(separator) > 0.9 and share(" ") < max(0.5, share(separator + " ")) + 1e-9:
            return separator
    return " "


def _counts_up(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first column numbers the tokens of each sentence."""
    numbers = [int(row[0]) for row in rows if row[0].isdecimal() and len(row[0]) < 10]
    steps = [after == before + 1 for before, after in pairwise(numbers)]
    restarts = [after <= 1 for after in numbers[1:]]
    return any(steps) and sum(map(max, steps, restarts)) > 0.9 * len(steps)


def _is_text(
    lines: Sequence[str], rows: Sequence[Sequence[str]], width: int, labels: Collection[str]
) -> bool:
    """Whether the lines are sentences, rather than tokens with their columns."""
    regular = [row for row in rows if len(row) == width]
    if len(regular) <= 0.9 * len(rows):
        return True
    if width == 1:
        return False
    for column in range(1, width):
        cells = [row[column] for row in regular]
        # Some labels, such as ".", are words as well.
        known = [cell in labels and cell != cell.swapcase() for cell in cells]
        if sum(known) > len(cells) / 2 or cells.count("_") > max(len(cells) / 2, 1):
            return False
    blocks = [
        len(list(block)) for filled, block in groupby(lines, lambda s: bool(s.strip())) if filled
    ]
    return not (len(rows) >= 10 and 1 < len(blocks) < len(rows) / 2)
