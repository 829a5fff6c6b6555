"""Small images of red squares and blue bars on noise."""

import numpy as np

COLOURS = {"red": (230, 30, 30), "blue": (30, 60, 240), "dot": (250, 250, 40)}
SIDES = {"red": (26, 26), "blue": (18, 40)}


def scene(boxes, labels, seed=0, size=(64, 96)):
    pixels = np.random.default_rng(seed).integers(60, 140, (*size, 3), dtype=np.uint8)
    for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
        pixels[y1:y2, x1:x2] = COLOURS[label]
    return pixels


def scenes(count, seed=0):
    """Images of two sizes, with three, two, one and no objects in turn."""
    random, images, objects = np.random.default_rng(seed), [], []
    for number in range(count):
        size, boxes = [(64, 96), (72, 100)][random.integers(2)], []
        labels = [("red", "blue")[(number // 4 + slot) % 2] for slot in range(3 - number % 4)]
        for slot, label in zip(random.permutation(3).tolist(), labels, strict=False):
            width, height = SIDES[label]
            x, y = 32 * slot + int(random.integers(5)), int(random.integers(size[0] - height))
            boxes.append([x, y, x + width, y + height])
        images.append(scene(boxes, labels, random.integers(1000), size))
        objects.append((boxes, labels))
    return images, objects
