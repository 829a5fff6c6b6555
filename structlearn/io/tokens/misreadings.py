"""Signs that a file was read without an error, but not as its author meant."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise

from structlearn.io.tokens.columns import Columns
from structlearn.io.tokens.layout import Layout, Sentence, most
from structlearn.io.tokens.records import Records
from structlearn.labels.schemes import detect_scheme
from structlearn.labels.spelling import nearest_spelling

_ENOUGH_WORDS, _ENOUGH_SENTENCES, _LONG_SENTENCE = 10, 5, 2000
_CHOOSE = "Choose the columns with --word and --label, or the format with --format"

Cells = Sequence[Sequence[str]]


def signs_of_misreading(layout: Layout, words: Cells, labels: Cells) -> Iterator[str]:
    """What looks wrong in the words and labels of each sentence."""
    counts = Counter(chain.from_iterable(labels))
    total = counts.total()
    if isinstance(layout, Records) and all(map(str.isdecimal, counts)):
        yield (
            "the labels are numbers, so they count as plain tags even if they stand for entities. "
            "Name them in order with --label-names O,B-PER,... (label_names= in Python)"
        )
    if total >= _ENOUGH_WORDS and len(counts) > 0.8 * total:
        yield f"nearly every word has a label of its own. {_CHOOSE}"
    elif isinstance(layout, Columns) and total >= _ENOUGH_WORDS:
        yield from _of_columns(layout, words, labels, counts)
    if twins := _spelled_twice(counts):
        yield f"the labels {twins[0]!r} and {twins[1]!r} count as two; is one misspelled?"
    if most(word.count(" ") > 1 for word in islice(chain.from_iterable(words), 1000)):
        yield f"most words hold spaces, as whole sentences do. {_CHOOSE}"
    if isinstance(layout, Columns) and (word := _comment_among(words, labels, counts)):
        yield f'the word {word!r:.40} may be a comment; if so, write it as "# name = ..."'
    if len(words) >= _ENOUGH_SENTENCES and total == len(words):
        yield "every sentence has one word. Is there a blank line after each word?"
    if isinstance(layout, Columns) and total > _LONG_SENTENCE * len(words):
        yield (
            f"a sentence has {total // len(words):,} words on average. End each with a blank line, "
            "or name the column that tells them apart with --sentence"
        )


def _spelled_twice(labels: Collection[str]) -> tuple[str, str] | None:
    """Two labels that differ only in letter case, Unicode form, or a space or full stop around."""
    seen: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().strip(" .")
        if key and seen.setdefault(key, label) != label:
            return seen[key], label
    return None


def _comment_among(words: Cells, labels: Cells, counts: Counter[str]) -> str | None:
    """A word that starts as a comment does, where one would stand, and has no word's label."""
    suspects = [
        (word, label)
        for pair in islice(zip(words, labels, strict=True), 1000)
        for place, (word, label) in enumerate(zip(*pair, strict=True))
        if word[0] == "#" and word != label and (place == 0 or " " in word)
    ]
    found = Counter(label for _, label in suspects)
    strays = set(nearest_spelling(counts).strays(found))
    return next((w for w, s in suspects if found[s] == counts[s] and s in strays), None)


def _of_columns(
    layout: Columns, words: Cells, labels: Cells, counts: Counter[str]
) -> Iterator[str]:
    first = list(islice(chain.from_iterable(words), 20_000))
    if most(a == b for a, b in pairwise(first)) and most(len(s) > 1 for s in words):
        yield f"most words repeat the one before, as the ids of sentences do. {_CHOOSE}"
    elif len(counts) > 2 * len(set(first)):
        yield f"there are far more different labels than different words. {_CHOOSE}"
    elif layout.width > 2 and most((any(map(str.isdecimal, word)) for word in first), 0.9):
        yield f"nearly every word has a digit, as ids do. {_CHOOSE}"
    elif not layout.names and counts.total() >= 10 * len(counts):
        lone = [label for label, count in counts.items() if count == 1]
        if lone == [labels[0][0]] and detect_scheme(labels[:100]) is None:
            yield (
                f"only the first word, {words[0][0]!r}, has the label {labels[0][0]!r}. If its "
                "line is a header, give those names to --word and --label"
            )


def signs_of_other_label_column(layout: Layout, first: Sequence[Sentence]) -> Iterator[str]:
    """Signs in the first sentences that the labels are not in the last column."""
    if not isinstance(layout, Columns) or layout.names or layout.width < 3:
        return
    columns = [[[row[c] for row in s.rows] for s in first] for c in range(layout.width)]
    chosen, title = columns[layout.label_column], layout.title(layout.label_column)
    if detect_scheme(chosen) is None:
        marked = [c for c, cells in enumerate(columns) if detect_scheme(cells) is not None]
        steps = [a == b for cells in chosen for a, b in pairwise(cells)]
        if marked:
            yield f"the labels are from {title}; for the entities give --label {marked[0] + 1}"
        elif len(steps) >= _ENOUGH_WORDS and most(steps, 0.75) and chosen[0][0] != "O":
            yield f"the labels in {title} hardly change within a sentence. {_CHOOSE}"
