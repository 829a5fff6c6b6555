"""Small images whose objects are red rectangles on noise, and a small backbone."""

import numpy as np
import torch
from torch import nn


def scene(boxes, seed=0, size=(64, 96)):
    pixels = np.random.default_rng(seed).integers(60, 140, (*size, 3), dtype=np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 230, 30, 30
    return pixels


def scenes(count, seed=0):
    random, images, boxes = np.random.default_rng(seed), [], []
    for _ in range(count):
        size = [(64, 96), (96, 64), (80, 80)][random.integers(3)]
        width, height = random.integers(26, 34, 2)
        x, y = random.integers(size[1] - width), random.integers(size[0] - height)
        boxes.append([int(value) for value in (x, y, x + width, y + height)])
        images.append(scene(boxes[-1:], random.integers(1000), size))
    return images, boxes


def small_backbone(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8), nn.Tanh())


def options(kind):
    return {"backbone": small_backbone(), "image_size": 32} if kind == "cells" else {}
