"""The perceptron and the gradient solver."""

import numpy as np
import pytest
import scipy.optimize
import torch
from pytest import approx
from torch import nn

import structlearn as sl
from structlearn.errors import ConvergenceWarning
from structlearn.solvers import Gradient, Perceptron
from tests.solvers.problems import PROBLEMS, PlainChain, Ranker, flat, sequences


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_perceptron_keeps_its_mistake_bound(seed, average):
    torch.manual_seed(seed)
    direction = nn.functional.normalize(torch.randn(5), dim=0)
    xs = [x for x in torch.randn(80, 4, 5) if -(x @ direction).topk(2).values.diff() > 0.3]
    ys = [int((x @ direction).argmax()) for x in xs]
    margin = min(-(x @ direction).topk(2).values.diff() for x in xs)
    radius = max((x - x[y]).norm(dim=1).max() for x, y in zip(xs, ys, strict=True))

    model = Ranker(5)
    result = Perceptron(average=average, max_passes=1000, seed=seed).fit(model, xs, ys)
    assert result.converged
    assert 0 < result.updates <= (radius / margin) ** 2
    assert (result.primal, result.dual) == (0, None)
    assert torch.stack(sl.predict(model, xs)).tolist() == ys


@pytest.mark.parametrize("kind", [sl.models.LinearChain, PlainChain])
@pytest.mark.parametrize("average", [False, True])
def test_the_perceptron_is_the_textbook_one(kind, average):
    problem, weights = sequences(kind), [1, 2, 0.5, 1, 1, 3]
    model, textbook = problem.new_model(), problem.new_model()
    start = torch.randn(len(flat(model)))
    nn.utils.vector_to_parameters(start.clone(), model.parameters())
    fit = Perceptron(average=average, max_passes=3, seed=7).fit
    result = fit(model, problem.xs, problem.ys, sample_weight=weights)

    w, visited, updates = start, [], 0
    for done in range(result.history[-1].passes):
        for n in np.random.default_rng([7, done, 0]).permutation(6):
            nn.utils.vector_to_parameters(w, textbook.parameters())
            x, y = problem.xs[n], problem.ys[n]
            guess = sl.predict(textbook, [x])[0]
            updates += not torch.equal(guess, y)
            w = w + weights[n] * (
                sl.joint_feature(textbook, x, y) - sl.joint_feature(textbook, x, guess)
            )
            visited.append(w)
    assert result.updates == updates
    torch.testing.assert_close(flat(model).float(), torch.stack(visited).mean(0) if average else w)


@pytest.mark.parametrize("name", ["own structure", "parts", "functions", "labels"])
def test_the_perceptron_fits_what_a_model_can_express(name):
    problem = PROBLEMS[name]()
    teacher, model = problem.new_model(), problem.new_model()
    for parameter in teacher.parameters():
        nn.init.normal_(parameter)
    ys = sl.predict(teacher, problem.xs)
    assert Perceptron(average=False, max_passes=500).fit(model, problem.xs, ys).converged
    torch.testing.assert_close(sl.predict(model, problem.xs), ys)


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [
        ("chain", 1),
        ("chain", 4),
        ("chain", 100),
        ("plain chain", 2),
        ("own structure", 3),
        ("parts", 3),
    ],
)
def test_c_means_the_same_at_every_batch_size(name, batch_size):
    problem = PROBLEMS[name]()
    model = problem.new_model()
    solver = Gradient(C=0.3, batch_size=batch_size, max_passes=150)
    result = solver.fit(model, problem.xs, problem.ys)
    assert result.primal == approx(problem.optimum(0.3)[0], rel=0.01)
    assert result.primal == approx(problem.objective(model, 0.3), rel=1e-5)
    assert result.dual is None
    assert all(parameter.grad is None for parameter in model.parameters())


def crf_optimum(problem, C):
    tables = [tuple(map(np.array, zip(*rows, strict=True))) for rows in problem.constraints()]

    def objective(w):
        return w @ w / 2 + C * sum(scipy.special.logsumexp(-psi @ w) for psi, _ in tables)

    return scipy.optimize.minimize(objective, np.zeros(tables[0][0].shape[1])).fun


