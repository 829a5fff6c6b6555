"""Reads CoNLL-U, column files and tokenised text, and writes them back with labels."""

import csv
import io
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from structlearn.errors import FileFormatError, InputError
from structlearn.io.text import PathLike, display_name, read_lines
from structlearn.io.token_layout import (
    CONLLU_ID,
    DOCUMENT_START,
    SEPARATOR_NOTE,
    Layout,
    detect_layout,
)

MAX_SENTENCE_LINES = 1_000_000
"""Lines between two blank lines."""

_LINES_TO_DETECT_FROM = 2000
_TITLE_HINT = '; a comment or title starts with "# "'


@dataclass
class Sentence:
    """The lines up to and including a sentence break. It may hold no words."""

    first_line: int  # the line number of `lines[0]`
    lines: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)  # the fields of each word
    places: list[int] = field(default_factory=list)  # where each word stands in `lines`


class TokenFile:
    """A token file, read once, a sentence at a time, by iterating over it.

    Args:
        path: the file, or "-" for standard input.
        encoding: of a file without a byte-order mark; UTF-8 by default.
        format: "conllu", "columns", "text" (a sentence a line), or "auto" to go by the content.
        word: the column of the words, by name or counting from 1. By default it is the first, or
            the second if the first numbers the tokens.
        known_labels: the labels of the model that will tag the file. They help to tell text from
            columns; without them, "auto" never takes a file for text.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        encoding: str | None = None,
        format: str = "auto",
        word: str | int | None = None,
        known_labels: Collection[str] | None = None,
    ) -> None:
        self.name = display_name(path)
        lines = read_lines(path, encoding)
        start = list(islice(lines, _LINES_TO_DETECT_FROM))
        self._lines = chain(start, lines)
        self.layout: Layout = detect_layout(self.name, start, format, known_labels)
        self.word_column = self.layout.word_column if word is None else self.column(word)

    def column(self, name: str | int | None) -> int:
        """The index of a column given by name or from 1. None is UPOS, or else the last column."""
        if name is None:
            return self.layout.label_column
        try:
            return self.layout.column(name)
        except InputError as error:
            raise FileFormatError(self.name, str(error)) from None

    def __iter__(self) -> Iterator[Sentence]:
        layout = self.layout
        if layout.format == "text":
            for number, line in enumerate(self._lines, 1):
                yield Sentence(number, [line], [[word] for word in layout.split(line) if word])
            return
        is_word = self._is_conllu_word if layout.format == "conllu" else self._is_column_word
        sentence, grouped_by = Sentence(1), layout.sentence_column
        for number, line in enumerate(self._lines, 1):
            sentence.lines.append(line)
            if len(sentence.lines) > MAX_SENTENCE_LINES:
                problem = f"no blank line ends the sentence within {MAX_SENTENCE_LINES:,} lines"
                raise FileFormatError(self.name, problem, sentence.first_line)
            if number < layout.header_line or (number == 1 and SEPARATOR_NOTE.fullmatch(line)):
                continue
            if layout.is_blank(line) or line.startswith(DOCUMENT_START):
                yield sentence
                sentence = Sentence(number + 1)
            elif not ("#" in line and layout.is_comment(line.lstrip("\ufeff"))):
                fields = layout.split(line)
                if len(fields) != layout.width:
                    raise self._wrong_width(fields, number)
                if is_word(fields, sentence, number):
                    if (
                        grouped_by is not None
                        and sentence.rows
                        and fields[grouped_by] not in ("", sentence.rows[0][grouped_by])
                    ):
                        sentence.lines.pop()
                        yield sentence
                        sentence = Sentence(number, [line])
                    sentence.rows.append(fields)
                    sentence.places.append(number - sentence.first_line)
        if sentence.lines:
            yield sentence

    def _wrong_width(self, fields: list[str], number: int) -> FileFormatError:
        separator = {"\t": "tabs", " ": "spaces"}.get(self.layout.separator)
        problem = (
            f"expected {self.layout.width} columns separated by "
            f"{separator or repr(self.layout.separator)}, found {len(fields)}"
        )
        return FileFormatError(self.name, problem + _TITLE_HINT, number)

    def _is_column_word(self, fields: list[str], sentence: Sentence, number: int) -> bool:
        return not (self.layout.names and self.layout.is_header(fields))

    def _is_conllu_word(self, fields: list[str], sentence: Sentence, number: int) -> bool:
        expected, given = len(sentence.rows) + 1, fields[0]
        if given == str(expected):
            return True
        given = given.lstrip("\ufeff")  # left where two files were joined
        match = CONLLU_ID.fullmatch(given)
        if (match and match[1]) or self.layout.is_header(fields):  # a range, or an empty node
            return False
        if match and int(given) == expected:
            return True
        hint = "; is a blank line missing above it?" if given == "1" else ""
        problem = f"expected the ID {expected}, found {given[:20]!r}{hint}"
        raise FileFormatError(self.name, problem, number)

    def cells(self, sentence: Sentence, column: int) -> list[str]:
        """One column of the sentence's words. An empty cell is an error."""
        cells = [row[column] for row in sentence.rows]
        if "" in cells:
            line = sentence.first_line + sentence.places[cells.index("")]
            raise FileFormatError(self.name, f"column {column + 1} is empty" + _TITLE_HINT, line)
        return cells

    def words(self, sentence: Sentence) -> list[str]:
        """The sentence's words."""
        return self.cells(sentence, self.word_column)

    def tagged(self, column: int) -> tuple[list[list[str]], list[list[str]]]:
        """The words, and the labels in `column`, of every sentence."""
        words, labels = [], []
        for sentence in self:
            if sentence.rows:
                words.append(list(map(sys.intern, self.words(sentence))))
                labels.append(list(map(sys.intern, self.cells(sentence, column))))
        if not words:
            raise FileFormatError(self.name, "the file holds no words")
        if column == self.word_column:
            problem = f"column {column + 1} holds the words, so it cannot hold the labels too"
            raise FileFormatError(self.name, problem)
        if all(label == "_" for sentence_labels in labels for label in sentence_labels):
            problem = f'{self.layout.title(column)} is "_" throughout; choose another with --label'
            raise FileFormatError(self.name, problem)
        return words, labels

    def render(self, sentence: Sentence, labels: Sequence[str], column: int | None = None) -> str:
        """The sentence's lines again, with `labels` in `column`, or in a new last column.

        Plain text becomes two columns.
        """
        separator = self.layout.separator
        if self.layout.format == "text":
            pairs = zip(self.words(sentence), labels, strict=True)
            return "".join(f"{word}\t{label}\n" for word, label in pairs) + "\n"
        lines = list(sentence.lines)
        if column is None and self.layout.names:
            for place, line in enumerate(lines):
                if self.layout.is_header(self.layout.split(line)):
                    lines[place] = self._join([*self.layout.split(line), "predicted"])
        for place, row, label in zip(sentence.places, sentence.rows, labels, strict=True):
            line = lines[place]
            if column is not None:
                fields = line.split("\t") if separator == "\t" else list(row)
                fields[column] = label
                lines[place] = self._join(fields)
            elif separator == " ":
                gap = "\t" if "\t" in line or len(row) == 1 else " "
                lines[place] = line.rstrip(" \t") + gap + label
            else:
                lines[place] = self._join([*row, label])
        return "\n".join(lines) + "\n"

    def _join(self, fields: list[str]) -> str:
        if self.layout.separator in " \t":
            return self.layout.separator.join(fields)
        text = io.StringIO()
        csv.writer(text, delimiter=self.layout.separator, lineterminator="").writerow(fields)
        return text.getvalue()


def read_tagged(
    path: PathLike,
    label: str | int | None = None,
    *,
    word: str | int | None = None,
    encoding: str | None = None,
) -> tuple[list[list[str]], list[list[str]]]:
    """The words and the labels of each sentence in a CoNLL-U or column file.

    Args:
        path: the file, which may be gzipped.
        label: the label column, by name ("upos", "xpos", ...) or counting from 1. By default it is
            UPOS in CoNLL-U, and otherwise the last.
        word: the word column. By default the first, or the second if the first numbers the tokens.
        encoding: of a file without a byte-order mark; UTF-8 by default.
    """
    file = TokenFile(path, encoding=encoding, word=word)
    return file.tagged(file.column(label))
