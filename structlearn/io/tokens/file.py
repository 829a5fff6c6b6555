"""One way to read and write the token files of every format."""

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from structlearn.errors import DataWarning
from structlearn.io.text import PathLike, display_name, read_lines
from structlearn.io.tokenizer import Tokenizer
from structlearn.io.tokens.formats import detect_layout
from structlearn.io.tokens.layout import PREDICTED, Sample, Sentence
from structlearn.io.tokens.misreadings import signs_of_misreading, signs_of_other_label_column
from structlearn.io.tokens.table import Table

_LINES_TO_DETECT_FROM, _SENTENCES_TO_JUDGE_BY = 2000, 200

Column = str | int
"""A column's name, or its number counting from 1."""


class TokenFile:
    """A token file, read once, a sentence at a time, by iterating over it.

    Args:
        path: the file, or "-" for standard input.
        encoding, format, word, sentence, label_names: as in `read_tagged`.
        names: what the file may call its columns, beside the usual names.
        known_labels: the labels of the model that will tag the file. They help to tell text from
            columns; without them, "auto" never takes a file for text.
        tokenizer: for a format that holds raw text.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        encoding: str | None = None,
        format: str = "auto",
        word: Column | None = None,
        sentence: Column | None = None,
        label_names: Sequence[str] | None = None,
        names: Iterable[Column | None] = (),
        known_labels: Collection[str] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.name, self._label_names = display_name(path), label_names
        lines = read_lines(path, encoding)
        start = list(islice(lines, _LINES_TO_DETECT_FROM))
        self._lines = chain(start, lines)
        given = [name.strip().lower() for name in (word, sentence, *names) if isinstance(name, str)]
        named = [name for name in dict.fromkeys(given) if not name.isdecimal()]
        sample = Sample(self.name, start, known_labels, named, tokenizer or Tokenizer())
        self.layout = detect_layout(sample, format)
        self.choose(word, sentence)

    def choose(self, word: Column | None, sentence: Column | None) -> None:
        """Name the columns of the words and of the sentences. None changes nothing."""
        layout = self.layout
        if sentence is not None:
            if not isinstance(layout, Table):
                raise layout.error(f"--sentence is for columns, but the format is {layout.format}")
            layout.sentence_columns = (layout.column(sentence),)
            if layout.word_column in layout.sentence_columns:
                layout.word_column = (layout.word_column + 1) % layout.width
        if word is not None:
            layout.word_column = layout.column(word)

    def column(self, name: Column | None) -> int:
        """The index of a column. None is the one that the labels seem to be in."""
        return self.layout.label_column if name is None else self.layout.column(name)

    def __iter__(self) -> Iterator[Sentence]:
        yield from self.layout.sentences(enumerate(self._lines, 1))
        for note in self.layout.notes():
            warnings.warn(note, DataWarning, stacklevel=2)

    def cells(self, sentence: Sentence, column: int) -> list[str]:
        """One column of the sentence's words. An empty cell is an error."""
        return self.layout.cells(sentence, column)

    def words(self, sentence: Sentence) -> list[str]:
        """The sentence's words."""
        return self.layout.cells(sentence, self.layout.word_column)

    def tagged(self, column: int | None, *more: int) -> tuple[list[list[str]], ...]:
        """The words of every sentence, its labels from `column` or the default, and `more`."""
        layout = self.layout
        first: list[Sentence] = []
        layout.label_column = layout.label_column if column is None else column
        columns = [layout.word_column, layout.label_column, *more]
        table: list[list[list[str]]] = [[] for _ in columns]
        for sentence in self:
            if not sentence.rows:
                layout.cells(sentence, layout.label_column)  # labels without words are an error
                continue
            for found, index in zip(table, columns, strict=True):
                found.append(list(map(sys.intern, layout.cells(sentence, index))))
            if column is None and len(first) < _SENTENCES_TO_JUDGE_BY:
                first.append(sentence)
        self._check(*table[:2])
        if self._label_names is not None:
            table[1] = self._named(table[1], self._label_names)
        signs = signs_of_misreading(layout, *table[:2])
        for sign in chain(signs, signs_of_other_label_column(layout, first)):
            warnings.warn(f"{self.name}: {sign}", DataWarning, stacklevel=3)
        return tuple(table)

    def describe(self, words: list[list[str]], labels: list[list[str]], scheme: str | None) -> str:
        """One line of what was understood, given the result of `tagged` and its labels' scheme."""
        layout = self.layout
        columns = [("words", layout.word_column), ("labels", layout.label_column)]
        columns += [("sentences", column) for column in layout.sentence_columns]
        return (
            f"read {self.name} as {layout.format}, "
            + ", ".join(f"{what} from {layout.title(column)}" for what, column in columns)
            + f": {len(words):,} sentences, {sum(map(len, words)):,} words, "
            + f"{len(set().union(*labels)):,} labels, "
            + (f"scheme {scheme}" if scheme else "no scheme (plain tags)")
        )

    def _check(self, words: list[list[str]], labels: list[list[str]]) -> None:
        layout = self.layout
        title = layout.title(layout.label_column)
        if not words:
            raise layout.error("the file holds no words")
        if layout.label_column == layout.word_column:
            raise layout.error(
                f"{title} holds the words, so it cannot hold the labels too. This was read as "
                f"{layout.format}; choose with --word, --label and --format"
            )
        if all(label == "_" for label in chain.from_iterable(labels)):
            raise layout.error(f'{title} is "_" throughout; choose another with --label')

    def _named(self, labels: list[list[str]], names: Sequence[str]) -> list[list[str]]:
        """The labels, with names in place of numbers."""
        meanings = {str(number): name for number, name in enumerate(names)}
        for label in sorted(set().union(*labels) - meanings.keys() - set(names)):
            if label.lstrip("-").isdecimal():
                problem = (
                    f"the label {label} has no name: --label-names gives 0 to {len(names) - 1}"
                )
                raise self.layout.error(problem)
        return [[meanings.get(label, label) for label in sentence] for sentence in labels]

    def render(
        self, sentence: Sentence, labels: Sequence[str], column: int | str | None = None
    ) -> str:
        """The sentence's lines again, with `labels` at an index or in a new, named column."""
        return self.layout.render(sentence, labels, PREDICTED if column is None else column)


