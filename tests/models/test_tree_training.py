"""Every solver fits trees and segmentations, to the optimum that a general QP solver finds."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, minimize
from torch import nn

import structlearn as sl
from structlearn.errors import InputError
from structlearn.models import LinearArcs
from tests.conformance.test_dependencies import all_trees
from tests.conformance.test_torch_struct import SegmentsCase, SpansCase

FEATURES, C = 3, 0.5


class Arcs:
    def __init__(self, projective):
        self.projective = projective

    def model(self):
        return LinearArcs(FEATURES, projective=self.projective).double()

    def features(self, words):
        return torch.randn(words + 1, words + 1, FEATURES, dtype=torch.float64).to_sparse()

    def listing(self, x):
        """Each output, with the indexes of its parts."""
        trees = all_trees(len(x) - 1, self.projective, True)
        return [(torch.tensor(heads), list(enumerate(heads, 1))) for heads in trees]

    def cost(self, y_true, y):
        return int((y_true != y).sum())


class Adapted(nn.Module):
    """An x has the shape of one row's scores, and then the features."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight = kind, nn.Parameter(torch.zeros(FEATURES, dtype=torch.float64))

    def forward(self, xs):
        scores = torch.zeros(len(xs), *max(x.shape[:-1] for x in xs), dtype=torch.float64)
        for row, x in enumerate(xs):
            scores[row, : x.shape[0], : x.shape[1]] = x @ self.weight
        lengths = torch.tensor([len(x) + (self.kind == "SemiMarkovCRF") for x in xs])
        return sl.TorchStruct(self.kind, scores, lengths=lengths)


class Parts:
    """Borrows the listing of a conformance case, with two labels."""

    def __init__(self, case):
        self.case = object.__new__(case)
        vars(self.case).update(lengths=None, widest=2, labels=2)
        self.segments = case is SegmentsCase

    def model(self):
        return Adapted(self.case.kind)

    def features(self, words):
        shape = (words, 3, 2, 2) if self.segments else (words, words, 2)
        return torch.randn(*shape, FEATURES, dtype=torch.float64)

    def listing(self, x):
        self.case.size = len(x) + self.segments
        outputs = map(torch.tensor, self.case.outputs(0))
        return [(y, self.case.listed_parts(y.tolist())) for y in outputs]

    def cost(self, y_true, y):
        return self.case.cost(0, y_true, y)


TASKS = {
    "projective": Arcs(True),
    "non-projective": Arcs(False),
    "segments": Parts(SegmentsCase),
    "spans": Parts(SpansCase),
}
each_task = pytest.mark.parametrize("name", TASKS)


@cache
def planted(name):
    """Inputs, the outputs that a hidden w gives them, and the optimum of the whole QP."""
    torch.manual_seed(1)
    task, hidden = TASKS[name], torch.randn(FEATURES, dtype=torch.float64)
    xs, ys, rows, costs = [task.features(words) for words in (3, 2, 3, 1)], [], [], []
    for index, x in enumerate(xs):
        outputs, parts = zip(*task.listing(x), strict=True)
        phis = torch.stack([sum(x.to_dense()[part] for part in used) for used in parts])
        best = int((phis @ hidden).argmax())
        ys.append(outputs[best])
        rows += [[*(phis[best] - phi).tolist(), *np.eye(len(xs))[index]] for phi in phis]
        costs += [task.cost(outputs[best], y) for y in outputs]
    solution = minimize(
        lambda v: v[:FEATURES] @ v[:FEATURES] / 2 + C * v[FEATURES:].sum(),
        np.zeros(FEATURES + len(xs)),
        constraints=LinearConstraint(np.array(rows), lb=costs),
        method="SLSQP",
        tol=1e-10,
    )
    assert solution.success
    return xs, ys, solution.fun


@each_task
@pytest.mark.parametrize("solver", ["FrankWolfe", "CuttingPlane", "OneSlack"])
def test_dual_solvers_reach_the_optimum(name, solver):
    xs, ys, optimum = planted(name)
    result = getattr(sl.solvers, solver)(C=C, tol=1e-4).fit(TASKS[name].model(), xs, ys)
    assert result.converged
    assert result.dual <= optimum + 1e-6
    assert result.primal == pytest.approx(optimum, rel=2e-4)


@each_task
def test_the_gradient_solver_comes_near_the_optimum(name):
    xs, ys, optimum = planted(name)
    result = sl.solvers.Gradient(C=C, lr=0.5, max_passes=60).fit(TASKS[name].model(), xs, ys)
    assert optimum - 1e-6 <= result.primal <= 1.02 * optimum


@each_task
def test_the_likelihood_is_minimised(name):
    (xs, ys, _), model = planted(name), TASKS[name].model()
    assert sl.solvers.Gradient(C=C, loss="crf", optimizer="lbfgs").fit(model, xs, ys).converged


@each_task
def test_the_perceptron_separates_the_data(name):
    (xs, ys, _), model = planted(name), TASKS[name].model()
    assert sl.solvers.Perceptron(max_passes=200, average=False).fit(model, xs, ys).converged
    torch.testing.assert_close(sl.predict(model, xs), ys)


def test_a_solver_names_the_example_that_is_no_tree():
    xs, ys, _ = planted("projective")
    with pytest.raises(InputError, match=r"example 1: .*cycle"):
        sl.solvers.FrankWolfe().fit(TASKS["projective"].model(), xs[:2], [ys[0], [2, 1]])
