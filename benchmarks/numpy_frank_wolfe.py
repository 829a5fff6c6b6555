"""The solvers' baseline: per-example block-coordinate Frank-Wolfe for a chain, in NumPy.

It is algorithm 4 of Lacoste-Julien et al. (2013) with their weighted averaging, and it keeps a
dense vector for each example. Its own checks of the gap are not counted in its time.
"""

import time

import numpy as np

from structlearn.solvers import Check

CHECK_EVERY = 10


def most_violated(w, x, y, labels):
    """ψ and the cost of the loss-augmented Viterbi path."""
    table = w.reshape(-1, labels)
    nodes, transitions = x @ table[:-labels] + 1, table[-labels:]
    nodes[np.arange(len(y)), y] -= 1
    best, pointers = nodes[0], []
    for node in nodes[1:]:
        edges = best[:, None] + transitions
        pointers.append(edges.argmax(0))
        best = edges.max(0) + node
    path = [best.argmax()]
    for previous in reversed(pointers):
        path.append(previous[path[-1]])
    path = np.array(path[::-1])
    right, guess = np.eye(labels)[y], np.eye(labels)[path]
    psi = np.vstack([x.T @ (right - guess), right[:-1].T @ right[1:] - guess[:-1].T @ guess[1:]])
    return psi.ravel(), np.count_nonzero(path != y)


def fit(xs, ys, labels, C, tol, max_passes=2000):
    """The history of a run to the gap `tol`."""
    examples = [(x.double().numpy(), y.numpy()) for x, y in zip(xs, ys, strict=True)]
    blocks, gains = np.zeros((len(xs), (xs[0].shape[1] + labels) * labels)), np.zeros(len(xs))
    w, mean = np.zeros((2, blocks.shape[1]))
    random, history, seconds, steps = np.random.default_rng(0), [], 0.0, 0
    for passes in range(1, max_passes + 1):
        began = time.perf_counter()
        for n in random.permutation(len(xs)):
            psi, cost = most_violated(w, *examples[n], labels)
            direction, gain = C * psi - blocks[n], C * cost - gains[n]
            step = min(max((gain - direction @ w) / (direction @ direction + 1e-300), 0), 1)
            direction *= step
            blocks[n] += direction
            gains[n] += step * gain
            w += direction
            mean += 2 / (steps + 2) * (w - mean)
            steps += 1
        seconds += time.perf_counter() - began
        if passes % CHECK_EVERY == 0:
            found = (most_violated(mean, x, y, labels) for x, y in examples)
            primal = mean @ mean / 2 + C * sum(cost - psi @ mean for psi, cost in found)
            history.append(Check(passes, seconds, primal, gains.sum() - w @ w / 2))
            if history[-1].gap <= tol:
                break
    return history
