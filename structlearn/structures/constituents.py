"""Binary constituency trees, by the chart of Cocke, Kasami (1965) and Younger (1967)."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend
from structlearn.kernels.logspace import if_masked
from structlearn.kernels.recurrence.rules import Rules
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.listed import Listed
from structlearn.structures.tensors import as_pytree


@as_pytree
class Constituents(Listed):
    """Scores for the binary trees over B sentences of up to T words, with a label on each span.

    An output is (B, 2T-1, 3): the 2n - 1 spans of n words as (first, last, label), and then -100.
    They are returned parents first, and accepted in any order. The cost is the number of wrong
    labelled spans. `given` and the partial losses take the spans that are known, in any order, with
    -100 for an unknown label and in any other slots.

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

    def _output(self, y: Tensor, name: str, leading: bool = False) -> Tensor:
        """A list of known spans may be shorter than a tree."""
        check_tensor(name, y, "integers")
        missing = self._output_shape(y, leading)[1] - y.shape[-2] if y.dim() >= 3 else 0
        y = pad(y.long(), (0, 0, 0, missing), value=PAD) if missing > 0 else y
        return Listed._output(self, y, name, leading)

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

    def _places(self, y: Tensor) -> Tensor:
        """Where each span of `y` stands in a flat (T, T) table."""
        size = self.scores.shape[1]
        ends = y[..., :2].clamp(0, size - 1)
        return ends[..., 1].add(ends[..., 0], alpha=size)

    def _outlasting(self, places: Tensor, counted: Tensor) -> Tensor:
        """At [i, j], how many of the `counted` spans start at or before i, and end after j."""
        size, ones = self.scores.shape[1], counted.expand_as(places).int()
        table = ones.new_zeros(*places.shape[:-1], size * size).scatter_add(-1, places, ones)
        by_end = table.view(*places.shape[:-1], size, size).cumsum(-1, dtype=ones.dtype)
        begun = by_end.cumsum(-2, dtype=ones.dtype)
        return begun[..., -1:] - begun

    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        """A tree has no room for more spans, so it holds each known one that it does not cross."""
        (rows, size, _, labels), places = self.scores.shape, self._places(y)
        known = self._slots() & (y != PAD).any(2)
        outlasting = self._outlasting(places, known)
        across = outlasting.diagonal(0, 1, 2)  # the known spans that hold both word j and the next
        from_the_left = pad(across[:, :, None] > outlasting, (1, 0, 1, 0))[:, :-1, :-1]
        crosses = from_the_left | (across[:, None] > outlasting)
        others = (y[..., 2:] != self._range(labels)) & (known & (y[..., 2] != PAD))[..., None]
        wrong = others.new_zeros(rows, size * size, labels, dtype=torch.int16)
        wrong = wrong.scatter_add(1, places[..., None].expand_as(others), others.short())
        unsound = self._known_faults(y)[0].where.any(1)[:, None, None]
        return [(wrong.view(self.scores.shape) == 0) & ~(crosses | unsound)[..., None]]

    def _centre(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Every tree has one span for each word, one for the sentence, and n - 2 others."""
        words, lengths = self._range(scores.shape[1]), self._lengths()[:, None, None]
        read = (words[:, None] <= words) & (words < lengths)
        always = (words[:, None] == words) | ((words[:, None] == 0) & (words == lengths - 1))
        best = scores.amax(3).where(read, -inf)
        own = if_masked(best.where(always, 0))
        shared = if_masked(best.masked_fill(always, -inf).amax((1, 2), keepdim=True))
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
        slots, places, size = self._slots(), self._places(y), self.scores.shape[1]
        outlasting = self._outlasting(places, slots).flatten(-2)
        last, order = places % max(size, 1), self._range(y.shape[-2]).expand_as(places)
        crosses = outlasting.gather(-1, last * (size + 1)) > outlasting.gather(-1, places)
        firsts = places.new_full(outlasting.shape, 2 * size).scatter_reduce(
            -1, places, order, "amin"
        )
        clashes = slots & (crosses | (firsts.gather(-1, places) < order))
        message = name + "[{index}] is {value}, but no span of a tree crosses or repeats another"
        return [self._range_fault(y, name), Fault(clashes, y, message)]
