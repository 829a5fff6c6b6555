"""The structures' calls beside those of another checkout, such as the last release.

Each checkout runs in a process of its own, and the two take turns.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import describe_machine, milliseconds, print_table, ratio, time_calls

ROOT = Path(__file__).parents[1]


def calls():
    import torch

    import structlearn as sl
    from benchmarks.chain import SIZES, TITLES, Problem

    torch.set_num_threads(2)
    found = {}
    for size in SIZES:
        for name, call in Problem(*size).our_calls().items():
            found[f"{TITLES[name]} | {', '.join(map(str, size))}"] = call
    chain = Problem(*SIZES[0]).chain
    for name, *arguments in [("topk", 5), ("sample", 10), ("marginals",), ("entropy",)]:
        title = f"`{name}({', '.join(map(str, arguments))})` | 32, 128, 17"
        found[title] = torch.no_grad()(lambda n=name, a=arguments: getattr(chain(), n)(*a))

    def steps(title, build, *shapes):
        scores = [torch.randn(shape, requires_grad=True) for shape in shapes]
        y = build(*[torch.randn(shape) for shape in shapes]).argmax()
        size = ", ".join(map(str, shapes[0]))
        found[f"{title}, `argmax` | {size}"] = lambda: build(*scores).argmax()
        for loss in (sl.crf_loss, sl.hinge_loss):
            found[f"{title}, `{loss.__name__}` + backward | {size}"] = lambda loss=loss: (
                torch.autograd.grad(loss(build(*scores), y), scores)
            )

    steps("transitions by position", sl.Chain, (32, 128, 5), (32, 127, 5, 5))
    steps("`Candidates`", sl.Candidates, (64, 100))
    steps("`Boxes`", lambda c, s: sl.Boxes(c - 0.3, size_scores=s), (8, 32, 32), (32, 32))
    steps("`Dependencies`", sl.Dependencies, (32, 41, 41))
    steps("projective", lambda arcs: sl.Dependencies(arcs, projective=True), (32, 41, 41))
    return found


def serve(checkout):
    """Print the names of the calls, and then the durations of each one that is asked for."""
    sys.path.insert(0, checkout)
    import structlearn

    sys.path.pop(0)
    assert Path(structlearn.__file__).resolve().is_relative_to(Path(checkout).resolve())
    found = calls()
    print(*found, sep="\t", flush=True)
    for line in sys.stdin:
        print(*time_calls(found[line.rstrip("\n")], 0.1), flush=True)


def compare(workers, name, rounds):
    durations = [[] for _ in workers]
    for _ in range(rounds):
        for worker, own in zip(workers, durations, strict=True):
            print(name, file=worker.stdin, flush=True)
            own += map(float, worker.stdout.readline().split())
    theirs, ours = map(statistics.median, durations)
    return [name, milliseconds(theirs), milliseconds(ours), ratio(theirs, ours)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="for example from: git worktree add ../release b790da5")
    parser.add_argument("--only", default="", help="time the rows that hold this text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.checkout)
    command = [sys.executable, "-m", "benchmarks.release", "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, arguments.checkout], **pipes) as theirs,
        subprocess.Popen([*command, str(ROOT)], **pipes) as ours,
    ):
        names, _ = [worker.stdout.readline().rstrip("\n").split("\t") for worker in (theirs, ours)]
        print(describe_machine())
        rows = (compare([theirs, ours], n, arguments.rounds) for n in names if arguments.only in n)
        return print_table(["Call", "Shape", "That checkout", "This one", "Faster"], rows)


if __name__ == "__main__":
    main()
