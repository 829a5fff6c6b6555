"""Times each oracle and a training step on every back end and device here, beside their peers.

Each size is varied in turn about a centre. Prints tables, and writes oracles.json and oracles.png.
"""

import argparse
import ctypes
import json
import re
import statistics
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.harness import describe_machine, milliseconds, print_table, ratio, time_calls
from benchmarks.oracle_problems import BoxProblem, ChainProblem

# For each problem: its centre, and the values that each axis takes.
SIZES = {
    ChainProblem: ((64, 256, 32), [(1, 8, 64, 512), (16, 64, 256, 1024), (8, 32, 128, 512)]),
    BoxProblem: ((64, 64), [(1, 8, 64), (8, 16, 32, 64, 128)]),
}
TINY_SIZES = {
    ChainProblem: ((2, 4, 3), [(2, 8), (4, 16), (3, 6)]),
    BoxProblem: ((2, 4), [(2, 8), (4, 8)]),
}
FUSED = ("numba", "triton")
# The other contenders are left out where they would need more numbers or seconds than this.
MOST_NUMBERS = {"cpu": 1e8, "cuda": 1.2e9}
MOST_SECONDS = {"cpu": 0.4, "cuda": 1.5}
DEADLINE = 210  # seconds into the run, after which only the fused kernels go on


def check_answer(found, wanted, name):
    """Values must agree closely, and the gradients after them as well as float32 peers can."""
    for index, (mine, theirs) in enumerate(zip(found, wanted, strict=True)):
        mine, theirs = mine.detach().cpu().double(), theirs.double()
        error = (mine - theirs).norm() / theirs.norm() if index else (mine / theirs - 1).abs().max()
        if not error <= (2e-2 if index else 2e-4):
            raise SystemExit(f"{name} gives another answer: its relative error is {error:.1e}")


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
        self.devices, self.seconds, self.began = devices, seconds, time.perf_counter()
        self.rows, self.answers = {}, {}

    def contenders(self, kind):
        return [(device, name) for device in self.devices for name in kind.contenders(device)]

    def sweep(self, kind, oracle, sizes, only=None):
        """Measure growing `sizes`, leaving out a slow contender before it takes too long."""
        history = {who: [] for who in self.contenders(kind) if only in (None, who[0])}
        for size in sizes:
            problems = {}
            for (device, name), past in history.items():
                key = oracle, size, device, name
                late = time.perf_counter() - self.began > DEADLINE
                expected = past[-1] * max(past[-1] / past[-2:][0], 1) if past else 0
                if key not in self.rows and (
                    name in FUSED or not (late or expected > MOST_SECONDS[device])
                ):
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


def cell(row, fused):
    if row is None:
        return "–"
    low, high = row["quartiles"]
    parts = [f"{milliseconds(row['median'])} ±{(high - low) / 2 / row['median']:.0%}"]
    if row["peak_megabytes"] is not None:
        parts.append(f"{row['peak_megabytes']:,.1f} MB")
    if fused is not None and fused is not row:
        parts.append(ratio(row["median"], fused["median"]))
    return ", ".join(parts)


def show_table(timings, kind, oracle, sizes):
    def line(size):
        yield ", ".join(map(str, size))
        for device, name in timings.contenders(kind):
            fused = timings.rows.get((oracle, size, device, FUSED[device == "cuda"]))
            yield cell(timings.rows.get((oracle, size, device, name)), fused)

    names = [f"{name} ({device})" for device, name in timings.contenders(kind)]
    print_table([f"{oracle}: {', '.join(kind.axes)}", *names], map(line, sorted(set(sizes))))


