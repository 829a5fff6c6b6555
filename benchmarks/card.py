"""Checks and times the kernels on this machine's CUDA card, and writes one result file.

It needs no data and no network, and keeps to eight minutes. With no card, a small run goes through
the same code on the CPU. `benchmarks.card_report` makes the docs' table and plot from such files.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from datetime import date
from importlib import metadata
from pathlib import Path

import torch
from torch.testing import assert_close

import structlearn as sl
from benchmarks import card_report, oracles
from benchmarks.harness import describe_machine, time_calls

PACKAGES = ("torch", "triton", "numba", "pytorch-crf", "torch-struct")
# Many processes share a card, since most of their time goes into compiling.
TESTS = {
    "cuda": "tests/gpu -m cuda -n auto --maxprocesses 12 --dist worksteal",
    "cpu": "tests/conformance/test_chain.py -k numba",
}
TESTS_END = 240  # seconds into the run
RESERVE = 20  # seconds, for the last timing and the captured step


def run_tests(device, deadline):
    """The conformance suites, the known answers, the tiles and training. Returns the summary."""
    examples = "10" if device == "cuda" else "2"
    environment = os.environ | {"STRUCTLEARN_EXAMPLES": examples, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", *TESTS[device].split()]
    options = {"cwd": card_report.ROOT, "env": environment, "capture_output": True, "text": True}
    try:
        run = subprocess.run(command, timeout=max(deadline - time.monotonic(), 0), **options)
    except subprocess.TimeoutExpired:
        raise AssertionError("the tests ran out of time") from None
    summary = run.stdout.strip().rpartition("\n")[2]
    if run.returncode != 0 or " passed" not in summary:
        raise AssertionError((run.stdout + run.stderr)[-4000:])
    return {"summary": summary}


class Training:
    """A linear layer under a BIO chain with an integer mask, and both of its losses."""

    def __init__(self, size, device, validate=True):
        torch.manual_seed(0)
        rows, length, labels = size
        names = ["O", *[f"{prefix}-{n}" for n in range(labels // 2) for prefix in "BI"]]
        self.layer = sl.nn.ChainLayer.from_labels(names, validate=validate).to(device)
        self.linear = torch.nn.Linear(64, len(names), device=device)
        self.parameters = [*self.linear.parameters(), *self.layer.parameters()]
        self.x = torch.randn(rows, length, 64, device=device)
        self.mask = (torch.arange(length) <= torch.randint(length, (rows, 1))).long().to(device)
        self.y = self.layer(self.linear(self.x), self.mask).sample(1)[0]

    def loss(self, x, mask, y):
        chain = self.layer(self.linear(x), mask)
        return sl.crf_loss(chain, y) + sl.hinge_loss(chain, y)

    def step(self, loss):
        value = loss(self.x, self.mask, self.y)
        return value.detach(), *torch.autograd.grad(value, self.parameters)

    def race(self, step):
        """Check `step` against the plain one on new inputs, and give the seconds of each."""
        for _ in range(4):  # a compiled step is recorded as a graph only after a few runs
            self.x.normal_()
            found = [result.clone() for result in step()]
            assert_close(found, list(self.step(self.loss)), rtol=1e-3, atol=1e-3)
        return {"seconds": self._time(step), "eager": self._time(lambda: self.step(self.loss))}

    def _time(self, step):
        return statistics.median(time_calls(lambda: step()[0].item(), 0.1))


def compiled_step(size, device):
    training = Training(size, device)
    loss = torch.compile(training.loss, mode="reduce-overhead", fullgraph=True)
    return training.race(lambda: training.step(loss))


def captured_step(size, device):
    training = Training(size, device, validate=False)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        training.step(training.loss)  # kernels are compiled before the capture
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = training.step(training.loss)

    def replay():
        graph.replay()
        return results

    return training.race(replay)


def attempt(name, check):
    """What `check` found, or how it failed: a result file is worth most when something does."""
    print(f"{name} ...", flush=True)
    try:
        return {"passed": True, **(check() or {})}
    except Exception as error:
        traceback.print_exc()
        return {"passed": False, "error": f"{type(error).__name__}: {error}"}


def describe(device):
    installed = {each.name for each in metadata.distributions()}
    versions = {name: metadata.version(name) for name in PACKAGES if name in installed}
    card = torch.cuda.get_device_properties(0) if device == "cuda" else None
    return {
        "card": card and card.name,
        "capability": card and f"sm_{card.major}{card.minor}",
        "machine": describe_machine(),
        "threads": torch.get_num_threads(),
        "versions": {"structlearn": sl.__version__, "CUDA": torch.version.cuda, **versions},
        "date": date.today().isoformat(),
    }


def run(device, small, seconds):
    """Yields the result so far, after each part."""
    began, plan = time.monotonic(), oracles.SMALL_SIZES if small else oracles.SIZES
    size = plan[oracles.ChainProblem][0]
    timings = oracles.Timings(sorted({"cpu", device}), seconds=0 if small else 0.1)
    checks = {
        "conformance": lambda: run_tests(device, began + TESTS_END),
        "compiled step": lambda: compiled_step(size, device),
        "benchmark": lambda: timings.measure_all(plan, began + seconds - RESERVE),
    }
    if device == "cuda":  # last, since a capture that fails can leave the card unusable
        checks["captured step"] = lambda: captured_step(size, device)
    result = describe(device)
    result["centres"] = [dict(zip(k.axes, plan[k][0], strict=True)) for k in plan]
    result["checks"] = {name: {"passed": False, "error": "it did not end"} for name in checks}
    for name, check in checks.items():
        result["checks"][name] = attempt(name, check)
        yield result | {"seconds": time.monotonic() - began, "timings": list(timings.rows.values())}


def main(argv=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a folder: benchmarks/cards, or build if small")
    parser.add_argument("--sizes", choices=["small", "full"], help="by default, full on a card")
    parser.add_argument(
        "--minutes", type=float, default=8, help="sizes that come later are left out"
    )
    arguments = parser.parse_args(argv)
    small = arguments.sizes == "small" if arguments.sizes else device == "cpu"
    folder = arguments.out or (Path("build") if small or device == "cpu" else card_report.CARDS)
    folder.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", module="torch")

    for result in run(device, small, 60 * arguments.minutes):
        path = folder / (re.sub(r"\W+", "-", result["card"] or "cpu").lower() + ".json")
        path.write_text(json.dumps(result, indent=1) + "\n")
    print(f"\n{card_report.details(result)}\n\n{card_report.summary([result])}\n\nWrote {path}")
    return 0 if all(check["passed"] for check in result["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
