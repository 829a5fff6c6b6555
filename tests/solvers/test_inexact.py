"""Searches that are approximate, whether or not they say so."""

import itertools
import warnings
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn

import structlearn as sl
from structlearn.errors import ConvergenceWarning
from structlearn.solvers import FrankWolfe, Gradient, OneSlack, Perceptron
from tests.solvers.problems import DUAL_SOLVERS, Small, flat

pytestmark = pytest.mark.filterwarnings("error::structlearn.errors.ConvergenceWarning")

OUTPUTS = torch.tensor(list(itertools.product([0, 1], repeat=4)))
DUAL = [*DUAL_SOLVERS, partial(OneSlack, cache_size=3)]
SOLVERS = [*DUAL, partial(Gradient, max_passes=20), Perceptron]


class Switches(sl.Structure):
    """Four switches with a score for each pair that is on. A greedy search sets them in turn."""

    def __init__(self, pairs, exact, slack):
        self.pairs, self.exact, self.slack = pairs, exact, slack

    def score(self, y):
        return (self.pairs * y[:, :, None] * y[:, None]).sum((1, 2))

    def cost(self, y_true, y):
        return (y != y_true).sum(1).to(self.pairs.dtype)

    def value(self, y, y_true):
        return self.score(y) + (0 if y_true is None else self.cost(y_true, y))

    def argmax(self):
        return self.loss_augmented_argmax(None)

    def loss_augmented_argmax(self, y_true):
        y = torch.zeros(len(self.pairs), 4, dtype=torch.int64)
        for switch in torch.eye(4, dtype=torch.int64):
            y = y + switch * (self.value(y + switch, y_true) > self.value(y, y_true))[:, None]
        return y

    def upper_bound(self, y_true=None):
        if self.slack is None:
            return super().upper_bound(y_true)
        values = [self.value(y.expand(len(self.pairs), 4), y_true) for y in OUTPUTS]
        return torch.stack(values).amax(0) + self.slack


class Model(nn.Module):
    def __init__(self, exact=False, slack=None):
        super().__init__()
        self.w, self.options = nn.Parameter(torch.zeros(3, 16).double()), (exact, slack)

    def forward(self, xs):
        return Switches((torch.stack(xs) @ self.w).view(-1, 4, 4), *self.options)


@pytest.fixture(scope="module")
def problem():
    torch.manual_seed(3)
    xs, teacher = list(torch.randn(16, 3).double()), Model()
    nn.init.normal_(teacher.w)
    scores = torch.stack([teacher(xs).score(y.expand(16, 4)) for y in OUTPUTS])
    return Small(Model, xs, list(OUTPUTS[scores.argmax(0)]), lambda x: OUTPUTS)


@pytest.fixture(scope="module")
def optimum(problem):
    return problem.optimum(1)[0]


def true_objective(problem, model):
    s, y = model(problem.xs), torch.stack(problem.ys)
    hinges = Switches(s.pairs, False, 0).upper_bound(y) - s.score(y)
    return (flat(model).square().sum() / 2 + hinges.sum()).item()


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_a_bound_every_solver_trains_and_claims_nothing(problem, optimum, solver):
    model = Model()
    result = solver().fit(model, problem.xs, problem.ys)
    assert result.trained
    assert (
        torch.stack(sl.predict(model, problem.xs)) == torch.stack(problem.ys)
    ).double().mean() > 0.7
    for row in [result, *result.history]:
        assert (row.certified, row.gap, row.bound_gap) == (False, None, None)
        assert 0 <= (row.dual or 0) <= min(row.primal, optimum)
    assert result.dual is None or not result.converged


@pytest.mark.parametrize("solver", DUAL)
@pytest.mark.parametrize("slack", [0, 5])
def test_with_a_bound_the_gap_is_a_proof(problem, optimum, solver, slack):
    model = Model(slack=slack)
    with pytest.warns(ConvergenceWarning, match=r"of which .* is upper_bound's, .* nothing new"):
        result = solver().fit(model, problem.xs, problem.ys)
    assert result.certified
    assert result.primal == approx(true_objective(problem, model) + 16 * slack)
    assert result.primal < result.history[0].primal
    assert 0 <= result.gap - result.bound_gap <= 1e-3
    assert all(row.dual <= optimum <= row.primal for row in result.history)


def test_the_gradient_solver_reports_the_bound(problem):
    model = Model(slack=1)
    result = Gradient(max_passes=5).fit(model, problem.xs, problem.ys)
    assert result.certified
    assert result.primal == approx(true_objective(problem, model) + 16)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_false_claim_to_be_exact_is_caught(problem, solver):
    with pytest.raises(ValueError, match="exact = False"):
        solver().fit(Model(exact=True), problem.xs, problem.ys)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_false_bound_is_caught(problem, solver):
    with pytest.raises(ValueError, match=r"example \d+: upper_bound is 0.5 below"):
        solver().fit(Model(slack=-0.5), problem.xs, problem.ys)


@pytest.mark.parametrize("slack", [None, 1])
def test_a_checkpoint_keeps_what_was_proved(problem, slack, tmp_path):
    data, path = (problem.xs, problem.ys), tmp_path / "state"
    with warnings.catch_warnings(action="ignore"):
        first = FrankWolfe(max_passes=2).fit(Model(slack=slack), *data, checkpoint=path)
        second = FrankWolfe().fit(Model(slack=slack), *data, checkpoint=path, resume=True)
    assert second.history[:2] == first.history
    assert second.dual > first.dual


@pytest.mark.parametrize("bounded", [False, True])
def test_functions_may_be_inexact(bounded):
    def values(x, y_true, w):
        return x @ w + (0 if y_true is None else torch.arange(4) != y_true)

    model = sl.models.FromFunctions(
        3,
        joint_feature=lambda x, y: x[y],
        cost=lambda y_true, y: y != y_true,
        argmax=lambda x, w: values(x, None, w)[:3].argmax(),  # they never look at the last
        loss_augmented_argmax=lambda x, y, w: values(x, y, w)[:3].argmax(),
        exact=False,
        upper_bound=(lambda *arguments: values(*arguments).max()) if bounded else None,
    )
    xs = list(torch.randn(12, 4, 3).double())
    ys = [x[:, 0].argmax() for x in xs]
    with warnings.catch_warnings(action="ignore"):
        result = FrankWolfe().fit(model, xs, ys)
        assert Perceptron().fit(model, xs, ys).certified == bounded
    optimum = Small(lambda: model, xs, ys, lambda x: range(4)).optimum(1)[0]
    assert result.certified == bounded
    assert 0 < result.dual <= optimum
    assert not bounded or optimum <= result.primal


def test_a_finite_mask_does_not_loosen_the_bound_on_the_primal():
    class Masked(nn.Linear):
        def forward(self, xs):
            unary = super().forward(torch.stack(xs)).index_fill(1, torch.tensor([0]), self.mask)
            return sl.Graph(unary, torch.tensor([[0, 1]]), potts=1.0, method="messages")

    xs, ys, primals = list(torch.randn(3, 2, 2)), list(torch.randint(3, (3, 2))), []
    for mask in (0.0, -1e9):
        torch.manual_seed(0)
        model = Masked(2, 3)
        model.mask = mask
        with warnings.catch_warnings(action="ignore"):
            primals.append(Gradient(max_passes=1).fit(model, xs, ys).primal)
    assert primals[1] == approx(primals[0], rel=1e-4)
