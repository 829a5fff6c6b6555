"""What each rank runs in the tests of sharded fits. Start it with torchrun."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import structlearn as sl
from benchmarks.data import ocr_words
from structlearn.solvers import Gradient, OneSlack
from tests.solvers.problems import PROBLEMS, flat

SOLVERS = {
    "one-slack": lambda **more: OneSlack(tol=1e-5, **more),
    "cached": lambda **more: OneSlack(tol=1e-5, cache_size=5, max_seconds=1000, **more),
    "l1": lambda **more: OneSlack(l1=0.3, tol=1e-5, **more),
    "lbfgs": lambda **more: Gradient(loss="crf", optimizer="lbfgs", tol=1e-6, **more),
    "minibatch": lambda **more: Gradient(loss="crf", lr=0.5, batch_size=2, max_passes=50, **more),
}
SPLITS = {"uneven": 2, "empty": 0}  # how many examples the first rank holds
NAMES = ["chain", "plain chain"]


def fit_all(group):
    rank, found = dist.get_rank(), {}
    for name in NAMES:
        problem = PROBLEMS[name]()
        for split, cut in SPLITS.items():
            mine = slice(cut) if rank == 0 else slice(cut, None)
            for solver, make in SOLVERS.items():
                model = problem.new_model()
                result = make(process_group=group).fit(model, problem.xs[mine], problem.ys[mine])
                found[f"{name}, {split}, {solver}"] = [result.primal, flat(model).tolist()]

    ys = problem.ys if rank == 0 else [y + 7 for y in problem.ys]
    try:
        OneSlack(process_group=group).fit(problem.new_model(), problem.xs, ys)
    except ValueError as error:
        found["error"] = str(error)

    if folder := os.environ.get("STRUCTLEARN_DATA"):
        xs, ys = ocr_words(Path(folder))[0]
        model = sl.models.LinearChain(128, 26, boundary=False)
        result = OneSlack(C=0.1, process_group=group).fit(model, xs[rank::2], ys[rank::2])
        found["ocr"] = [result.primal, result.dual]
    return found


def die_in_the_middle(group):
    def callback(row):
        if row.passes == 2 and dist.get_rank() == 1:
            os._exit(3)

    problem = PROBLEMS["chain"]()
    OneSlack(process_group=group, callback=callback).fit(
        problem.new_model(), problem.xs, problem.ys
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1] == "die":
        die_in_the_middle(dist.group.WORLD)
    else:
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(
            json.dumps(fit_all(dist.group.WORLD))
        )
    dist.destroy_process_group()
