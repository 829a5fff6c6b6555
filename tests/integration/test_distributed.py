"""The layers under DDP and FSDP, on two gloo ranks. Run as a program, this file is one rank."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import structlearn as sl
from tests.integration.networks import KINDS, assert_same, randomized

pytestmark = pytest.mark.slow
RANKS, STEPS = 2, 2


def ddp(network, **options):
    return DistributedDataParallel(network, **options)


def fsdp2(network, layer_apart):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (RANKS,))
    if layer_apart:
        fully_shard(network.layer, mesh=mesh, reshard_after_forward=True)
    return fully_shard(network, mesh=mesh, reshard_after_forward=True)


def fsdp2_from_meta(network):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    with torch.device("meta"):
        empty = type(network)()
    sharded = fsdp2(empty, layer_apart=True).to_empty(device="cpu")
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(sharded, network.state_dict(), options=options)
    return sharded


def fsdp1(network):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    network.layer = FullyShardedDataParallel(network.layer, **options)
    return FullyShardedDataParallel(network, **options)


WRAPPERS = {
    "DDP": ddp,
    "DDP, finding unused parameters": lambda network: ddp(network, find_unused_parameters=True),
    "DDP, static graph": lambda network: ddp(network, static_graph=True),
    "fully_shard": lambda network: fsdp2(network, layer_apart=False),
    "fully_shard, layer apart": lambda network: fsdp2(network, layer_apart=True),
    "fully_shard, from meta": fsdp2_from_meta,
    "FullyShardedDataParallel": fsdp1,
}


def whole_gradients(module):
    if hasattr(module, "summon_full_params"):
        with module.summon_full_params(module, with_grads=True):
            return [p.grad.clone() for p in module.parameters()]
    gradients = [p.grad for p in module.parameters()]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g.clone() for g in gradients]


def train(kind, wrap=lambda network: network, rows=slice(None)):
    """The gradients at each of a few steps. The losses are taken outside the wrapped module."""
    torch.manual_seed(0)
    network, batches = randomized(kind()), [kind.batch(4, 5 + step) for step in range(STEPS)]
    module = wrap(network)
    optimizer, gradients = torch.optim.SGD(module.parameters(), lr=0.01), []
    for batch in batches:
        x, extent, y = (part[rows] for part in batch)
        s = module(x, extent)
        optimizer.zero_grad()
        (sl.crf_loss(s, y) + sl.hinge_loss(s, y) + s.entropy().mean()).backward()
        gradients.append(whole_gradients(module))
        optimizer.step()
    return gradients


def run_rank(rank, folder):
    meeting = (folder / "meeting").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(minutes=5), RANKS, rank)
    gradients = {
        (kind, name): train(KINDS[kind], wrap, slice(rank, None, RANKS))
        for kind in KINDS
        for name, wrap in WRAPPERS.items()
    }
    torch.save(gradients, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", __name__, str(rank), folder] for rank in range(RANKS)]
    ranks = [subprocess.Popen(c, cwd=Path(__file__).parents[2], env=environment) for c in commands]
    try:
        for rank in ranks:
            assert rank.wait(600) == 0
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def test_two_ranks_give_the_gradients_of_one_process(by_rank):
    """One test, so that a run spread over several processes starts the ranks only once."""
    alone = {kind: train(KINDS[kind]) for kind in KINDS}
    expected = {(kind, name): alone[kind] for kind in KINDS for name in WRAPPERS}
    for gradients in by_rank:
        assert_same(gradients, expected)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
