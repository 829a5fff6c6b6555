"""The dual solvers against independent solvers and known optima."""

import itertools

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.svm import LinearSVC
from torch import nn

import structlearn as sl
from benchmarks.data import ocr_words
from structlearn.errors import ConvergenceWarning
from structlearn.solvers import CuttingPlane, FrankWolfe, Gradient, OneSlack, bundle
from structlearn.solvers.shared.objective import Bracket
from tests.solvers.problems import (
    DUAL_SOLVERS,
    PROBLEMS,
    PlainChain,
    Ranker,
    Subsets,
    flat,
    sequences,
)

pytestmark = pytest.mark.filterwarnings("error::structlearn.errors.ConvergenceWarning")


@pytest.fixture(params=DUAL_SOLVERS)
def solver(request):
    return request.param


def assert_certified(result, optimum, tol):
    assert result.converged
    assert result.gap <= tol
    assert result.primal == approx(optimum, rel=tol + 1e-6)
    assert (result.primal, result.dual) == (result.history[-1].primal, result.history[-1]["dual"])
    for row in result.history:
        assert row.dual <= row.primal
        assert row.dual <= optimum * (1 + 1e-6) <= row.primal * (1 + 2e-6)


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_enumerated_qp_is_matched(solver, name):
    problem = PROBLEMS[name]()
    optimum, w = problem.optimum(C=0.7)
    model = problem.new_model()
    for parameter in model.parameters():
        nn.init.normal_(parameter)  # a dual solver starts from zero all the same
    result = solver(C=0.7, tol=5e-5).fit(model, problem.xs, problem.ys)
    assert_certified(result, optimum, 5e-5)
    assert result.primal == approx(problem.objective(model, 0.7), rel=1e-5)
    assert np.square(flat(model).numpy() - w).sum() / 2 <= 1e-4 * optimum


@pytest.mark.parametrize("name", ["chain", "ranker"])
def test_sample_weights(solver, name):
    problem = PROBLEMS[name]()
    weights = np.arange(len(problem.xs)) % 3 * 1.5
    result = solver(tol=1e-4).fit(
        problem.new_model(), problem.xs, problem.ys, sample_weight=weights
    )
    assert_certified(result, problem.optimum(1, weights)[0], 1e-4)


def test_labels_that_may_not_start_or_end_a_chain(solver):
    moves = list(itertools.product(range(3), repeat=2))
    problem = sequences(constraints=sl.Constraints.from_moves(3, moves, start=[0, 1], end=[1, 2]))
    problem.ys[3][-1] = 1
    result = solver(tol=1e-4).fit(problem.new_model(), problem.xs, problem.ys)
    assert_certified(result, problem.optimum(1)[0], 1e-4)


def test_float64_reaches_a_tight_tolerance(solver):
    problem = sequences()
    result = solver(tol=1e-9).fit(problem.new_model().double(), problem.xs, problem.ys)
    assert result.gap <= 1e-9
    assert result.primal == approx(problem.optimum(1)[0], rel=1e-7)


@pytest.mark.parametrize("name", ["chain", "functions"])
def test_the_oracle_cache_saves_searches(name):
    problem = PROBLEMS[name]()
    plain, cached = (
        OneSlack(tol=1e-4, cache_size=size).fit(problem.new_model(), problem.xs, problem.ys)
        for size in (0, 10)
    )
    assert_certified(cached, problem.optimum(1)[0], 1e-4)
    assert len(cached.history) < len(plain.history)


def test_merged_planes_still_give_a_true_bound(monkeypatch):
    monkeypatch.setattr(bundle, "_PLANE_BYTES", 0)
    problem = sequences()
    result = OneSlack(tol=1e-2).fit(problem.new_model(), problem.xs, problem.ys)
    assert_certified(result, problem.optimum(1)[0], 1e-2)


def test_compiled_and_general_frank_wolfe_agree():
    xs = [torch.randn(length, 20) for length in torch.randint(1, 9, (30,))]
    ys = [torch.randint(19, (len(x),)) for x in xs]
    compiled, general = sl.models.LinearChain(20, 19), PlainChain(20, 19)
    first, second = (FrankWolfe(C=0.05, tol=1e-4).fit(m, xs, ys) for m in (compiled, general))
    assert first.primal == approx(second.primal, rel=1e-4)
    assert (flat(compiled) - flat(general)).square().sum() <= 8e-4 * first.primal


def test_frozen_parameters_are_a_fixed_part_of_the_score(solver):
    problem = sequences()
    model = problem.new_model()
    nn.init.normal_(model.transitions).requires_grad_(False)
    frozen = model.transitions.clone()
    result = solver().fit(model, problem.xs, problem.ys)
    assert torch.equal(model.transitions, frozen)
    assert result.primal == approx(
        problem.objective(model, 1) - frozen.square().sum().item() / 2, rel=1e-5
    )


@pytest.mark.parametrize("C", [1e-4, 1e-2, 0.15, 1, 1e4])
@pytest.mark.parametrize("copies", [1, 5])
def test_copies_of_one_example(solver, C, copies):
    model = Ranker(1)
    solver(C=C, tol=1e-6).fit(model, [torch.tensor([[1.0], [0]])] * copies, [0] * copies)
    assert model.w.item() == approx(min(copies * C, 1), rel=2e-3)


