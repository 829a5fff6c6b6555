"""Segments, trees, alignments and matchings, as problems of the kind in `oracle_problems`."""

import torch

import structlearn as sl
from benchmarks.oracle_problems import backends_of


class Problem:
    """A subclass gives `shapes` of scores, `build`, and perhaps torch-struct's distribution."""

    peer, searches = None, ("argmax", "log partition")

    def __init_subclass__(cls):
        cls.oracles = [f"{cls.name} {search}" for search in cls.searches]

    def __init__(self, size, device):
        torch.manual_seed(0)
        self.size = size
        self.leaves = [torch.randn(shape).to(device).requires_grad_() for shape in self.shapes()]

    @classmethod
    def contenders(cls, device):
        return [backends_of(device)[0], *["torch-struct"] * (cls.peer is not None)]

    def largest_tensor(self, contender):
        return self.leaves[0].numel()

    def prepare(self, oracle, contender):
        ours = contender != "torch-struct"
        if oracle.endswith("argmax"):
            if ours:
                return lambda: self.build(contender).argmax(), lambda y: [self.build().score(y)]
            return lambda: self.peer().argmax, lambda used: [self.peer_score(used)]

        def partition():
            total = self.build(contender).log_partition() if ours else self.peer().partition
            return [total, *torch.autograd.grad(total.sum(), self.leaves)]

        return partition, list

    def peer_score(self, used):
        potentials = self.peer().log_potentials
        return (used * potentials).flatten(1).sum(1)


class SegmentProblem(Problem):
    name, axes = "segments", ("B", "T", "L", "K")

    def shapes(self):
        return self.size, self.size[3:] * 2

    def build(self, backend="auto"):
        return sl.Segments(*self.leaves, backend=backend)

    def largest_tensor(self, contender):
        rows, length, widest, labels = self.size
        return rows * length * (widest * labels) ** (3 if contender == "torch-struct" else 1)

    def peer(self):
        import torch_struct

        scores, transitions = self.leaves
        # As [start, width, next, previous]. The label before the first segment is fixed at 0.
        before = torch.full_like(transitions, -1e5)
        before[:, 0] = 0
        moves = torch.cat([before[None], transitions.T.expand(scores.shape[1] - 1, -1, -1)])
        potentials = scores[..., None] + moves[:, None]
        return torch_struct.SemiMarkovCRF(torch.nn.functional.pad(potentials, (0, 0, 0, 0, 1, 0)))


class ConstituentProblem(Problem):
    name, axes = "constituents", ("B", "words", "labels")

    def shapes(self):
        rows, words, labels = self.size
        return [(rows, words, words, labels)]

    def build(self, backend="auto"):
        return sl.Constituents(*self.leaves, backend=backend)

    def peer(self):
        import torch_struct

        return torch_struct.TreeCRF(*self.leaves)


class AlignmentProblem(Problem):
    name, axes = "alignment", ("B", "N", "M")

    def shapes(self):
        return [self.size]

    def build(self, backend="auto"):
        return sl.Alignment(*self.leaves, gap=-0.5, gap_open=-1.0, backend=backend)


class ProjectiveProblem(Problem):
    name, axes, projective = "projective", ("B", "words"), True

    def shapes(self):
        rows, words = self.size
        return [(rows, words + 1, words + 1)]

    def build(self, backend="auto"):
        return sl.Dependencies(*self.leaves, projective=self.projective, backend=backend)


class NonProjectiveProblem(ProjectiveProblem):
    name, projective = "non-projective", False


class MatchingProblem(AlignmentProblem):
    name, searches = "matching", ("argmax",)

    def build(self, backend="auto"):
        return sl.Matching(*self.leaves, backend=backend)
