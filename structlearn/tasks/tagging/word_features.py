"""Features of words in their context, which assume no language.

A template names attributes of nearby words: "lower[-1] suffix3[0]" is one feature for each pair of
a previous word and an ending. Model files list their templates, so `TEMPLATES` may change, but what
an attribute means may not.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, helper, kernel
from structlearn.tasks.tagging.hashing import NO_KEY, code_points, hash_letters, hash_strings, mix

TEMPLATES = (
    "",  # the bias
    "word[0]",
    "lower[0]",
    "first[0]",
    "last[0]",
    "length[0]",
    *(f"{side}{size}[0]" for side in ("prefix", "suffix") for size in range(1, 6)),
    *(f"shape[{offset}]" for offset in (-1, 0, 1)),
    *(f"lower[{offset}]" for offset in (-2, -1, 1, 2)),
    "suffix3[-1]",
    "suffix3[1]",
    "lower[-1] lower[0]",
    "lower[0] lower[1]",
    "shape[-1] shape[0]",
    "shape[0] shape[1]",
)
WORD_ALONE = ("lower[0]",)

_AFFIXES = 6
_ATTRIBUTES = (
    "word",
    "lower",
    "shape",  # the kinds of its letters, with runs shortened: "McDonald's" is "XxXx'x"
    "length",
    "first",  # the first and last parts of a word that has spaces or hyphens; otherwise the word
    "last",
    *(f"prefix{size}" for size in range(1, _AFFIXES + 1)),  # none if the word is shorter
    *(f"suffix{size}" for size in range(1, _AFFIXES + 1)),
)
_NUM_ATTRIBUTES, _FIRST_AFFIX = len(_ATTRIBUTES), _ATTRIBUTES.index("prefix1")
_MOST_PARTS, _LONGEST = 3, 12
_SPACE, _HYPHEN = ord(" "), ord("-")
_PART = re.compile(r"(\w+)\[(-?\d)\]")
_BEYOND_THE_END = np.uint64(2)


class _LetterKinds(dict[int, str]):
    """A table for `str.translate`. Marks vanish, and punctuation stands for itself."""

    def __missing__(self, code: int) -> str:
        category = unicodedata.category(chr(code))
        kinds = {"Lu": "X", "Lt": "X", "L": "x", "N": "9", "M": "", "So": "*"}
        self[code] = kinds.get(category, kinds.get(category[0], chr(code)))
        return self[code]


_LETTER_KINDS = _LetterKinds()


@cache
def parse_templates(templates: tuple[str, ...]) -> tuple[Array, Array]:
    """Each template's own key (M,), and its (attribute, offset) pairs (M, 3, 2), padded with -1."""
    parts = np.full((len(templates), _MOST_PARTS, 2), -1)
    for row, template in zip(parts, templates, strict=True):
        for place, part in enumerate(template.split()):
            match = _PART.fullmatch(part)
            if not match or match[1] not in _ATTRIBUTES or place == _MOST_PARTS:
                raise InputError(f"{template!r:.60} is not a feature template")
            row[place] = _ATTRIBUTES.index(match[1]), int(match[2])
    return hash_strings(templates), parts


def word_keys(
    sentences: Sequence[Sequence[str]], bounds: Array, templates: tuple[str, ...]
) -> Array:
    """The key of each template at each of the N words: (N, M) uint64."""
    tokens = list(chain.from_iterable(sentences))
    numbers = {word: number for number, word in enumerate(dict.fromkeys(tokens))}
    words = [unicodedata.normalize("NFC", word) for word in numbers]
    spellings = words, [word.lower() for word in words], [w.translate(_LETTER_KINDS) for w in words]
    attributes = _attributes(*code_points(list(chain.from_iterable(zip(*spellings, strict=True)))))
    token_numbers = np.fromiter(map(numbers.__getitem__, tokens), np.int64, len(tokens))
    return _fill_templates(attributes, token_numbers, bounds, *parse_templates(templates))


@helper
def _hash_runs(letters: Array, begin: int, end: int) -> np.uint64:
    key = hash_letters(letters, begin, begin)
    for place in range(begin, end):
        if place == begin or letters[place] != letters[place - 1]:
            key = mix(key, np.uint64(letters[place]))
    return key


@kernel
def _attributes(letters: Array, bounds: Array) -> Array:
    """The keys of each word's attributes, from its spelling, lower case and kinds of letters."""
    keys = np.zeros((len(bounds) // 3, _NUM_ATTRIBUTES), np.uint64)
    for word, row in enumerate(keys):
        begin, end = bounds[3 * word + 1], bounds[3 * word + 2]
        first_end, last_begin = end, begin
        for place in range(begin + 1, end - 1):
            if letters[place] == _SPACE or letters[place] == _HYPHEN:
                first_end, last_begin = min(first_end, place), place + 1
        row[0] = hash_letters(letters, bounds[3 * word], begin)
        row[1] = hash_letters(letters, begin, end)
        row[2] = _hash_runs(letters, end, bounds[3 * word + 3])
        row[3] = 3 + min(end - begin, _LONGEST)
        row[4] = hash_letters(letters, begin, first_end)
        row[5] = hash_letters(letters, last_begin, end)
        for size in range(1, min(_AFFIXES, end - begin) + 1):
            row[_FIRST_AFFIX + size - 1] = hash_letters(letters, begin, begin + size)
            row[_FIRST_AFFIX + _AFFIXES + size - 1] = hash_letters(letters, end - size, end)
    return keys


@kernel
def _fill_templates(
    attributes: Array, words: Array, bounds: Array, seeds: Array, parts: Array
) -> Array:
    keys = np.empty((len(words), len(seeds)), np.uint64)
    for sentence in range(len(bounds) - 1):
        begin, end = bounds[sentence], bounds[sentence + 1]
        for token in range(begin, end):
            for template in range(len(seeds)):
                key = seeds[template]
                for part in range(_MOST_PARTS):
                    attribute, place = parts[template, part, 0], token + parts[template, part, 1]
                    if attribute < 0 or key == NO_KEY:
                        break
                    more = (
                        attributes[words[place], attribute]
                        if begin <= place < end
                        else _BEYOND_THE_END
                    )
                    key = NO_KEY if more == NO_KEY else mix(key, more)
                keys[token, template] = key
    return keys
