"""A linear model made of four plain functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from structlearn.models.packed import as_features
from structlearn.padding import pad
from structlearn.structures.base import Structure
from structlearn.structures.checks import check_count


class FromFunctions(nn.Module):
    """A model from φ, Δ and the two searches, each written for one example.

    An x is anything. The functions get each y as an int64 tensor, and w as a float64 tensor (D,)
    that they must not change. They may return tensors, arrays, lists or numbers.

    Args:
        num_weights: D. The parameter is `weight`, (D,).
        joint_feature: `joint_feature(x, y)`, a dense or sparse vector (D,).
        cost: `cost(y_true, y)`, a number.
        argmax: `argmax(x, w)`, the y of highest w·φ(x, y).
        loss_augmented_argmax: `loss_augmented_argmax(x, y_true, w)`, the y of highest
            w·φ(x, y) + Δ(y_true, y).
    """

    def __init__(
        self,
        num_weights: int,
        *,
        joint_feature: Callable[[Any, Tensor], Any],
        cost: Callable[[Tensor, Tensor], Any],
        argmax: Callable[[Any, Tensor], Any],
        loss_augmented_argmax: Callable[[Any, Tensor, Tensor], Any],
    ) -> None:
        super().__init__()
        check_count("num_weights", num_weights)
        self.weight = nn.Parameter(torch.zeros(num_weights, dtype=torch.float64))
        self.joint_feature, self.cost = joint_feature, cost
        self.argmax, self.loss_augmented_argmax = argmax, loss_augmented_argmax

    def forward(self, xs: Sequence[Any]) -> Structure:
        """A structure whose methods call the functions on each x."""
        return _Functions(self, list(xs), self.weight.clone())


@dataclass(eq=False)
class _Functions(Structure):
    model: FromFunctions
    xs: list[Any]
    w: Tensor

    def score(self, y: Tensor) -> Tensor:
        features = [
            as_features(self.model.joint_feature(x, output), "joint_feature(x, y)", 1, len(self.w))
            for x, output in zip(self.xs, self.unbatch(y), strict=True)
        ]
        return torch.stack([phi.to(self.w).to_dense() @ self.w for phi in features])

    def argmax(self) -> Tensor:
        return pad(self.model.argmax(x, self.w.detach()) for x in self.xs).to(self.w.device)

    def cost(self, y_true: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.unbatch(y_true), self.unbatch(y), strict=True)
        return self.w.new_tensor([float(self.model.cost(*pair)) for pair in pairs])

    def loss_augmented_argmax(self, y_true: Tensor) -> Tensor:
        search, w = self.model.loss_augmented_argmax, self.w.detach()
        pairs = zip(self.xs, self.unbatch(y_true), strict=True)
        return pad(search(x, truth, w) for x, truth in pairs).to(w.device)