@pytest.mark.parametrize(
    "name", ["sparse chain", "constrained chain", "plain chain", "classes", "parts"]
)
def test_lbfgs_matches_scipy(name):
    problem = PROBLEMS[name]()
    solver = Gradient(C=2, loss="crf", optimizer="lbfgs", tol=1e-6)
    result = solver.fit(problem.new_model(), problem.xs, problem.ys)
    assert result.converged
    assert result.primal == approx(crf_optimum(problem, 2), rel=3e-6)


def test_lbfgs_warns_at_its_limit():
    problem = sequences()
    with pytest.warns(ConvergenceWarning, match="after 2 passes"):
        Gradient(loss="crf", optimizer="lbfgs", max_passes=2).fit(
            problem.new_model(), problem.xs, problem.ys
        )


def test_sparse_gradients_stay_sparse_and_unused_rows_decay():
    problem = sequences(sparse=True)
    xs = [torch.cat([x, torch.zeros(len(x), 1).to_sparse()], 1) for x in problem.xs]
    model, layouts = sl.models.LinearChain(5, 3, sparse_grad=True), set()
    nn.init.normal_(model.weight)

    def sgd(parameters):
        optimizer = torch.optim.SGD(parameters, 0.3)
        optimizer.register_step_pre_hook(lambda *_: layouts.add(model.weight.grad.layout))
        return optimizer

    def decay(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    solver = Gradient(loss="crf", optimizer=sgd, scheduler=decay, batch_size=2)
    assert solver.fit(model, xs, problem.ys).primal == approx(crf_optimum(problem, 1), rel=1e-3)
    assert layouts == {torch.sparse_coo}
    assert model.weight[4].abs().max() < 0.2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2)
        )

    def forward(self, xs):
        return sl.Candidates(self.layers(torch.stack(xs)))


@pytest.mark.parametrize("loss", ["hinge", "crf"])
def test_a_network_learns_exclusive_or(loss):
    corners = torch.randint(2, (64, 2))
    xs, ys, model = corners + 0.05 * torch.randn(64, 2), corners.sum(1) % 2, Network()
    solver = Gradient(
        C=10,
        loss=loss,
        optimizer=lambda parameters: torch.optim.Adam(parameters, 0.05),
        scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau,
        max_passes=40,
    )
    before = torch.get_rng_state()
    result = solver.fit(model, xs, ys)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(torch.stack(sl.predict(model, xs)), ys)
    losses = getattr(sl, f"{loss}_loss")(model.eval()(list(xs)), ys, "sum")
    assert result.primal == approx((flat(model).square().sum() / 2 + 10 * losses).item(), rel=1e-4)


def test_divergence_is_an_error_that_leaves_finite_weights():
    problem = sequences()
    model, solver = problem.new_model(), Gradient(optimizer=lambda p: torch.optim.SGD(p, 1e12))
    with pytest.raises(ValueError, match="not finite"):
        solver.fit(model, problem.xs, problem.ys)
    assert flat(model).isfinite().all()


@pytest.mark.filterwarnings("ignore::structlearn.errors.ConvergenceWarning")
def test_lbfgs_does_not_take_slow_progress_for_convergence():
    x = torch.randn(30, 4)
    y = (x @ torch.randn(4, 3)).argmax(1)
    solver = Gradient(loss="crf", optimizer="lbfgs")
    stretched = solver.fit(sl.models.MultiClass(4, 3), x * torch.tensor([1e4, 1, 1, 1]), y)
    upper_bound = solver.fit(sl.models.MultiClass(4, 3), x, y).primal
    assert not stretched.converged or stretched.primal <= upper_bound * 1.001


def test_the_perceptron_reads_no_label_under_the_mask():
    class Holed(sl.models.LinearChain):
        def forward(self, xs):
            return super().forward(xs, mask=torch.tensor([[1, 0, 1]] * len(xs)))

    torch.use_deterministic_algorithms(True)
    try:
        assert Perceptron().fit(Holed(3, 2), [torch.eye(3)], [[1, 0, 0]]).converged
    finally:
        torch.use_deterministic_algorithms(False)
