"""A small network for chains and one for boxes, which every test here treats alike."""

import itertools

import pytest
import torch
from torch import nn

import structlearn as sl

LABELS = ["O", "B-X", "I-X", "B-Y", "I-Y"]
FEATURES = 6


class ChainNetwork(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.body = nn.Linear(FEATURES, len(LABELS))
        self.layer = sl.nn.ChainLayer.from_labels(LABELS, **options)

    def forward(self, x, extent):
        return self.layer(self.body(x), extent)

    @staticmethod
    def batch(rows, size):
        """Inputs, an integer mask with holes as a tokenizer's would give, and true labels."""
        mask = (torch.rand(rows, size) < 0.8).long()
        y = torch.tensor([0, 1, 3])[torch.randint(3, (rows, size))]
        return torch.randn(rows, size, FEATURES), mask, y.where(mask == 1, -100)

    @staticmethod
    def dynamic_shapes():
        axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length")}
        return axes, axes, axes

    @staticmethod
    def scores(size=3):
        """Small float64 scores for `structure`."""
        return [torch.randn(shape).double() for shape in [(2, size, 3), (3, 3), (3,), (3,)]]

    @staticmethod
    def structure(emissions, transitions, start, end, **options):
        return sl.Chain(emissions, transitions, start=start, end=end, **options)

    @staticmethod
    def brute_log_partition(emissions, transitions, start, end):
        length, count = emissions.shape[1:]
        paths = torch.tensor(list(itertools.product(range(count), repeat=length)))
        shared = start[paths[:, 0]] + transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        own = emissions[:, torch.arange(length), paths].sum(2)
        return (own + shared + end[paths[:, -1]]).logsumexp(1)


class BoxNetwork(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.body = nn.Linear(FEATURES, 5)
        self.layer = sl.nn.BoxLayer(5, size_prior=True, **options)

    def forward(self, x, extent):
        return self.layer(self.body(x).permute(0, 3, 1, 2), extent)

    @staticmethod
    def batch(rows, size):
        """Maps of size × (size + 1), the shapes that they are cut to, and true boxes."""
        shapes = torch.randint(max(size - 2, 1), size + 1, (rows, 2))
        low = (torch.rand(rows, 2) * shapes).long()
        high = low + 1 + (torch.rand(rows, 2) * (shapes - low)).long()
        y = torch.cat([low.flip(1), high.flip(1)], 1)
        return torch.randn(rows, size, size + 1, FEATURES), shapes, y

    @staticmethod
    def dynamic_shapes():
        rows, height, width = torch.export.dims("rows", "height", "width")
        return {0: rows, 1: height, 2: width}, {0: rows}, {0: rows}

    @staticmethod
    def scores(size=3):
        return [torch.randn(shape).double() for shape in [(2, 2, size), (2, size)]]

    @staticmethod
    def structure(cells, size_scores, **options):
        return sl.Boxes(cells, size_scores=size_scores, **options)

    @staticmethod
    def brute_log_partition(cells, size_scores):
        lines, columns = (itertools.combinations(range(n + 1), 2) for n in cells.shape[1:])
        scores = [
            cells[:, y1:y2, x1:x2].sum((1, 2)) + size_scores[y2 - y1 - 1, x2 - x1 - 1]
            for (y1, y2), (x1, x2) in itertools.product(lines, columns)
        ]
        return torch.stack(scores).logsumexp(0)


KINDS = {"chain": ChainNetwork, "boxes": BoxNetwork}
for_each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11")


def randomized(network):
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    return network


def answers(s, y):
    """A loss that uses every differentiable op, and the argmax."""
    attention = s.marginals().square().sum()
    return sl.crf_loss(s, y) + sl.hinge_loss(s, y) + attention, s.argmax()


class Answering(nn.Module):
    """A network that returns `answers` rather than its structure."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, extent, y):
        return answers(self.network(x, extent), y)


class Applying(nn.Module):
    """A function as a module, which owns the `modules` that it calls."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs)


def outcome(module, batch, parameters=None):
    """The results of an `Answering` module, and the gradients of its loss."""
    loss, best = module(*batch)
    return loss.detach(), best, torch.autograd.grad(loss, list(parameters or module.parameters()))


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
