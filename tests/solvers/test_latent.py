"""Outputs with unknown parts."""

import itertools

import pytest
import torch
from pytest import approx

import structlearn as sl
from structlearn.solvers import FrankWolfe, Gradient, Latent
from tests.solvers.problems import COSTS, DUAL_SOLVERS, PlainChain, flat, paths, sequences

pytestmark = pytest.mark.filterwarnings("error::structlearn.errors.ConvergenceWarning")


def half_hidden():
    xs = [torch.randn(1 + n % 3, 4) for n in range(30)]
    ys = [x[:, :3].argmax(1) for x in xs]
    return xs, ys, [y.where(torch.rand(len(y)) < 0.5, -100) for y in ys]


def enumerated(model, xs, known, l1=0.0, combine=torch.amax, costs=COSTS):
    total = flat(model).square().sum() / 2 + l1 * flat(model).abs().sum()
    for x, y in zip(xs, known, strict=True):
        outputs = torch.tensor(paths(3, len(x)))
        scores = model([x] * len(outputs)).score(outputs)
        agree = ((outputs == y) | (y < 0)).all(1)
        cost = (costs[y.clamp(min=0), outputs] * (y >= 0)).sum(1)
        total += combine(scores + cost, 0) - combine(scores[agree], 0)
    return total.item()


@pytest.mark.parametrize("solver", DUAL_SOLVERS)
@pytest.mark.parametrize(("kind", "l1"), [(sl.models.LinearChain, 0.2), (PlainChain, 0)])
def test_the_objective_never_rises(solver, kind, l1):
    (xs, ys, known), model, seen = half_hidden(), kind(4, 3, costs=COSTS), []
    latent = Latent(
        solver(l1=l1), tol=1e-3, callback=lambda _: seen.append(enumerated(model, xs, known, l1))
    )
    result = latent.fit(model, xs, known)
    assert [row.primal for row in result.history] == approx(seen, rel=1e-5)
    assert all(after <= before for before, after in itertools.pairwise(seen))
    assert result.converged
    assert result.dual is None
    assert result.primal == approx(enumerated(model, xs, known, l1), rel=1e-5)
    assert sl.metrics.accuracy(ys, sl.predict(model, xs)) > 0.8


@pytest.mark.parametrize("costs", ["normalized", COSTS])
def test_compiled_and_general_rounds_agree(costs):
    (xs, _, known), results = half_hidden(), []
    for model in (sl.models.LinearChain(4, 3, costs=costs), PlainChain(4, 3, costs=costs)):
        model.weight.data = torch.eye(4, 3)
        with pytest.warns(sl.errors.ConvergenceWarning, match="after 1 passes"):
            results.append(Latent(FrankWolfe(tol=1e-5), max_passes=1).fit(model, xs, known))
    assert results[0].primal == approx(results[1].primal, rel=1e-3)


def test_with_nothing_unknown_it_is_the_structured_svm():
    problem = sequences()
    result = Latent(FrankWolfe(tol=1e-4)).fit(problem.new_model(), problem.xs, problem.ys)
    assert result.primal == approx(problem.optimum(1)[0], rel=2e-4)


def test_a_checkpoint_resumes(tmp_path):
    (xs, _, known), path = half_hidden(), tmp_path / "state"
    stopped = Latent(FrankWolfe(), callback=lambda row: row.passes == 1)
    first = stopped.fit(sl.models.LinearChain(4, 3), xs, known, checkpoint=path)
    model = sl.models.LinearChain(4, 3)
    second = Latent(FrankWolfe()).fit(model, xs, known, checkpoint=path, resume=True)
    assert second.history[:2] == first.history
    assert second.primal < first.primal
    assert second.primal == approx(enumerated(model, xs, known, costs=1 - torch.eye(3)), rel=1e-5)


def test_only_a_dual_solver_will_do():
    with pytest.raises(TypeError, match="must be a FrankWolfe"):
        Latent(Gradient())


@pytest.mark.parametrize("margin", [False, True])
def test_the_likelihood_of_the_known_parts(margin):
    (xs, _, known), model = half_hidden(), sl.models.LinearChain(4, 3, costs=COSTS)
    solver = Gradient(loss="crf", optimizer="lbfgs", partial=True, margin=margin)
    result = solver.fit(model, xs, known)
    assert result.converged
    expected = enumerated(model, xs, known, combine=torch.logsumexp, costs=COSTS * margin)
    assert result.primal == approx(expected, rel=1e-5)
