"""`OneSlack` on one and on two single-thread ranks, over all ten folds of the OCR words."""

import json
import os
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

import structlearn as sl
from benchmarks.data import ocr_words
from benchmarks.harness import data_folder, describe_machine, print_table, ratio, run_python

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]


def new_model():
    return sl.models.LinearChain(128, 26, boundary=False)


def one_rank():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    first, rest = ocr_words(data_folder())
    xs, ys = (
        (a + b)[dist.get_rank() :: dist.get_world_size()] for a, b in zip(first, rest, strict=True)
    )
    solver = sl.solvers.OneSlack(C=0.01, process_group=dist.group.WORLD)
    sizes = []

    def counted(collective):
        return lambda tensor, *a, **k: sizes.append(tensor.nbytes) or collective(tensor, *a, **k)

    with mock.patch.multiple(
        dist, all_reduce=counted(dist.all_reduce), broadcast=counted(dist.broadcast)
    ):
        solver.fit(new_model(), xs[:3], ys[:3])  # loads the kernels
        sizes.clear()
        began = time.perf_counter()
        result = solver.fit(new_model(), xs, ys)
    figures = [time.perf_counter() - began, len(result.history), result.primal, sum(sizes)]
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


def rows():
    alone = None
    for ranks in (1, 2):
        output = run_python(*TORCHRUN, f"--nproc-per-node={ranks}", "-m", "benchmarks.sharded")[0]
        seconds, planes, primal, sent = json.loads(output)
        alone = alone or seconds
        yield [
            ranks,
            f"{seconds:.1f} s",
            ratio(alone, seconds),
            planes,
            f"{primal:.2f}",
            f"{sent / planes:,.0f}",
        ]


if __name__ == "__main__":
    if "RANK" in os.environ:
        one_rank()
        sys.exit()
    print(describe_machine())
    print_table(
        ["Ranks", "Time", "Speed-up", "Planes", "Objective", "Bytes a plane in collectives"], rows()
    )
