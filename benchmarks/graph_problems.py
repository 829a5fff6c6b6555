"""Grids to search, and their optimum from SciPy's integer programming."""

import numpy as np
import torch
from scipy import optimize, sparse


def grid_edges(height, width):
    """The edges to the right, and then those downwards: (E, 2)."""
    cells = torch.arange(height * width).view(height, width)
    pairs = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    return torch.cat([torch.stack(pair, 2).view(-1, 2) for pair in pairs])


def noisy_regions(rows, side, labels, seed=0):
    """Scores (rows, side, side, labels): 1 for the label of a smooth region, plus unit noise."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(rows, labels, side // 32 + 2, side // 32 + 2, generator=generator)
    truth = torch.nn.functional.interpolate(coarse, (side, side), mode="bicubic").argmax(1)
    noise = torch.randn(rows, side, side, labels, generator=generator)
    return torch.nn.functional.one_hot(truth, labels) + noise, truth


def optimum(unary, edges, tables):
    """The highest score of one graph: `unary` (N, K), `edges` (E, 2), `tables` (E, K, K).

    There is a 0/1 variable for each label of each node, and one for each pair on each edge.
    """
    (size, labels), count = unary.shape, len(edges)
    scores = np.concatenate([unary.double().flatten(), tables.double().flatten()])
    ones, same = np.ones((1, labels)), np.eye(labels)
    blocks = [[sparse.kron(sparse.eye(size), ones), None]]
    for end, sums in zip(edges.T.numpy(), [np.kron(same, ones), np.kron(ones, same)], strict=True):
        picks = sparse.coo_array((np.ones(count), (np.arange(count), end)), (count, size))
        blocks.append([-sparse.kron(picks, same), sparse.kron(sparse.eye(count), sums)])
    totals = np.concatenate([np.ones(size), np.zeros(2 * count * labels)])
    found = optimize.milp(
        -np.nan_to_num(scores, neginf=0),
        constraints=optimize.LinearConstraint(sparse.bmat(blocks), totals, totals),
        integrality=np.arange(len(scores)) < size * labels,
        bounds=optimize.Bounds(0, np.isfinite(scores)),
        options={"mip_rel_gap": 0},
    )
    return -found.fun
