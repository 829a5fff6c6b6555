"""Dependency trees beside torch-struct and networkx, and their growth with length."""

import argparse
import warnings

import networkx
import torch
import torch_struct

import structlearn as sl
from benchmarks.harness import compare, describe_machine, milliseconds, print_table, ratio

SIZES = [(32, 40), (32, 20), (8, 100), (1, 25)]
LENGTHS = [50, 150, 500]
NETWORKX_LIMIT = 40  # words; it is timed on one sentence, and that is multiplied by the batch size
# Scores this far apart leave the sums too small for probabilities, and they are done in log space.
STEEP = 300.0


class Problem:
    """One random batch of full rows with a single root, with the same scores in each library."""

    def __init__(self, rows, length, projective, scale=1.0):
        torch.manual_seed(0)
        arcs = scale * torch.randn(rows, length + 1, length + 1)
        # torch-struct indexes [head, dependent], with the root's arcs on the diagonal.
        self.potentials = arcs[:, 1:, 1:].mT.diagonal_scatter(arcs[:, 1:, 0], 0, 1, 2).contiguous()
        self.arcs, self.projective = arcs.requires_grad_(), projective
        self.potentials.requires_grad_()
        self.lengths = torch.full((rows,), length)
        self.y = torch.arange(length).repeat(rows, 1)

    def trees(self):
        return sl.Dependencies(self.arcs, lengths=self.lengths, projective=self.projective)

    def peer(self):
        if self.projective:
            return torch_struct.DependencyCRF(self.potentials, self.lengths, multiroot=False)
        return torch_struct.NonProjectiveDependencyCRF(self.potentials, multiroot=False)

    def step(self, values):
        self.arcs.grad = self.potentials.grad = None
        values.sum().backward()

    def our_calls(self):
        return {
            "argmax": lambda: self.trees().argmax(),
            "partition": lambda: self.step(self.trees().log_partition()),
            "hinge": lambda: self.step(sl.hinge_loss(self.trees(), self.y)),
        }

    def networkx_search(self):
        """A call that parses the first sentence. A toll on the root's arcs leaves just one."""
        scores, graph = self.arcs[0].tolist(), networkx.DiGraph()
        for word in range(1, len(scores)):
            for head in {*range(len(scores))} - {word}:
                graph.add_edge(head, word, weight=scores[word][head] - 1e5 * (head == 0))
        return lambda: networkx.maximum_spanning_arborescence(graph)


def projective_row(rows, length, scale):
    problem = Problem(rows, length, True, scale)
    s, peer = problem.trees(), problem.peer()
    torch.testing.assert_close(s.log_partition(), peer.partition)
    torch.testing.assert_close(s.score(s.argmax()), peer.max)
    theirs = {
        "their argmax": lambda: problem.peer().argmax,
        "their partition": lambda: problem.step(problem.peer().partition),
    }
    took = compare(problem.our_calls() | theirs)
    return [
        f"{rows}, {length}" + ", steep scores" * (scale == STEEP),
        milliseconds(took["argmax"]),
        ratio(took["their argmax"], took["argmax"]),
        milliseconds(took["partition"]),
        ratio(took["their partition"], took["partition"]),
        milliseconds(took["hinge"]),
    ]


def non_projective_row(rows, length, scale):
    problem = Problem(rows, length, False, scale)
    s, calls = problem.trees(), problem.our_calls()
    if scale != STEEP:  # there the plain determinant has no digits left
        torch.testing.assert_close(s.log_partition(), problem.peer().partition, atol=0.01, rtol=0)
        calls["their partition"] = lambda: problem.step(problem.peer().partition)
    if scale != STEEP and length <= NETWORKX_LIMIT:
        calls["networkx"] = problem.networkx_search()
        assert {*calls["networkx"]().edges} == {
            *zip(s.argmax()[0].tolist(), range(1, length + 1), strict=True)
        }
    took = compare(calls)
    return [
        f"{rows}, {length}" + ", steep scores" * (scale == STEEP),
        milliseconds(took["argmax"]),
        ratio(rows * took["networkx"], took["argmax"]) if "networkx" in took else "not run",
        milliseconds(took["partition"]),
        ratio(took["their partition"], took["partition"]) if scale != STEEP else "not run",
        milliseconds(took["hinge"]),
    ]


def growth_row(length):
    cells = [str(length)]
    for projective in (True, False):
        calls = Problem(1, length, projective).our_calls()
        took = compare({name: calls[name] for name in ("argmax", "partition")}, rounds=1)
        cells += map(milliseconds, took.values())
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, metavar=("B", "T"), help="only this size")
    size = parser.parse_args().size
    sizes, lengths = ([size], size[1:]) if size else (SIZES, LENGTHS)
    cases = [(*each, 1.0) for each in sizes] + [(*sizes[0], STEEP)]
    torch.set_num_threads(2)
    warnings.filterwarnings("ignore", module="torch")
    print(describe_machine("torch-struct", "networkx"))
    partition = "`log_partition` + backward"
    rest = [partition, "against torch-struct", "`hinge_loss` + backward"]
    header = ["projective: B, T", "`argmax`", "against torch-struct", *rest]
    print_table(header, (projective_row(*case) for case in cases))
    header = ["non-projective: B, T", "`argmax`", "against networkx", *rest]
    print_table(header, (non_projective_row(*case) for case in cases))
    header = ["T (B = 1)", "projective `argmax`", partition, "non-projective `argmax`", partition]
    print_table(header, map(growth_row, lengths))


if __name__ == "__main__":
    main()
