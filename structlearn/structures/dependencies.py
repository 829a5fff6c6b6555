"""Dependency trees."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from structlearn.errors import BackendError, InputError, InputTypeError, NotSupportedError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.dependencies import ops, reference, trees
from structlearn.structures.builtin import BuiltinStructure, as_pytree, cast, entropy_of
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.lengths import check_lengths, length_faults, lengths_or_full, trim


@as_pytree
@dataclass(eq=False)
class Dependencies(BuiltinStructure):
    """Scores for the dependency trees of B sentences of up to T words.

    An output is (B, T): the head of word i+1, with 0 for the root and -100 past the length. A tree
    scores the sum of its arcs, and costs the number of words whose head is wrong. A score of `-inf`
    forbids an arc. The marginals are shaped as `arcs`. `topk` is offered for projective trees only.

    Args:
        arcs: (B, T+1, T+1), indexed [dependent, head]. Position 0 is the root. Row 0, the diagonal
            and all that lies past a sentence's length are not read.
        lengths: (B,), the number of words, without the root. T by default.
        projective: whether to forbid trees in which two arcs cross, the root's arcs included.
        single_root: whether exactly one word hangs from the root.
        backend: "auto", "torch" or "numba". A named back end runs or raises. For scores on a GPU,
            "auto" copies them to the CPU for the argmaxes, the log partition, the marginals and the
            losses; "torch" does so for the non-projective argmaxes only.
        validate: whether to check values. If not, a row whose heads form no tree gives NaN.
    """

    arcs: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    projective: bool = False
    single_root: bool = True
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        check_backend(self.backend)
        if self.backend == "triton":
            raise BackendError("Dependencies has no triton back end; use 'auto'")
        check_tensor("arcs", self.arcs, "floats")
        shape = self.arcs.shape
        if len(shape) != 3 or shape[1] != shape[2] or shape[1] == 0:
            raise InputError(f"arcs must have shape (B, T+1, T+1), got {tuple(shape)}")
        check_lengths(self.lengths, "arcs", self.arcs)
        for name, value in (("projective", self.projective), ("single_root", self.single_root)):
            if not isinstance(value, bool):
                raise InputTypeError(f"{name} must be True or False, got {value!r}")

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The heads in `y` (B, T) of each row's own words."""
        return trim(self._checked(self._output(y, "y")), self._lengths())

    def _tensors(self) -> Iterable[Tensor | None]:
        return (self.arcs,)

    def _output_shape(self) -> tuple[int, ...]:
        return self.arcs.shape[0], self.arcs.shape[1] - 1

    def _lengths(self) -> Tensor:
        return lengths_or_full(self.lengths, self.arcs, self.arcs.shape[1] - 1)

    def _words(self) -> Tensor:
        return trees.word_mask(self._lengths(), self.arcs.shape[1] - 1)

    def _run(
        self,
        op: Callable[..., Any],
        truth: Tensor | None,
        *options: bool,
        dtype: torch.dtype | None = None,
        **keywords: bool,
    ) -> Any:
        """Call a search or a value op on the arcs."""
        inputs = [cast(self.arcs, dtype or self._dtype()), self._lengths(), truth]
        settings = self.projective, self.single_root, *options, self.backend
        if self.backend != "auto" or self.arcs.is_cpu or self.arcs.is_meta:
            return op(*inputs, *settings, **keywords)
        # The torch reference would launch thousands of small kernels, and this makes a few copies.
        found = op(*[None if t is None else t.cpu() for t in inputs], *settings, **keywords)
        device = self.arcs.device
        return found.to(device) if isinstance(found, Tensor) else [t.to(device) for t in found]

    def _flaws(self, y: Tensor, projective: bool) -> Tensor:
        """What is wrong with each head in `y` (..., B, T)."""
        heads, lengths = y, self._lengths()
        if y.dim() > 2:
            heads, lengths = y.flatten(0, -2), lengths.expand(y.shape[:-1]).flatten()
        return ops.flaws(heads, lengths, projective, self.single_root, self.backend).view(y.shape)

    def _score(self, y: Tensor) -> Tensor:
        return trees.tree_score(self.arcs, self._lengths(), y, self._flaws(y, self.projective))

    def _cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        # Crossing arcs are no flaw here, so that a projective parse can be compared with any tree.
        lengths = self._lengths()
        costs = trees.wrong_arcs(lengths, y_true, y).masked_fill(self._flaws(y, False).any(-1), nan)
        costs = costs.masked_fill(trees.is_absent(y, self._words()), inf)
        bad = self._flaws(y_true, False).any(-1) | trees.bad_lengths(lengths, y.shape[-1])
        return costs.masked_fill(bad, nan)

    def _search(self, y_true: Tensor | None) -> Tensor:
        heads: Tensor = self._run(ops.best_tree, y_true)
        return heads

    def _log_partition(self) -> Tensor:
        total: Tensor = self._run(ops.log_partition, None)[0]
        return total

    def _marginals(self) -> Tensor:
        marginals: Tensor = self._run(ops.log_partition, None, need_gradients=True)[1]
        return marginals

    def _entropy(self) -> Tensor:
        found = self._run(ops.log_partition, None, dtype=torch.float64, need_gradients=True)
        return entropy_of(found[0], [(self.arcs, found[1])])

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        space = self.projective, self.single_root
        return reference.sample(self.arcs, self._lengths(), *space, n, generator)

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        if not self.projective:
            raise NotSupportedError("Dependencies offers topk only with projective=True")
        return reference.topk(self.arcs, self._lengths(), self.single_root, k)

    def _margin_loss(self, y_true: Tensor, with_cost: bool) -> Tensor:
        y_true = self._output(y_true, "y")
        return self._checked_loss(self._run(ops.margin, y_true, with_cost)[0], y_true)

    def _likelihood_loss(self, y_true: Tensor) -> Tensor:
        y_true = self._output(y_true, "y")
        return self._checked_loss(self._run(ops.log_partition, y_true)[0], y_true)

    def _setting_faults(self) -> list[Fault]:
        return length_faults(self.lengths, self.arcs.shape[1] - 1)

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        flaws = self._flaws(y, False)
        if may_be_absent:
            flaws = flaws.masked_fill(trees.is_absent(y, self._words())[..., None], trees.SOUND)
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
        forbidden = trees.arc_scores(self.arcs, self._words(), y_true) == -inf
        stem = "the true tree of row {0} is forbidden: y[{index}] is {value}, and that arc "
        return [
            *self._output_faults(y_true, "y", False),
            Fault(crossing, y_true, stem + "crosses another, which projective=True does not allow"),
            Fault(forbidden, y_true, stem + "scores -inf"),
        ]