def plot(timings, plan, machine, path):
    """A row of panels per oracle, and a column per axis. Shading marks where CUDA is ahead."""
    from matplotlib.figure import Figure

    colours = {"numba": "C0", "triton": "C3", "torch": "C7", "pytorch-crf": "C2"}
    colours |= {"torch-struct": "C4", "broadcast": "C1"}
    oracles = [(kind, oracle) for kind in plan for oracle in kind.oracles]
    figure = Figure(figsize=(12, 2.5 * len(oracles)), layout="constrained")
    lines = {}
    for panels, (kind, oracle) in zip(figure.subplots(len(oracles), 3), oracles, strict=True):
        centre, ranges = plan[kind]
        for axis, sizes in enumerate(sweeps(centre, ranges)):
            panel, fastest = panels[axis], {"cpu": {}, "cuda": {}}
            for device, name in timings.contenders(kind):
                rows = {
                    size[axis]: timings.rows.get((oracle, size, device, name)) for size in sizes
                }
                took = {value: row["median"] * 1e3 for value, row in rows.items() if row}
                style = {"color": colours[name], "linewidth": 2.2 if name in FUSED else 1}
                shape = "o-" if device == "cuda" else "s--"
                (lines[f"{name} ({device})"],) = panel.loglog(
                    list(took), list(took.values()), shape, markersize=4, **style
                )
                if name in FUSED:
                    fastest[device] = took
            ahead = [v for v, ms in fastest["cuda"].items() if ms < fastest["cpu"].get(v, 0)]
            for value in ahead:
                lines["CUDA ahead of the CPU"] = panel.axvspan(
                    value / 1.25, value * 1.25, color="C3", alpha=0.1, linewidth=0
                )
            fixed = [f"{n} = {v}" for n, v in zip(kind.axes, centre, strict=True)]
            del fixed[axis]
            panel.set_title(f"{oracle}, {', '.join(fixed)}", fontsize=10)
            panel.set(xlabel=kind.axes[axis], ylabel="ms")
            panel.set_xticks(ranges[axis], map(str, ranges[axis]))
            panel.set_xticks([], minor=True)
        for unused in panels[len(ranges) :]:
            unused.remove()
    figure.legend(lines.values(), lines, loc="lower right", bbox_to_anchor=(0.93, 0.2))
    figure.suptitle(machine, fontsize=9)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder to write to")
    parser.add_argument("--tiny", action="store_true", help="only show that everything runs")
    arguments = parser.parse_args(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", module="torch")
    installed = {"triton": "triton", "pytorch-crf": "torchcrf", "torch-struct": "torch_struct"}
    machine = describe_machine(*[name for name, module in installed.items() if find_spec(module)])
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    machine += f"\n{torch.get_num_threads()} CPU threads; "
    if "cuda" in devices:
        machine += f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        machine += "no GPU was found, so this is the CPU half only"
    print(machine)
    print("\nMedian ± half the interquartile range, peak memory, and times slower than the fused")
    print("kernels on that device. A dash: left out as too slow or too large.")

    plan = TINY_SIZES if arguments.tiny else SIZES
    timings = Timings(devices, seconds=0 if arguments.tiny else 0.1)
    for kind, (centre, _) in plan.items():  # first, so that no limit on time leaves these out
        for oracle in kind.oracles:
            timings.sweep(kind, oracle, [centre], only="cuda")
    for kind, (centre, ranges) in plan.items():
        for oracle in kind.oracles:
            for sizes in sweeps(centre, ranges):
                timings.sweep(kind, oracle, sizes)
            show_table(timings, kind, oracle, [s for each in sweeps(centre, ranges) for s in each])

    report = {"machine": machine, "devices": devices, "results": list(timings.rows.values())}
    (arguments.out / "oracles.json").write_text(json.dumps(report, indent=1))
    print(f"\nWrote {arguments.out / 'oracles.json'}")
    if find_spec("matplotlib"):
        plot(timings, plan, machine, arguments.out / "oracles.png")
        print(f"Wrote {arguments.out / 'oracles.png'}")
    else:
        print("Install matplotlib for the plot.")


if __name__ == "__main__":
    main()
