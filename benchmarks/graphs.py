"""Graphs and grids: the cut beside PyMaxflow, message passing beside the optimum, and real data."""

import argparse
import time

import numpy as np
import torch

import structlearn as sl
from benchmarks import data
from benchmarks.graph_problems import grid_edges, noisy_regions, optimum
from benchmarks.harness import (
    compare,
    data_folder,
    describe_machine,
    milliseconds,
    print_table,
    ratio,
)
from examples import snakes


def peer_cut(unary, reward):
    import maxflow

    (height, width, _), scores = unary.shape, unary.numpy()
    graph = maxflow.Graph[float](height * width, 2 * height * width)
    nodes = graph.add_grid_nodes((height, width))
    onwards = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    graph.add_grid_edges(nodes, reward, structure=onwards, symmetric=True)
    graph.add_grid_tedges(nodes, scores[..., 0], scores[..., 1])
    graph.maxflow()
    return torch.from_numpy(graph.get_grid_segments(nodes)).long()


def cut_row(side, reward):
    unary, table = noisy_regions(1, side, 2)[0].double(), reward * torch.eye(2)
    calls = {
        "ours": lambda: sl.Grid(unary, table).argmax()[0],
        "peer": lambda: peer_cut(unary[0], reward),
    }
    scores = [sl.Grid(unary, table).score(call()[None]) for call in calls.values()]
    torch.testing.assert_close(*scores)
    ours, peer = compare(calls).values()
    each = f"{1e9 * ours / side**2:.0f} ns"
    return f"{side}×{side}", reward, milliseconds(ours), each, milliseconds(peer), ratio(ours, peer)


def cut():
    """From scores to labels, with the building of the network."""
    header = ["image", "reward", "structlearn", "a pixel", "PyMaxflow", "ours over theirs"]
    print_table(header, (cut_row(side, reward) for reward in (0.5, 2) for side in (51, 162, 512)))


def quality_rows(name, unary, reward):
    table = reward * (torch.eye(4) - 1)  # with rewards for agreeing, every share would be smaller
    best = [optimum(u.view(-1, 4), grid_edges(30, 30), table.expand(1740, 4, 4)) for u in unary]
    for backend, order in [("numba", "sequential"), ("torch", "by colour")]:
        s = sl.Grid(unary.double(), table, backend=backend)
        errors = [(v.numpy() / best - 1) for v in (s.score(s.argmax()), s.upper_bound())]
        yield name, reward, order, *(f"{abs(error).max():.3%}" for error in errors)


def quality():
    """The worst of three 30×30 Potts grids with four labels."""
    noise = torch.randn(3, 30, 30, 4, generator=torch.Generator().manual_seed(0))
    problems = [
        ("noise", noise, 0.5),
        ("noise", noise, 1),
        ("regions", noisy_regions(3, 30, 4)[0], 1),
    ]
    header = ["scores", "penalty", "order", "output below the optimum", "bound above it"]
    print_table(header, (row for problem in problems for row in quality_rows(*problem)))


def scene_row(edges):
    (xs, ys), (unseen, truths) = data.scenes(data_folder())
    model, begin = sl.models.MultiLabel(294, 6, edges), time.perf_counter()
    result = sl.solvers.FrankWolfe(C=0.1, tol=0.01).fit(model, xs, ys)
    seconds = time.perf_counter() - begin
    loss = (torch.stack(sl.predict(model, unseen)) != truths).float().mean()
    return edges, f"{loss:.4f}", f"{result.gap:.1%}", f"{seconds:.1f} s"


def learning():
    snakes.main([str(data_folder() / "snakes" / "snakes.npz")])
    header = ["scene, edges", "Hamming loss", "gap", "training"]
    print_table(header, map(scene_row, [None, "tree", "full"]))


PARTS = {"cut": cut, "quality": quality, "learning": learning}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    print(describe_machine())
    for part in parser.parse_args().parts:
        PARTS[part]()
