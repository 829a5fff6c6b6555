"""Dependency trees."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf, nan
from typing import Any, Literal, Self

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError, NotSupportedError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.dependencies import ops, reference, trees
from structlearn.kernels.logspace import centre
from structlearn.kernels.runtime.custom_ops import Reduction
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, check_tensor, cost_faults
from structlearn.structures.labelling import Labelling
from structlearn.structures.lengths import check_lengths, length_faults, lengths_or_full, trim
from structlearn.structures.tensors import as_pytree, cast, score_fields


@as_pytree
@dataclass(eq=False)
class Dependencies(Labelling):
    """Scores for the dependency trees of B sentences of up to T words.

    An output is (B, T): the head of word i+1, with 0 for the root and -100 past the length. A tree
    scores the sum of its arcs, and a score of `-inf` forbids an arc. The marginals are shaped as
    `arcs`. `topk` is offered for projective trees only.

    Args:
        arcs: (B, T+1, T+1), indexed [dependent, head]. Position 0 is the root. Row 0, the diagonal
            and all that lies past a sentence's length are not read.
        lengths: (B,), the number of words, without the root. T by default.
        projective: whether to forbid trees in which two arcs cross, the root's arcs included.
        single_root: whether exactly one word hangs from the root.
        costs: "hamming" counts the words whose head is wrong, and "normalized" divides that by the
            length. A tensor gives the cost of a wrong head: (B, T) by word, or shaped as `arcs` by
            the arc chosen. The hinge reads it, and the CRF loss only with `margin=True`.
        backend: "auto", "torch", "numba" or "triton". A named back end runs or raises. On any of
            them, the non-projective argmax runs on the CPU.
        validate: whether to check values. If not, a row whose heads form no tree gives NaN.

    >>> arcs = torch.tensor([[[0.0, 0, 0], [1, 0, 3], [2, 1, 0]]])
    >>> Dependencies(arcs).argmax()  # word 1 hangs from word 2, and that from the root
    tensor([[2, 0]])
    >>> Dependencies(arcs).given(torch.tensor([[0, -100]])).argmax()
    tensor([[0, 1]])
    """

    arcs: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    projective: bool = False
    single_root: bool = True
    costs: Literal["hamming", "normalized"] | Tensor = "hamming"
    backend: Backend = "auto"
    validate: bool = True

    scores = score_fields("arcs")

    def __post_init__(self) -> None:
        check_backend(self.backend)
        check_tensor("arcs", self.arcs, "floats")
        shape = self.arcs.shape
        if len(shape) != 3 or shape[1] != shape[2] or shape[1] == 0:
            raise InputError(f"arcs must have shape (B, T+1, T+1), got {tuple(shape)}")
        check_lengths(self.lengths, "arcs", self.arcs)
        for name, value in (("projective", self.projective), ("single_root", self.single_root)):
            if not isinstance(value, bool):
                raise InputTypeError(f"{name} must be True or False, got {value!r}")
        if not isinstance(self.costs, str):
            by_word = shape[0], shape[1] - 1
            check_argument("costs", self.costs, "numbers", self.arcs, "arcs", by_word, shape)
        elif self.costs not in ("hamming", "normalized"):
            raise InputError(
                f"costs must be 'hamming', 'normalized' or a tensor, got {self.costs!r}"
            )

    def search(self, scores: Tensor) -> Tensor:
        check_argument("scores", scores, "floats", self.arcs, "arcs", self.arcs.shape)
        heads: Tensor = self._run(ops.best_tree, scores)
        return heads

    def part_costs(self, y_true: Tensor) -> Tensor:
        """What each arc adds to Δ(y_true, y), shaped as `arcs`."""
        wrong = ~self._one_hot(y_true) & self._slots()[:, :, None]
        if isinstance(self.costs, Tensor):
            by_arc = self.costs.dim() == 3
            costs = self.costs if by_arc else torch.nn.functional.pad(self.costs, (1, 0))[..., None]
            return costs.where(wrong & self._arc_mask(), 0)
        if self.costs == "normalized":
            return wrong / self._lengths().clamp(min=1).to(self._dtype())[:, None, None]
        return wrong

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The heads in `y` (B, T) of each row's own words."""
        return trim(self._checked(self._output(y, "y")), self._lengths())

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.arcs.shape[0], self.arcs.shape[1] - 1

    def _lengths(self) -> Tensor:
        return lengths_or_full(self.lengths, self.arcs, self.arcs.shape[1] - 1)

    def _words(self) -> Tensor:
        return trees.word_mask(self._lengths(), self.arcs.shape[1] - 1)

    def _arc_mask(self) -> Tensor:
        return trees.arc_mask(self._lengths(), self.arcs.shape[1] - 1)

    def _slots(self) -> Tensor:
        return torch.nn.functional.pad(self._words(), (1, 0))

    def _labels(self, y: Tensor) -> Tensor:
        return torch.nn.functional.pad(y, (1, 0), value=PAD)

    def _centred(self) -> Self:
        return self._with_scores([centre(self.arcs.double().where(self._arc_mask(), -inf), 2)[0]])

    def _run(
        self,
        op: Callable[..., Any],
        arcs: Tensor,
        *truth: Tensor | None,
        options: tuple[bool, ...] = (),
        **keywords: Any,
    ) -> Any:
        """Call a search or a value op."""
        arcs = arcs if arcs.dtype is torch.float64 else cast(arcs, torch.float32)
        settings = self.projective, self.single_root, *options, self.backend
        return op(arcs, self._lengths(), *truth, *settings, **keywords)

    def _flaws(self, y: Tensor, projective: bool) -> Tensor:
        """What is wrong with each head in `y` (..., B, T)."""
        heads, lengths = y, self._lengths()
        if y.dim() > 2:
            heads, lengths = y.flatten(0, -2), lengths.expand(y.shape[:-1]).flatten()
        flaws: Tensor = ops.flaws(heads, lengths, projective, self.single_root, self.backend)
        return flaws.view(y.shape)

    def _is_flawed(self, y: Tensor) -> Tensor:
        # Crossing arcs are no flaw here, so that a projective parse can be compared with any tree.
        return self._flaws(y, False).any(-1)

    def _sum(self, values: Tensor, y: Tensor, absent: float) -> Tensor:
        misfits = trees.bad_lengths(self._lengths(), y.shape[-1])
        return Labelling._sum(self, values, y, absent).masked_fill(misfits, nan)

    def _score(self, y: Tensor) -> Tensor:
        scores = self._sum(self.arcs, y, -inf)
        if not self.projective:
            return scores
        crossing = (self._flaws(y, True) == trees.CROSSING).any(-1)
        return scores.masked_fill(crossing & ~scores.isnan(), -inf)

    def _log_partition(self) -> Tensor:
        total: Tensor = self._run(ops.log_partition, self.arcs, None)
        return total

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        total, marginals = self._run(ops.log_partition.with_gradients, self.arcs, None)
        return total, [marginals]

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        space = self.projective, self.single_root
        return reference.sample(self.arcs, self._lengths(), *space, n, generator, self.backend)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        if not self.projective:
            raise NotSupportedError("Dependencies offers topk only with projective=True")
        return reference.topk(self.arcs, self._lengths(), self.single_root, k, self.backend)

    def _fused_loss(self, name: str, y: Tensor, reduction: Reduction) -> Tensor | None:
        counts_heads = isinstance(self.costs, str) and self.costs == "hamming"
        if name == "softmax-margin" or (name == "hinge" and not counts_heads):
            return None
        y = self._output(y, "y")
        op, options = (ops.log_partition, ()) if name == "crf" else (ops.margin, (name == "hinge",))
        losses = self._run(op, self.arcs, y, options=options, reduction=reduction)
        return self._checked_loss(losses, y, fused=True)

    def _setting_faults(self) -> list[Fault]:
        faults = length_faults(self.lengths, self.arcs.shape[1] - 1)
        if isinstance(self.costs, str):
            return faults
        read = self._arc_mask() if self.costs.dim() == 3 else self._words()
        return faults + cost_faults(self.costs.where(read, 0), None)

    def _known_faults(self, y: Tensor) -> list[Fault]:
        outside = self._output_faults(y, "y", False)[0]
        return [outside._replace(where=outside.where & (y != PAD))]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        flaws = self._flaws(y, False)
        if may_be_absent:
            flaws = flaws.masked_fill(self._is_absent(y)[..., None], trees.SOUND)
        shown = torch.stack([y, self._lengths()[:, None].expand_as(y)], -1)
        stem = f"row {{{y.dim() - 2}}} of {name} is not a tree: {name}[{{index}}] is {{value[0]}}, "
        problems = {
            trees.OUT_OF_RANGE: "but the heads of this row run from 0 to {value[1]}",
            trees.CYCLE: "and following the heads from there leads into a cycle",
            trees.SECOND_ROOT: "which is a second root. To allow several, pass single_root=False",
        }
        return [Fault(flaws == flaw, shown, stem + problem) for flaw, problem in problems.items()]

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        crossing = self._flaws(y_true, self.projective) == trees.CROSSING
        forbidden = (self.parts(y_true) & (self.arcs == -inf)).any(2)[:, 1:]
        stem = "the true tree of row {0} is forbidden: y[{index}] is {value}, and that arc "
        return [
            *self._output_faults(y_true, "y", False),
            Fault(crossing, y_true, stem + "crosses another, which projective=True does not allow"),
            Fault(forbidden, y_true, stem + "scores -inf"),
        ]
