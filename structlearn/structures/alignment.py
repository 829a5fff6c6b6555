"""Global alignments: Needleman and Wunsch (1970), with the affine gaps of Gotoh (1982)."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend
from structlearn.kernels.recurrence.rules import Rules
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, check_tensor
from structlearn.structures.listed import Listed
from structlearn.structures.tensors import as_pytree

_GAP = -1


@as_pytree
class Alignment(Listed):
    """Scores for the alignments of B pairs of sequences, of up to N rows and M columns.

    An output is (B, N): the column that each row is matched with, rising, or -1; and -100 past the
    length. Each set of matches counts once. The cost is the number of wrong rows, and the marginals
    are those of the matches.

    Args:
        scores: (B, N, M), for matching row i with column j.
        gap: the score of each unmatched row or column: a number, or a tensor () or (B,) to learn.
        gap_open: what each run of unmatched rows, and each of columns, scores besides. As `gap`.
        lengths: (B, 2), the numbers of rows and of columns. N and M by default.
        backend, validate: as in `Recurrence`.

    >>> same = torch.tensor([list(b"GATTACA")])[:, :, None] == torch.tensor(list(b"GTTAC"))
    >>> Alignment(same * 2.0 - 1, gap=-1.0).argmax()
    tensor([[ 0, -1,  1,  2,  3,  4, -1]])
    """

    def __init__(
        self,
        scores: Tensor,
        *,
        gap: float | Tensor = 0.0,
        gap_open: float | Tensor = 0.0,
        lengths: Tensor | None = None,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        check_tensor("scores", scores, "floats")
        if scores.dim() != 3:
            raise InputError(f"scores must have shape (B, N, M), got {tuple(scores.shape)}")
        gap = _by_pair("gap", gap, scores)
        # The gap of each row is a part of its own, since the cost and `given` tell them apart.
        tensors = [scores, gap[:, None].expand(scores.shape[:2]), gap]
        if not isinstance(gap_open, Real) or gap_open != 0:
            tensors.append(_by_pair("gap_open", gap_open, scores))
        super().__init__(tensors, lengths=lengths, backend=backend, validate=validate)

    @staticmethod
    def define(rules: Rules, *parts: Any) -> Any:
        """Between two matches the rows' gaps come first, so that no set counts twice."""
        matches, row_gaps, column_gap, *opening = parts
        shape, row_gaps = (matches.shape[0] + 1, matches.shape[1] + 1), row_gaps[:, None]
        # The first i rows and j columns are aligned: in any way, or not ending in a column's gap.
        aligned, settled = rules.items(2, *shape)
        matched = rules.items(*shape) if opening else settled
        rules.add(matched[0, 0], rules.empty)
        rules.add(matched[1:, 1:], aligned[:-1, :-1], matches)
        rules.add(aligned, settled)
        if not opening:
            rules.add(settled[1:], settled[:-1], row_gaps)
            rules.add(aligned[:, 1:], aligned[:, :-1], column_gap)
            return aligned
        in_rows, in_columns = rules.items(2, *shape)  # inside a run of gaps
        rules.add(in_rows[1:], matched[:-1], row_gaps, *opening)
        rules.add(in_rows[1:], in_rows[:-1], row_gaps)
        rules.add(in_columns[:, 1:], settled[:, :-1], column_gap, *opening)
        rules.add(in_columns[:, 1:], in_columns[:, :-1], column_gap)
        for whole, case in ((settled, matched), (settled, in_rows), (aligned, in_columns)):
            rules.add(whole, case)
        return aligned

    def _limits(self) -> Sequence[int]:
        return self._tensors()[0].shape[1:]

    def _length_shapes(self) -> list[tuple[int, ...]]:
        return [(self._tensors()[0].shape[0], 2)]

    def _decode(self, listed: Tensor) -> Tensor:
        height, width = self._limits()
        rows = (listed // max(width, 1)).where((listed >= 0) & (listed < height * width), height)
        blank = listed.new_full((*listed.shape[:2], height + 1), _GAP)
        return blank.scatter(2, rows, listed.sub(rows, alpha=width))[..., :height]

    def _picks(self, y: Tensor) -> Sequence[Tensor]:
        (height, width), slots = self._limits(), self._slots()
        rows, matched = self._range(height), slots & (y >= 0)
        columns = y.clamp(max=width).where(matched, width)
        unmatched = matched.new_ones(*y.shape[:-1], width + 1).scatter(-1, columns, False)[..., :-1]
        skipped, passed = (
            slots & ~matched,
            unmatched & (self._range(width) < self._lengths()[:, 1:]),
        )
        picks = [(rows * width + y).where(matched, -1), rows.where(skipped, -1), passed.long() - 1]
        if len(self._tensors()) > len(picks):
            runs = [gaps & ~pad(gaps, (1, 0))[..., :-1] for gaps in (skipped, passed)]
            picks.append(torch.cat(runs, -1).long() - 1)
        return picks

    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        unknown = y == PAD
        matches = (y[..., None] == self._range(self._limits()[1])) | unknown[..., None]
        return matches, (y == _GAP) | unknown

    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        slots, columns = self._slots(), self._lengths()[:, 1:]
        earlier = pad(y, (1, 0), value=_GAP).cummax(-1).values[..., :-1]
        shown, stem = torch.stack([y, columns.expand_as(y)], -1), name + "[{index}] is {value[0]}, "
        outside = "but this pair has {value[1]} columns, and -1 marks an unmatched row"
        return [
            Fault(slots & ((y < _GAP) | (y >= columns)), shown, stem + outside),
            Fault(slots & (y >= 0) & (y <= earlier), shown, stem + "but matched columns must rise"),
        ]


def _by_pair(name: str, score: float | Tensor, scores: Tensor) -> Tensor:
    """A gap's `score` for each pair, (B,)."""
    if isinstance(score, Real):
        dtype = torch.promote_types(scores.dtype, torch.float32)
        return scores.new_full(scores.shape[:1], float(score), dtype=dtype)
    tensor: Any = score
    check_argument(name, tensor, "floats", scores, "scores", (), scores.shape[:1])
    return torch.broadcast_to(tensor, scores.shape[:1])
