"""Labelled segmentations: Sarawagi and Cohen (2004), "Semi-Markov conditional random fields"."""

from collections.abc import Sequence
from math import inf
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from structlearn.errors import InputError
from structlearn.kernels.backends import Backend
from structlearn.kernels.logspace import if_masked
from structlearn.kernels.recurrence.rules import Rules
from structlearn.labels.segments import INSIDE
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_argument, check_tensor
from structlearn.structures.indicators import as_tuple
from structlearn.structures.listed import Listed, is_ordinary
from structlearn.structures.tensors import as_pytree


@as_pytree
class Segments(Listed):
    """Scores for the ways to cut B rows of up to T tokens into segments with K labels.

    An output is (B, T): the label at a segment's last token, -1 at its others, and -100 past the
    length. `structlearn.labels` converts it to and from spans and BIO labels. The cost is the
    number of tokens in segments that the truth lacks. The marginals are shaped as `scores`.

    Args:
        scores: (B, T, L, K), for the segment that starts at t, has l + 1 tokens and the label k.
            Those that run past a row's length are not read.
        transitions: (K, K), as [previous, next], between neighbouring segments.
        lengths: (B,), the number of tokens. T by default.
        start, end: (K,), for the labels of the first and of the last segment.
        max_lengths: the most tokens in a segment, or K numbers: that for each label.
        backend, validate: as in `Recurrence`.

    >>> scores = torch.zeros(1, 3, 2, 2)
    >>> scores[0, 0, 1, 1] = 1  # for two tokens from position 0, with the label 1
    >>> Segments(scores).argmax()
    tensor([[-1,  1,  0]])
    """

    def __init__(
        self,
        scores: Tensor,
        transitions: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        start: Tensor | None = None,
        end: Tensor | None = None,
        max_lengths: int | Sequence[int] | Tensor | None = None,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        check_tensor("scores", scores, "floats")
        if scores.dim() != 4 or 0 in scores.shape[2:]:
            shape = tuple(scores.shape)
            raise InputError(f"scores must have shape (B, T, L, K) with L, K ≥ 1, got {shape}")
        rows, _, widest, labels = scores.shape
        if max_lengths is not None:
            limits = torch.as_tensor(max_lengths, device=scores.device)
            check_argument("max_lengths", limits, "integers", scores, "scores", (labels,), ())
            scores = scores.where(
                torch.arange(widest, device=limits.device)[:, None] < limits, -inf
            )
        tensors, shared = [scores], {"transitions": transitions, "start": start, "end": end}
        for name, given in shared.items() if any(t is not None for t in shared.values()) else ():
            shape = (labels, labels) if name == "transitions" else (labels,)
            given = scores.new_zeros(shape) if given is None else given
            check_argument(name, given, "floats", scores, "scores", shape)
            tensors.append(given.expand(rows, *shape))
        tensors_or_one: Any = tensors if len(tensors) > 1 else scores
        super().__init__(tensors_or_one, lengths=lengths, backend=backend, validate=validate)

    @staticmethod
    def define(rules: Rules, *parts: Any) -> Any:
        segments, *shared = parts
        size, widest, labels = segments.shape
        done = rules.items(size + 1)  # all tokens before a position are in segments
        rules.add(done[0], rules.empty)
        opened = closed = done[:, None]  # and by label: a segment starts there, or has just ended
        if shared:
            transitions, start, end = shared
            opened, closed = rules.items(2, size + 1, labels)
            rules.add(opened[0], start)
            rules.add(opened[1:, None, :], closed[1:, :, None], transitions)
            rules.add(done[1:, None], closed[1:], end)
        for width in range(1, min(widest, size) + 1):
            rules.add(closed[width:], opened[:-width], segments[: size + 1 - width, width - 1])
        return done

    def part_costs(self, y_true: Tensor) -> Tensor:
        """The length of each segment that `y_true` rules out, and 0 for the others."""
        widths = self._range(self._tensors()[0].shape[2])[:, None].float() + 1
        return ~self._allowed_by(y_true)[0] * widths

    def _length_shapes(self) -> list[tuple[int, ...]]:
        return [self._tensors()[0].shape[:1]]

    def _decode(self, listed: Tensor) -> Tensor:
        _, size, widest, labels = self._tensors()[0].shape
        return decode(listed, size, widest, labels, labels)

    def _picks(self, y: Tensor) -> Sequence[Tensor]:
        _, _, widest, labels = self._tensors()[0].shape
        ending, starts, widths = segments_of(y, self._slots())
        picks = [((starts * widest + widths - 1) * labels + y).where(ending, -1)]
        if len(self._tensors()) > 1:
            moves = y.gather(-1, (starts - 1).clamp(min=0)) * labels + y
            last = self._range(y.shape[-1]) == self._lengths()[:, None] - 1
            picks += [moves.where(ending & (starts > 0), -1), y.where(ending & (starts == 0), -1)]
            picks.append(y.where(last, -1))
        return picks

    def _allowed_by(self, y: Tensor) -> Sequence[Tensor]:
        unfinished = pad(y == INSIDE, (1, 0))[:, :-1, None, None]  # so that no segment starts here
        return [(contradictions(y, *self._tensors()[0].shape[2:]) == 0) & ~unfinished]

    def _centre(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return token_shifts(scores.amax(3), self._lengths())

    def _recentred(self) -> tuple[Self, Tensor | float]:
        centred, total = Listed._recentred(self)
        tensors = list(centred._tensors())
        for place in range(2, len(tensors)):  # a row that has tokens has one start and one end
            if not is_ordinary(tensors[place]):
                shifts = if_masked(tensors[place].detach().amax(1)) * (self._lengths() > 0)
                tensors[place] = tensors[place] - shifts[:, None].to(tensors[place].dtype)
                total = total + shifts
        return centred._with_scores(tensors), total

    def _flaws(self, y: Tensor, name: str) -> list[Fault]:
        last = self._range(y.shape[-1]) == self._lengths()[:, None] - 1
        unfinished = name + "[{index}] is {value}, but a row's last token ends a segment"
        outside = label_fault(y, name, self._slots(), self._tensors()[0].shape[3])
        return [outside, Fault(last & (y == INSIDE), y, unfinished)]

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        *flaws, forbidden = Listed._truth_faults(self, y_true)
        ruled_out = (as_tuple(self.parts(y_true))[0] > 0) & (self._tensors()[0] == -inf)
        message = (
            "the true output of row {0} is forbidden: its segment from token {1}, with the label "
            "{3}, scores -inf or is longer than max_lengths allows"
        )
        return [*flaws, Fault(ruled_out, ruled_out, message), forbidden]

    def _too_long(self, y: Tensor) -> list[Fault]:
        return [width_fault(y, self._slots(), self._tensors()[0].shape[2])]


def segments_of(y: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token of `y` (..., B, T): whether a segment ends there, its start and its width."""
    ending, ends = slots & (y != INSIDE), torch.arange(1, y.shape[-1] + 1, device=y.device)
    starts = pad(ends * ending, (1, 0)).cummax(-1).values[..., :-1]
    return ending, starts, ends - starts


def decode(listed: Tensor, size: int, widest: int, kinds: int, labels: int) -> Tensor:
    """Outputs (k, B, T) from parts in (T, widest, kinds), whose label is their kind's remainder."""
    place = listed // kinds
    last = (place // widest + place % widest).where((listed >= 0) & (place < size * widest), size)
    blank = listed.new_full((*listed.shape[:2], size + 1), INSIDE)
    return blank.scatter(2, last, listed % labels)[..., :size]


def windows(values: Tensor, widest: int, filler: float) -> Tensor:
    """`values` (B, T, ...) as (B, T, widest, ...), holding that of token t + l at [t, l]."""
    padded = pad(values.movedim(1, -1), (0, widest), value=filler)
    return padded.unfold(-1, widest, 1)[..., :-1, :].movedim((-2, -1), (1, 2))


def contradictions(y: Tensor, widest: int, labels: int) -> Tensor:
    """With how many of the known entries of `y` (B, T) each segment disagrees: (B, T, L, K)."""
    seen = windows(y, widest, PAD)[..., None]
    ends = ((seen != PAD) & (seen != INSIDE)).int()
    wrong = (seen != PAD) & (seen != torch.arange(labels, device=y.device))
    return ends.cumsum(2, dtype=torch.int32) - ends + wrong


def token_shifts(best: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`Listed._centre` from each segment's `best` score (B, T, L). Outputs cover a token once."""
    size, widest = best.shape[1:]
    tokens, reach = [torch.arange(count, device=best.device) for count in (size, widest)]
    best = best.where(tokens[:, None] + reach < lengths[:, None, None], -inf)
    at_least = best.flip(2).cummax(2).values.flip(2)  # of the segments that reach token t + l
    covering = pad(at_least, (0, 0, widest, 0), value=-inf)[
        :, tokens[:, None] + widest - reach, reach
    ]
    shifts = if_masked(covering.amax(2))
    return windows(shifts, widest, 0).cumsum(2)[..., None], shifts.sum(1)


def label_fault(y: Tensor, name: str, slots: Tensor, labels: int) -> Fault:
    """The fault of an entry that is neither a label nor -1."""
    problem = f"labels run from 0 to {labels - 1}, with -1 where no segment ends"
    message = name + "[{index}] is {value}, but " + problem
    return Fault(slots & ((y < INSIDE) | (y >= labels)), y, message)


def width_fault(y: Tensor, slots: Tensor, widest: int) -> Fault:
    """The fault of a true segment that is wider than any that has a score."""
    ending, _, widths = segments_of(y, slots)
    message = (
        "the true output of row {0} is forbidden: it has a segment of width {value}, "
        f"but the scores allow at most {widest}"
    )
    return Fault(ending & (widths > widest), widths, message)
