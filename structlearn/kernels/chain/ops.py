"""The chain kernels as custom ops."""

import torch
from torch import Tensor

from structlearn.kernels.runtime.custom_ops import define_search, define_value_op

_CHAIN = "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor mask"


def _gradient_shapes(emissions: Tensor, transitions: Tensor, *_: Tensor) -> list[tuple[int, ...]]:
    rows, _length, labels = emissions.shape
    edges = (rows, labels, labels) if transitions.dim() == 2 else tuple(transitions.shape)
    return [tuple(emissions.shape), edges, (rows, labels), (rows, labels)]


viterbi = define_search(
    "chain",
    "viterbi",
    f"{_CHAIN}, Tensor? labels, Tensor? costs, bool normalize",
    lambda emissions, *_: emissions.new_empty(emissions.shape[:2], dtype=torch.int64),
)
forward_backward = define_value_op(
    "chain",
    "forward_backward",
    f"{_CHAIN}, Tensor? labels",
    num_scores=4,
    gradient_shapes=_gradient_shapes,
)
margin = define_value_op(
    "chain",
    "margin",
    f"{_CHAIN}, Tensor labels, Tensor? costs, bool normalize, bool with_cost",
    num_scores=4,
    gradient_shapes=_gradient_shapes,
    piecewise_linear=True,
)
