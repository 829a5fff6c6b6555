"""Turns sentences, of words or of feature dicts, into the sparse inputs of a `LinearChain`."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.runtime.compiled import Array
from structlearn.kernels.sparse_product import SparseRows
from structlearn.models.packed import Packed, bounds_of
from structlearn.tasks.tagging.hashing import FeatureIndex, hash_strings, sparse_rows
from structlearn.tasks.tagging.scorer import Sentences
from structlearn.tasks.tagging.word_features import word_keys

_SENTENCES_AT_ONCE = 4096  # their keys take twice the memory of their columns


def as_sentences(sentences: Any, name: str) -> list[Sequence[Any]]:
    """A list of lists. A string where a list should be would be read letter by letter."""
    if isinstance(sentences, str) or not hasattr(sentences, "__iter__"):
        raise InputTypeError(f"{name} must be a list of sentences, got {sentences!r:.60}")
    listed = [s.tolist() if hasattr(s, "tolist") else s for s in sentences]
    for index, sentence in enumerate(listed):
        if not isinstance(sentence, list | tuple):
            raise InputTypeError(
                f"{name}[{index}] must be a list with an item per token, got {sentence!r:.60}"
            )
    return listed


def holds_words(sentences: Sentences) -> bool:
    """Whether the first token is a word, rather than a collection of features."""
    return isinstance(next((sentence[0] for sentence in sentences if sentence), ""), str)


class TokenFeatures:
    """The features that a tagger knows.

    Args:
        templates: those of `word_features` if tokens are words; None if they are feature dicts.
        keys: the known features, in the order of their columns.
    """

    def __init__(self, templates: tuple[str, ...] | None, keys: Array | None = None) -> None:
        self.templates, self.index = templates, FeatureIndex(keys)

    def encode(self, sentences: Sentences, learn: bool = False) -> Packed:
        """A sparse matrix (T, F) per sentence. New features are added if `learn`, else ignored."""
        bounds = bounds_of([len(sentence) for sentence in sentences])
        if self.templates is None:
            rows = self._of_dicts(sentences, learn)
        else:
            rows = self._of_words(sentences, bounds, self.templates, learn)
        return Packed(rows, bounds, max(len(self.index), 1))

    def _of_words(
        self, sentences: Sentences, bounds: Array, templates: tuple[str, ...], learn: bool
    ) -> SparseRows:
        columns = np.empty((bounds[-1], len(templates)), np.int32)
        for first in range(0, len(sentences), _SENTENCES_AT_ONCE):
            piece = sentences[first : first + _SENTENCES_AT_ONCE]
            span = bounds[first : first + len(piece) + 1]
            try:
                keys = word_keys(piece, span - span[0], templates)
            except TypeError:
                index, token = next(
                    (i, t) for i, s in enumerate(piece, first) for t in s if not isinstance(t, str)
                )
                raise InputTypeError(
                    f"X[{index}] holds {token!r:.60} where a word is expected"
                ) from None
            columns[span[0] : span[-1]] = self.index.columns(keys.ravel(), learn).reshape(
                keys.shape
            )
        return sparse_rows(columns.ravel(), np.arange(len(columns) + 1) * len(templates))

    def _of_dicts(self, sentences: Sentences, learn: bool) -> SparseRows:
        numbers: dict[str, int] = {}
        entries, values, starts = [], [], [0]
        for index, sentence in enumerate(sentences):
            for token in sentence:
                if isinstance(token, str):
                    raise InputTypeError(
                        f"X[{index}] holds the word {token!r:.60} where features are expected"
                    )
                for name, value in _flatten(token, "", index):
                    entries.append(numbers.setdefault(name, len(numbers)))
                    values.append(value)
                starts.append(len(entries))
        columns = self.index.columns(hash_strings(list(numbers)), learn)[
            np.array(entries, np.int64)
        ]
        return sparse_rows(columns, np.array(starts), np.array(values, np.float32))


def _flatten(features: Any, prefix: str, sentence: int) -> Iterator[tuple[str, float]]:
    """The names and values in one token's features, as python-crfsuite reads them."""
    if isinstance(features, Mapping):
        for key, value in features.items():
            name = f"{prefix}{key}"
            if isinstance(value, str):
                yield f"{name}:{value}", 1.0
            elif not isinstance(value, Real | np.bool_):
                yield from _flatten(value, name + ":", sentence)
            elif not abs(float(value)) < 1e38:  # the largest float32
                raise InputError(f"X[{sentence}] gives the feature {name!r} the value {value}")
            elif value:
                yield name, float(value)
    elif isinstance(features, list | tuple | set | frozenset) and all(
        isinstance(s, str) for s in features
    ):
        yield from ((prefix + name, 1.0) for name in sorted(features))
    else:
        raise InputTypeError(
            f"X[{sentence}] holds {prefix}{features!r:.60}, but a feature is a string, a number, "
            "a list of strings or a dict of those"
        )
