"""Segmentations and constituency trees in torch-struct's layouts, on our own searches."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.backends import Backend
from structlearn.kernels.recurrence.rules import Rules
from structlearn.labels.segments import INSIDE
from structlearn.padding import PAD
from structlearn.structures import segments
from structlearn.structures.checks import Fault, check_tensor
from structlearn.structures.constituents import Constituents
from structlearn.structures.indicators import as_tuple
from structlearn.structures.listed import Listed
from structlearn.structures.parts import PartStructure
from structlearn.structures.tensors import as_pytree


class _SemiMarkov(Listed):
    """The parts are the segments of widths from 1, and the label at position 0, which scores 0."""

    def __init__(self, scores: Tensor, **options: Any) -> None:
        check_tensor("scores", scores, "floats")
        shape = tuple(scores.shape)
        if len(shape) != 5 or shape[2] < 2 or shape[3] != shape[4] or shape[3] == 0:
            raise InputError(
                "the scores of a SemiMarkovCRF must have shape (B, N-1, K, C, C) "
                f"with K ≥ 2 and C ≥ 1, got {shape}"
            )
        super().__init__([scores[:, :, 1:], scores.new_zeros(shape[0], shape[3])], **options)

    @staticmethod
    def define(rules: Rules, *parts: Any) -> Any:
        moves, first = parts
        size, widest, labels, _ = moves.shape
        rules.limit = 2**31  # there are no more ways than scores
        reached, done = rules.items(size + 1, labels), rules.items(size + 1)
        rules.add(reached[0], first)
        rules.add(done[:, None], reached)
        for width in range(1, min(widest, size) + 1):
            segment = moves[: size + 1 - width, width - 1]
            rules.add(reached[width:, None, :], reached[:-width, :, None], segment)
        return [rules.empty, *done]

    def part_costs(self, y_true: Tensor) -> Any:
        _, _, widest, labels, _ = shape = self.scores[0].shape
        wrong = segments.contradictions(y_true[:, 1:], widest, labels)[..., None, :].expand(shape)
        return wrong, (y_true[:, :1] != self._range(labels)) & (y_true[:, :1] != PAD)

    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        return [costs == 0 for costs in self.part_costs(y)]

    def _limits(self) -> Sequence[int]:
        return [self.scores[0].shape[1] + 1]

    def _length_shapes(self) -> list[tuple[int, ...]]:
        return [self.scores[0].shape[:1]]

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        return self.scores[0].shape[0], *self._limits()

    def _slots(self) -> Tensor:
        return self._range(self._limits()[0]) < self._lengths()[:, None]

    def _decode(self, listed: Tensor) -> Tensor:
        _, size, widest, labels, _ = self.scores[0].shape
        first = listed.amax(2, keepdim=True) % labels  # that part has the highest number
        return torch.cat([first, segments.decode(listed, size, widest, labels**2, labels)], 2)

    def _picks(self, y: Tensor) -> Sequence[Tensor]:
        (_, _, widest, labels, _), slots = self.scores[0].shape, self._slots()
        ending, starts, widths = segments.segments_of(y[..., 1:], slots[:, 1:])
        pairs = y.gather(-1, starts) * labels + y[..., 1:]
        moves = (starts * widest + widths - 1) * labels**2 + pairs
        return moves.where(ending, -1), y[..., :1].where(slots[:, :1], -1)

    def _centre(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        shifts, total = segments.token_shifts(scores.amax((3, 4)), self._lengths() - 1)
        return shifts[..., None], total

    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        slots, positions = self._slots(), self._range(y.shape[-1])
        at_an_end = slots & ((positions == 0) | (positions == self._lengths()[:, None] - 1))
        message = name + "[{index}] is {value}, but a row begins and ends with a label"
        outside = segments.label_fault(y, name, slots, self.scores[1].shape[1])
        return [outside, Fault(at_an_end & (y == INSIDE), y, message)]

    def _too_long(self, y: Tensor) -> list[Fault]:
        return [segments.width_fault(y[..., 1:], self._slots()[:, 1:], self.scores[0].shape[2])]


_KINDS: dict[str, type[Listed]] = {"SemiMarkovCRF": _SemiMarkov, "TreeCRF": Constituents}


def _forwarded(name: str) -> Callable[..., Any]:
    """The method `name` of the structure that a `TorchStruct` stands for."""
    return lambda self, *arguments, **options: getattr(self._native(), name)(*arguments, **options)


@as_pytree
@dataclass(eq=False)
class TorchStruct(PartStructure):
    """Segmentations or constituency trees, with the scores that torch-struct takes.

    **"SemiMarkovCRF"** cuts N - 1 tokens into labelled segments. Positions 0 to N - 1 are the
    boundaries around the tokens, and a length counts positions: one more than the tokens.
    `scores[b, t, w, previous, next]`, of shape (B, N-1, K, C, C), scores a segment with the label
    `next` that runs from position t to t + w, for 1 ≤ w < K. An output is (B, N): at position 0 the
    label before the first segment, and from there on the label of the segment that ends at the
    position, or -1. Its cost is the number of wrong entries. `Segments` needs far fewer scores.

    **"TreeCRF"** is `Constituents`.

    Args:
        kind: "SemiMarkovCRF" or "TreeCRF".
        scores: see above. Those that no output can use are not read.
        lengths: (B,). By default every row is full.
        backend, validate: as in `Recurrence`.

    >>> TorchStruct("SemiMarkovCRF", torch.zeros(1, 4, 3, 2, 2)).log_partition().exp().round()
    tensor([88.])
    """

    kind: Literal["SemiMarkovCRF", "TreeCRF"]
    scores: Tensor
    _: KW_ONLY
    lengths: Tensor | None = None
    backend: Backend = "auto"
    validate: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _KINDS:
            error = InputError if isinstance(self.kind, str) else InputTypeError
            raise error(f"kind must be 'SemiMarkovCRF' or 'TreeCRF', got {self.kind!r}")
        self._native()

    @classmethod
    def of(cls, distribution: Any, *, validate: bool = True) -> "TorchStruct":
        """The structure that a `torch_struct.SemiMarkovCRF` or `TreeCRF` stands for.

        Label pairs are turned round, so `scores` and `marginals()` are indexed [previous, next].
        """
        kind: Any = next((c.__name__ for c in type(distribution).mro() if c.__name__ in _KINDS), 0)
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
        return self._as_scores(self._native().parts(y))

    def search(self, scores: Tensor) -> Tensor:
        return self._with_scores([scores])._native()._search(None)

    def part_costs(self, y_true: Tensor) -> Tensor:
        if self.kind == "SemiMarkovCRF":
            raise self._lacks("part_costs for segments: the label at position 0 is in no part")
        return self._as_scores(self._native().part_costs(y_true))

    def _native(self) -> Listed:
        options: Any = {"lengths": self.lengths, "backend": self.backend, "validate": self.validate}
        return _KINDS[self.kind](self.scores, **options)

    def _as_scores(self, values: Any) -> Tensor:
        """`values` for the parts of `_native`, in the shape of `scores`."""
        first = as_tuple(values)[0]
        if self.kind == "TreeCRF":
            return first
        return torch.nn.functional.pad(first, (0, 0, 0, 0, 1, 0))

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        total, marginals = self._native()._marginals()
        return total, [self._as_scores(marginals)]

    def _centred(self) -> Self:
        return self._with_scores([self._as_scores(self._native()._centred().scores)])

    def _given(self, y: Tensor) -> PartStructure:
        raise self._lacks("given: use Segments or Constituents")

    def _or_absent(self, y: Tensor) -> Tensor:
        return y

    unbatch, _output_shape = _forwarded("unbatch"), _forwarded("_output_shape")
    _score, _cost = _forwarded("_score"), _forwarded("_cost")
    _search, _maximum = _forwarded("_search"), _forwarded("_maximum")
    _sample, _topk = _forwarded("_sample"), _forwarded("_topk")
    _log_partition = _forwarded("_log_partition")
    _total_with_costs = _forwarded("_total_with_costs")
    _setting_faults = _forwarded("_setting_faults")
    _output_faults, _truth_faults = _forwarded("_output_faults"), _forwarded("_truth_faults")
