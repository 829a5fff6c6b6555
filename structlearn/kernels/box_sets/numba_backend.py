"""The greedy search in Numba. Each step reads only the boxes that may still be taken."""

import numpy as np
import torch
from torch import Tensor

from structlearn.kernels.runtime.compiled import Array, as_array, kernel, small_helper
from structlearn.padding import PAD


def greedy(
    scores: Tensor,
    boxes: Tensor,
    limits: Tensor,
    true_boxes: Tensor,
    true_labels: Tensor,
    count: int,
    min_iou: float,
    miss: float,
    false_alarm: float,
) -> Tensor:
    """See `reference.greedy`."""
    taken, table = np.full((len(scores), count), PAD), as_array(limits)
    for row, out in enumerate(taken):
        gains = as_array(scores[row]).ravel() + false_alarm
        live = np.flatnonzero(gains > 0)
        places, labels = np.divmod(live, len(table))
        corners, rewards, owners = as_array(boxes[row])[places], np.zeros(len(live)), live * 0
        truth = as_array(true_boxes[row]), as_array(true_labels[row])
        _match(corners, labels, *truth, owners, rewards)
        rewards = np.where(rewards >= min_iou, false_alarm + miss * rewards, 0)
        steps = _take(gains[live], rewards, owners, corners, labels, table, live * 0, out)
        out[:steps] = live[out[:steps]]
    return torch.from_numpy(taken)


@small_helper
def _overlaps(a: Array, i: int, b: Array, j: int) -> tuple[float, float]:
    """`iou.overlaps` of `a[i]` and `b[j]`, rounded in the same way."""
    width = min(a[i, 2], b[j, 2]) - max(a[i, 0], b[j, 0])
    height = min(a[i, 3], b[j, 3]) - max(a[i, 1], b[j, 1])
    if width <= 0 or height <= 0:
        return 0.0, 0.0
    first = (a[i, 2] - a[i, 0]) * (a[i, 3] - a[i, 1])
    second = (b[j, 2] - b[j, 0]) * (b[j, 3] - b[j, 1])
    shared = width * height
    return shared / (first - shared + second), shared / min(first, second)


@kernel
def _match(
    boxes: Array, labels: Array, true_boxes: Array, true_labels: Array, owners: Array, ious: Array
) -> None:
    for i in range(len(boxes)):
        for t in range(len(true_boxes)):
            if labels[i] == true_labels[t]:
                iou = _overlaps(boxes, i, true_boxes, t)[0]
                if iou > ious[i]:
                    owners[i], ious[i] = t, iou


@kernel
def _take(
    gains: Array,
    rewards: Array,
    owners: Array,
    boxes: Array,
    labels: Array,
    limits: Array,
    live: Array,
    taken: Array,
) -> int:
    """Fill the start of `taken`, and say how much of it. `live` is room for an index of each."""
    size = len(live)
    for i in range(size):
        live[i] = i
    for step in range(len(taken)):
        best, most = -1, 0.0
        for slot in range(size):
            if gains[live[slot]] - rewards[live[slot]] > most:
                best, most = live[slot], gains[live[slot]] - rewards[live[slot]]
        if best < 0:
            return step
        taken[step], earned, kept = best, rewards[best], 0
        for slot in range(size):
            i = live[slot]
            iou, cover = _overlaps(boxes, i, boxes, best)
            limit = limits[labels[best], labels[i]]
            if i != best and iou <= limit[0] and cover <= limit[1]:
                live[kept], kept = i, kept + 1
                if owners[i] == owners[best]:
                    rewards[i] = max(rewards[i] - earned, 0.0)
        size = kept
    return len(taken)
