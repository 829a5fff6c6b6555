"""What the localiser asks of its two models. Boxes here are in fractions of the image's sides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn

from structlearn.tasks.localizing.store import FeatureStore


class Seen(NamedTuple):
    """An image as a model sees it."""

    size: tuple[int, int]  # its own width and height
    features: Tensor


class Truth(NamedTuple):
    """What an image shows."""

    boxes: Tensor  # (n, 4)
    ignored: Tensor  # (m, 4), neither targets nor mistakes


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

    def look(self, images: Iterable[Image.Image], device: torch.device) -> Iterator[Seen]:
        """Each image's features, computed in batches on `device`. One image is held at a time."""
        shrunk = ((image.size, self._shrink(image)) for image in images)
        while batch := list(islice(shrunk, self._batch_size(device))):
            sizes, pixels = zip(*batch, strict=True)
            with torch.no_grad():
                features = self._extract(pixels, device)
            # Copies, so that keeping one image's features does not keep its whole batch.
            yield from map(Seen, sizes, (each.to(self.device, copy=True) for each in features))

    @abstractmethod
    def _batch_size(self, device: torch.device) -> int:
        """How many images to extract at once."""

    @abstractmethod
    def _shrink(self, image: Image.Image) -> Any:
        """The pixels that the features are computed from."""

    @abstractmethod
    def _extract(self, pixels: Sequence[Any], device: torch.device) -> Iterable[Tensor]:
        """The features, in half precision, of each of the results of `_shrink`."""

    @abstractmethod
    def examples(self, seen: Seen, truth: Truth, store: FeatureStore) -> list[Example]:
        """An example for each true box, whose search leaves out the other and ignored boxes."""

    @abstractmethod
    def find(self, seen: Seen, k: int) -> Found:
        """Up to k boxes that do not overlap much."""
