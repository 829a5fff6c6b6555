"""Times each oracle and a training step on every back end and device here, beside their peers.

Each size is varied in turn about a centre. `benchmarks.card` runs this.
"""

import ctypes
import re
import statistics
import time
from math import inf
from pathlib import Path

import torch

from benchmarks import recurrence_problems as more
from benchmarks.harness import time_calls
from benchmarks.oracle_problems import BoxProblem, ChainProblem, GridProblem

# For each problem: its centre, and the values that each axis takes.
SIZES = {
    ChainProblem: ((64, 256, 32), [(1, 8, 64, 512), (16, 64, 256, 1024), (8, 32, 128, 256)]),
    BoxProblem: ((64, 64), [(1, 8, 64), (8, 16, 32, 64, 128)]),
    GridProblem: ((8, 128, 21), [(1, 8, 32), (32, 128, 256), (4, 21)]),
    more.SegmentProblem: ((32, 128, 8, 17), [(8, 32, 512)]),
    more.ConstituentProblem: ((32, 40, 1), [(8, 32, 512), (20, 40, 160)]),
    more.AlignmentProblem: ((32, 100, 100), [(8, 32, 512)]),
    more.ProjectiveProblem: ((32, 40), [(8, 32, 512), (20, 40, 160)]),
    more.NonProjectiveProblem: ((32, 40), [(8, 32, 512), (20, 40, 160)]),
    more.MatchingProblem: ((32, 100, 100), []),
}
SMALL_SIZES = {
    ChainProblem: ((2, 4, 3), [(2, 8), (4,), (3,)]),
    BoxProblem: ((2, 4), [(2,), (4, 8)]),
    GridProblem: ((2, 3, 3), []),
    more.SegmentProblem: ((2, 4, 2, 2), []),
    more.ConstituentProblem: ((2, 4, 2), []),
    more.AlignmentProblem: ((2, 3, 4), []),
    more.ProjectiveProblem: ((2, 3), []),
    more.NonProjectiveProblem: ((2, 3), []),
    more.MatchingProblem: ((2, 3, 4), []),
}
FUSED = ("numba", "triton")
# The other contenders are left out where they would need more numbers or seconds than this.
MOST_NUMBERS = {"cpu": 1e8, "cuda": 1.2e9}
MOST_SECONDS = {"cpu": 0.4, "cuda": 1.5}


def check_answer(found, wanted, name):
    """Values must agree closely, and the gradients after them as well as float32 peers can."""
    for index, (mine, theirs) in enumerate(zip(found, wanted, strict=True)):
        mine, theirs = mine.detach().cpu().double(), theirs.double()
        error = (mine - theirs).norm() / theirs.norm() if index else (mine / theirs - 1).abs().max()
        if not error <= (2e-2 if index else 2e-4):
            raise AssertionError(f"{name} gives another answer: its relative error is {error:.1e}")


def peak_megabytes(call, device):
    """The most memory that one call adds. On the CPU only Linux can tell, to a page."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed memory would be used again, unseen
        Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
        before = resident("VmRSS")
        call()
        return max(resident("VmHWM") - before, 0) * 1024 / 1e6
    except (OSError, AttributeError, TypeError):
        return None


class Timings:
    """Measures each (problem, oracle, size, device, contender) at most once."""

    def __init__(self, devices, seconds):
        self.devices, self.seconds = devices, seconds
        self.rows, self.answers = {}, {}

    def measure_all(self, plan, deadline):
        """The centres come first, whatever the time. Nothing else begins after the `deadline`."""
        oracles = [(kind, oracle) for kind in plan for oracle in kind.oracles]
        for kind, oracle in oracles:
            self._sweep(kind, oracle, [plan[kind][0]], inf, centre=True)
        for kind, oracle in oracles:
            for sizes in sweeps(*plan[kind]):
                self._sweep(kind, oracle, sizes, deadline)

    def _sweep(self, kind, oracle, sizes, deadline, centre=False):
        """Measure growing `sizes`, leaving out a slow contender before it takes too long."""
        history = {(on, name): [] for on in self.devices for name in kind.contenders(on)}
        for size in sizes:
            problems = {}
            for (device, name), past in history.items():
                key = oracle, size, device, name
                expected = past[-1] * max(past[-1] / past[-2:][0], 1) if past else 0
                needed = not centre or device == "cuda" or name in (*FUSED, "pytorch-crf")
                quick = name in FUSED or expected <= MOST_SECONDS[device]
                if key not in self.rows and needed and quick and time.monotonic() < deadline:
                    problems[device] = problems.get(device) or kind(size, device)
                    self._measure(problems[device], *key)
                if key in self.rows:
                    past.append(self.rows[key]["median"])

    def _measure(self, problem, oracle, size, device, name):
        if problem.largest_tensor(name) > MOST_NUMBERS[device]:
            return
        if (oracle, size) not in self.answers:
            call, judge = type(problem)(size, "cpu").prepare(oracle, "numba")
            self.answers[oracle, size] = [part.detach() for part in judge(call())]
        call, judge = problem.prepare(oracle, name)

        def finished_call():
            call()
            if device == "cuda":
                torch.cuda.synchronize()

        try:
            label = f"{oracle} at {size} by {name} on {device}"
            check_answer(judge(call()), self.answers[oracle, size], label)
            durations = time_calls(finished_call, self.seconds)
            megabytes = peak_megabytes(finished_call, device)
        except torch.OutOfMemoryError:
            return
        low, median, high = statistics.quantiles(durations, n=4, method="inclusive")
        self.rows[oracle, size, device, name] = {
            "oracle": oracle,
            "size": dict(zip(problem.axes, size, strict=True)),
            "device": device,
            "contender": name,
            "median": median,
            "quartiles": [low, high],
            "calls": len(durations),
            "peak_megabytes": megabytes,
        }


def sweeps(centre, ranges):
    """For each axis, the sizes that differ from the centre only there."""
    return [
        [(*centre[:axis], value, *centre[axis + 1 :]) for value in values]
        for axis, values in enumerate(ranges)
    ]
