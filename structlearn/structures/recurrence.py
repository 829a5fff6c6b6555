"""Structures whose searches all come from one dynamic program."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from math import inf, nan, prod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.backends import Backend, check_backend
from structlearn.kernels.recurrence import ops
from structlearn.kernels.recurrence.rules import Rules
from structlearn.kernels.recurrence.table import pack, register
from structlearn.padding import PAD
from structlearn.structures import indicators
from structlearn.structures.checks import Fault, check_shape, check_tensor
from structlearn.structures.indicators import as_tuple, by_row
from structlearn.structures.lengths import length_faults, lengths_or_full, outside
from structlearn.structures.parts import PartStructure
from structlearn.structures.tensors import cast


class Recurrence(PartStructure):
    """A structure written as a dynamic program. A subclass states `define`, and gets every method.

    By default an output is shaped as the scores, and counts how often each part is used. For any
    other form, define `output` and its inverse, `parts`. Each output must have just one derivation,
    or the sums will count it twice.

    Args:
        scores: (B, ...), one for each part; or a tuple of such tensors.
        lengths: (B,) or (B, D), which pick each row's goal. They run from 0 to the sizes of the
            first D axes of a row's scores. By default all rows have the last goal.
        backend: "auto", "torch", "numba" or "triton". A named back end runs or raises.
        validate: whether to check values. If not, a bad row gives NaN.

    >>> class Spaced(Recurrence):  # choose items of which no two are neighbours
    ...     @staticmethod
    ...     def define(rules, chosen):
    ...         best = [rules.empty, rules.empty, *rules.items(len(chosen))]
    ...         for n, part in enumerate(chosen):
    ...             rules.add(best[n + 2], best[n + 1])
    ...             rules.add(best[n + 2], best[n], part)
    ...         return best[1:]
    >>> Spaced(torch.tensor([[2.0, 3.0, 2.0]])).argmax()
    tensor([[1, 0, 1]])
    """

    lengths: Tensor | None = None
    backend: Backend = "auto"
    _name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not isinstance(inspect.getattr_static(cls, "define"), staticmethod):
            raise InputTypeError(
                f"{cls.__name__}.define must be a @staticmethod: what it builds is kept for all "
                "instances whose scores have the same shape"
            )
        cls._name = register(cls.define)

    def __init__(
        self,
        scores: Tensor | Sequence[Tensor],
        *,
        lengths: Tensor | None = None,
        backend: Backend = "auto",
        validate: bool = True,
    ) -> None:
        check_backend(backend)
        several = isinstance(scores, tuple | list) and len(scores) > 0
        self.scores, self.lengths = tuple(scores) if several else scores, lengths
        self.backend, self.validate = backend, validate
        tensors: Any = scores if several else [scores]
        for tensor in tensors:
            check_tensor("scores", tensor, "floats", tensors[0])
            if tensor.dim() == 0 or tensor.shape[0] != tensors[0].shape[0]:
                shapes = " and ".join([str(tuple(each.shape)) for each in tensors])
                raise InputError(f"scores must begin with one batch axis, got shape {shapes}")
        if lengths is not None:
            check_tensor("lengths", lengths, "integers", tensors[0])
            check_shape("lengths", lengths, self._length_shapes(), "scores", tensors[0])

    @staticmethod
    @abstractmethod
    def define(rules: Rules, *parts: Any) -> Any:
        """Add the ways to make each item to `rules`, and return the goal: the item of a whole row.

        It is called once for each shape of scores, so it may depend on nothing else. To allow
        `lengths`, return an array of goals that they index.

        Args:
            rules: takes the items and their ways, in any order.
            parts: for each score tensor, the numbers of its parts, shaped as one row.
        """

    def output(self, parts: Any) -> Tensor:
        """The outputs (B, ...) that use each part as often as `parts`, shaped as `scores`, says."""
        first = as_tuple(parts)[0]
        return first.masked_fill(self._past_the_end(first), PAD)

    def parts(self, y: Tensor) -> Any:
        return y.masked_fill(self._past_the_end(y), 0)

    def search(self, scores: Any) -> Tensor:
        return self._with_scores(as_tuple(scores))._derive(1)[0][0]

    # The engine.

    def _length_shapes(self) -> list[tuple[int, ...]]:
        rows, *sizes = self._tensors()[0].shape
        return [(rows,), *[(rows, count + 1) for count in range(len(sizes))]]

    def _limits(self) -> Sequence[int]:
        """The greatest value in each column of `lengths`."""
        count = 1 if self.lengths is None or self.lengths.dim() == 1 else self.lengths.shape[1]
        return self._tensors()[0].shape[1 : count + 1]

    def _lengths(self) -> Tensor:
        """(B,) or (B, D) int64."""
        return lengths_or_full(self.lengths, self._tensors()[0], *self._limits())

    def _bad_lengths(self) -> Tensor:
        return by_row(outside(self._lengths(), *self._limits())).any(1)

    def _arguments(self) -> tuple[Tensor, Tensor, str, list[int]]:
        """What each kernel takes: see `kernels.recurrence.reference`."""
        tensors = [by_row(cast(scores, self._dtype())) for scores in self._tensors()]
        flat = tensors[0] if len(tensors) == 1 else torch.cat(tensors, 1)
        shapes = [scores.shape[1:] for scores in self._tensors()]
        if self.lengths is None:
            return flat, lengths_or_full(None, flat, 0), self._name, pack((), *shapes)
        limits, ends = self._limits(), self._lengths()
        if ends.dim() == 2:
            columns = ends.unbind(1)
            ends = columns[0]
            for limit, column in zip(limits[1:], columns[1:], strict=True):
                ends = column.add(ends, alpha=limit + 1)
            ends = ends.masked_fill(self._bad_lengths(), -1)
        return flat, ends, self._name, pack(limits, *shapes)

    def _by_tensor(self, flat: Tensor) -> list[Tensor]:
        """A number for each part, (B, P), in the shapes of the scores."""
        pieces = flat.split([prod(scores.shape[1:]) for scores in self._tensors()], 1)
        return [piece.reshape(t.shape) for piece, t in zip(pieces, self._tensors(), strict=True)]

    def _derive(self, k: int, drawn: bool = False, generator: Any = None) -> tuple[Tensor, Tensor]:
        """The k best outputs, or k samples, (k, B, ...); and (k, B) numbers, as `_topk` has."""
        scores, ends, name, sizes = self._arguments()
        uniforms = ops.draw_uniforms(scores, name, sizes, k, generator) if drawn else None
        listed, values = ops.derive(scores, ends, uniforms, name, sizes, k, self.backend)
        outputs = self._decode(listed)
        found = (values > -inf).view(*values.shape, *[1] * (outputs.dim() - 2))
        return outputs.where(found, PAD), values

    def _decode(self, listed: Tensor) -> Tensor:
        """The outputs (k, B, ...) of the parts (k, B, width), which are padded with -1."""
        size, outputs = sum([prod(scores.shape[1:]) for scores in self._tensors()]), []
        for parts in listed + 1:
            counts = parts.new_zeros(len(parts), size + 1).scatter_add(1, parts, parts.sign())
            outputs.append(self.output(self._shaped(self._by_tensor(counts[:, 1:]))))
        return torch.stack(outputs).long()

    def _recentred(self) -> tuple[Self, Tensor | float]:
        """`_centred`, and what that has taken from every output of each row."""
        return PartStructure._centred(self), 0.0

    def _centred(self) -> Self:
        return self._recentred()[0]

    def _search(self, y_true: Tensor | None, partial: bool = False) -> Tensor:
        return PartStructure._search(self._centred() if y_true is None else self, y_true, partial)

    def _with_costs(self, y_true: Tensor, partial: bool) -> Self:
        return PartStructure._with_costs(self._widened(), y_true, partial)  # as the chart is

    def _or_absent(self, y: Tensor) -> Tensor:
        return y

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        return self._centred()._derive(n, True, generator)[0]

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        return self._centred()._derive(k)

    def _log_partition(self) -> Tensor:
        centred, shift = self._recentred()
        total = ops.inside_outside(*centred._arguments(), self.backend)
        return total + shift if isinstance(shift, Tensor) else total

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        centred, shift = self._recentred()  # which may shift even scores that were centred before
        total, flat = ops.inside_outside.with_gradients(*centred._arguments(), self.backend)
        return total + shift, self._by_tensor(flat.masked_fill(total.isnan()[:, None], nan))

    # Given outputs.

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        if type(self).output is Recurrence.output:
            return self._tensors()[0].shape
        return PartStructure._output_shape(self, y, leading)

    def _past_the_end(self, y: Tensor) -> Tensor:
        """Which entries of `y` (B, T, ...) lie past their row's length, to broadcast."""
        if self.lengths is None or y.dim() < 2:
            return y.new_zeros((), dtype=torch.bool)
        past = torch.arange(y.shape[1], device=y.device) >= by_row(self.lengths)[:, :1]
        return past.view(*past.shape, *[1] * (y.dim() - 2))

    def _without_absent(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """`y` (..., B, ...) with zeros in its absent outputs, and which those are: (..., B)."""
        rank = indicators.output_rank(self, y)
        absent = (y == PAD).unsqueeze(-1).flatten(-rank).all(-1) & (y.numel() > 0)
        if self.lengths is not None:  # the output of an empty row is -100 throughout as well
            absent = absent & (by_row(self.lengths)[:, 0] != 0)
        return y.masked_fill(absent.view(*absent.shape, *[1] * (rank - 1)), 0), absent

    def _score(self, y: Tensor) -> Tensor:
        y, absent = self._without_absent(y)
        return indicators.score(self, y, may_be_absent=False).masked_fill(absent, -inf)

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        y, absent = self._without_absent(y)
        return indicators.cost(self, y_true, y, partial, False).masked_fill(absent, inf)

    def _underived(self, y: Tensor, name: str) -> list[Fault]:
        """The fault of a `y` (B, ...) that no derivation gives: one search among its parts."""
        counts = [parts.to_dense().long() for parts in as_tuple(self.parts(y))]
        among = self._with_scores([torch.where(parts > 0, 1.0, -inf) for parts in counts])
        scores, ends, name_of_rules, sizes = among._arguments()
        most = ops.derive(scores, ends, None, name_of_rules, sizes, 1, self.backend)[1][0]
        wrong = most < torch.cat([by_row(parts) for parts in counts], 1).sum(1)
        written = self.output(self._shaped(counts))
        wrong |= by_row((written != y) & (written != PAD)).any(1)
        message = f"row {{0}} of {name} is no output: no derivation gives it"
        return [Fault(wrong, wrong, message)]

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        present, absent = self._without_absent(y)
        y, excused = (present, absent) if may_be_absent else (y, torch.zeros_like(absent))
        faults = indicators.faults(self, y, name, False)
        for index in product(*map(range, absent.shape[:-1])):
            (fault,) = self._underived(y[index], name)
            faults.append(fault._replace(where=fault.where & ~excused[index]))
        return faults

    def _checked_loss(
        self, losses: Tensor, y: Tensor, known: Tensor | None = None, *more: Fault, **options: bool
    ) -> Tensor:
        for fault in self._underived(y, "y") if self.validate and known is None else []:
            losses = losses.masked_fill(fault.where, nan)
        return PartStructure._checked_loss(self, losses, y, known, *more, **options)

    def _setting_faults(self) -> list[Fault]:
        return length_faults(self.lengths, *self._limits())
