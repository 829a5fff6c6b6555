"""Number the cells of a snake from head to tail, when a cell's colour only points to the next.

    python examples/snakes.py $STRUCTLEARN_DATA/snakes/snakes.npz --picture snakes.png

No cell can tell its number from what is near it, so the edges must pass it along. The task is from
Nowozin et al. (2011), "Decision tree fields", and the features are those of pystruct's example.
"""

import argparse
import warnings

import numpy as np
import torch
from torch.nn.functional import one_hot, pad

import structlearn as sl


def as_graph(colours):
    """A picture (H, W) of five colours: node features (N, 45), edges, and theirs (E, 180)."""
    height, width = colours.shape
    near = pad(colours, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1)
    nodes = one_hot(near, 5).reshape(height * width, 45).float()
    cells = torch.arange(height * width).view(height, width)
    right = torch.stack([cells[:, :-1], cells[:, 1:]], 2).view(-1, 2)
    down = torch.stack([cells[:-1], cells[1:]], 2).view(-1, 2)
    features = torch.block_diag(nodes[right].flatten(1), nodes[down].flatten(1))
    return nodes, torch.cat([right, down]), features


def read(path):
    """The training and the test part, each as pictures (H, W) and their labels (N,)."""
    data, parts = np.load(path), []
    palette, counts = np.unique(data["pixels_train"], axis=0, return_counts=True)
    palette = palette[np.argsort(-counts)]  # the background comes first
    for part in ("train", "test"):
        shapes = data[f"shapes_{part}"]
        colours = torch.tensor((data[f"pixels_{part}"][:, None] == palette).all(2).argmax(1))
        cells, labels = (
            t.split(shapes.prod(1).tolist())
            for t in (colours, torch.tensor(data[f"labels_{part}"]))
        )
        parts.append(([c.view(*shape) for c, shape in zip(cells, shapes, strict=True)], labels))
    return parts


def draw(model, path):
    """A snake that is made up here, and the model's numbers for it."""
    import matplotlib.pyplot as plt

    lines = ["........", ".>>v....", ".^.v.>>.", "...>>^..", "........"]
    picture = torch.tensor([[".<^>v".index(mark) for mark in line] for line in lines])
    numbers = sl.predict(model, [as_graph(picture)])[0].view(picture.shape)
    figure, axes = plt.subplots(1, 2, figsize=(7, 2.5), layout="constrained")
    for ax, labels, texts, title in zip(
        axes, [picture, numbers], [" ←↑→↓", range(11)], ["input", "output"], strict=True
    ):
        sl.plot.grid(labels.where(labels > 0, -100), ax=ax).set_title(title)
        for y, x in labels.nonzero().tolist():
            ax.text(x + 0.5, y + 0.5, texts[labels[y, x]], ha="center", va="center", size=14)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="snakes.npz")
    parser.add_argument("--passes", type=int, default=20)
    parser.add_argument("--picture", help="where to save a picture")
    arguments = parser.parse_args(argv)
    (pictures, ys), (unseen, truths) = read(arguments.data)

    model = sl.models.LinearGraph(45, 11, 180)
    solver = sl.solvers.FrankWolfe(C=0.1, max_passes=arguments.passes)
    with warnings.catch_warnings(action="ignore", category=sl.errors.ConvergenceWarning):
        result = solver.fit(model, [as_graph(picture) for picture in pictures], ys)
    found = sl.predict(model, [as_graph(picture) for picture in unseen])
    accuracy = (torch.cat(found) == torch.cat(truths)).float().mean().item()
    print(f"{accuracy:.2%} of the test cells are right, after {result.history[-1].seconds:.0f} s")
    print(f"The optimum lies in [{result.dual:.1f}, {result.primal:.1f}], a {result.gap:.0%} gap")
    if arguments.picture:
        draw(model, arguments.picture)
    return accuracy, result


if __name__ == "__main__":
    main()
