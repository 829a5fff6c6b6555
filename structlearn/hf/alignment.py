"""From words and their labels to pieces and theirs."""

import warnings
from collections.abc import Sequence
from itertools import chain, compress
from operator import ne
from typing import Any

from structlearn.errors import DataWarning, InputError, InputTypeError
from structlearn.hf.names import checked_names, name_of, scheme_of
from structlearn.labels import schemes
from structlearn.nn.pieces import first_piece_mask
from structlearn.padding import PAD


def tokenize_and_align(
    tokenizer: Any,
    sentences: Sequence[Sequence[str]],
    tags: Sequence[Sequence[str | int]] | None = None,
    labels: Sequence[str] | None = None,
    *,
    scheme: str | None = "auto",
    **options: Any,
) -> Any:
    """Cut sentences of words into pieces, and put each word's label on its first piece.

    Labels that break the scheme, as a stray I- does, are repaired and counted in a `DataWarning`.
    So are words lost to truncation. A word that the tokenizer would drop becomes its unknown token.

    Args:
        tokenizer: a fast tokenizer. RoBERTa's needs `add_prefix_space=True`.
        sentences: B lists of words.
        tags: for each word, its label's name or number.
        labels, scheme: as the model was given them.
        options: for the tokenizer, such as `truncation`, `padding` and `return_tensors`.

    Returns:
        The tokenizer's batch, with "labels" if there are `tags`, and otherwise with "chain_mask".

    >>> from transformers import BertTokenizer
    >>> tokenizer = BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "in": 3, "os": 4, "##lo": 5})
    >>> batch = sl.hf.tokenize_and_align(tokenizer, [["in", "oslo"]], [[0, 1]], ["O", "B-LOC"])
    >>> batch.tokens(), batch["labels"]
    (['[CLS]', 'in', 'os', '##lo', '[SEP]'], [[-100, 0, 1, -100, -100]])
    """
    if any(isinstance(words, str) for words in sentences):
        raise InputTypeError("sentences must be lists of words, not strings")
    if options.get("return_overflowing_tokens"):
        raise InputError("overflowing tokens cannot be aligned; Tagger reads long texts in windows")
    tensor_type = options.pop("return_tensors", None)
    blank = {word for word in set().union(*sentences) if not tokenizer.tokenize(word)}
    words = [[tokenizer.unk_token if word in blank else word for word in row] for row in sentences]
    batch = tokenizer(words, is_split_into_words=True, **options)
    word_ids = [batch.word_ids(row) for row in range(len(words))]
    masks = [first_piece_mask(ids).tolist() for ids in word_ids]
    if lost := sum(map(len, words)) - sum(map(sum, masks)):
        warnings.warn(f"{lost:,} words were cut off, and get no label", DataWarning, stacklevel=2)
    if tags is None:
        batch["chain_mask"] = masks
    elif labels is None:
        raise InputError("tags need labels, the model's label names in order")
    else:
        _check_paired(sentences, tags)
        kept = [
            [row[word] for word in compress(ids, mask)]
            for row, ids, mask in zip(tags, word_ids, masks, strict=True)
        ]
        numbers = map(
            iter, _repaired(kept, names := checked_names(labels), scheme_of(names, scheme))
        )
        batch["labels"] = [
            [next(row) if first else PAD for first in mask]
            for row, mask in zip(numbers, masks, strict=True)
        ]
    return batch.convert_to_tensors(tensor_type)


def _check_paired(sentences: Sequence[Sequence[str]], tags: Sequence[Sequence[Any]]) -> None:
    if len(sentences) != len(tags):
        raise InputError(f"there are {len(sentences)} sentences, but tags has {len(tags)}")
    for row, (words, own) in enumerate(zip(sentences, tags, strict=True)):
        if len(words) != len(own):
            raise InputError(f"sentences[{row}] has {len(words)} words, but {len(own)} tags")


def _repaired(tags: list[list[Any]], names: list[str], scheme: str | None) -> list[list[int]]:
    """The numbers of `tags`, made well formed."""
    given = [[name_of(tag, names, f"tags[{row}]") for tag in own] for row, own in enumerate(tags)]
    proper, numbers = given, {name: number for number, name in enumerate(names)}
    if scheme is not None:
        notation = schemes.Notation(names, scheme)
        proper = [notation.convert(own, scheme) for own in given]
    for label in sorted(set().union(*proper) - numbers.keys()):
        raise InputError(f"{scheme} needs the label {label}: add it, or name another scheme")
    if changed := sum(map(ne, chain.from_iterable(given), chain.from_iterable(proper))):
        problem = f"repaired {changed:,} of the labels, which broke the {scheme} scheme"
        warnings.warn(problem, DataWarning, stacklevel=3)
    return [[numbers[label] for label in own] for own in proper]
