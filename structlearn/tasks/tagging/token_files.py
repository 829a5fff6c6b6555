"""Runs a tagger over token files."""

import gzip
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import IO, Any

from structlearn import metrics
from structlearn.errors import DataWarning, FileFormatError, InputError
from structlearn.io.output import atomic_write
from structlearn.io.text import PathLike
from structlearn.io.tokens import Sentence, TokenFile
from structlearn.tasks.tagging.tagger import Tagger

_LINES_AT_ONCE = 20_000


def _trained_on(tagger: Tagger, file: TokenFile) -> dict[str, Any]:
    """The columns of the tagger's training file, if that was of this file's format."""
    return tagger._columns if tagger._columns.get("format") == file.layout.format else {}


def _open(tagger: Tagger, path: PathLike, word: str | None, **options: Any) -> TokenFile:
    if tagger._takes_dicts():
        raise InputError("this model takes feature dicts, not words, so only Python can use it")
    file = TokenFile(path, word=word, **options)
    remembered = _trained_on(tagger, file).get("word")
    if word is None and remembered is not None and file.layout.width > 1:
        file.word_column = file.column(remembered)
    return file


def _label_column(tagger: Tagger, file: TokenFile, label: str | None) -> int:
    """The column `label`, or else the one that the tagger was trained on, or else the default."""
    trained = _trained_on(tagger, file)
    if label is not None or trained.get("label") in file.layout.names:
        return file.column(label or trained["label"])
    if file.layout.format == "conllu" and tagger.scheme_ is not None:
        raise FileFormatError(file.name, "name the column for this model's entities with --label")
    column = file.column(None)
    if trained and not file.layout.names:
        with suppress(FileFormatError):
            column = file.column(trained.get("label"))
        if trained.get("width") != file.layout.width:
            message = (
                f"{file.name} has {file.layout.width} columns where the training file had "
                f"{trained.get('width')}; using {file.layout.title(column)}, or choose with --label"
            )
            warnings.warn(message, DataWarning, stacklevel=2)
    return column


def evaluate_file(
    tagger: Tagger, path: PathLike, label: str | None, strict: bool, **options: Any
) -> dict[str, Any]:
    """The tagger's scores on a file: of entities if its labels mark any, and otherwise of tokens.

    `options` are those of `TokenFile`.
    """
    if strict and tagger.scheme_ is None:
        raise InputError("--strict is for entities, and this model's labels do not mark any")
    file = _open(tagger, path, **options)
    column = _label_column(tagger, file, label)
    words, truth = file.tagged(column)
    guess = [list(map(str, labels)) for labels in tagger.predict(words)]
    known = set(map(str, tagger.classes_))
    report = tokens = metrics.label_report(truth, guess)
    if tagger.scheme_ is not None:
        try:
            report = metrics.entity_report(truth, guess, strict=tagger.scheme_ if strict else None)
        except InputError as error:
            raise FileFormatError(file.name, f"column {column + 1}: {error}") from None
    return {
        "accuracy": tokens.overall.recall,
        "precision": report.overall.precision,
        "recall": report.overall.recall,
        "f1": report.overall.f1,
        "scheme": tagger.scheme_,
        "sentences": len(words),
        "tokens": tokens.overall.support,
        "tokens_with_unseen_label": sum(label not in known for label in chain.from_iterable(truth)),
        "labels": {label: scores._asdict() for label, scores in report.by_label.items()},
    }


def predict_file(
    tagger: Tagger, path: PathLike, output: PathLike | None, label: str | None, **options: Any
) -> None:
    """Write a file again with the predicted labels, as UTF-8, holding only a piece at a time.

    They replace the column `label`; by default the model's in CoNLL-U, and a new one elsewhere.
    """
    file = _open(tagger, path, known_labels=set(map(str, tagger.classes_)), **options)
    replaces = file.layout.format == "conllu" or (label and file.layout.format == "columns")
    column = _label_column(tagger, file, label) if replaces else None
    if column == file.word_column:
        raise FileFormatError(file.name, "the labels would overwrite the words")
    with _open_output(output) as stream:
        for sentences in _pieces(file):
            predicted = tagger.predict([file.words(sentence) for sentence in sentences])
            texts = [
                file.render(sentence, list(map(str, labels)), column)
                for sentence, labels in zip(sentences, predicted, strict=True)
            ]
            stream.write("".join(texts).encode())


def _pieces(file: TokenFile) -> Iterator[list[Sentence]]:
    piece, size = [], 0
    for sentence in file:
        piece.append(sentence)
        size += max(len(sentence.lines), len(sentence.rows))
        if size >= _LINES_AT_ONCE:
            yield piece
            piece, size = [], 0
    yield piece


@contextmanager
def _open_output(path: PathLike | None) -> Iterator[IO[bytes] | gzip.GzipFile]:
    if path is None or path == "-":
        yield sys.stdout.buffer
        return
    with atomic_write(path) as file:
        if os.fspath(path).lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                yield packed
        else:
            yield file
