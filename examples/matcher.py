"""Learn to match the landmarks of two images, with a structured SVM.

    python examples/matcher.py house.npz --picture matcher.png

This is the linear assignment model of Caetano et al. (2009), "Learning graph matching", on the CMU
house sequence. The file holds `shape_context` (frames, landmarks, bins), and the pairs of frames
`pairs_train`, `pairs_validate` and `pairs_test`. A landmark has the same number in every frame.
"""

import argparse

import numpy as np
import torch
from torch import nn

import structlearn as sl


def read(path, split):
    """Each pair's squared differences (N, N, bins), its matching (N,), and its frames' distance."""
    with np.load(path) as file:
        contexts, pairs = torch.tensor(file["shape_context"]).float(), file[f"pairs_{split}"]
    xs, ys, generator = [], [], torch.Generator().manual_seed(0)
    for first, second in pairs:
        # Unshuffled, the truth would be the identity, and ties could favour it.
        order = torch.randperm(contexts.shape[1], generator=generator)
        xs.append((contexts[first, :, None] - contexts[second, order]) ** 2)
        ys.append(order.argsort())
    return xs, ys, pairs[:, 1] - pairs[:, 0]


class Matcher(nn.Module):
    """Two landmarks score minus a weighted distance between their shape contexts."""

    def __init__(self, bins):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(bins))

    def forward(self, xs):
        return sl.Matching(-torch.stack(xs) @ self.weight)


def errors(model, xs, ys):
    """The share of each pair's points that are matched wrongly."""
    return (torch.stack(sl.predict(model, xs)) != torch.stack(ys)).double().mean(1).numpy()


def draw(result, wrong, apart, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    sl.plot.convergence(result, gap=True, ax=left)
    steps = np.unique(apart)
    for name, shares in wrong.items():
        right.plot(steps, [100 * shares[apart == step].mean() for step in steps], "o-", label=name)
    right.set(xlabel="frames between the two images", ylabel="points matched wrongly, %")
    right.legend()
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--split", default="test", choices=["validate", "test"])
    parser.add_argument("--picture", help="where to draw the fit and the errors")
    parser.add_argument("-C", type=float, default=0.1)
    arguments = parser.parse_args(argv)

    xs, ys, _ = read(arguments.data, "train")
    equal, learnt = Matcher(xs[0].shape[2]), Matcher(xs[0].shape[2])
    result = sl.solvers.OneSlack(arguments.C, tol=0.01, progress=True).fit(learnt, xs, ys)

    xs, ys, apart = read(arguments.data, arguments.split)
    wrong = {"equal weights": errors(equal, xs, ys), "learnt weights": errors(learnt, xs, ys)}
    for name, shares in wrong.items():
        print(f"{name}: {shares.mean():.2%} of the points wrong")
    if arguments.picture:
        draw(result, wrong, apart, arguments.picture)


if __name__ == "__main__":
    main()
