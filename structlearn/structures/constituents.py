"""Binary constituency trees, by the chart of Cocke, Kasami (1965) and Younger (1967)."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend
from structlearn.kernels.recurrence.rules import Rules
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.listed import Listed, if_large
from structlearn.structures.tensors import as_pytree


@as_pytree
class Constituents(Listed):
    """Scores for the binary trees over B sentences of up to T words, with a label on each span.

    An output is (B, 2T-1, 3): the 2n - 1 spans of n words as (first, last, label), and then -100.
    They are returned parents first, and accepted in any order. The cost is the number of wrong
    labelled spans. `given` and the partial losses take the spans that are known, in any order, with
    -100 in the other slots and for an unknown label.

    Args:
        scores: (B, T, T, L), as [first word, last word, label]. Only first ≤ last is read.
        lengths: (B,), the number of words. T by default.
        backend, validate: as in `Recurrence`.

    >>> scores = torch.zeros(1, 3, 3, 1)
    >>> scores[0, 1, 2] = 1
    >>> Constituents(scores).argmax()[0, :, :2].tolist()  # (a (b c))
    [[0, 2], [0, 0], [1, 2], [1, 1], [2, 2]]
    """

    def __init__(
        self,
        scores: Tensor,
        *,
        lengths: Tensor | None = None,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        check_tensor("scores", scores, "floats")
        if scores.dim() != 4 or scores.shape[1] != scores.shape[2] or scores.shape[3] == 0:
            shape = tuple(scores.shape)
            raise InputError(f"scores must have shape (B, T, T, L) with L ≥ 1, got {shape}")
        super().__init__(scores, lengths=lengths, backend=backend, validate=validate)

    @staticmethod
    def define(rules: Rules, *parts: Any) -> Any:
        (spans,), size = parts, len(parts[0])
        labelled, tree, words = rules.items(size, size), rules.items(size, size), np.arange(size)
        rules.add(labelled[..., None], spans)
        rules.add(tree[words, words], labelled[words, words])
        for width in range(1, size):
            first = words[:-width, None]
            split, last = first + words[:width], first + width
            halves = tree[first, split], tree[split + 1, last]
            rules.add(tree[first, last], labelled[first, last], *halves)
        return [rules.empty, *tree[:1].flat]

    def _length_shapes(self) -> list[tuple[int, ...]]:
        return [self.scores.shape[:1]]

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.scores.shape[0], max(2 * self.scores.shape[1] - 1, 0), 3

    def _slots(self) -> Tensor:
        return self._range(max(2 * self.scores.shape[1] - 1, 0)) < 2 * self._lengths()[:, None] - 1

    def _decode(self, listed: Tensor) -> Tensor:
        _, size, _, labels = self.scores.shape
        spans = listed // labels if labels > 1 else listed
        first = spans // max(size, 1)
        return torch.stack(
            [first, spans.sub(first, alpha=size), listed.sub(spans, alpha=labels)], 3
        )

    def _picks(self, y: Tensor) -> Sequence[Tensor]:
        (_, size, _, labels), (first, last, label) = self.scores.shape, y.unbind(-1)
        return [((first * size + last) * labels + label).where(self._slots(), -1)]

    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        """A tree has no room for more spans, so it holds each known one that it does not cross."""
        (rows, size, _, labels), words = self.scores.shape, self._range(self.scores.shape[1])
        known = self._slots() & (y != PAD).any(2)
        first, last = y[..., :2].clamp(0, size - 1).unbind(2)
        # Of the known spans that start at a word, the farthest end; and the other way round.
        ends = y.new_zeros(rows, size).scatter_reduce(1, first, last * known, "amax")
        starts = y.new_zeros(rows, size).scatter_reduce(1, last, (size - 1 - first) * known, "amax")
        later = words[:, None] < words
        crosses = (ends[:, None] * later).cummax(2).values > words
        crosses |= ((starts.flip(1)[:, None] * later).cummax(2).values > words).flip(1, 2).mT
        named = known & (y[..., 2] != PAD)
        others = (y[..., 2:] != self._range(labels)) & named[..., None]
        places = (first * size + last)[..., None].expand_as(others)
        wrong = others.new_zeros(rows, size * size, labels, dtype=torch.int32)
        wrong = wrong.scatter_add(1, places, others.int()).view(self.scores.shape) > 0
        return [
            ~(crosses[..., None] | wrong | self._known_faults(y)[0].where.any(1).view(-1, 1, 1, 1))
        ]

    def _centre(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Every tree has one span for each word, one for the sentence, and n - 2 others."""
        words, lengths = self._range(scores.shape[1]), self._lengths()[:, None, None]
        read = (words[:, None] <= words) & (words < lengths)
        always = (words[:, None] == words) | ((words[:, None] == 0) & (words == lengths - 1))
        best = scores.amax(3).where(read, -inf)
        own = if_large(best.where(always, 0))
        shared = if_large(best.masked_fill(always, -inf).amax((1, 2), keepdim=True))
        total = own.sum((1, 2)) + (shared * (lengths - 2)).flatten()
        return own.where(always, shared)[..., None], total

    def _range_fault(self, y: Tensor, name: str) -> Fault:
        first, last, label = y.unbind(-1)
        outside = (first < 0) | (last < first) | (last >= self._lengths()[:, None])
        message = (
            name + "[{index}] is {value}, but n words have 2n - 1 spans (first, last, label), with "
            f"0 ≤ first ≤ last < n and labels from 0 to {self.scores.shape[3] - 1}"
        )
        return Fault(
            self._slots() & (outside | (label < 0) | (label >= self.scores.shape[3])), y, message
        )

    def _known_faults(self, y: Tensor) -> list[Fault]:
        unlabelled = (y == PAD) & (self._range(3) == 2)
        fault = self._range_fault(y.masked_fill(unlabelled, 0), "y")
        return [Fault(fault.where & (y != PAD).any(2), y, fault.message)]

    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        """Any 2n - 1 different spans, of which no two cross, are a binary tree."""
        slots, (first, last) = self._slots(), y[..., None, :2].int().unbind(-1)
        crosses = (first < first.mT) & (first.mT <= last) & (last < last.mT)
        repeats = ((first == first.mT) & (last == last.mT)).tril(-1)
        clashes = slots & ((crosses | repeats) & slots[:, None]).any(-1)
        message = name + "[{index}] is {value}, but no span of a tree crosses or repeats another"
        return [self._range_fault(y, name), Fault(clashes, y, message)]
