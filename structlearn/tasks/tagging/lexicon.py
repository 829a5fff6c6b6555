"""Lists of phrases, such as names of places, as features."""

import os
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from structlearn.errors import FileFormatError, InputError, InputTypeError
from structlearn.io.text import PathLike, read_lines
from structlearn.tasks.tagging.entries import Entries, named_entries


def _folded(text: str) -> str:
    """Without case or white space, so that a phrase matches however it was cut into tokens."""
    return "".join(unicodedata.normalize("NFC", text).casefold().split())


class Lexicon:
    """Phrases with their classes. `lines` holds a folded phrase, a tab and a class in each."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = sorted(set(lines))

    @classmethod
    def of(cls, source: Any) -> Self:
        """From a file, a list of files, or a dict from each class to its phrases or its file."""
        pairs: list[tuple[str, str]] = []
        if isinstance(source, Mapping):
            for name, phrases in source.items():
                is_file = isinstance(phrases, str | os.PathLike)
                listed = [phrase for phrase, _ in _read(phrases)] if is_file else phrases
                pairs += [(_joined(phrase), name) for phrase in listed]
        else:
            for path in source if isinstance(source, list | tuple) else [source]:
                if not (isinstance(path, str | os.PathLike) and os.path.exists(path)):
                    raise InputError(
                        f"the lexicon {path!s:.200} is not a file. In Python, give phrases as a "
                        "dict from each class to its list"
                    )
                pairs += _read(path)
        self = cls(f"{folded}\t{name}" for phrase, name in pairs if (folded := _folded(phrase)))
        if not self.lines:
            raise InputError("the lexicon holds no phrases")
        return self

    def entries(self, sentences: Iterable[Sequence[str]]) -> Entries:
        """Each token's place in the phrases that it is part of, and those of its neighbours."""
        return named_entries(token for words in sentences for token in self._features(words))

    def _features(self, words: Sequence[str]) -> list[list[tuple[str, float]]]:
        names: list[list[str]] = [[] for _ in range(len(words) + 2)]
        for name, start, end in self._matches(list(map(_folded, words))):
            roles = "S" if end - start == 1 else "B" + "I" * (end - start - 2) + "E"
            capital = words[start][:1].isupper()
            for place, role in enumerate(roles, start + 1):
                mark = f"lexicon[0]={role}-{name}"
                names[place] += f"lexicon[0]={name}", mark, f"{mark} capital={capital}"
            names[start].append(f"lexicon[1]={name}")
            names[end + 1].append(f"lexicon[-1]={name}")
        return [[(name, 1.0) for name in token] for token in names[1:-1]]

    def _matches(self, words: Sequence[str]) -> Iterator[tuple[str, int, int]]:
        """The class, start and end of each phrase that no other of its class contains."""
        lines, covered = self.lines, dict[str, int]()
        for start, word in enumerate(words):
            if not word:
                continue
            text, longest = "", {}
            for end in range(start + 1, len(words) + 1):
                text += words[end - 1]
                at = bisect_left(lines, text)
                if at == len(lines) or not lines[at].startswith(text):
                    break
                while words[end - 1] and at < len(lines) and lines[at].startswith(text + "\t"):
                    longest[lines[at][len(text) + 1 :]] = end
                    at += 1
            for name, end in longest.items():
                if end > covered.get(name, 0):
                    covered[name] = end
                    yield name, start, end


def _joined(phrase: Any) -> str:
    if not (isinstance(phrase, Sequence) and all(isinstance(part, str) for part in phrase)):
        raise InputTypeError(f"a phrase is a string or a list of words, got {phrase!r:.60}")
    return "".join(phrase)


def _read(path: PathLike) -> Iterator[tuple[str, str]]:
    """A phrase a line, perhaps with a tab and its class. That is by default the file's name."""
    default = Path(path).name.partition(".")[0]
    for number, line in enumerate(read_lines(path), 1):
        phrase, _, name = line.rstrip().partition("\t")
        if "\t" in name:
            problem = "a lexicon's line holds a phrase, and at most one tab with a class after it"
            raise FileFormatError(path, problem, number)
        yield phrase, name.strip() or default
