"""Train a small CNN end to end, from boxes in pixels, to find the warm patch among cool ones.

    python examples/cnn_localizer.py --loss hinge

There are no anchors and no regression: the network scores cells, and every box is searched.
"""

import argparse

import torch
from torch import nn

import structlearn as sl

IMAGE_SIZE = (64, 96)  # height, width
WARM, COOL = torch.tensor([[1.0, 0.4, -0.6], [-0.6, 0.4, 1.0]])
LOSSES = {"hinge": sl.hinge_loss, "crf": sl.crf_loss}


def random_box():
    sides = torch.randint(16, 40, (2,))
    corner = (torch.rand(2) * (torch.tensor(IMAGE_SIZE[::-1]) - sides)).long()
    return torch.cat([corner, corner + sides])


def scenes(count):
    """Noisy images (count, 3, H, W), and each one's warm patch as x1, y1, x2, y2 in pixels."""
    images, targets = torch.zeros(count, 3, *IMAGE_SIZE), []
    for image in images:
        targets.append(random_box())
        for colour, box in [(COOL, random_box()), (COOL, random_box()), (WARM, targets[-1])]:
            x1, y1, x2, y2 = box.tolist()
            image[:, y1:y2, x1:x2] = colour[:, None, None]
    return images + torch.randn_like(images), torch.stack(targets)


def network():
    """Images to `Boxes`, with a cell for every 4×4 pixels."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        sl.nn.BoxLayer(16, kernel_size=3),
    )


@torch.no_grad()
def mean_iou(model, images, targets):
    boxes = model(images)
    return sl.box_iou(boxes.to_pixels(boxes.argmax(), IMAGE_SIZE), targets).mean().item()


def draw(model, images, targets, path):
    import matplotlib.pyplot as plt

    boxes = model(images)
    found = boxes.to_pixels(boxes.argmax(), IMAGE_SIZE)
    figure, axes = plt.subplots(2, len(images), figsize=(8, 4), layout="constrained")
    for n, (above, below) in enumerate(axes.T):
        sl.plot.boxes(images[n].sigmoid(), targets[n], ax=above)
        sl.plot.boxes(images[n].sigmoid(), found[n], boxes.cells[n], ax=below)
    axes[0, 0].set_ylabel("image, true box")
    axes[1, 0].set_ylabel("scores, best box")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loss", choices=LOSSES, default="hinge")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--picture", help="where to draw three unseen images")
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    model, unseen = network(), scenes(100)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    before = mean_iou(model, *unseen)
    for _ in range(arguments.steps):
        images, targets = scenes(16)
        boxes = model(images)
        loss = LOSSES[arguments.loss](boxes, boxes.from_pixels(targets, IMAGE_SIZE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    after = mean_iou(model, *unseen)
    print(f"Mean IoU on unseen images: {before:.2f} before training, {after:.2f} after")
    if arguments.picture:
        draw(model, *scenes(3), arguments.picture)
    return before, after


if __name__ == "__main__":
    main()
