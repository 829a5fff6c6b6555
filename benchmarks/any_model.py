"""`FrankWolfe` on the OCR problem, to a gap of 0.5%: the built-in model beside a user's own.

With `--beside`, the built-in model of another checkout is timed too, in a process of its own.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

import torch
from torch import nn

import structlearn as sl
from benchmarks.data import ocr_words
from benchmarks.harness import compare, data_folder, describe_machine, print_table


class Subclass(sl.models.LinearChain):
    """It changes no score, so it keeps the compiled steps."""


class PlainChain(nn.Module):
    """The same model as a user would write it. Solvers see only the structure that it returns."""

    def __init__(self, num_features, num_labels):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_features, num_labels))
        self.transitions = nn.Parameter(torch.zeros(num_labels, num_labels))

    def forward(self, xs):
        features = nn.utils.rnn.pad_sequence(xs, batch_first=True)
        mask = torch.arange(features.shape[1]) < torch.tensor([len(x) for x in xs])[:, None]
        return sl.Chain(features @ self.weight, self.transitions, mask=mask)


MODELS = {
    "LinearChain": partial(sl.models.LinearChain, 128, 26, boundary=False),
    "a subclass": partial(Subclass, 128, 26, boundary=False),
    "a plain module": partial(PlainChain, 128, 26),
}


def seconds_to_fit(names, words):
    xs, ys = (side[:words] for side in ocr_words(data_folder())[0])

    def fit(name):
        assert sl.solvers.FrankWolfe(C=0.1, tol=5e-3).fit(MODELS[name](), xs, ys).converged

    return compare({name: partial(fit, name) for name in names}, rounds=5, seconds=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", help="for example from: git worktree add ../release b790da5")
    parser.add_argument("--words", type=int, default=704)
    parser.add_argument("--built-in", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    seconds = seconds_to_fit(["LinearChain"] if arguments.built_in else MODELS, arguments.words)
    if arguments.built_in:
        return print(seconds["LinearChain"])
    if arguments.beside:
        command = [sys.executable, "-P", __file__, "--built-in", f"--words={arguments.words}"]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": arguments.beside})
        seconds["LinearChain, in the other checkout"] = float(output)
    print(describe_machine())
    rows = ([k, f"{s:.2f} s", f"{s / seconds['LinearChain']:.2f}×"] for k, s in seconds.items())
    return print_table(["Model", "To a 0.5% gap", "Against `LinearChain`"], rows)


if __name__ == "__main__":
    main()
