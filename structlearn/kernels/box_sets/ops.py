"""The search for a set of boxes as a custom op. `reference` describes its arguments and result."""

import torch

from structlearn.kernels.runtime.custom_ops import define_search

greedy = define_search(
    "box_sets",
    "greedy",
    "Tensor scores, Tensor boxes, Tensor limits, Tensor true_boxes, Tensor true_labels, "
    "SymInt count, float min_iou, float miss, float false_alarm",
    lambda scores, *rest: scores.new_empty((scores.shape[0], rest[4]), dtype=torch.int64),
)
