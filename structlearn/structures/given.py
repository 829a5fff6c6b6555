"""`given`, for a structure that states nothing but its parts and its search."""

from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from structlearn.padding import PAD
from structlearn.structures import indicators
from structlearn.structures.indicators import as_tuple, by_row
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.parts import PartStructure


class Given(PartStructure):
    """The outputs of `whole` that use all the parts in `required`, and none that scores `-inf`.

    A mask can forbid a part but not demand one. So the searches see a bonus on each required part,
    in float64, that outweighs all other scores.
    """

    def __init__(self, whole: PartStructure, required: Tensor) -> None:
        self.whole, self.required, self.scores = whole, required, whole.scores
        self.exact, self.validate = whole.exact, whole.validate

    @classmethod
    def of(cls, structure: PartStructure, y: Tensor) -> Self:
        """The outputs that agree with `y` (B, ...) wherever it is not -100."""
        first, *others = structure._tensors()
        known, used = on_the_cpu(indicators.known_parts)(structure, y)
        return cls(structure._with_scores([first.masked_fill(known & ~used, -inf), *others]), used)

    def parts(self, y: Tensor) -> Any:
        return self.whole.parts(y)

    def part_costs(self, y_true: Tensor) -> Tensor:
        return self.whole.part_costs(y_true)

    def search(self, scores: Any) -> Tensor:
        return self._with_bonus(as_tuple(scores))[0]._search(None)

    def unbatch(self, y: Tensor) -> list[Tensor]:
        return self.whole.unbatch(y)

    def _with_bonus(self, tensors: tuple[Tensor, ...]) -> tuple[PartStructure, Tensor]:
        """`whole` with a bonus as the score of each required part, and what that adds, (B,)."""
        first, *others = [scores.double() for scores in tensors]
        count = by_row(first).shape[1]
        # A score under -1e6 is taken for a mask, which a bonus must not lose its digits to.
        finite = [by_row(scores.detach().nan_to_num(0, 0, 0)) for scores in (first, *others)]
        sizes = [scores.clamp(min=-1e6).abs() for scores in finite]
        # The sum over all other outputs, of which there are under 2^count, then vanishes too.
        bonus = 50 + count + sizes[0].sum(1) + sum(2 * count * size.amax(1) for size in sizes[1:])
        boosted = bonus.view(-1, *[1] * (first.dim() - 1)).where(self.required, first)
        gain = by_row((boosted.detach() - first).where(self.required, 0)).sum(1)
        return self.whole._with_scores([boosted, *others]), gain

    def _disagrees(self, y: Tensor) -> Tensor:
        """Which of the outputs (..., B, ...) lack a required part: (..., B)."""
        rest = [torch.zeros_like(scores) for scores in self._tensors()[1:]]
        counter = self.whole._with_scores([self.required.double(), *rest])
        return counter._score(y) < by_row(self.required).sum(1)

    def _score(self, y: Tensor) -> Tensor:
        return super()._score(y).masked_fill(self._disagrees(y), -inf)

    def _log_partition(self) -> Tensor:
        boosted, gain = self._with_bonus(self._tensors())
        none = self._score(self._search(None).long()) == -inf
        return (boosted._total() - gain).masked_fill(none, -inf)

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        samples = self._with_bonus(self._tensors())[0].sample(n, generator)
        return self._agreeing(samples)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        outputs, found = self._with_bonus(self._tensors())[0].topk(k)
        return self._agreeing(outputs), found.masked_fill(self._disagrees(outputs), -inf)

    def _agreeing(self, y: Tensor) -> Tensor:
        """The outputs (..., B, ...), with those absent that lack a required part."""
        wrong = self._disagrees(y)
        return y.masked_fill(wrong.view(*wrong.shape, *[1] * (y.dim() - wrong.dim())), PAD)

    def _or_absent(self, y: Tensor) -> Tensor:
        return self._agreeing(super()._or_absent(y))
