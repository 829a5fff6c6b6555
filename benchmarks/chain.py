"""Chain losses and decoding beside pytorch-crf and torch-struct, and their growth with length."""

import argparse
import warnings

import torch
import torch_struct
import torchcrf

import structlearn as sl
from benchmarks.harness import (
    compare,
    describe_machine,
    milliseconds,
    print_table,
    ratio,
    run_python,
)

SIZES = [(32, 128, 17), (32, 128, 49), (16, 64, 256), (1, 25, 17)]
LENGTHS = [1_000, 10_000, 100_000]
TITLES = {"crf": "`crf_loss` + backward", "hinge": "`hinge_loss` + backward", "argmax": "`argmax`"}
TORCH_STRUCT_LIMIT = 1e8  # its parallel scan makes B·T·K³ numbers, and keeps several such tensors


class Problem:
    """One random batch, with the same scores in each library."""

    def __init__(self, rows, length, labels):
        torch.manual_seed(0)
        self.peer = torchcrf.CRF(labels, batch_first=True)
        self.emissions = torch.randn(rows, length, labels, requires_grad=True)
        self.y = torch.randint(labels, (rows, length))
        self.mask = torch.ones(rows, length, dtype=torch.bool)
        self.leaves = [self.emissions, *self.peer.parameters()]

    def chain(self):
        peer = self.peer
        boundary = {"start": peer.start_transitions, "end": peer.end_transitions}
        return sl.Chain(self.emissions, peer.transitions, **boundary, mask=self.mask)

    def torch_struct_chain(self):
        edges = self.emissions[:, 1:, :, None] + self.peer.transitions.T  # [next, previous]
        edges[:, 0] += (self.emissions[:, 0] + self.peer.start_transitions)[:, None, :]
        edges[:, -1] += self.peer.end_transitions[:, None]
        return torch_struct.LinearChainCRF(edges)

    def step(self, loss):
        for leaf in self.leaves:
            leaf.grad = None
        loss.backward()

    def our_calls(self):
        return {
            "crf": lambda: self.step(sl.crf_loss(self.chain(), self.y)),
            "hinge": lambda: self.step(sl.hinge_loss(self.chain(), self.y)),
            "argmax": torch.no_grad()(lambda: self.chain().argmax()),
        }

    def peer_loss(self):
        return -self.peer(self.emissions, self.y, self.mask, reduction="mean")

    def check_answers(self):
        s = self.chain()
        torch.testing.assert_close(sl.crf_loss(s, self.y), self.peer_loss())
        decoded = torch.tensor(self.peer.decode(self.emissions, self.mask))
        torch.testing.assert_close(s.score(s.argmax()), s.score(decoded))


def against_peers(rows, length, labels):
    problem = Problem(rows, length, labels)
    problem.check_answers()
    calls = problem.our_calls() | {
        "their crf": lambda: problem.step(problem.peer_loss()),
        "decode": torch.no_grad()(lambda: problem.peer.decode(problem.emissions, problem.mask)),
    }
    fits = rows * length * labels**3 < TORCH_STRUCT_LIMIT
    if fits:
        theirs = problem.torch_struct_chain
        torch.testing.assert_close(theirs().partition, problem.chain().log_partition())
        calls["partition"] = lambda: problem.step(theirs().partition.mean())
        calls["their argmax"] = lambda: theirs().argmax
    took = compare(calls)
    return [
        f"{rows}, {length}, {labels}",
        milliseconds(took["crf"]),
        ratio(took["their crf"], took["crf"]),
        ratio(took["partition"], took["crf"]) if fits else "too large",
        milliseconds(took["argmax"]),
        ratio(took["decode"], took["argmax"]),
        ratio(took["their argmax"], took["argmax"]) if fits else "too large",
        milliseconds(took["hinge"]),
    ]


def growth():
    peaks = [run_python("-m", "benchmarks.chain", "--once", n)[2] for n in [2, *LENGTHS]]
    for length, peak in zip(LENGTHS, peaks[1:], strict=True):
        took = compare(Problem(8, length, 17).our_calls(), rounds=1)
        yield [f"{length:,}", *map(milliseconds, took.values()), f"{peak - peaks[0]:.0f} MB"]


def breakdown(rows, length, labels):
    """On one thread: what a call costs with next to no work, and what each position adds."""
    torch.set_num_threads(1)
    least, full = Problem(1, 2, labels).our_calls(), Problem(rows, length, labels).our_calls()
    for name, title in TITLES.items():
        took = compare({"least": least[name], "full": full[name]}, rounds=6)
        each = (took["full"] - took["least"]) / (rows * length)
        yield [title, milliseconds(took["least"]), f"{each * 1e9:.0f} ns"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--once", type=int, metavar="T", help="only make each call once, at this T")
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    if arguments.once:
        for call in Problem(8, arguments.once, 17).our_calls().values():
            call()
        return
    warnings.filterwarnings("ignore", module="torch")
    print(describe_machine("pytorch-crf", "torch-struct"))
    peers = ["against pytorch-crf", "against torch-struct"]
    header = ["B, T, K", TITLES["crf"], *peers, TITLES["argmax"], *peers, TITLES["hinge"]]
    print_table(header, (against_peers(*size) for size in SIZES))
    print_table(["T (B = 8, K = 17)", *TITLES.values(), "extra peak memory"], growth())
    print_table(["K = 17, one thread", "Each call", "Each position"], breakdown(*SIZES[0]))


if __name__ == "__main__":
    main()
