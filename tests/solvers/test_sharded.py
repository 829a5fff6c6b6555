"""Two ranks on loopback, each holding a shard, against one process."""

import json
import os
import socket
import subprocess
import sys

import pytest
from pytest import approx

from tests.solvers.problems import PROBLEMS
from tests.solvers.sharded import NAMES, SOLVERS, SPLITS

pytestmark = pytest.mark.slow
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *address, *map(str, program)]
    return subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=600)


def test_the_example():
    assert "converged=True" in torchrun("examples/sharded.py")


def test_shards_give_the_one_process_optimum(tmp_path):
    torchrun("-m", "tests.solvers.sharded", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    assert "another rank" in first.pop("error")
    assert "labels run from 0 to 2" in second.pop("error")
    assert first == second
    for name in NAMES:
        problem = PROBLEMS[name]()
        for solver in SOLVERS:
            exact = SOLVERS["lbfgs" if solver == "minibatch" else solver]()
            alone = exact.fit(problem.new_model(), problem.xs, problem.ys).primal
            for split in SPLITS:
                tolerance = 2e-3 if solver == "minibatch" else 2e-5
                assert first[f"{name}, {split}, {solver}"][0] == approx(alone, rel=tolerance)
    if os.environ.get("STRUCTLEARN_DATA"):
        primal, dual = first["ocr"]
        assert primal * (1 - 1e-3) <= dual <= 246.195
        assert primal >= 246.154


def test_a_rank_that_dies_ends_the_others_with_an_error():
    # Without torchrun, which would kill the survivor before it could notice by itself.
    shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.solvers.sharded", "die"]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [1, 3]
    finally:
        for rank in ranks:
            rank.kill()
