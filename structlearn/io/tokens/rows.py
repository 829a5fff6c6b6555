"""A table with a sentence a row, whose cells hold lists or words between spaces."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Self

from structlearn.io.text import MAX_LINE_LENGTH
from structlearn.io.tokens.cells import (
    CSV_SEPARATORS,
    QUOTED,
    SEPARATOR_NOTE,
    Dialect,
    dialect_of,
)
from structlearn.io.tokens.columns import ROWS_ABOVE_A_HEADER
from structlearn.io.tokens.layout import Lines, Sample, Sentence, labels_named, most, word_named
from structlearn.io.tokens.records import LIST_START, Records, as_list, as_values
from structlearn.io.tokens.table import looks_like_a_comment

_ROWS_TO_DETECT_FROM = 50


class SentenceRows(Records):
    """Marked by a column of words that holds lists, or several words a cell."""

    format = "sentence-rows"

    def __init__(self, sample: Sample, dialect: Dialect, names: Sequence[str], width: int) -> None:
        super().__init__(sample, names, width)
        self.dialect, self.separator = dialect, dialect.separator
        self.header_line = 0

    @classmethod
    def detect(cls, sample: Sample, certain: bool) -> Self | None:
        filled = (row for row in _rows(enumerate(sample.lines, 1)) if row[1].strip())
        first = [row for row in islice(filled, _ROWS_TO_DETECT_FROM) if not _is_remark(row[1])]
        for separator in ("\t", *CSV_SEPARATORS):
            dialect = dialect_of(separator, [line for _, line in first])
            rows = [(number, _split(line, dialect)) for number, line in first]
            layout = cls._under_header(sample, dialect, rows)
            below = [row for number, row in rows if number > layout.header_line and any(row)]
            table = [row for row in below if len(row) >= layout.width]
            if len(table) > len(below) / 2 and layout._find_lists(table, certain):
                return layout
        return None

    @classmethod
    def _under_header(
        cls, sample: Sample, dialect: Dialect, rows: Sequence[tuple[int, list[str]]]
    ) -> Self:
        for number, row in rows[: ROWS_ABOVE_A_HEADER + 1]:
            names = [name.lower() for name in _trimmed(row, 1)]
            if word_named(names) is not None or sample.is_named_by(names):
                layout = cls(sample, dialect, names, len(names))
                layout.header_line = number
                return layout
        widths = sorted(len(_trimmed(row, 1)) for _, row in rows)
        return cls(sample, dialect, (), widths[len(widths) // 2] if widths else 1)

    def _find_lists(self, table: Sequence[list[str]], certain: bool) -> bool:
        """Whether the rows are sentences. If so, the columns without lists are passed over."""
        columns = range(self.width)
        sizes = [[len(as_list(row[c]) or ()) for row in table] for c in columns]
        printed = [c for c in columns if most(_is_printed_list(row[c]) for row in table)]
        twins = [c for c in columns if max(sizes[c]) > 2 and sizes.count(sizes[c]) > 1]
        spaced = [c for c in columns if c in twins or most(size > 1 for size in sizes[c])]
        lists = sorted({*printed, *spaced})
        if word_named(self.names) is None:
            self.word_column = next(iter(lists), 0)
        words = sizes[self.word_column]
        alike = [
            c for c in lists if c != self.word_column and most(map(int.__eq__, words, sizes[c]))
        ]
        named = labels_named(self.names)
        self.label_column = ([c for c in named if c in alike] or named or alike or columns)[-1]
        is_table = self.width > 1 and bool(self.names or self.separator == "\t")
        if self.word_column in printed and (self.names or alike):
            return True
        if certain or self.word_column not in spaced:
            return certain and (self.width > 1 or self.separator == CSV_SEPARATORS[-1])
        # A word may hold a space or two, and prose has commas.
        is_long = most(size > 2 for size in words) and bool(self.names or self._has_ids(table))
        is_paired = bool(alike) and (bool(self.names) or max(words) > 2)
        return (is_table and (is_long or is_paired)) or (is_paired and self._has_tags(table))

    def _has_ids(self, table: Sequence[list[str]]) -> bool:
        return (
            self.width == 2
            and self.word_column == 1
            and most(row[0][-1:].isdecimal() for row in table)
        )

    def _has_tags(self, table: Sequence[list[str]]) -> bool:
        return most(row[self.label_column].isupper() for row in table)

    def sentences(self, lines: Lines) -> Iterator[Sentence]:
        for number, line in _rows(lines):
            sentence, row = (
                Sentence(number, [line]),
                _trimmed(_split(line, self.dialect), self.width),
            )
            is_remark = _is_remark(line) and (len(row) != self.width or not row[-1])
            if number > self.header_line and any(row) and not (is_remark or self._is_header(row)):
                if len(row) != self.width:
                    problem = f"expected {self.width} columns separated by {self.separator!r}"
                    raise self.error(f"{problem}, found {len(row)}", number)
                sentence.record = row
                sentence.rows = [[word] for word in self.items(sentence, self.word_column)]
            yield sentence

    def _is_header(self, row: Sequence[str]) -> bool:
        return tuple(cell.lower() for cell in row) == self.names

    def value(self, sentence: Sentence, column: int) -> Any:
        return sentence.record[column]

    def render(self, sentence: Sentence, labels: Sequence[str], column: int | str) -> str:
        if sentence.record is None:
            row = _trimmed(_split(sentence.lines[0], self.dialect), self.width)
            is_widened = isinstance(column, str) and self._is_header(row)
            return (
                self.dialect.join([*row, str(column)]) if is_widened else sentence.lines[0]
            ) + "\n"
        row, place = list(sentence.record), column if isinstance(column, int) else self.width
        lists = [cell for cell in [*row[place : place + 1], *row] if _is_printed_list(cell)]
        if not lists:
            self.check_labels(labels, " ", sentence.first_line)
            cell = " ".join(labels)
        elif lists[0].startswith('["') and "'" not in lists[0]:
            cell = json.dumps(as_values(list(labels)), ensure_ascii=False)
        else:
            cell = repr(as_values(list(labels)))
        row[place : place + 1] = [cell]
        quoting = self.dialect._replace(quoted=True) if "\n" in "".join(row) else self.dialect
        return quoting.join(row) + "\n"


def _rows(lines: Lines) -> Iterator[tuple[int, str]]:
    """The lines, joined where a quoted list goes on to the next, as NumPy's do."""
    numbered = iter(lines)
    for number, line in numbered:
        is_open = '"[' in line and line.count('"') % 2 == 1 and not line.rstrip().endswith("]")
        parts, length = [line], len(line)
        while is_open and length < MAX_LINE_LENGTH and (more := next(numbered, None)):
            parts.append(more[1])
            is_open, length = more[1].count('"') % 2 == 0, length + len(more[1]) + 1
        yield number, "\n".join(parts)


def _split(line: str, dialect: Dialect) -> list[str]:
    """The cells. Between tabs, one is quoted only if it had to be, since `"` may be a word."""
    cells = [cell.strip(" ") for cell in dialect.split(line)]
    if dialect.quoted or '"' not in line:
        return cells
    return [
        s[1:-1].replace('""', '"') if QUOTED.fullmatch(s) and ('""' in s or s[1] == "[") else s
        for s in cells
    ]


def _trimmed(row: list[str], width: int) -> list[str]:
    while len(row) > width and not row[-1]:
        row.pop()
    return row


def _is_remark(line: str) -> bool:
    return looks_like_a_comment(line) or bool(SEPARATOR_NOTE.fullmatch(line))


def _is_printed_list(cell: str) -> bool:
    return bool(LIST_START.match(cell)) and cell.endswith("]")
