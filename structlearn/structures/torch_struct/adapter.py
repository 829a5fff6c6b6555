"""torch-struct's segmentations and constituency trees, as structures."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from importlib import import_module
from math import inf, nan
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from structlearn.errors import BackendError, InputError, InputTypeError, NotSupportedError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.runtime.tracing import is_transformed
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.lengths import check_lengths, length_faults, lengths_or_full, trim
from structlearn.structures.parts import PartStructure
from structlearn.structures.tensors import as_pytree
from structlearn.structures.torch_struct.layout import Layout
from structlearn.structures.torch_struct.segments import Segments
from structlearn.structures.torch_struct.spans import Spans

_LAYOUTS: dict[str, type[Layout]] = {"SemiMarkovCRF": Segments, "TreeCRF": Spans}
# Samples are drawn from copies of the batch, with about this many scores at a time.
_SCORES_AT_ONCE = 2**16


def _semirings() -> Any:
    return import_module("structlearn.structures.torch_struct.semirings")


@as_pytree
@dataclass(eq=False)
class TorchStruct(PartStructure):
    """Segmentations or constituency trees, searched by torch-struct.

    **"SemiMarkovCRF"** cuts N - 1 tokens into labelled segments. Positions 0 to N - 1 are the
    boundaries around the tokens, and a length counts positions: one more than the tokens.
    `scores[b, t, w, previous, next]`, of shape (B, N-1, K, C, C), scores a segment with the label
    `next` that runs from position t to t + w, for 1 ≤ w < K. An output is (B, N): at position 0 the
    label before the first segment, and from there on the label of the segment that ends at the
    position, or -1. Its cost is the number of wrong entries.

    **"TreeCRF"** builds a binary tree over T words. `scores[b, first, last, label]`, of shape
    (B, T, T, L), scores a span, with both ends included. An output is (B, 2T-1, 3): the 2n - 1
    spans of n words as (first, last, label), returned parents first, and accepted in any order. Its
    cost is the number of wrong labelled spans.

    Outputs are padded with -100, and marginals are shaped as `scores`. A score of `-inf` forbids a
    part. Scores that no output can use are not read.

    Args:
        kind: "SemiMarkovCRF" or "TreeCRF".
        scores: see above.
        lengths: (B,). By default every row is full.
        backend: "auto" or "torch", which are the same. They run on any device.
        validate: whether to check values. If not, a row with a bad output gives NaN.

    >>> scores = torch.zeros(1, 3, 3, 1)
    >>> scores[0, 1, 2] = 1  # for joining the last two words
    >>> sl.TorchStruct("TreeCRF", scores).argmax()[0, :, :2].tolist()
    [[0, 2], [0, 0], [1, 2], [1, 1], [2, 2]]
    """

    kind: Literal["SemiMarkovCRF", "TreeCRF"]
    scores: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _LAYOUTS:
            error = InputError if isinstance(self.kind, str) else InputTypeError
            raise error(f"kind must be 'SemiMarkovCRF' or 'TreeCRF', got {self.kind!r}")
        check_backend(self.backend)
        if self.backend not in ("auto", "torch"):
            raise BackendError(f"TorchStruct has no {self.backend} back end; use 'auto'")
        check_tensor("scores", self.scores, "floats")
        self._size()
        check_lengths(self.lengths, "scores", self.scores)

    @classmethod
    def of(cls, distribution: Any, *, validate: bool = True) -> "TorchStruct":
        """The structure that a `torch_struct.SemiMarkovCRF` or `TreeCRF` stands for.

        Label pairs are turned round, so `scores` and `marginals()` are indexed [previous, next].
        """
        kind: Any = next(
            (c.__name__ for c in type(distribution).mro() if c.__name__ in _LAYOUTS), 0
        )
        if not kind:
            raise InputTypeError(
                "distribution must be a torch_struct.SemiMarkovCRF or TreeCRF, got "
                f"{type(distribution).__name__}. For chains and dependencies, use Chain and "
                "Dependencies"
            )
        scores, lengths = distribution.log_potentials, distribution.lengths
        lengths = None if lengths is None else torch.as_tensor(lengths, device=scores.device)
        structure = cls(kind, scores, lengths=lengths, validate=validate)
        return replace(structure, scores=scores.mT) if kind == "SemiMarkovCRF" else structure

    def parts(self, y: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            zeros = torch.zeros(self.scores.shape, device=y.device, requires_grad=True)
            total = self._layout().score(zeros, self._output(y, "y")).sum()
            return torch.autograd.grad(total, zeros)[0]

    def search(self, scores: Tensor) -> Tensor:
        return self._with_scores([scores])._choose(_semirings().best(1))[0][0]

    def part_costs(self, y_true: Tensor) -> Tensor:
        if self.kind == "SemiMarkovCRF":
            raise self._lacks("part_costs for segments: the label at position 0 is in no part")
        return (self.parts(y_true) == 0) & self._layout().used()

    def unbatch(self, y: Tensor) -> list[Tensor]:
        """The positions or spans in `y` (B, ...) that each row has."""
        slots = self._layout().slots()
        counts = (slots if slots.dim() == 2 else slots[..., 0]).sum(1)
        return trim(self._checked(self._output(y, "y")), counts)

    def _size(self) -> int:
        return _LAYOUTS[self.kind].size(self.scores.shape)

    def _lengths(self) -> Tensor:
        return lengths_or_full(self.lengths, self.scores, self._size())

    def _layout(self) -> Layout:
        return _LAYOUTS[self.kind](self.scores.shape, self._lengths().clamp(0, self._size()))

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self._layout().slots().shape

    def _bad_lengths(self) -> Tensor:
        return self._lengths() != self._layout().lengths

    def _bad_rows(self) -> Tensor:
        """The rows that read a NaN or `+inf`, or whose length is out of range."""
        unusable = self._layout().used() & ~(self.scores < inf)
        return unusable.flatten(1).any(1) | self._bad_lengths()

    def _is_absent(self, y: Tensor) -> Tensor:
        slots = self._layout().slots()
        return ((y == PAD) | ~slots).flatten(1 - slots.dim()).all(-1) & slots.flatten(1).any(1)

    def _is_flawed(self, y: Tensor) -> Tensor:
        return torch.stack([f.where.any(-1) for f in self._layout().faults(y, "y")]).any(0)

    def _score(self, y: Tensor) -> Tensor:
        scores = self._layout().score(self.scores, y).masked_fill(self._is_flawed(y), nan)
        return scores.masked_fill(self._is_absent(y), -inf).masked_fill(self._bad_lengths(), nan)

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        costs = self._layout().cost(y_true, y).masked_fill(self._is_flawed(y), nan)
        costs = costs.masked_fill(self._is_absent(y), inf)
        return costs.masked_fill(self._is_flawed(y_true) | self._bad_lengths(), nan)

    def _refuse_transforms(self) -> None:
        """The searches run autograd inside, which `torch.func` forbids and which drops tangents."""
        if is_transformed() or forward_ad.unpack_dual(self.scores).tangent is not None:
            raise NotSupportedError(
                "TorchStruct works with neither torch.func nor dual tensors. "
                "Use backward or torch.autograd.grad"
            )

    def _totals(self, semiring: Any, y_true: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The semiring's results (k, B), and the new tensor of potentials that they come from."""
        self._refuse_transforms()
        layout, bad = self._layout(), self._bad_rows()
        scores = self.scores.double().where(layout.used(), -inf)
        scores = scores.masked_fill(bad.view(-1, *[1] * (scores.dim() - 1)), -inf)
        potentials, lengths = layout.potentials(scores, y_true)
        if len(scores) == 0:  # torch-struct cannot take an empty batch
            total = potentials.requires_grad_().flatten(1).sum(1)
            return total.expand(semiring.size(), 0), potentials
        totals: Tensor = _semirings().totals(self.kind, semiring, potentials, lengths)
        # Without the first mask, a row with no output would get a gradient.
        return totals.masked_fill(totals == -inf, -inf).masked_fill(bad, nan), potentials

    def _detached(self, copies: int = 1) -> "TorchStruct":
        """Copies of this batch, one after another, that share no tensor and no graph with it."""
        scores, lengths = [torch.cat([t] * copies) for t in (self.scores.detach(), self._lengths())]
        return replace(self, scores=scores, lengths=lengths)

    def _choose(
        self, semiring: Any, y_true: Tensor | None = None, copies: int = 1
    ) -> tuple[Tensor, Tensor]:
        """The outputs (k, copies·B, ...) that a semiring picks, and their totals (k, copies·B)."""
        with torch.inference_mode(False), torch.enable_grad():
            batch = self._centred()._detached(copies)
            totals, potentials = batch._totals(semiring, y_true)
            parts = [torch.autograd.grad(t.sum(), potentials, retain_graph=True)[0] for t in totals]
        layout, totals = batch._layout(), totals.detach()
        outputs = torch.stack([layout.outputs(marks) for marks in parts])
        found = totals.isfinite().view(*totals.shape, *[1] * (outputs.dim() - 2))
        return outputs.where(found & layout.slots(), PAD), totals

    def _centred(self) -> Self:
        layout = self._layout()
        return self._with_scores([layout.centre(self.scores.double().where(layout.used(), -inf))])

    def _given(self, y: Tensor) -> Self:
        raise self._lacks("given")

    def _or_absent(self, y: Tensor) -> Tensor:
        return y

    def _search(self, y_true: Tensor | None, partial: bool = False) -> Tensor:
        if y_true is None:
            return self.search(self.scores)
        return self._choose(_semirings().best(1), y_true)[0][0]

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        return self._choose(_semirings().best(k))

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        semiring, shape = _semirings().sampling(generator), self._layout().slots().shape
        step = max(_SCORES_AT_ONCE // max(self.scores.numel(), 1), 1)
        counts = [min(step, n - done) for done in range(0, n, step)]
        return torch.cat([self._choose(semiring, None, c)[0].view(c, *shape) for c in counts])

    def _is_recording(self) -> bool:
        return torch.is_grad_enabled() and self.scores.requires_grad

    def _log_partition(self) -> Tensor:
        return self._total_with_costs(None, False)

    def _total_with_costs(self, y_true: Tensor | None, partial: bool) -> Tensor:
        with torch.set_grad_enabled(self._is_recording()):
            return self._totals(_semirings().Log, y_true)[0][0]

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        self._refuse_transforms()
        total, (marginals,) = PartStructure._marginals(self)
        bad = total.isnan().view(-1, *[1] * (marginals.dim() - 1)) & self._layout().used()
        return total, [marginals.masked_fill(bad, nan)]

    def _setting_faults(self) -> list[Fault]:
        return length_faults(self.lengths, self._size())

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        faults = self._layout().faults(y, name)
        if not may_be_absent:
            return faults
        present = ~self._is_absent(y)[..., None]
        return [fault._replace(where=fault.where & present) for fault in faults]

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        *flaws, forbidden = PartStructure._truth_faults(self, y_true)
        return [*flaws, *self._layout().truth_faults(y_true), forbidden]
