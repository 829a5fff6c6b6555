"""Columns of a token file as keys of a tagger's dicts. Importing this does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from structlearn.io.tokens import TokenFile

Cells = Sequence[Sequence[str]]


def feature_columns(file: TokenFile, names: Sequence[str], label: int | str) -> list[int]:
    """The index of each named column, none of which may be that of the words or the `label`."""
    columns = list(map(file.column, names))
    for taken, what in [(label, "labels"), (file.layout.word_column, "words")]:
        if isinstance(taken, int) and taken in columns:
            raise file.layout.error(f"{file.layout.title(taken)} holds the {what}, not a feature")
    return columns


def key_of(file: TokenFile, column: int) -> str:
    """What a model calls a feature column: its name, or such as "column2"."""
    name = file.layout.name_of(column)
    return f"column{column + 1}" if name.isdecimal() or name in ("", "word") else name


def as_tokens(
    word: str | None, words: Cells, columns: Mapping[str, Cells]
) -> Sequence[Sequence[Any]]:
    """The words alone, or with any `columns` as dicts that hold them under the key `word`."""
    if not columns:
        return words
    keys = [word or "word", *columns]
    sentences = zip(words, *columns.values(), strict=True)
    return [[dict(zip(keys, row, strict=True)) for row in zip(*s, strict=True)] for s in sentences]
