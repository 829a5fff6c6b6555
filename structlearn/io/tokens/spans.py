"""JSON Lines with a text and spans of its characters, as doccano and Prodigy save them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from structlearn.errors import InputError
from structlearn.io.tokenizer import Token
from structlearn.io.tokens.json_lines import SPAN_KEYS, JsonLines, first_records, keys_of
from structlearn.io.tokens.layout import PREDICTED, Lines, Sample, Sentence, most
from structlearn.labels import schemes
from structlearn.labels.schemes import Span

_TEXT_KEYS = ("text", "data", "sentence", "content")
_FIELDS = [
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "type", "tag", "entity"),
]


class JsonSpans(JsonLines):
    """Any JSON Lines without tokens and tags. The labels are in BIO."""

    format = "jsonl-spans"

    def __init__(self, sample: Sample, text_key: str, spans: dict[str, list[Any]]) -> None:
        """`spans` has, for each key that can hold spans, those of the first lines."""
        super().__init__(sample, [text_key, *spans])
        filled = [column for column, found in enumerate(spans.values(), 1) if found]
        self.word_column, self.label_column = 0, next(iter(filled), min(1, len(spans)))
        self._tokenizer, self._labels = sample.tokenizer, sample.labels
        self._is_labelled = bool(filled)
        # Predictions are written as the file's spans are, or as their key's usually are.
        example = next((span for found in spans.values() for span in found), None)
        self._is_triple = isinstance(example, list) or (
            example is None and self.names[self.label_column].startswith("label")
        )
        self._fields = _fields(example)

    @classmethod
    def detect(cls, sample: Sample, certain: bool) -> Self | None:
        records = first_records(sample, certain)
        if records is None:
            return None
        values = keys_of(records)
        keys = {key.lower(): key for key in values}
        texts = [keys[name] for name in (*_TEXT_KEYS, *sample.names) if name in keys]
        texts = [key for key in texts if most(isinstance(value, str) for value in values[key])]
        spans = {}
        for key in [keys[name] for name in (*SPAN_KEYS, PREDICTED, *sample.names) if name in keys]:
            found = [item for value in values[key] if isinstance(value, list) for item in value]
            has_lists = not any(isinstance(value, str) for value in values[key])
            if has_lists and all(isinstance(item, list | dict) for item in found):
                spans[key] = found
        return cls(sample, next(iter(texts), "text"), spans)

    def sentences(self, lines: Lines) -> Iterator[Sentence]:
        for sentence in self.records(lines):
            if sentence.record is not None:
                self._read(sentence)
            yield sentence

    def _read(self, sentence: Sentence) -> None:
        text = sentence.raw_text = self.value(sentence, 0)
        if not isinstance(text, str):
            raise self.error(f"{self.title(0)} holds {text!r:.40}, not text", sentence.first_line)
        tokens = self._tokens(sentence)
        if self._labels is not None or self.label_column == 0:  # its spans are not wanted
            sentence.rows = [[token.text] for token in tokens]
        elif sentence.record.get("answer") in ("reject", "ignore"):
            self.note('left out lines whose "answer" is not "accept"', sentence.first_line)
        else:
            entities = self._without_overlaps(self._entities(sentence), sentence.first_line)
            tokens = self._cut(tokens, entities, sentence)
            labels = self._labels_of(tokens, entities, sentence.first_line)
            sentence.rows = [[t.text, label] for t, label in zip(tokens, labels, strict=True)]

    def _tokens(self, sentence: Sentence) -> list[Token]:
        """The tokens that the line gives with their offsets, or else the tokeniser's."""
        text, given = sentence.raw_text or "", sentence.record.get("tokens")
        if not (given and isinstance(given, list) and isinstance(given[0], dict)):
            return self._tokenizer(text)
        places = [self._offsets(token, sentence) for token in given]
        if any(before[1] > after[0] for before, after in pairwise(places)):
            raise self.error("the tokens overlap or are out of order", sentence.first_line)
        return [Token(text[start:end], start, end) for start, end in places]

    def _offsets(self, item: Any, sentence: Sentence) -> tuple[int, int]:
        text, (start, end, _) = sentence.raw_text or "", _as_triple(item)
        if type(start) is not int or type(end) is not int:
            problem = 'expected [start, end, label], or an object with "start", "end" and "label"'
        elif not 0 <= start < end <= len(text):
            problem = f"offsets must rise within the text's {len(text)} characters"
        elif isinstance(item, dict) and item.get("text", text[start:end]) != text[start:end]:
            problem = f"these offsets hold {text[start:end]!r:.40}; they count Unicode code points"
        else:
            return start, end
        raise self.error(f"{item!r:.80}: {problem}", sentence.first_line)

    def _entities(self, sentence: Sentence) -> set[Span]:
        """The spans of characters."""
        if self.keys[self.label_column] == "spans" and "spans" not in sentence.record:
            return set()  # Prodigy leaves the key out
        items = self.value(sentence, self.label_column)
        if not isinstance(items, list):
            problem = f"{self.title(self.label_column)} holds {items!r:.40}, not a list of spans"
            raise self.error(problem, sentence.first_line)
        entities = set()
        for item in items:
            offsets, name = self._offsets(item, sentence), _as_triple(item)[2]
            if type(name) not in (str, int) or not str(name).strip():
                raise self.error(f"{item!r:.80}: the span has no label", sentence.first_line)
            entities.add(Span(str(name).strip(), *offsets))
        return entities

    def _without_overlaps(self, entities: set[Span], line: int) -> list[Span]:
        """In order. Of spans that overlap, the one that starts first stays, and then the longer."""
        kept: list[Span] = []
        for span in sorted(entities, key=lambda span: (span.start, -span.end, span.type)):
            if kept and span.start < kept[-1].end:
                self.note("left out spans that overlap another, as a token has one label", line)
            else:
                kept.append(span)
        return kept

    def _cut(self, tokens: list[Token], entities: list[Span], sentence: Sentence) -> list[Token]:
        """The tokens, cut where a span starts or ends inside one."""
        edges = sorted({edge for span in entities for edge in (span.start, span.end)})
        text, pieces = sentence.raw_text or "", []
        for token in tokens:
            inside = edges[bisect_right(edges, token.start) : bisect_left(edges, token.end)]
            if not inside:
                pieces.append(token)
                continue
            self.note(
                "cut words in which a span starts or ends; check their offsets", sentence.first_line
            )
            pieces += [
                Token(text[a:b], a, b) for a, b in pairwise([token.start, *inside, token.end])
            ]
        return pieces

    def _labels_of(self, tokens: list[Token], entities: list[Span], line: int) -> list[str]:
        starts, found = [token.start for token in tokens], []
        for span in entities:
            first, after = bisect_left(starts, span.start), bisect_left(starts, span.end)
            if first == after:
                self.note("left out spans that hold no word", line)
                continue
            if (tokens[first].start, tokens[after - 1].end) != (span.start, span.end):
                self.note("trimmed spans that start or end with white space", line)
            found.append(Span(span.type, first, after))
        return schemes.encode(found, len(tokens))

    def cells(self, sentence: Sentence, column: int) -> list[str]:
        if column not in (0, self.label_column) or (column and self._labels is not None):
            raise self.error(f"{self.title(column)} holds spans, not a cell for each word")
        return [row[min(column, 1)] for row in sentence.rows]

    def output_column(self, requested: str | None, trained: str | None) -> int | str:
        column = super().output_column(requested, trained)
        if requested:
            return column
        return PREDICTED if self._is_labelled else self.label_column or "spans"

    def render(self, sentence: Sentence, labels: Sequence[str], column: int | str) -> str:
        tokens = self._tokens(sentence) if sentence.rows else []
        spans = [
            (tokens[start].start, tokens[end - 1].end, name)
            for name, start, end in self._found(labels)
        ]
        value = [s if self._is_triple else dict(zip(self._fields, s, strict=True)) for s in spans]
        return self.with_value(sentence, column, value)

    @cached_property
    def _notation(self) -> schemes.Notation | None:
        try:
            return schemes.Notation(self._labels or [])
        except InputError:
            return None

    def _found(self, labels: Sequence[str]) -> list[Span]:
        """The entities. Plain tags make a span of each word."""
        if self._notation is None:
            return [Span(label, place, place + 1) for place, label in enumerate(labels)]
        return self._notation.spans(labels)


def _fields(span: Any) -> list[str]:
    """What a span calls its start, its end and its type: the usual names if it does not say."""
    keys = span if isinstance(span, dict) else {}
    return [next((name for name in names if name in keys), names[0]) for names in _FIELDS]


def _as_triple(span: Any) -> list[Any]:
    """The start, the end and the type, with None for what is missing."""
    if isinstance(span, dict):
        return list(map(span.get, _fields(span)))
    return [*(span if isinstance(span, list) else []), None, None, None][:3]
