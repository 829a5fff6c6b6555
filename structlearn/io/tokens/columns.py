"""Column files, which say little about themselves: finds their separator, header and columns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Self

from structlearn.io.tokens.cells import CSV_SEPARATORS, Dialect, dialect_of, separator_in
from structlearn.io.tokens.layout import PREDICTED, Sample, Sentence, labels_named, most, word_named
from structlearn.io.tokens.table import Table, data_lines, looks_like_a_comment
from structlearn.labels.schemes import detect_scheme

ROWS_ABOVE_A_HEADER = 5

_GROUP_NAME = re.compile(r"(sent(ence)?|doc(ument)?)[-_ .]?(id|idx|index|#|no|nr|num|number)?")
_OTHER_NAMES = {"id", "lemma", PREDICTED}
_RANGE = re.compile("[0-9]+-[0-9]+")
_NUMBER = re.compile("[0-9]{1,18}")

Rows = Sequence[Sequence[str]]


class Columns(Table):
    """A column file. It is what a file is taken for if it has no other format's mark."""

    format = "columns"
    counter: int | None = None  # the column that numbers the words
    has_blank_lines = True

    @classmethod
    def detect(cls, sample: Sample, certain: bool) -> Self:
        layout = cls._under_header(sample) or cls._without_header(sample)
        lines = data_lines(sample.lines[layout.header_line :])
        layout.last_cells = {
            layout.split(line)[-1] for line in lines if not line.lstrip().startswith("#")
        } - {""}
        blocks = [
            [row for row in map(layout.split, block) if len(row) == layout.width]
            for is_blank, block in groupby(lines, layout.is_blank)
            if not is_blank
        ]
        layout.has_blank_lines = len(blocks) > 1
        layout._find_ids(blocks, sample)
        if not (layout.names or layout.starts_with_id) and _has_labels_first(blocks, sample):
            layout.label_column, layout.word_column = 0, 1
        return layout

    @classmethod
    def _under_header(cls, sample: Sample) -> Self | None:
        """The layout that a row of column names near the top gives, if there is one."""
        filled = [(number, line) for number, line in enumerate(sample.lines, 1) if line.strip()]
        for place, (number, line) in enumerate(filled[: ROWS_ABOVE_A_HEADER + 1]):
            separator = separator_in(line)
            names = [s.strip().lower() for s in Dialect(separator, True).split(line)]
            while len(names) > 1 and not names[-1]:
                names.pop()
            if looks_like_a_comment(line) or not _is_header(names, separator, sample):
                continue
            below = [s for _, s in filled[place + 1 :] if not looks_like_a_comment(s)]
            dialect = dialect_of(separator, [line] if '"' in line else below)
            layout = cls(sample, dialect, names, len(names))
            layout.header_line = number
            rows = [row for row in map(layout.split, below) if not layout.is_header(row)]
            if separator == " " and not most(len(row) == len(names) for row in rows):
                continue  # a sentence may hold "word" and "label" too
            if len(names) == 2 and layout.split(line)[-1] in {row[-1] for row in rows}:
                continue  # the word "Text" may have the label NE
            groups = [c for c, name in enumerate(names) if _GROUP_NAME.fullmatch(name)]
            layout.sentence_columns = tuple(c for c in groups if c != layout.word_column)
            return layout
        return None

    @classmethod
    def _without_header(cls, sample: Sample) -> Self:
        lines = list(filter(None, data_lines(sample.lines)))
        layout = cls(sample, dialect_of(_separator(lines), lines), (), 1)
        widths = Counter(len(layout.split(line)) for line in lines if not layout.is_blank(line))
        width = widths.most_common(1)[0][0] if widths else 1
        # In a single column a word may hold spaces.
        return cls(sample, layout.dialect if width > 1 else Dialect("\t"), (), width)

    def _find_ids(self, blocks: Sequence[Rows], sample: Sample) -> None:
        """Pass over the first columns that number words or sentences, and see what they mark."""
        is_named = word_named(self.names) is not None
        needed = 2 if sample.labels is None else 1
        for column in range(self.word_column if is_named else self.width - needed):
            cells = [[row[column] for row in block] for block in blocks]
            if _counts_up([cell for block in cells for cell in block]):
                self.counter = column
            elif not _are_ids(cells):
                break
            elif not self.has_blank_lines and most((a == b for a, b in pairwise(cells[0])), 0.25):
                self.sentence_columns = tuple(sorted({*self.sentence_columns, column}))
            self.starts_with_id = True
            self.word_column = self.word_column if is_named else column + 1

    def is_word(self, fields: list[str], sentence: Sentence, number: int) -> bool:
        is_range = self.counter is not None and _RANGE.fullmatch(fields[self.counter])
        return not (is_range or (self.names and self.is_header(fields)))

    @property
    def has_other_breaks(self) -> bool:
        return super().has_other_breaks or not (self.counter is None or self.has_blank_lines)

    def starts_sentence(self, fields: list[str], sentence: Sentence) -> bool:
        if self.counter is None or self.sentence_columns:
            return super().starts_sentence(fields, sentence)
        return fields[self.counter] == sentence.rows[0][self.counter]


