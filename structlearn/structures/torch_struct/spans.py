"""Binary constituency trees, for torch-struct's `TreeCRF`."""

from math import inf

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels import logspace
from structlearn.structures.checks import Fault
from structlearn.structures.torch_struct.layout import Layout


class Spans(Layout):
    """Scores are (B, T, T, L), as [first word, last word, label]. Outputs are (B, 2T-1, 3).

    A sentence of n words has 2n - 1 spans. Any 2n - 1 different spans, of which no two cross, are a
    binary tree: there is no room for more.
    """

    @staticmethod
    def size(shape: tuple[int, ...]) -> int:
        if len(shape) != 4 or shape[1] != shape[2] or shape[3] == 0:
            raise InputError(
                "the scores of a TreeCRF must have shape (B, T, T, L) with L ≥ 1, "
                f"got {tuple(shape)}"
            )
        return shape[1]

    def _listed(self) -> Tensor:
        """The spans that each row of an output has, (B, 2T-1)."""
        count = max(2 * self.shape[1] - 1, 0)
        return torch.arange(count, device=self.lengths.device) < 2 * self.lengths[:, None] - 1

    def _index(self, y: Tensor) -> Tensor:
        """Where each span of `y` stands in a row's flattened scores, (..., B, 2T-1)."""
        _, size, _, labels = self.shape
        first, last = y[..., :2].clamp(0, size - 1).unbind(-1)
        return (first * size + last) * labels + y[..., 2].clamp(0, labels - 1)

    def slots(self) -> Tensor:
        return self._listed()[..., None].expand(-1, -1, 3)

    def used(self) -> Tensor:
        words = torch.arange(self.shape[1], device=self.lengths.device)
        return ((words[:, None] <= words) & (words < self.lengths[:, None, None]))[..., None]

    def centre(self, scores: Tensor) -> Tensor:
        """Every tree has one span for each word, one for the sentence, and n - 2 others."""
        if self.shape[1] == 0:
            return scores
        words = torch.arange(self.shape[1], device=scores.device)
        root = (words[:, None] == 0) & (words == self.lengths[:, None, None] - 1)
        always = (root | (words[:, None] == words))[..., None]
        others = logspace.centre(scores.masked_fill(always, -inf), 1, 2, 3)[0]
        return logspace.centre(scores, 3)[0].where(always, others)

    def potentials(self, scores: Tensor, y_true: Tensor | None) -> tuple[Tensor, Tensor]:
        if y_true is not None:
            right = -self._listed().double()
            scores = scores.flatten(1).scatter_add(1, self._index(y_true), right).view(self.shape)
            scores = scores + 1
        # An empty row is parsed as one word with one label.
        missing = int(self.shape[1] == 0)
        potentials = torch.nn.functional.pad(scores, (0, 0, 0, missing, 0, missing), value=-inf)
        potentials[:, 0, 0, 0] = potentials[:, 0, 0, 0].masked_fill(self.lengths == 0, 0)
        return potentials, self.lengths.clamp(min=1)

    def outputs(self, parts: Tensor) -> Tensor:
        size = parts.shape[1]
        marked, labels = parts.flip(2).flatten(1, 2).max(2)  # parents before their children
        order = marked.argsort(dim=1, descending=True, stable=True)[:, : self._listed().shape[1]]
        return torch.stack([order // size, size - 1 - order % size, labels.gather(1, order)], 2)

    def score(self, scores: Tensor, y: Tensor) -> Tensor:
        rows = torch.arange(self.shape[0], device=y.device)[:, None]
        return scores.flatten(1)[rows, self._index(y)].double().where(self._listed(), 0).sum(-1)

    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        listed = self._listed()
        same = self._index(y)[..., None] == self._index(y_true).where(listed, -1)[..., None, :]
        return (listed & ~same.any(-1)).sum(-1, dtype=torch.float64)

    def faults(self, y: Tensor, name: str) -> list[Fault]:
        listed, labels = self._listed(), self.shape[3]
        first, last, label = y.unbind(-1)
        outside = (first < 0) | (last < first) | (last >= self.lengths[:, None])
        start, end = first[..., None], last[..., None]
        crosses = (start < start.mT) & (start.mT <= end) & (end < end.mT)
        repeats = ((start == start.mT) & (end == end.mT)).tril(-1)
        clashes = ((crosses | repeats) & listed[:, None, :]).any(-1)
        stem = name + "[{index}] is {value}, but "
        within = "n words have 2n - 1 spans (first, last, label), with 0 ≤ first ≤ last < n"
        labelled = f"labels run from 0 to {labels - 1}"
        return [
            Fault(listed & outside, y, stem + within),
            Fault(listed & ((label < 0) | (label >= labels)), y, stem + labelled),
            Fault(listed & clashes, y, stem + "no span of a tree crosses or repeats another"),
        ]
