"""Segment horses with one small network, trained without and with a grid on top.

    python examples/horses.py $STRUCTLEARN_DATA/weizmann_horses --picture horses.png

The folder holds images/NAME.jpg and masks/NAME.png (Borenstein and Ullman, 2002). With the grid,
neighbours gain by agreeing, by an amount that depends on the network's features, and the hinge
trains all of it through an exact minimum cut.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import structlearn as sl

SIDE, CHANNELS = 64, 16


def read(folder):
    """Images (n, 3, SIDE, SIDE) and masks (n, SIDE, SIDE), in a fixed random order."""

    def pixels(path, mode):
        return np.array(Image.open(path).convert(mode).resize((SIDE, SIDE))) / 255

    paths = np.random.default_rng(0).permutation(sorted(folder.glob("images/*.jpg")))
    images = np.stack([pixels(path, "RGB") for path in paths])
    masks = np.stack([pixels(folder / "masks" / f"{path.stem}.png", "L") for path in paths])
    return torch.tensor(images).float().movedim(3, 1) - 0.5, torch.tensor(masks > 0.5).long()


class Segmenter(nn.Module):
    def __init__(self, with_grid):
        super().__init__()
        layers = []
        for spread in (1, 2, 4, 8):
            conv = nn.Conv2d(CHANNELS if layers else 3, CHANNELS, 3, 1, spread, spread)
            layers += [conv, nn.BatchNorm2d(CHANNELS), nn.ReLU()]
        self.body, self.head = nn.Sequential(*layers), nn.Conv2d(CHANNELS, 2, 1)
        self.grid = sl.nn.GridLayer(2, 3 + CHANNELS) if with_grid else None

    def forward(self, images):
        """A `Grid`, or without one the scores (B, 2, H, W)."""
        features = self.body(images)
        scores = self.head(features)
        return (
            scores
            if self.grid is None
            else self.grid(scores, torch.cat([10 * images, features], 1))
        )

    def loss(self, images, masks):
        if self.grid is None:
            return nn.functional.cross_entropy(self(images), masks)
        return sl.hinge_loss(self(images), masks) / SIDE**2

    @torch.no_grad()
    def predict(self, images):
        found = self.eval()(images)
        return found.argmax(1) if self.grid is None else found.argmax()


def train(with_grid, images, masks, epochs, rate=0.02, seed=0):
    torch.manual_seed(seed)
    model = Segmenter(with_grid)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * -(-len(images) // 8))
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(8):
            optimizer.zero_grad()
            model.loss(images[batch], masks[batch]).backward()
            optimizer.step()
            schedule.step()
    return model


def mean_iou(found, masks):
    return ((found & masks).sum((1, 2)) / (found | masks).sum((1, 2))).mean().item()


def draw(found, images, masks, path):
    """The first six held-out images' outputs, over any `images` and with the `masks`' borders."""
    import matplotlib.pyplot as plt

    figure, rows = plt.subplots(2, 6, figsize=(9, 3.2), layout="constrained")
    for (name, labels), axes in zip(found.items(), rows, strict=True):
        for index, ax in enumerate(axes):
            beneath = (
                {} if images is None else {"image": images[index] + 0.5, "truth": masks[index]}
            )
            sl.plot.grid(labels[index], ax=ax, **beneath)
        axes[0].set_ylabel(name)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", help="where to save a picture of some outputs")
    parser.add_argument("--photos", action="store_true", help="show the images and true borders")
    arguments = parser.parse_args(argv)

    images, masks = read(arguments.folder)
    count, found, scores = 2 * len(images) // 3, {}, []
    for with_grid, name in enumerate(["without the grid", "with the grid"]):
        model = train(
            with_grid, images[:count], masks[:count], arguments.epochs, seed=arguments.seed
        )
        found[name] = model.predict(images[count:])
        scores.append(mean_iou(found[name], masks[count:]))
        print(f"Mean IoU on {len(images) - count} held-out images, {name}: {scores[-1]:.3f}")
    if arguments.picture:
        draw(found, images[count:] if arguments.photos else None, masks[count:], arguments.picture)
    return scores


if __name__ == "__main__":
    main()
