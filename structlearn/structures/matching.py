"""Bipartite matchings, by SciPy's solver: Crouse (2016), "On implementing 2D assignment"."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from math import inf, nan
from typing import Self

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError, NotSupportedError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.logspace import centre, if_masked
from structlearn.kernels.runtime.custom_ops import define_function
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, check_tensor
from structlearn.structures.labelling import Labelling
from structlearn.structures.lengths import length_faults, lengths_or_full, outside, trim
from structlearn.structures.tensors import as_pytree


@as_pytree
@dataclass(eq=False)
class Matching(Labelling):
    """Scores for giving each of N rows its own column out of M, in B problems.

    An output is (B, N): distinct columns, and -100 past the length. The cost is the number of wrong
    rows. The sum over matchings is a permanent, for which no fast method is known, so there is no
    log partition: train with `hinge_loss` or `perceptron_loss`.

    Args:
        scores: (B, N, M) with N ≤ M. `-inf` forbids a pair.
        lengths: (B, 2), the numbers of rows and of columns; or (B,), of rows alone.
        backend: taken for likeness with the other structures. The search is always SciPy's, on the
            CPU, so scores on a GPU are copied there.
        validate: whether to check values. If not, a bad row gives NaN.

    >>> Matching(torch.tensor([[[3.0, 2.0, 0.0], [3.0, 0.0, 1.0]]])).argmax()
    tensor([[1, 0]])
    """

    scores: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("scores", self.scores, "floats")
        shape = tuple(self.scores.shape)
        if len(shape) != 3 or shape[1] > shape[2] or shape[2] == 0:
            raise InputError(f"scores must have shape (B, N, M) with N ≤ M and M ≥ 1, got {shape}")
        if self.lengths is not None:
            shapes = (shape[0], 2), shape[:1]
            check_argument("lengths", self.lengths, "integers", self.scores, "scores", *shapes)

    def search(self, scores: Tensor) -> Tensor:
        check_argument("scores", scores, "floats", self.scores, "scores", self.scores.shape)
        centred = self._with_scores([scores.detach()])._centred()
        found: Tensor = _best_matchings(centred.scores, self._lengths())
        return found

    def part_costs(self, y_true: Tensor) -> Tensor:
        return ~self._one_hot(y_true) & self._slots()[..., None]

    def unbatch(self, y: Tensor) -> list[Tensor]:
        return trim(self._checked(self._output(y, "y")), self._lengths()[:, 0])

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.scores.shape[:2]

    def _lengths(self) -> Tensor:
        """(B, 2)."""
        if self.lengths is not None and self.lengths.dim() == 1:
            return torch.nn.functional.pad(
                self.lengths.long()[:, None], (0, 1), value=self._width()
            )
        return lengths_or_full(self.lengths, self.scores, *self.scores.shape[1:])

    def _width(self) -> int:
        return self.scores.shape[2]

    def _slots(self) -> Tensor:
        rows = torch.arange(self.scores.shape[1], device=self.scores.device)
        return rows < self._lengths()[:, :1]

    def _centred(self) -> Self:
        """Every matching uses each row once, and in a square problem each column."""
        rows, columns = self._lengths()[:, :, None, None].unbind(1)
        read = torch.arange(self._width(), device=rows.device) < columns
        scores = self.scores.double().where(read & self._slots()[..., None], -inf)
        if scores.shape[1]:
            scores = scores - if_masked(scores.detach().amax(1, keepdim=True)) * (rows == columns)
        return self._with_scores([centre(scores, 2)[0]])

    def _is_flawed(self, y: Tensor) -> Tensor:
        return torch.cat([fault.where for fault in self._flaws(y, "y")], -1).any(-1)

    def _sum(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        misfits = outside(self._lengths(), *self.scores.shape[1:]).any(1)
        return Labelling._sum(self, values, y, absent).masked_fill(misfits, nan)

    def _score(self, y: Tensor) -> Tensor:
        return self._sum(self.scores, y, -inf)

    def _lacks(self, method: str) -> NotSupportedError:
        if method == "topk":
            return Labelling._lacks(self, method)
        return NotSupportedError(
            "Matching has no log partition, and so no marginals, entropy, samples or CRF loss: the "
            "sum over matchings is a permanent, which is intractable. Train with hinge_loss"
        )

    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        slots, columns = self._slots(), self._lengths()[:, 1:]
        places = y.clamp(0, self._width() - 1)
        uses = y.new_zeros(*y.shape[:-1], self._width())
        uses = uses.scatter_add(-1, places, slots.long().expand_as(y)).gather(-1, places)
        shown, stem = torch.stack([y, columns.expand_as(y)], -1), name + "[{index}] is {value[0]}, "
        beyond = slots & ((y < 0) | (y >= columns))
        return [
            Fault(beyond, shown, stem + "but this problem has {value[1]} columns"),
            Fault(slots & (uses > 1), shown, stem + "but so is another row: columns are distinct"),
        ]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        present = ~(self._is_absent(y) & may_be_absent)[..., None]
        return [fault._replace(where=fault.where & present) for fault in self._flaws(y, name)]

    def _known_faults(self, y: Tensor) -> list[Fault]:
        beyond = self._flaws(y, "y")[0]
        return [beyond._replace(where=beyond.where & (y != PAD))]

    def _setting_faults(self) -> list[Fault]:
        if self.lengths is None:
            return []
        faults = length_faults(self.lengths, *self.scores.shape[1 : 1 + self.lengths.dim()])
        lengths = self._lengths()
        message = "lengths[{index}] is {value}, but a matching needs as many columns as rows"
        return [*faults, Fault(lengths[:, 0] > lengths[:, 1], lengths, message)]


def _assign(scores: Tensor, lengths: Tensor) -> Tensor:
    """The best matchings, (B, N). A row that has none, or holds NaN or `+inf`, is -100."""
    from scipy.optimize import linear_sum_assignment  # importing it takes half a second

    found = np.full(scores.shape[:2], PAD, np.int64)
    for row, table, (height, width) in zip(
        found, scores.numpy(force=True), lengths.tolist(), strict=True
    ):
        if 0 <= height <= min(width, len(table)) and width <= table.shape[1]:
            with suppress(ValueError):  # which is how SciPy reports either
                row[:height] = linear_sum_assignment(table[:height, :width], maximize=True)[1]
    return torch.from_numpy(found).to(scores.device)


_best_matchings = define_function(
    "matching_assign",
    "(Tensor scores, Tensor lengths) -> Tensor",
    _assign,
    lambda scores, _: scores.new_empty(scores.shape[:2], dtype=torch.int64),
    capturable=False,
)