def blobs(classes):
    y = torch.arange(60) % classes
    return (torch.randn(classes, 5)[y] + torch.randn(60, 5)).double(), y


def test_multi_class_is_crammer_singer(solver):
    x, y = blobs(4)
    peer = LinearSVC(multi_class="crammer_singer", fit_intercept=False, C=0.3, tol=1e-10).fit(x, y)
    model = sl.models.MultiClass(5, 4).double()
    solver(C=0.3, tol=1e-8).fit(model, x, y)
    np.testing.assert_allclose(model.weight.detach().T, peer.coef_, atol=1e-3)


def test_two_classes_are_the_plain_svm_at_twice_the_c(solver):
    x, y = blobs(2)
    peer = LinearSVC(loss="hinge", fit_intercept=False, C=0.6, tol=1e-10, max_iter=10**6).fit(x, y)
    model = sl.models.MultiClass(5, 2).double()
    solver(C=0.3, tol=1e-8).fit(model, x.numpy(), y.numpy())
    np.testing.assert_allclose(model.weight.detach().diff()[:, 0], peer.coef_[0], atol=1e-3)


@pytest.mark.parametrize("epsilon", [0.5, 0.05, 1e-3])
@pytest.mark.parametrize("name", ["chain", "ranker"])
def test_a_fixed_epsilon_stops_within_its_bound(name, epsilon):
    problem = PROBLEMS[name]()
    result = CuttingPlane(C=2, epsilon=epsilon).fit(problem.new_model(), problem.xs, problem.ys)
    assert result.history[-1].passes < 100
    assert result.primal <= problem.optimum(2)[0] + 2 * len(problem.xs) * epsilon


@pytest.mark.parametrize("name", ["chain", "ranker"])
def test_the_support_vectors_make_up_w(name):
    problem = PROBLEMS[name]()
    model = problem.new_model()
    result = CuttingPlane(C=0.5, tol=1e-6).fit(model, problem.xs, problem.ys)
    w = torch.zeros_like(flat(model))
    for x, y, (outputs, weights) in zip(problem.xs, problem.ys, result.working_sets, strict=True):
        assert (weights >= 0).all()
        assert weights.sum() <= 0.5 + 1e-12
        for output, weight in zip(outputs, weights, strict=True):
            w += weight * (sl.joint_feature(model, x, y) - sl.joint_feature(model, x, output))
    torch.testing.assert_close(w, flat(model), atol=5e-3, rtol=0)


def test_a_limit_warns_and_keeps_the_best_weights(solver):
    problem, seen = sequences(), []
    model = problem.new_model()
    stopped = solver(
        C=50, max_passes=3, callback=lambda _: seen.append(problem.objective(model, 50))
    )
    with pytest.warns(ConvergenceWarning, match=r"3 passes at a duality gap of 0\.\d"):
        result = stopped.fit(model, problem.xs, problem.ys)
    assert not result.converged
    assert len(seen) == 4
    assert result.primal == approx(min(seen), rel=1e-5)
    assert result.primal == approx(problem.objective(model, 50), rel=1e-5)


@pytest.mark.parametrize("name", ["chain", "ranker"])
def test_warm_starts_along_a_path_of_c(solver, name):
    problem, result = PROBLEMS[name](), None
    for C in (0.1, 1, 0.3):
        result = solver(C=C, tol=1e-4).fit(
            problem.new_model(), problem.xs, problem.ys, warm_start=result
        )
        assert_certified(result, problem.optimum(C)[0], 1e-4)
    again = solver(C=0.3, tol=1e-3).fit(
        problem.new_model(), problem.xs, problem.ys, warm_start=result
    )
    assert again.history[0].dual == approx(result.dual, rel=1e-4)


def test_a_warm_start_from_another_solver(solver):
    problem = sequences()
    first = FrankWolfe(tol=0.05).fit(problem.new_model(), problem.xs, problem.ys)
    result = solver(tol=1e-4).fit(problem.new_model(), problem.xs, problem.ys, warm_start=first)
    assert result.history[0].dual == approx(first.dual, rel=1e-5)
    assert_certified(result, problem.optimum(1)[0], 1e-4)


def test_a_warm_start_from_other_data_is_refused(solver):
    problem = sequences()
    first = solver(tol=0.1).fit(problem.new_model(), problem.xs, problem.ys)
    with pytest.raises(ValueError, match="other examples"):
        solver().fit(problem.new_model(), problem.xs[1:], problem.ys[1:], warm_start=first)


@pytest.mark.parametrize(
    "bend",
    [
        torch.tanh,
        torch.square,
        torch.relu,
        lambda w: w / w.norm(),
        lambda w: 1e-4 * w.relu(),
        lambda w: (w / 100).tanh(),
    ],
)
def test_a_model_that_is_not_linear_is_refused(solver, bend):
    class Bent(Ranker):
        def forward(self, xs):
            return sl.Candidates(torch.stack(xs) @ bend(self.w))

    problem, model = PROBLEMS["ranker"](), Bent(3)
    before = nn.init.normal_(model.w).clone()
    with pytest.raises(ValueError, match=r"not linear.*Gradient"):
        solver().fit(model, problem.xs, problem.ys)
    assert torch.equal(model.w, before)


