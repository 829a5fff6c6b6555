"""Small problems whose outputs can be listed, and their optimum from a general QP solver."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import clarabel
import numpy as np
import scipy.sparse
import torch
from torch import nn

import structlearn as sl
from tests.structures.test_parts import SummedPairs

DUAL_SOLVERS = [sl.solvers.FrankWolfe, sl.solvers.CuttingPlane, sl.solvers.OneSlack]


class PlainChain(sl.models.LinearChain):
    """The same model, which solvers can reach only through its public methods."""

    def forward(self, xs):
        return super().forward(xs)


class Ranker(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(dim))

    def forward(self, xs):
        return sl.Candidates(torch.stack(xs) @ self.w)


class Subsets(sl.Structure):
    """A user's structure with only the four methods: choose two of N items, as a 0/1 vector."""

    def __init__(self, scores):
        self.scores = scores

    def score(self, y):
        return (self.scores * y).sum(1)

    def best(self, scores):
        return torch.zeros_like(scores, dtype=torch.int64).scatter(1, scores.topk(2).indices, 1)

    def argmax(self):
        return self.best(self.scores)

    def cost(self, y_true, y):
        return (y * (1 - y_true)).sum(1).to(self.scores.dtype)

    def loss_augmented_argmax(self, y_true):
        return self.best(self.scores + (1 - y_true))


class SubsetModel(nn.Module):
    """Linear, with a fixed prior on top."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)
        self.register_buffer("prior", torch.tensor([0.5, 0, -0.25, 0]))

    def forward(self, xs):
        return Subsets(self.linear(torch.stack(xs))[:, :, 0] + self.prior)


class PairModel(Ranker):
    def forward(self, xs):
        return SummedPairs(torch.stack(xs) @ self.w)


def explicit_features():
    def scores(x, w):
        return x.double() @ w

    def cost(y_true, y):
        return abs(y_true - y)

    return sl.models.FromFunctions(
        3,
        joint_feature=lambda x, y: x[y].numpy(),
        cost=cost,
        argmax=lambda x, w: int(scores(x, w).argmax()),
        loss_augmented_argmax=lambda x, y, w: (scores(x, w) + cost(y, torch.arange(4))).argmax(),
    )


@dataclass
class Small:
    new_model: Callable
    xs: list
    ys: list
    outputs: Callable  # from an x to all its outputs

    def constraints(self):
        """Each example's (ψ, offset) for every output that is not forbidden."""
        model = self.new_model().double()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        for x, y in zip(self.xs, self.ys, strict=True):
            s, truth, rows = model([in_double(x)]), sl.pad([y]), []
            true_score, true_features = s.score(truth), sl.joint_feature(model, in_double(x), y)
            for output in self.outputs(x):
                other = sl.pad([output])
                offset = (s.score(other) + s.cost(truth, other) - true_score).item()
                if offset > -np.inf:
                    psi = true_features - sl.joint_feature(model, in_double(x), output)
                    rows.append((psi.numpy(), offset))
            yield rows

    def optimum(self, C, sample_weight=None, l1=0.0, floored=0):
        """The objective and w of the QP with every constraint, and the last `floored` of w ≥ 0."""
        rows = [(n, *row) for n, rows in enumerate(self.constraints()) for row in rows]
        owners, psi, offsets = map(np.array, zip(*rows, strict=True))
        count, dim = len(self.xs), psi.shape[1]
        weights = np.ones(count) if sample_weight is None else np.asarray(sample_weight)
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        # The variables are w, the slacks, and t ≥ |w|.
        eye, gap = np.eye(dim), np.zeros((dim, count))
        above = np.block(
            [[psi, np.eye(count)[owners], np.zeros_like(psi)], [eye, gap, eye], [-eye, gap, eye]]
        )
        above = np.concatenate([above, np.eye(dim, above.shape[1])[dim - floored :]])
        solution = clarabel.DefaultSolver(
            scipy.sparse.diags([1.0] * dim + [0.0] * (count + dim), format="csc"),
            np.concatenate([np.zeros(dim), C * weights, np.full(dim, l1)]),
            scipy.sparse.csc_matrix(-above),
            np.concatenate([-offsets, np.zeros(2 * dim + floored)]),
            [clarabel.NonnegativeConeT(len(above))],
            settings,
        ).solve()
        return solution.obj_val, np.array(solution.x[:dim])

    def objective(self, model, C, loss=sl.hinge_loss, l1=0.0):
        losses = [
            loss(model([x]), sl.pad([y])).item() for x, y in zip(self.xs, self.ys, strict=True)
        ]
        w = flat(model)
        return (w @ w / 2 + l1 * w.abs().sum()).item() + C * sum(losses)


def in_double(x):
    return (x[0].double(), *x[1:]) if isinstance(x, tuple) else x.double()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double()


def sequences(kind=sl.models.LinearChain, sparse=False, **options):
    torch.manual_seed(1)
    xs = [torch.randn(length, 4) * (torch.rand(length, 4) < 0.7) for length in (3, 1, 2, 3, 0, 2)]
    ys = [
        torch.tensor(y, dtype=torch.int64) for y in ([0, 1, 2], [1], [1, 2], [1, 0, 0], [], [0, 1])
    ]
    xs = [x.to_sparse() for x in xs] if sparse else xs
    return Small(lambda: kind(4, 3, **options), xs, ys, lambda x: paths(3, len(x)))


def paths(labels, length):
    return [list(path) for path in itertools.product(range(labels), repeat=length)]


def drawn(new_model, shape, outputs):
    torch.manual_seed(2)
    xs = [torch.randn(shape) for _ in range(8)]
    ys = [torch.tensor(outputs[torch.randint(len(outputs), ())]) for _ in xs]
    return Small(new_model, xs, ys, lambda x: outputs)


COSTS = torch.tensor([[0, 1, 2], [3, 0, 0.5], [1, 1, 0]])
BIO = sl.Constraints.from_labels(["O", "B-X", "I-X"])
PROBLEMS = {
    "chain": sequences,
    "sparse chain": lambda: sequences(sparse=True, boundary=False, costs="normalized"),
    "constrained chain": lambda: sequences(constraints=BIO, costs=COSTS),
    "plain chain": lambda: sequences(PlainChain, True, constraints=BIO, sparse_grad=True),
    "ranker": lambda: drawn(lambda: Ranker(3), (4, 3), range(4)),
    "candidates": lambda: drawn(lambda: sl.models.LinearCandidates(3), (4, 3), range(4)),
    "classes": lambda: drawn(lambda: sl.models.MultiClass(4, 3, costs=COSTS), (4,), range(3)),
    "labels": lambda: drawn(lambda: sl.models.MultiLabel(4, 3, chained=True), (4,), paths(2, 3)),
    "own structure": lambda: drawn(SubsetModel, (4, 3), [p for p in paths(2, 4) if sum(p) == 2]),
    "parts": lambda: drawn(lambda: PairModel(3), (4, 3), [p for p in paths(2, 4) if sum(p) == 2]),
    "functions": lambda: drawn(explicit_features, (4, 3), range(4)),
}