def read_tagged(
    path: PathLike,
    label: Column | None = None,
    *,
    word: Column | None = None,
    encoding: str | None = None,
    format: str = "auto",
    sentence: Column | None = None,
    label_names: Sequence[str] | None = None,
) -> tuple[list[list[str]], list[list[str]]]:
    """The words and the labels of each sentence in a token file. Character spans become BIO labels.

    Args:
        path: the file, which may be gzipped.
        label: the label column or JSON key, by name ("upos", "xpos", ...) or counting from 1. By
            default it is UPOS in CoNLL-U, and otherwise the last, or the last with a label's name.
        word: the word column. By default the first that holds no ids.
        encoding: of a file without a byte-order mark; UTF-8 by default.
        format: "conllu", "conllu-plus", "columns", "sentence-rows", "word/tag", "jsonl-tokens",
            "jsonl-spans", or "auto" to go by the content.
        sentence: a column in which a new value starts a new sentence.
        label_names: what the labels 0, 1, 2, ... stand for.

    >>> with open("train.txt", "w") as file:
    ...     print("Ana/NOUN sings/VERB", file=file)
    >>> sl.io.read_tagged("train.txt")
    ([['Ana', 'sings']], [['NOUN', 'VERB']])
    """
    file = TokenFile(
        path,
        encoding=encoding,
        format=format,
        word=word,
        sentence=sentence,
        label_names=label_names,
        names=[label],
    )
    words, labels = file.tagged(None if label is None else file.column(label))
    return words, labels
