"""What the formats share: to their users, each is sentences of words with columns."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from structlearn.errors import FileFormatError
from structlearn.io.tokenizer import Tokenizer

PREDICTED = "predicted"
"""The name of a new column of labels."""
PLAINLY_LABELS = re.compile(r"(\w+[-_ ])?(label|tag)s?")
"""The names that make a first line a header by themselves."""
# Names of columns, with the likeliest first.
_WORD_NAMES = ("(word|token|form)s?", "texts?", "sentences?")
_LABEL_NAMES = (
    PLAINLY_LABELS.pattern + "|[ux]?pos|ner|entity|chunk",
    r"(\w+[-_ ])?class(es)?|ne|entities|bio|iob2?|category|target|annotation",
)
_TEXT_COMMENT = re.compile(r"# ?text ?= ?(.*)")

Lines = Iterable[tuple[int, str]]
"""Lines with their numbers."""


@dataclass(frozen=True)
class Sample:
    """The first lines of a file, and what else is known before it is read."""

    name: str
    lines: Sequence[str]
    labels: Collection[str] | None  # of the model that will tag it; None if its own will be read
    names: Collection[str]  # that the user or the model has for columns, in lower case
    tokenizer: Tokenizer

    def is_named_by(self, cells: Collection[str]) -> bool:
        """Whether these cells hold the expected names: two of them, if so many are expected."""
        return len(set(self.names) & set(cells)) >= (2 if len(self.names) > 1 else 1)


@dataclass
class Sentence:
    """The lines up to and including a sentence break. It may hold no words."""

    first_line: int  # the line number of `lines[0]`
    lines: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)  # the fields of each word
    places: list[int] = field(default_factory=list)  # where each word stands in `lines`
    record: Any = None  # the parsed line, in formats with a sentence a line
    raw_text: str | None = None

    @property
    def text(self) -> str | None:
        """The sentence before it was tokenised, if the file has it."""
        comments = self.lines[: self.places[0]] if self.places else []
        return next((m[1] for m in map(_TEXT_COMMENT.match, comments) if m), self.raw_text)


class Layout(ABC):
    """How one file holds its words and their columns, which count from 0 here."""

    format: ClassVar[str]
    separator = ""  # of the cells that a spreadsheet would see
    sentence_columns: tuple[int, ...] = ()  # a new value in one starts a new sentence

    def __init__(self, sample: Sample, names: Sequence[str] = (), width: int = 0) -> None:
        self.file_name = sample.name
        self.names = tuple(name.lower() for name in names)
        self.width = width or len(names)
        self.word_column = word_named(self.names) or 0
        self.label_column = [self.width - 1, *labels_named(self.names)][-1]
        self._notes: Counter[str] = Counter()
        self._first_noted: dict[str, int] = {}

    @classmethod
    @abstractmethod
    def detect(cls, sample: Sample, certain: bool) -> Self | None:
        """The layout, if the sample has the format's mark or is `certain` to be of the format."""

    @abstractmethod
    def sentences(self, lines: Lines) -> Iterator[Sentence]:
        """The sentences, which between them hold every line."""

    @abstractmethod
    def render(self, sentence: Sentence, labels: Sequence[str], column: int | str) -> str:
        """The sentence's lines again, with `labels` in a column, or in a new one of that name."""

    def output_column(self, requested: str | None, trained: str | None) -> int | str:
        """Where predictions go, given the user's column and the name of the model's."""
        return self.column(requested) if requested else PREDICTED

    def cells(self, sentence: Sentence, column: int) -> list[str]:
        """One column of the sentence's words. An empty cell is an error."""
        cells = [row[column] for row in sentence.rows]
        if "" in cells:
            line = sentence.first_line + (
                sentence.places[cells.index("")] if sentence.places else 0
            )
            problem = f'column {column + 1} is empty; a comment or title starts with "# "'
            raise self.error(problem, line)
        return cells

    def column(self, name: str | int) -> int:
        """The column with this name, or with this number counting from 1."""
        text = str(name).strip().lower()
        if text in self.names:
            return self.names.index(text)
        if text.isdecimal() and 1 <= int(text) <= self.width:
            return int(text) - 1
        known = "".join(f", {name}" for name in self.names)
        raise self.error(f"there is no column {name!r}: the columns are 1 to {self.width}{known}")

    def is_header(self, fields: Sequence[str]) -> bool:
        """Whether these fields are the names of the columns."""
        return tuple(field.lower() for field in fields) == self.names

    def name_of(self, column: int) -> str:
        """What `column` finds this column by."""
        return self.names[column] if self.names else str(column + 1)

    def title(self, column: int) -> str:
        """What messages call a column."""
        return f"column {column + 1}" + (f" ({self.names[column].upper()})" if self.names else "")

    def error(self, problem: str, line: int | None = None) -> FileFormatError:
        """An error that names the file."""
        return FileFormatError(self.file_name, problem, line)

    def check_labels(self, labels: Iterable[str], separator: str, line: int) -> None:
        """Refuse a label that would not be read back as one cell. " " stands for white space."""
        for label in set(labels):
            is_cut = len(label.split()) > 1 if separator == " " else separator in label
            if is_cut or label.splitlines() != [label.strip()]:
                problem = (
                    f"the label {label!r} would not stay one cell in this file. Rename it, or give "
                    "the words as JSON Lines, which can hold any label"
                )
                raise self.error(problem, line)

    def note(self, what: str, line: int) -> None:
        """Count something that was changed or left out, for a warning at the end."""
        self._notes[what] += 1
        self._first_noted.setdefault(what, line)

    def notes(self) -> list[str]:
        """What was counted."""
        return [
            f"{self.file_name}: {what}: {count:,}, the first on line {self._first_noted[what]}"
            for what, count in self._notes.items()
        ]


def word_named(names: Sequence[str]) -> int | None:
    """The column whose lower-case name says that it holds the words."""
    return next(iter(_named(names, _WORD_NAMES)), None)


def labels_named(names: Sequence[str]) -> list[int]:
    """The columns whose lower-case names say that they hold labels."""
    return _named(names, _LABEL_NAMES)


def _named(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    matches = ([c for c, name in enumerate(names) if re.fullmatch(p, name)] for p in patterns)
    return next(filter(None, matches), [])


def most(facts: Iterable[object], share: float = 0.5) -> bool:
    """Whether more than this share of the facts are true."""
    counts = Counter(map(bool, facts))
    return counts[True] > share * counts.total()
