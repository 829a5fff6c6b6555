"""Structures whose score and cost are sums over parts, and all that follows from that."""

from abc import abstractmethod
from collections.abc import Sequence
from math import inf, nan
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from structlearn.errors import InputError, NotSupportedError
from structlearn.kernels.logspace import as_loss
from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.padding import PAD
from structlearn.structures import indicators
from structlearn.structures.base import Structure, forbidden_truth, missed_maximum
from structlearn.structures.checks import Fault, check_count, check_tensor, checked, shows_a_fault
from structlearn.structures.indicators import as_tuple, by_row
from structlearn.structures.mps import on_the_cpu
from structlearn.structures.tensors import cast, map_tensors, shallow_copy

_DERIVED = ("score", "argmax", "cost", "loss_augmented_argmax")
_STATED = ("search", "part_costs", "log_partition")


class PartStructure(Structure):
    """A structure in which F(y) is the sum of the scores of y's parts.

    A subclass sets `scores`, and defines `parts` and `search`. That gives it the searches, the
    margin losses and every solver. If it also defines `log_partition`, in torch operations on
    `self.scores`, it gains `marginals`, `entropy` and the CRF loss. Those come from shallow copies
    with other scores, so keep nothing that was computed from them.

    Attributes:
        scores: (B, ...), one for each part; or a tuple of such tensors, where the costs, `given`
            and the marginals concern the first.
        validate: whether to check values, with one host sync a call. If not, a bad row gives NaN.

    >>> class Pairs(PartStructure):
    ...     def __init__(self, scores):
    ...         self.scores = scores
    ...     def parts(self, y):
    ...         return y
    ...     def search(self, scores):
    ...         return torch.zeros_like(scores).long().scatter(1, scores.topk(2).indices, 1)
    >>> pairs = Pairs(torch.tensor([[3.0, 2.0, 1.5]]))
    >>> pairs.argmax(), pairs.loss_augmented_argmax(pairs.argmax())
    (tensor([[1, 1, 0]]), tensor([[1, 0, 1]]))
    """

    scores: Any
    validate: bool = True
    _derived: ClassVar[bool] = True  # whether the losses may skip the public methods

    def __init_subclass__(cls) -> None:
        # A shortcut holds only until a subclass replaces one of the methods that it stands for.
        def keeps(base: type, *names: str) -> bool:
            return all(getattr(cls, name) is getattr(base, name) for name in names)

        cls._derived = keeps(PartStructure, *_DERIVED)
        author = next(base for base in cls.mro() if "_fused_loss" in vars(base))
        cls._fuses = author is not Structure and keeps(author, *_DERIVED, *_STATED)

    @abstractmethod
    def parts(self, y: Tensor) -> Any:
        """How often `y` (B, ...) uses each part, shaped as `scores`. It may be a sparse tensor."""

    @abstractmethod
    def search(self, scores: Any) -> Tensor:
        """The best output, (B, ...), under `scores`, which are shaped as `self.scores`."""

    def part_costs(self, y_true: Tensor) -> Tensor:
        """What each part adds to Δ(y_true, y), shaped as `scores`: by default 1 unless it is true.

        The hinge, the dual solvers and `crf_loss(margin=True)` read it.
        """
        return as_tuple(self.parts(y_true))[0].to_dense() == 0

    @on_the_cpu
    def score(self, y: Tensor) -> Tensor:
        y = self._output(y, "y", leading=True)
        return self._checked(self._score(y).to(self._dtype()), y=y)

    @on_the_cpu
    def argmax(self) -> Tensor:
        return self._checked(self._or_absent(self._search(None)))

    @on_the_cpu
    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        y_true, y = self._output(y_true, "y_true", leading=True), self._output(y, "y", leading=True)
        return self._checked(self._cost(y_true, y).to(self._dtype()), y_true=y_true, y=y)

    @on_the_cpu
    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        if type(self).loss_augmented_argmax is PartStructure.loss_augmented_argmax:
            self._require_own_costs("loss_augmented_argmax")
        y_true = self._output(y_true, "y_true")
        return self._checked(self._or_absent(self._search(y_true)), y_true=y_true)

    @on_the_cpu
    def log_partition(self) -> Tensor:
        return self._checked(self._log_partition().to(self._dtype()))

    @on_the_cpu
    def marginals(self) -> Tensor:
        return self._checked(self._marginals()[1][0].to(self._dtype()))

    @on_the_cpu
    def log_prob(self, y: Tensor) -> Tensor:
        y, centred = self._output(y, "y", leading=True), self._centred()
        total = centred._total()
        scores = centred._score(y) if self._derived else self.score(y)
        log_prob = scores - total.masked_fill(total == -inf, 0)
        return self._checked(log_prob.clamp(max=0).to(self._dtype()), y=y)

    @on_the_cpu
    def entropy(self) -> Tensor:
        centred = self._centred()._widened()
        entropy, marginals = centred._marginals()
        for scores, chances in zip(centred._tensors(), marginals, strict=True):
            entropy = entropy - by_row(chances.double() * scores.nan_to_num(0, 0, 0)).sum(1)
        return self._checked(entropy.clamp(min=0).to(self._dtype()))

    @on_the_cpu
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        check_count("n", n)
        return self._checked(self._sample(n, generator))

    @on_the_cpu
    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        check_count("k", k)
        outputs, found = self._topk(k)
        scores = self._score(outputs).where(found.isfinite(), found.detach())
        return self._checked(outputs), scores.to(self._dtype())

    def given(self, y: Tensor) -> "PartStructure":
        y = self._output(y, "y")
        return self._given(checked(y, self._known_faults(y)) if self.validate else y)

    # The losses. Each makes one host sync, or none with `validate=False`.

    def _margin_loss(self, y: Tensor, with_cost: bool, partial: bool) -> Tensor:
        if not self._derived:
            return Structure._margin_loss(self, y, with_cost, partial)
        y, centred = self._output(y, "y"), self._centred()
        truth = y
        if partial:
            agreeing = centred._given(y)
            truth = agreeing._or_absent(agreeing._search(None))
        true_score = centred._score(truth)
        maximum = centred._maximum(y if with_cost else None, partial)
        margins = maximum - true_score
        missed = missed_maximum(margins, true_score, with_cost)
        margins = margins.masked_fill(missed.where, nan) if self.exact else margins.clamp(min=0)
        known = None
        if partial:  # a search finds nothing in a row that holds a NaN, whatever is known of it
            spoilt = (maximum == -inf) & ~by_row(self._tensors()[0] < inf).all(1)
            known = true_score.masked_fill(maximum.isnan() | spoilt, nan)
        return self._checked_loss(as_loss(margins), y, known, *([missed] if self.exact else []))

    def _likelihood_loss(self, y: Tensor, margin: bool, partial: bool) -> Tensor:
        if not self._derived:
            return Structure._likelihood_loss(self, y, margin, partial)
        y, centred = self._output(y, "y"), self._centred()
        truth = centred._given(y)._total() if partial else centred._score(y)
        total = centred._total_with_costs(y, partial) if margin else centred._total()
        return self._checked_loss(as_loss(total - truth), y, truth if partial else None)

    def _score_difference(self, y: Tensor, other: Tensor) -> Tensor:
        """From the difference of the parts, which is its gradient, and so cheap to batch."""
        if not self._derived:
            return Structure._score_difference(self, y, other)
        parts, terms = [as_tuple(self.parts(each)) for each in (y, other)], []
        for scores, plus, minus in zip(self._tensors(), *parts, strict=True):
            counts = plus.to_dense().to(self._dtype()) - minus.to_dense().to(self._dtype())
            finite = cast(scores, counts.dtype).nan_to_num(0, 0, 0)  # an unused score may be -inf
            shared = scores.dim() < counts.dim()
            terms.append(
                by_row(counts) @ finite.flatten() if shared else by_row(counts * finite).sum(1)
            )
        return sum(terms[1:], terms[0])

    @on_the_cpu
    def _partial_argmax(self, y_known: Tensor) -> Tensor:
        self._require_own_costs("hinge_loss(partial=True)")
        return self._or_absent(self._search(self._output(y_known, "y"), partial=True))

    @on_the_cpu
    def _partial_cost(self, y_known: Tensor, y: Tensor) -> Tensor:
        return self._cost(y_known, y, partial=True).to(self._dtype())

    # What follows checks nothing, and returns float64, so that a loss near zero does not cancel. A
    # bad output gives NaN. The built-in structures replace these where they have a faster way.

    def _score(self, y: Tensor) -> Tensor:
        """F: (..., B, ...) to (..., B)."""
        return indicators.score(self, y)

    def _cost(self, y_true: Tensor, y: Tensor, partial: bool = False) -> Tensor:
        """Δ, with the leading axes of the two broadcast; over the known parts if `partial`."""
        return indicators.cost(self, y_true, y, partial)

    def _costs(self, y_true: Tensor, partial: bool) -> Tensor:
        """`part_costs`; with `partial`, 0 for the parts that `y_true` leaves open."""
        return indicators.known_costs(self, y_true) if partial else self.part_costs(y_true)

    def _given(self, y: Tensor) -> "PartStructure":
        from structlearn.structures.given import Given  # which is a PartStructure itself

        return Given.of(self, y)

    def _centred(self) -> Self:
        """The same distribution, under scores from which large masks and offsets are taken out."""
        return self._with_scores([cast(scores, self._dtype()) for scores in self._tensors()])

    def _widened(self) -> Self:
        """In float64, unless a subclass's own `log_partition` may not take that."""
        own = type(self).log_partition is not PartStructure.log_partition
        return self if own else self._with_scores([scores.double() for scores in self._tensors()])

    def _with_costs(self, y_true: Tensor, partial: bool) -> Self:
        """The structure whose scores are F + Δ."""
        first, *others = self._tensors()
        return self._with_scores([first + self._costs(y_true, partial).to(first.dtype), *others])

    def _search(self, y_true: Tensor | None, partial: bool = False) -> Tensor:
        """The argmax, loss-augmented if `y_true` is given."""
        searched = self if y_true is None else self._centred()._with_costs(y_true, partial)
        tensors = [cast(scores.detach(), searched._dtype()) for scores in searched._tensors()]
        return self.search(self._shaped(tensors))

    def _maximum(self, y_true: Tensor | None, partial: bool) -> Tensor:
        """The score of the argmax, (B,); with `y_true`, the highest score plus cost."""
        best = self._search(y_true, partial)
        score = self._score(best)
        return score if y_true is None else score + self._cost(y_true, best, partial)

    def _or_absent(self, y: Tensor) -> Tensor:
        """What `search` found, as int64, with -100 throughout a row whose score is not finite."""
        y = self._output(y, "the result of search")
        found = indicators.score(self, y, may_be_absent=False).isfinite()
        return y.where(found.view(-1, *[1] * (y.dim() - 1)), PAD)

    def _log_partition(self) -> Tensor:
        """(B,): `-inf` with zero gradient for a row that has no output."""
        raise self._lacks("log_partition")

    def _total(self) -> Tensor:
        """The log partition, by the public method if a subclass has its own."""
        if type(self).log_partition is PartStructure.log_partition:
            return self._log_partition()
        return self.log_partition().double()

    def _total_with_costs(self, y_true: Tensor, partial: bool) -> Tensor:
        """log Σ exp(F + Δ)."""
        return self._with_costs(y_true, partial)._total()

    def _marginals(self) -> tuple[Tensor, Sequence[Tensor]]:
        """The log partition once centred, and its gradient in each score tensor, row by row."""
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in self._tensors())
        with torch.inference_mode(False), torch.enable_grad():
            batch = map_tensors(self._centred(), lambda t: t.clone() if t.is_inference() else t)
            leaves = [
                t.clone() if recording and t.requires_grad else t.detach().requires_grad_()
                for t in batch._tensors()
            ]
            total = batch._with_scores(leaves)._total()
            marginals = torch.autograd.grad(total.sum(), leaves, create_graph=recording)
        return total if recording else total.detach(), marginals

    def _sample(self, n: int, generator: torch.Generator | None) -> Tensor:
        raise self._lacks("sample")

    def _topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The k best outputs, and (k, B) numbers: NaN in a bad row, `-inf` in a surplus slot."""
        raise self._lacks("topk")

    # The scores.

    def _tensors(self) -> tuple[Tensor, ...]:
        return as_tuple(self.scores)

    def _shaped(self, tensors: Sequence[Tensor]) -> Any:
        """`tensors` in the form of `scores`: alone, or as a tuple."""
        return tensors[0] if isinstance(self.scores, Tensor) else tuple(tensors)

    def _with_scores(self, tensors: Sequence[Tensor]) -> Self:
        copy = shallow_copy(self)
        object.__setattr__(copy, "scores", self._shaped(tensors))  # a dataclass may be frozen
        return copy

    def _dtype(self) -> torch.dtype:
        """The dtype of results, and of the scores as searches get them."""
        for tensor in self._tensors():
            if tensor.dtype is torch.float64:
                return torch.float64
        return torch.float32

    def _is_on_mps(self) -> bool:
        return self._tensors()[0].is_mps

    # The checks.

    def _require_own_costs(self, method: str) -> None:
        if type(self).cost is not PartStructure.cost:
            name = type(self).__name__
            raise NotSupportedError(
                f"{name} has its own cost, so it needs its own {method}. "
                "Define part_costs instead, if the cost is a sum over parts"
            )

    def _output(self, y: Tensor, name: str, leading: bool = False) -> Tensor:
        """`y` as int64, after checking its type and shape. `leading` allows axes before B."""
        scores = self._tensors()[0]
        check_tensor(name, y, "integers", scores)
        shape = self._output_shape(y, leading)
        if (y.shape[-len(shape) :] if leading else y.shape) != shape:
            raise InputError(
                f"{name} has shape {tuple(y.shape)}, but must have shape {tuple(shape)} "
                f"to match scores of shape {tuple(scores.shape)}"
            )
        return cast(y, torch.int64)

    def _output_shape(self, y: Tensor, leading: bool) -> tuple[int, ...]:
        """The shape of a batch of outputs, (B, ...). Where only `parts` can tell, that of `y`."""
        rank = indicators.output_rank(self, y) if leading else y.dim()
        return self._tensors()[0].shape[0], *y.shape[y.dim() - rank + 1 :]

    def _setting_faults(self) -> list[Fault]:
        """What can be wrong with the values in the constructor's arguments."""
        return []

    def _output_faults(self, y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
        """What can be wrong with the values in the argument `name`."""
        return indicators.faults(self, y, name, may_be_absent)

    def _known_faults(self, y: Tensor) -> list[Fault]:
        """What can be wrong with a `y` in which -100 marks the unknown parts."""
        return []

    def _truth_faults(self, y_true: Tensor) -> list[Fault]:
        """What can be wrong with the true outputs of a loss."""
        return [*self._output_faults(y_true, "y", False), forbidden_truth(self._score(y_true))]

    def _hidden_faults(self, y_true: Tensor, fused: bool) -> list[Fault]:
        """The faults that may leave a loss finite. All others make it NaN."""
        return self._setting_faults()

    def _checked(
        self, result: Tensor, y_true: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        if not self.validate:
            return result
        faults = self._setting_faults()
        if y_true is not None:
            faults += self._output_faults(y_true, "y_true", False)
        if y is not None:
            faults += self._output_faults(y, "y", True)
        return checked(result, faults) if faults else result

    def _checked_loss(
        self,
        losses: Tensor,
        y: Tensor,
        known: Tensor | None = None,
        *more: Fault,
        fused: bool = False,
    ) -> Tensor:
        """`losses` in the dtype of results. The faults of `y` need a look only if one is NaN.

        For a partial `y`, `known` (B,) scores what agrees with it. `more` have made losses NaN.
        """
        losses = losses if fused else cast(losses, self._dtype())
        if not self.validate:
            return losses
        hidden = self._hidden_faults(y, fused)
        if is_concrete(losses, may_be_watched=True) and not shows_a_fault(losses, hidden):
            return losses
        if known is None:
            faults = self._truth_faults(y)
        else:
            message = "the known labels of row {0} are forbidden: no output agrees with them"
            message += "" if self.exact else ", or the inexact search found none"
            faults = [*self._known_faults(y), Fault(known == -inf, known, message)]
        return checked(losses, [*self._setting_faults(), *faults, *hidden, *more])