def test_the_model_runs_in_eval_mode_and_gets_its_mode_back(solver):
    class Noisy(Ranker):
        def forward(self, xs):
            return super().forward([nn.functional.dropout(x, 0.5, self.training) for x in xs])

    problem, model = PROBLEMS["ranker"](), Noisy(3)
    with torch.inference_mode():
        result = solver(tol=1e-4).fit(model, problem.xs, problem.ys)
    assert_certified(result, problem.optimum(1)[0], 1e-4)
    assert model.training


def test_the_ocr_optimum_is_certified(solver, data):
    (xs, ys), (test_xs, test_ys) = ocr_words(data)
    model = sl.models.LinearChain(128, 26, boundary=False)
    result = solver(C=0.1, tol=1e-3).fit(model, xs, ys)
    assert result.converged
    assert 246.154 <= result.primal <= 246.195 / (1 - 1e-3)
    assert 246.154 * (1 - 1e-3) <= result.dual <= 246.195
    assert sl.metrics.accuracy(test_ys, sl.predict(model, test_xs)) == approx(0.785, abs=0.003)


def test_gradient_comes_close_to_the_ocr_optimum(data):
    model = sl.models.LinearChain(128, 26, boundary=False)
    assert 246.154 <= Gradient(C=0.1).fit(model, *ocr_words(data)[0]).primal <= 246.154 * 1.02


def test_one_slack_warns_where_float32_cannot_tell_the_objective():
    # The objective is ½w² = 2⁻²⁵, and float32 rounds the score, which is 1, by up to 2⁻²⁴.
    xs = [torch.tensor([[2.0**12], [0]])]
    with pytest.warns(ConvergenceWarning, match=r"cannot vouch for .* 2\.98e-08.*model\.double"):
        OneSlack().fit(Ranker(1), xs, [0])
    assert OneSlack().fit(Ranker(1).double(), [xs[0].double()], [0]).primal == approx(2**-25)


def test_a_dual_above_the_primal_is_an_error_unless_by_rounding():
    def record(primal, dual):
        solver = FrankWolfe()
        monitor = solver._monitor(solver._problem(Ranker(1), [torch.ones(2, 1)], [0], None))
        return monitor.record(Bracket(primal), dual, keep_best=True)

    assert record(2.0, 2.0001).dual == 2.0
    with pytest.raises(ValueError, match=r"lower bound 2\.001 is above the objective 2, so"):
        record(2.0, 2.001)


def test_one_slack_notices_a_search_that_falls_below_its_planes():
    class Tiring(Ranker):
        tired = False

        def forward(self, xs):
            s = Subsets(torch.stack(xs) @ self.w)
            if self.tired:
                s.loss_augmented_argmax = lambda y_true: y_true
            return s

    problem, model = PROBLEMS["parts"](), Tiring(3)
    solver = OneSlack(callback=lambda row: setattr(model, "tired", row.passes == 3))
    with pytest.raises(ValueError, match=r"is above the objective.*exact = False") as caught:
        solver.fit(model, problem.xs, problem.ys)
    assert caught.traceback[-1].path.name == "one_slack.py"  # and not the guard above


def test_a_warm_start_with_an_output_that_is_now_forbidden_is_refused(solver):
    class Banning(Ranker):
        def forward(self, xs):
            return sl.Candidates(super().forward(xs).scores + torch.tensor([0, -torch.inf]))

    xs, ys = [torch.eye(2)], [0]
    with pytest.raises(ValueError, match="example 0 forbids"):
        solver().fit(Banning(2), xs, ys, warm_start=FrankWolfe().fit(Ranker(2), xs, ys))


def test_inputs_indexed_by_label_are_taken_by_position():
    class Series(list):  # as pandas has it, after a shuffle
        iloc = None

        def __getitem__(self, label):
            return super().__getitem__(-1 - label)

        def to_numpy(self):
            return list(self)

    problem = PROBLEMS["ranker"]()
    result = FrankWolfe(tol=1e-4).fit(Ranker(3), Series(problem.xs), Series(problem.ys))
    assert_certified(result, problem.optimum(1)[0], 1e-4)


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min])
def test_a_position_under_a_large_finite_mask_counts_as_zero(solver, mask):
    class Masked(sl.models.LinearChain):
        def forward(self, xs):
            s = super().forward(xs)
            first = torch.arange(s.emissions.shape[1])[:, None] == 0
            emissions = s.emissions.masked_fill(first, mask)
            return sl.Chain(emissions, s.transitions, start=s.start, end=s.end, mask=s.mask)

    problem = sequences()
    result = solver(tol=1e-4).fit(Masked(4, 3), problem.xs, problem.ys)
    for x in problem.xs:
        x[:1] = 0
    assert_certified(result, problem.optimum(1)[0], 1e-4)
