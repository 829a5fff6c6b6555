"""Checks a structure against brute force. The built-in structures pass the same check."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import inf
from typing import Any

import torch
from torch import Tensor

from structlearn.errors import NotSupportedError
from structlearn.losses import crf_loss, hinge_loss, perceptron_loss
from structlearn.padding import PAD, as_output
from structlearn.structures.base import Structure

__all__ = ["check_structure"]

_SAMPLES = 2000


def check_structure(
    structure: Structure,
    enumerate_outputs: Callable[[int], Iterable[Any]],
    *,
    score: Callable[[int, Tensor], Tensor] | None = None,
    cost: Callable[[int, Tensor, Tensor], float] | None = None,
    parts: Callable[[int, Tensor], Tensor] | None = None,
    parameters: Sequence[Tensor] = (),
    tolerance: float = 1e-4,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless every search of a small structure agrees with enumeration.

    Methods that the structure does not offer are skipped.

    Args:
        structure: a batch of B rows, each with at least one output that is not forbidden.
        enumerate_outputs: lists every output of a row, padded as a row of `argmax()` is.
        score: `score(row, y)`, a scalar tensor, to check `structure.score` against.
        cost: `cost(row, y_true, y)`, to check `structure.cost` against.
        parts: `parts(row, y)`, the 0/1 tensor whose expectation `marginals()[row]` should be.
        parameters: tensors in which the gradients of the log partition and the losses are checked.
        tolerance: the absolute and relative error allowed.
        seed: picks the true outputs and the samples.
    """
    listing = _Listing(structure, enumerate_outputs, parameters, tolerance, seed)
    if score is not None:
        listing.check_scores(score)
    listing.check_costs(cost)
    listing.check_searches()
    checks = [listing.check_likelihood, listing.check_entropy, listing.check_topk]
    for check in [*checks, listing.check_samples]:
        with suppress(NotSupportedError):
            check()
    if parts is not None:
        listing.check_marginals(parts)


