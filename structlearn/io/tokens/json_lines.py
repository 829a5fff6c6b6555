"""JSON Lines with a list of tokens and lists of tags, as Hugging Face's data sets are saved."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

from structlearn.io.tokens.layout import (
    PREDICTED,
    Lines,
    Sample,
    Sentence,
    labels_named,
    most,
    word_named,
)
from structlearn.io.tokens.records import Records, as_list, as_values

SPAN_KEYS = ("spans", "entities", "label", "labels", "ents", "annotations")

_OBJECT = re.compile(r"""\ufeff?\s*\{\s*(["'])[^"']*\1\s*:""")
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
_RECORDS_TO_DETECT_FROM = 200


def first_records(sample: Sample, certain: bool) -> list[dict[str, Any]] | None:
    """The objects that the first lines hold, or None if this is no JSON Lines."""
    lines = [line for line in sample.lines[:_RECORDS_TO_DETECT_FROM] if line.strip()]
    if not (certain or most(map(_OBJECT.match, lines), 0.49)):
        return None
    records = []
    for line in lines:
        with suppress(ValueError, RecursionError):  # reading it will name the line
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


def keys_of(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values of each key."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record[key] for record in records if key in record] for key in keys}


class JsonLines(Records):
    """An object a line. Its columns are some of the keys."""

    def __init__(self, sample: Sample, keys: Sequence[str]) -> None:
        super().__init__(sample, keys)
        self.keys, self._may_replace = keys, True

    def output_column(self, requested: str | None, trained: str | None) -> int | str:
        self._may_replace = bool(requested)
        return super().output_column(requested, trained)

    def records(self, lines: Lines) -> Iterator[Sentence]:
        """A sentence without words for each line, with its object unless the line is blank."""
        for number, line in lines:
            yield Sentence(
                number, [line], record=self._parse(line, number) if line.strip() else None
            )

    def _parse(self, line: str, number: int) -> dict[str, Any]:
        try:
            record = json.loads(line.lstrip("\ufeff"))
            if _HALF_CHARACTER.search(line):
                json.dumps(record, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg} at character {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise self.error(f"this line is not valid JSON: {cause}", number) from None
        if not isinstance(record, dict):
            raise self.error(f"expected a JSON object, found {line[:40]!r}", number)
        return record

    def value(self, sentence: Sentence, column: int) -> Any:
        if self.keys[column] not in sentence.record:
            problem = f"this line has no {self.title(column)}; --word and --label name other keys"
            raise self.error(problem, sentence.first_line)
        return sentence.record[self.keys[column]]

    def title(self, column: int) -> str:
        return f'key "{self.keys[column]}"'

    def with_value(self, sentence: Sentence, column: int | str, value: Any) -> str:
        """The sentence's line, with a new value for one key."""
        if sentence.record is None:
            return sentence.lines[0] + "\n"
        key = self.keys[column] if isinstance(column, int) else column
        if not self._may_replace and sentence.record.get(key):
            key = PREDICTED  # the first lines had no labels, but this one has
        return json.dumps(sentence.record | {key: value}, ensure_ascii=False) + "\n"


class JsonTokens(JsonLines):
    """Marked by objects with a list of strings or integers."""

    format = "jsonl-tokens"

    @classmethod
    def detect(cls, sample: Sample, certain: bool) -> Self | None:
        records = first_records(sample, certain)
        if records is None:
            return None
        values = keys_of(records)
        lists = [key for key in values if any(map(_is_list_of_items, values[key]))]
        texts = [key for key in values if most(isinstance(value, str) for value in values[key])]
        if word_named([key.lower() for key in lists]) is None:  # then spaces may part the items
            lists = [k for k in values if k in lists or (k in texts and _is_known(k, sample))]
        layout = cls(sample, lists or ["tokens"])
        has_words, has_tags = (
            layout.keys[layout.word_column] not in texts,
            labels_named(layout.names),
        )
        if any(_holds_spans(key, values[key]) for key in values):
            is_marked = has_words and bool(has_tags)
        else:
            is_marked = has_words or bool(has_tags) or layout.is_named_in(sample)
        return layout if certain or (lists and is_marked) else None

    def is_named_in(self, sample: Sample) -> bool:
        """Whether the user or the model names a key beside that of the words."""
        return bool(set(self.names) & set(sample.names) - {self.names[self.word_column]})

    def sentences(self, lines: Lines) -> Iterator[Sentence]:
        for sentence in self.records(lines):
            if sentence.record is not None:
                sentence.rows = [[word] for word in self.items(sentence, self.word_column)]
                text = sentence.record.get("text")
                sentence.raw_text = text if isinstance(text, str) else None
            yield sentence

    def render(self, sentence: Sentence, labels: Sequence[str], column: int | str) -> str:
        return self.with_value(sentence, column, as_values(labels))


def _is_known(key: str, sample: Sample) -> bool:
    names = [key.lower()]
    return word_named(names) is not None or bool(labels_named(names)) or names[0] in sample.names


def _is_list_of_items(value: Any) -> bool:
    return isinstance(value, list) and bool(as_list(value))


def _holds_spans(key: str, values: Sequence[Any]) -> bool:
    items = [item for value in values if isinstance(value, list) for item in value]
    return key.lower() in SPAN_KEYS and any(isinstance(item, list | dict) for item in items)
