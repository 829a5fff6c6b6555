"""Label sequences."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf
from typing import Self

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.chain import ops, paths, scanned
from structlearn.kernels.chain.paths import ChainScores
from structlearn.kernels.runtime.custom_ops import Reduction
from structlearn.kernels.runtime.tracing import is_exporting_onnx
from structlearn.structures.checks import Fault, check_argument, check_tensor
from structlearn.structures.labelling import Labelling
from structlearn.structures.nodes import LabelCosts, NodeLabelling
from structlearn.structures.tensors import as_pytree, cast, score_fields

ChainCosts = LabelCosts
_DENSE = torch.strided


@as_pytree
@dataclass(eq=False)
class Chain(NodeLabelling):
    """Scores for B sequences of T labels out of K. An output is (B, T), with -100 where masked.

    A sequence scores the sum of its emissions and transitions, the start score of its first label
    and the end score of its last. A score of `-inf` forbids a part. The marginals are (B, T, K).

    Args:
        emissions: (B, T, K).
        transitions: (K, K), or (B, T-1, K, K) where the edge into position t uses slice t-1.
            Both are indexed [previous, next].
        start, end: (K,).
        mask: (B, T), bools or 0/1 integers. A masked position is not in the chain: its neighbours
            are joined, and nothing stored there is read.
        allowed: (B, T, K) bools, the labels that each position may take.
        costs: "hamming" counts the wrong labels, and "normalized" divides that by the length.
            A tensor gives the cost of a wrong label: (K,) by the true label, or (K, K) as
            [true, predicted] with a zero diagonal. The hinge reads it, and the CRF loss only with
            `margin=True`.
        backend: "auto", "torch", "numba" or "triton". A named back end runs or raises.
        validate: whether to check values. If not, a row with a bad label gives NaN.

    >>> emissions = torch.tensor([[[2.0, 0.0], [0.0, 1.0]]])
    >>> Chain(emissions, torch.zeros(2, 2)).argmax()
    tensor([[0, 1]])
    >>> Chain(emissions, 3 * torch.eye(2)).argmax()  # labels gain by staying the same
    tensor([[0, 0]])
    """

    emissions: Tensor
    transitions: Tensor
    _: KW_ONLY
    start: Tensor | None = None
    end: Tensor | None = None
    mask: Tensor | None = None
    allowed: Tensor | None = None
    costs: ChainCosts = "hamming"
    backend: Backend = "auto"
    validate: bool = True

    scores = score_fields("emissions", "transitions", "start", "end")

    def __post_init__(self) -> None:
        if not self._is_ordinary():
            self._check_arguments()

    def _is_ordinary(self) -> bool:
        """Whether the arguments are the usual ones, which is quicker to see than what is wrong."""
        first, start, end, mask = self.emissions, self.start, self.end, self.mask
        if type(first) is not Tensor or first.dtype is not torch.float32 or first.ndim != 3:
            return False
        (rows, length, labels), device, moves = first.shape, first.device, self.transitions
        try:
            for other in (moves, start, end, mask):
                if other is not None and (other.device != device or other.layout is not _DENSE):
                    return False
            return (
                (
                    moves.dtype is torch.float32
                    and moves.ndim == 2
                    and moves.shape == (labels, labels)
                )
                and (start is None or (start.dtype is torch.float32 and start.shape == (labels,)))
                and (end is None or (end.dtype is torch.float32 and end.shape == (labels,)))
                and (mask is None or (mask.dtype is torch.bool and mask.shape == (rows, length)))
                and (first.layout is _DENSE and labels > 0 and self.allowed is None)
                and (self.backend == "auto" and type(self.costs) is str and self.costs == "hamming")
            )
        except AttributeError:
            return False

    def _check_arguments(self) -> None:
        check_backend(self.backend)
        check_tensor("emissions", first := self.emissions, "floats")
        shape = first.shape
        if len(shape) != 3 or shape[2] == 0:
            raise InputError(f"emissions must have shape (B, T, K) with K ≥ 1, got {tuple(shape)}")
        rows, length, labels = shape
        edges = (rows, max(length - 1, 0), labels, labels)
        check_argument(
            "transitions", self.transitions, "floats", first, "emissions", edges[2:], edges
        )
        if self.start is not None:
            check_argument("start", self.start, "floats", first, "emissions", (labels,))
        if self.end is not None:
            check_argument("end", self.end, "floats", first, "emissions", (labels,))
        self._check_options("emissions", first)

    def parts(self, y: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """How often each row of `y` (B, T) uses each of `scores`; all have a batch axis."""
        counts = paths.path_counts(self._scores(), self._output(y, "y"))
        return tuple(self._of_given_scores(counts))

    def search(self, scores: Sequence[Tensor]) -> Tensor:
        Chain.__post_init__(chain := self._with_scores(scores))
        path: Tensor = ops.viterbi(*chain._scores(), None, None, False, self.backend)
        return path

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.emissions.shape[:2]

    def _tensors(self) -> tuple[Tensor, ...]:
        start, end = self.start, self.end  # spelt out, as every call comes here several times
        ends = () if start is None else (start,)
        return self.emissions, self.transitions, *(ends if end is None else (*ends, end))

    def _is_on_mps(self) -> bool:
        return self.emissions.is_mps

    def _scores(self, dtype: torch.dtype | None = None, mask: Tensor | None = None) -> ChainScores:
        """What the kernels take."""
        emissions, transitions, start, end = self.emissions, self.transitions, self.start, self.end
        if start is None or end is None:
            zeros = emissions.new_zeros(emissions.shape[2], dtype=transitions.dtype)
            start, end = zeros if start is None else start, zeros if end is None else end
        usual = dtype or torch.float32
        if not emissions.dtype is transitions.dtype is start.dtype is end.dtype is usual:
            dtype = dtype or self._dtype()
            emissions, transitions = cast(emissions, dtype), cast(transitions, dtype)
            start, end = cast(start, dtype), cast(end, dtype)
        if self.allowed is not None:
            emissions = emissions.where(self.allowed, -inf)
        if mask is None and ((mask := self.mask) is None or mask.dtype is not torch.bool):
            mask = self._mask()
        return ChainScores(emissions, transitions, start, end, mask)

    def _of_given_scores(self, four: Sequence[Tensor]) -> list[Tensor]:
        """What belongs to `scores`, out of one tensor for each of the kernels' four."""
        given = self.emissions, self.transitions, self.start, self.end
        return [each for each, scores in zip(four, given, strict=False) if scores is not None]

    def _centred(self, dtype: torch.dtype = torch.float64) -> Self:
        return self._with_scores(self._of_given_scores(paths.centre(self._scores(dtype))[0]))

    def _score(self, y: Tensor) -> Tensor:
        return paths.path_score(self._scores(), y)

    def _compare(self, y: Tensor, found: Tensor, with_cost: bool) -> tuple[Tensor, Tensor, Tensor]:
        if not (with_cost and self._fuses):
            return Labelling._compare(self, y, found, with_cost)
        truth, score = self._score(torch.stack([y, found])).to(
            self._dtype()
        )  # the search checked y
        costs = self.part_costs(y).gather(2, found.clamp(min=0)[:, :, None]).sum((1, 2))
        return truth, score, costs

    def _search(self, y_true: Tensor | None, partial: bool = False) -> Tensor:
        if partial or not self._fuses:
            return Labelling._search(self, y_true, partial)
        if y_true is None and is_exporting_onnx():
            return scanned.viterbi(self._scores())
        costs, normalize = (None, False) if y_true is None else self._cost_rule()
        emissions, moves, start, end, mask = self._scores()
        path: Tensor = ops.viterbi(
            emissions, moves, start, end, mask, y_true, costs, normalize, self.backend
        )
        return path

    def _log_partition(self) -> Tensor:
        return ops.forward_backward(*self._scores(), None, self.backend)

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        found = ops.forward_backward.with_gradients(*self._scores(), None, self.backend)
        return found[0], self._of_given_scores(found[1:])

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        chain = self._scores()
        uniforms = chain.emissions.new_empty((n, *chain.mask.shape)).uniform_(generator=generator)
        drawn: Tensor = ops.sample(*chain, uniforms, self.backend)
        return drawn

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        best, scores = ops.topk(*self._scores(), k, self.backend)
        return best, scores

    def _fused_loss(self, name: str, y: Tensor, reduction: Reduction) -> Tensor:
        y = self._output(y, "y")
        scored = self
        if name == "softmax-margin":  # the true labels cost nothing, so this is a CRF loss too
            scored = self._centred(self._dtype())._with_costs(y, partial=False)
        chain = scored._scores(mask=self.mask if self._leaves_the_mask_to_kernels() else None)
        if name in ("hinge", "perceptron"):
            rule = *self._cost_rule(), name == "hinge"
            losses = ops.margin(*chain, y, *rule, self.backend, reduction=reduction)
        else:
            losses = ops.forward_backward(*chain, y, self.backend, reduction=reduction)
        return self._checked_loss(losses, y, fused=True)

    def _leaves_the_mask_to_kernels(self) -> bool:
        """The fused losses check an int64 mask themselves, by making a bad row NaN."""
        return self.validate and self.mask is not None and self.mask.dtype is torch.int64

    def _hidden_faults(self, y_true: Tensor, fused: bool) -> list[Fault]:
        checked = fused and self._leaves_the_mask_to_kernels()
        return self._cost_faults() if checked else self._setting_faults()

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        message = (
            "the true labels of row {0} are forbidden at position {1}: "
            "label {value} scores -inf there, or may not follow what comes before it"
        )
        forbidden = paths.part_scores(self._scores(), y_true[None])[:, :, 0] == -inf
        return [*self._output_faults(y_true, "y", False), Fault(forbidden, y_true, message)]
