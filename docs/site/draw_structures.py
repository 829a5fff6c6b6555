"""Draws the README's picture: python docs/site/draw_structures.py

The scores are made up. Each output that is drawn is the library's argmax.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from PIL import Image

import structlearn as sl

BLUE, ORANGE = "tab:blue", "tab:orange"
WORDS = ["John", "saw", "the", "old", "saw"]


def _favouring(shape, *places):
    """Faint random scores for one row, raised at these places."""
    scores = 0.1 * torch.randn(shape)
    for place in places:
        scores[place] += 2
    return scores[None]


def _write(ax, texts, y, **style):
    for x, text in enumerate(texts):
        ax.text(x, y, text, ha="center", va="center", **style)


def _chain(ax):
    labels = ["noun", "verb", "det", "adj"]
    emissions = _favouring((5, 4), (0, 0), (1, 0), (1, 1), (2, 2), (3, 3), (4, 0), (4, 1))
    path = sl.Chain(emissions, _favouring((4, 4), (0, 1), (3, 0))[0]).argmax()[0]
    ax.plot(*torch.cartesian_prod(torch.arange(5), torch.arange(4)).T, "o", color="0.85")
    ax.plot(path, "o-", color=BLUE, lw=2)
    _write(ax, WORDS, 4)
    for y, label in enumerate(labels):
        ax.text(-0.4, y, label, ha="right", va="center", color="0.4")
    ax.set(xlim=(-1.3, 4.5), ylim=(4.4, -0.5))


def _segments(ax):
    words, labels = ["Ana", "Lima", "left", "New", "York"], ["person", "", "place"]
    y = sl.Segments(_favouring((5, 3, 3), (0, 1, 0), (2, 0, 1), (3, 1, 2))).argmax()[0]
    start = 0
    for end in (y >= 0).nonzero()[:, 0].tolist():
        colour = [BLUE, "0.7", ORANGE][y[end]]
        ax.barh(0, end - start + 0.9, left=start - 0.45, color=colour, alpha=0.35)
        ax.text((start + end) / 2, 0.8, labels[y[end]], ha="center", color=colour)
        start = end + 1
    _write(ax, words, 0)
    ax.set(ylim=(-1.7, 2.3))


def _dependencies(ax):
    arcs = _favouring((6, 6), (1, 2), (2, 0), (3, 5), (4, 5), (5, 2))
    sl.plot.trees(sl.Dependencies(arcs).argmax()[0], WORDS, ax=ax)


def _constituents(ax):
    spans = sl.Constituents(_favouring((5, 5, 1), (0, 2), (1, 2), (3, 4))).argmax()[0, :, :2]
    for first, last in spans.tolist():
        ax.plot([first, (first + last) / 2, last], [0, last - first, 0], color=BLUE, lw=2)
    _write(ax, ["the", "old", "saw", "cuts", "wood"], -0.6)
    ax.set(xlim=(-0.6, 4.6), ylim=(-1, 4.3))


def _alignment(ax):
    upper, lower = "GATTACAGT", "GTTCACGT"
    same = torch.tensor([[[a == b for b in lower] for a in upper]])
    for i, j in enumerate(sl.Alignment(3.0 * same - 2, gap=-0.7).argmax()[0].tolist()):
        if j >= 0:
            ax.plot([i, j], [0.8, -0.8], color=BLUE, lw=2)
    _write(ax, upper, 1.1)
    _write(ax, lower, -1.1)
    ax.set(xlim=(-1, 9), ylim=(-1.8, 1.8))


def _matching(ax):
    left = torch.stack([torch.rand(6), torch.arange(6) / 5], 1)
    right = torch.stack([torch.rand(7) + 2, torch.rand(7)], 1)
    partners = sl.Matching(-torch.cdist(left, right).square()[None]).argmax()[0]
    ax.plot(*torch.stack([left, right[partners]]).permute(2, 0, 1), color="0.6")
    ax.plot(*left.T, "o", color=BLUE)
    ax.plot(*right.T, "s", color=ORANGE)
    ax.margins(0.1)


def _disc(x, y, radius):
    rows, columns = torch.meshgrid(torch.arange(16), torch.arange(28), indexing="ij")
    return ((columns - x) ** 2 + (rows - y) ** 2 < radius**2).float()


def _grid(ax):
    scores = 2 * _disc(9, 8, 6).maximum(_disc(18, 6, 5)) - 1 + torch.randn(16, 28)
    y = sl.Grid(torch.stack([0 * scores, scores], -1)[None], potts=1.0).argmax()[0]
    ax.imshow(scores, "RdBu_r", vmin=-4, vmax=4, extent=(0, 280, 0, 160), origin="lower")
    ax.contour(torch.kron(y, torch.ones(10, 10)), [0.5], colors="black", linewidths=2)


def _outline(ax, box, **style):
    x1, y1, x2, y2 = box.tolist()
    ax.add_patch(plt.Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **style))


def _boxes(ax):
    cells = 2 * _disc(17, 7, 5.5) - 1 + torch.randn(16, 28)
    ax.imshow(cells, "RdBu_r", vmin=-4, vmax=4, extent=(0, 28, 16, 0))
    _outline(ax, sl.Boxes(cells[None]).argmax()[0], lw=2)


def _box_sets(ax):
    objects = torch.tensor([[2.0, 2, 9, 9], [7, 8, 13, 14], [17, 3, 26, 13]])
    candidates = objects.repeat(8, 1) + 0.7 * torch.randn(24, 4)
    scores = sl.box_iou(candidates[:, None], objects) @ torch.eye(2)[[0, 0, 1]] - 0.5
    s = sl.BoxSets(scores[None], candidates, max_iou=0.2)
    for box in candidates:
        _outline(ax, box, color="0.8", lw=0.7)
    for candidate, label in s.unbatch(s.argmax())[0]:
        _outline(ax, candidates[candidate], color=[BLUE, ORANGE][label], lw=2.5)
    ax.set(xlim=(0, 28), ylim=(16, 0), aspect="equal")


PANELS = {
    "Chain": _chain,
    "Segments": _segments,
    "Alignment": _alignment,
    "Dependencies": _dependencies,
    "Constituents": _constituents,
    "Matching": _matching,
    "Grid": _grid,
    "Boxes": _boxes,
    "BoxSets": _box_sets,
}

if __name__ == "__main__":
    figure, axes = plt.subplots(3, 3, figsize=(9, 4.8), layout="constrained")
    for ax, (name, draw) in zip(axes.flat, PANELS.items(), strict=True):
        torch.manual_seed(0)
        ax.set(xticks=[], yticks=[], frame_on=False)
        draw(ax)
        ax.set_title(name, family="monospace", weight="bold")
    figure.savefig(path := Path(__file__).parents[1] / "structures.png")
    small = Image.open(path).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    small.save(path, optimize=True)
