"""Words that a tokenizer has cut into pieces."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from structlearn.errors import InputTypeError

WordIds = Sequence[int | None]


def first_piece_mask(word_ids: WordIds | Sequence[WordIds] | Tensor) -> Tensor:
    """The mask of each word's first piece, for a chain over words rather than pieces.

    Args:
        word_ids: for each piece, the index of its word, as a tokenizer's `word_ids()` gives it;
            None or a negative number for special tokens and padding. One sequence, or B of them.

    Returns:
        Bools, (T,) for one sequence. For B sequences, (B, T), with short rows padded on the right.

    >>> sl.nn.first_piece_mask([None, 0, 0, 1, None])
    tensor([False,  True, False,  True, False])
    """
    ids: Any = word_ids.tolist() if hasattr(word_ids, "tolist") else word_ids
    if not isinstance(ids, Sequence):
        raise InputTypeError(f"word_ids must be a list or a tensor, got {type(word_ids).__name__}")
    device = word_ids.device if isinstance(word_ids, Tensor) else None
    if not any(hasattr(row, "__len__") for row in ids):
        return torch.tensor(_firsts(ids), dtype=torch.bool, device=device)
    rows = [_firsts(row) for row in ids]
    length = max(map(len, rows))
    padded = [row + [False] * (length - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.bool, device=device)


def _firsts(row: Any) -> list[bool]:
    ids = row.tolist() if hasattr(row, "tolist") else row
    if not isinstance(ids, Sequence) or not all(i is None or isinstance(i, Integral) for i in ids):
        raise InputTypeError(f"word_ids must hold integers and None, got {row!r:.60}")
    pairs = zip([None, *ids], ids, strict=False)
    return [bool(word is not None and word >= 0 and word != before) for before, word in pairs]