class _Listing:
    """Every output of every row, as (N, B, ...). Short rows repeat their first output."""

    def __init__(
        self,
        structure: Structure,
        enumerate_outputs: Callable[[int], Iterable[Any]],
        parameters: Sequence[Tensor],
        tolerance: float,
        seed: int,
    ) -> None:
        self.structure, self.parameters, self.tolerance = structure, parameters, tolerance
        self.best = structure.argmax()
        self.device = self.best.device
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.rows = [
            torch.stack([as_output(y, "an output") for y in enumerate_outputs(row)]).to(self.device)
            for row in range(len(self.best))
        ]
        counts = torch.tensor([len(outputs) for outputs in self.rows], device=self.device)
        slots = torch.arange(int(counts.max()), device=self.device)
        self.listed = slots[:, None] < counts
        self.outputs = torch.stack([row[slots * (slots < len(row))] for row in self.rows], 1)
        scores = torch.stack([structure.score(y) for y in self.outputs])
        self.scores = scores.double().where(self.listed, -inf)  # (N, B)
        allowed = self.scores > -inf
        _require(bool(allowed.any(0).all()), "every row needs an output of finite score")
        self.truth_index = torch.multinomial(allowed.T.float(), 1, generator=self.generator).T
        self.truth = self.outputs[self.truth_index[0], torch.arange(len(self.rows))]
        self.costs = torch.stack([structure.cost(self.truth, y) for y in self.outputs]).double()

    def close(self, what: str, actual: Tensor, expected: Tensor) -> None:
        torch.testing.assert_close(
            actual.double(),
            expected.to(actual.device, torch.float64),
            atol=self.tolerance,
            rtol=self.tolerance,
            msg=lambda detail: f"{what} disagrees with enumeration. {detail}",
        )

    def close_with_gradients(self, what: str, actual: Tensor, expected: Tensor) -> None:
        self.close(what, actual, expected)
        if not self.parameters:
            return
        weights = torch.linspace(0.5, 1.5, len(actual), device=self.device)
        found, wanted = [
            torch.autograd.grad(
                (values * weights).sum() + 0 * self.parameters[0][..., :0].sum(),
                self.parameters,
                retain_graph=True,
                materialize_grads=True,
            )
            for values in (actual, expected)
        ]
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            self.close(f"the gradient of {what} in parameter {index}", *pair)

    def find(self, what: str, y: Tensor) -> Tensor:
        """Where each output of `y` (M, B, ...) stands in the listing: (M, B)."""
        _require(y.dtype is torch.int64, f"{what} must return int64, got {y.dtype}")
        _require(y.shape[1:] == self.outputs.shape[1:], f"{what} has the wrong shape, {y.shape}")
        same = (y[:, None] == self.outputs)[..., None].flatten(3).all(3)
        _require(bool(same.any(1).all()), f"{what} returned an output that is not enumerated")
        return same.int().argmax(1)

    def check_scores(self, score: Callable[[int, Tensor], Tensor]) -> None:
        for row, outputs in enumerate(self.rows):
            expected = torch.stack([score(row, y) for y in outputs])
            self.close("score", self.scores[: len(outputs), row], expected)
        expected = torch.stack([score(row, y) for row, y in enumerate(self.truth)])
        self.close_with_gradients("score", self.structure.score(self.truth), expected)

    def check_costs(self, cost: Callable[[int, Tensor, Tensor], float] | None) -> None:
        _require(bool((self.costs >= 0).all()), "a cost is negative or NaN")
        _require(not self.costs.gather(0, self.truth_index).any(), "cost(y, y) is not 0")
        for row, outputs in enumerate(self.rows if cost is not None else []):
            assert cost is not None
            expected = [cost(row, self.truth[row], y) for y in outputs]
            self.close("cost", self.costs[: len(outputs), row], _float64(expected))

    def check_searches(self) -> None:
        _require(torch.equal(self.structure.argmax(), self.best), "argmax changes between calls")
        truth = self.scores.gather(0, self.truth_index)[0]
        rival = self.structure.loss_augmented_argmax(self.truth)
        for what, found, totals, loss in [
            ("argmax", self.best, self.scores, perceptron_loss),
            ("loss_augmented_argmax", rival, self.scores + self.costs, hinge_loss),
        ]:
            reached = totals.gather(0, self.find(what, found[None]))[0]
            self.close(what, reached, totals.amax(0))
            losses = loss(self.structure, self.truth, "none")
            self.close_with_gradients(loss.__name__, losses, reached - truth)

    def check_likelihood(self) -> None:
        total = self.scores.logsumexp(0)
        self.close_with_gradients("log_partition", self.structure.log_partition(), total)
        truth = self.scores.gather(0, self.truth_index)[0]
        self.close("log_prob", self.structure.log_prob(self.truth), truth - total)
        losses = crf_loss(self.structure, self.truth, "none")
        self.close_with_gradients("crf_loss", losses, total - truth)

    def check_entropy(self) -> None:
        log_probs = self.scores.log_softmax(0)
        expected = -(log_probs.exp() * log_probs.where(log_probs > -inf, 0)).sum(0)
        self.close_with_gradients("entropy", self.structure.entropy(), expected)

    def check_marginals(self, parts: Callable[[int, Tensor], Tensor]) -> None:
        expected = []
        for row, outputs in enumerate(self.rows):
            used = torch.stack([parts(row, y) for y in outputs]).to(self.device, torch.float64)
            expected.append(torch.tensordot(self.scores[: len(outputs), row].softmax(0), used, 1))
        self.close("marginals", self.structure.marginals(), torch.stack(expected))

    def check_topk(self) -> None:
        k = min(len(self.outputs), 6) + 2
        outputs, scores = self.structure.topk(k)
        expected = torch.nn.functional.pad(self.scores, (0, 0, 0, 2), value=-inf).topk(k, 0).values
        self.close("topk", scores, expected)
        real = scores > -inf
        _require(bool((outputs[~real] == PAD).all()), "topk's surplus slots do not hold -100")
        filled = torch.where(real.view(*real.shape, *[1] * (outputs.dim() - 2)), outputs, self.best)
        index = self.find("topk", filled)
        self.close("topk's outputs", self.scores.gather(0, index)[real], expected[real])
        for found, kept in zip(index.T, real.T, strict=True):
            _require(len(found[kept].unique()) == int(kept.sum()), "topk repeats an output")

    def check_samples(self) -> None:
        index = self.find("sample", self.structure.sample(_SAMPLES, self.generator))
        counts = torch.zeros_like(self.scores).scatter_add(
            0, index, torch.ones_like(index).double()
        )
        expected = self.scores.detach().softmax(0) * _SAMPLES
        _require(not counts[self.scores == -inf].any(), "sample drew a forbidden output")
        # Six standard deviations, and more for the rare outputs, whose counts are skewed.
        within = (counts - expected).abs() <= 6 * expected.sqrt() + 8
        _require(bool(within.all()), "sample does not follow softmax(score)")


def _float64(numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
