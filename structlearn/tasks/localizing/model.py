"""What the localiser asks of its two models. Boxes here are in fractions of the image's sides."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from structlearn.tasks.localizing.store import FeatureStore


class Found(NamedTuple):
    """The best boxes in one image, best first."""

    boxes: Tensor  # (k, 4)
    scores: Tensor  # (k,)
    score_map: Tensor | None  # (H, W), spanning the image


class Example(NamedTuple):
    """One true box, as the solvers take it."""

    x: Any
    y: Tensor
    fit: float  # the IoU of the true box with the output y that stands in for it


class BoxModel(nn.Module, ABC):
    """A linear model from images to boxes, which makes its own features."""

    kind: ClassVar[str]  # its name in a model file
    learning_rate: ClassVar[float]  # for the gradient solver
    weight: nn.Parameter

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.weight.device

    def place(self, device: torch.device) -> Self:
        """Move to `device`, along with anything that is not a submodule."""
        return self.to(device)

    @staticmethod
    @abstractmethod
    def default_c(images: int) -> float:
        """The weight of the summed losses that suits these features and this many images."""

    @abstractmethod
    def examples(self, image: Image.Image, boxes: Tensor, store: FeatureStore) -> list[Example]:
        """An example for each of the true `boxes` (n, 4), in which the others are no rivals."""

    @abstractmethod
    def find(self, image: Image.Image, k: int) -> Found:
        """Up to k boxes that do not overlap much."""