def _is_header(names: Sequence[str], separator: str, sample: Sample) -> bool:
    if len(names) < 2 or sample.is_named_by(names):
        return len(names) > 1
    word = word_named(names)
    if word is None or names[word].startswith("sentence"):
        return False
    others = separator != " " and any(_GROUP_NAME.fullmatch(s) or s in _OTHER_NAMES for s in names)
    return others or bool(labels_named(names))


def _separator(lines: Sequence[str]) -> str:
    def share(separator: str) -> float:
        return sum(separator in line.strip(" \t") for line in lines) / max(len(lines), 1)

    if most("\t" in line.rstrip().lstrip("\t") for line in lines):
        # A few lines may be typed with spaces, unless some word holds one.
        spaced = [line for line in lines if " " in line.strip()]
        return " " if spaced and not any("\t" in line for line in spaced) else "\t"
    for separator in CSV_SEPARATORS:
        # Prose has commas too, but with a space after them.
        if share(separator) > 0.9 and share(" ") < max(0.5, share(separator + " ")) + 1e-9:
            return separator
    return " "


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells number the words of each sentence, or of the file."""
    numbers = [int(cell) for cell in cells if _NUMBER.fullmatch(cell)]
    steps = [after == before + 1 for before, after in pairwise(numbers)]
    restarts = [
        after <= 1 and not before == after == third
        for before, after, third in zip(numbers, numbers[1:], [*numbers[2:], None], strict=False)
    ]
    return len(numbers) > len(cells) / 2 and any(steps) and most(map(max, steps, restarts), 0.9)


def _are_ids(blocks: Sequence[Sequence[str]]) -> bool:
    """Whether the cells hold numbers that rise or stay through a sentence, as words do not."""
    numbers = [[list(map(int, _NUMBER.findall(cell))) for cell in block] for block in blocks]
    steps = [step for block in numbers for step in pairwise(block)]
    return (
        len(steps) > 1
        and most((found for block in numbers for found in block), 0.9)
        and (most((a <= b for a, b in steps), 0.9) or most(a == b for a, b in steps))
    )


def _has_labels_first(blocks: Sequence[Rows], sample: Sample) -> bool:
    """Whether the first column holds entity labels, or the model's, and the last does not."""

    def holds_labels(column: int) -> bool:
        cells = [[row[column] for row in block] for block in blocks]
        distinct = set().union(*cells)
        is_known = distinct <= set(sample.labels or ()) and all(map(has_case, distinct))
        return is_known or ("O" in distinct and detect_scheme(cells) is not None)

    return sum(map(len, blocks)) > 2 and holds_labels(0) and not holds_labels(-1)


def has_case(label: str) -> bool:
    """Whether a label has letters. Others, such as ".", are words as well."""
    return label != label.swapcase()
