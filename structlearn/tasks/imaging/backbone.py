"""Pretrained networks as feature maps: from Hugging Face, from a folder, or any module."""

import copy
import inspect
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from structlearn.errors import InputError, InputTypeError
from structlearn.tasks.imaging.features import as_pixels
from structlearn.tasks.pretrained import SAFELY, check_whole, loading

BackboneLike = str | os.PathLike[str] | nn.Module

IMAGE_SIZES = range(16, 2049)
"""The sides of the square to which an image may be resized."""

_BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 32 * 224**2}
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """From bytes (B, 3, S, S) to a map (B, C, H, W) whose cells have length 1.

    Args:
        source: a name on Hugging Face, a folder in its format, or a module, which is copied. A
            module gets images normalised as for ImageNet, and returns a map (B, C, H, W) or
            tokens (B, N, C) that end with a square of patches.
        image_size: S.

    Attributes:
        name: where the network can be loaded from again; None for a module.
        has_own_weights: whether its weights exist only here, so that a model file must hold them.
    """

    def __init__(self, source: BackboneLike, image_size: int) -> None:
        super().__init__()
        if not hasattr(image_size, "__index__") or image_size not in IMAGE_SIZES:
            raise InputError(
                f"image_size must be a whole number from 16 to 2048, got {image_size!r}"
            )
        self.image_size, self.has_own_weights = int(image_size), isinstance(source, nn.Module)
        self.name: str | None = None
        self._mean, self._std = _IMAGENET_MEAN, _IMAGENET_STD
        if isinstance(source, nn.Module):
            self.network = copy.deepcopy(source)
        elif isinstance(source, str | os.PathLike):
            self.name = os.path.abspath(source) if os.path.isdir(source) else os.fspath(source)
            self.network, settings = _load_pretrained(self.name)
            self._mean = settings.get("image_mean") or self._mean
            self._std = settings.get("image_std") or self._std
        else:
            kind = type(source).__name__
            raise InputTypeError(f"backbone must be a name, a folder or a module, got {kind}")
        self.network.to("cpu", torch.float32)
        # Networks that were trained at one size take another only when told to.
        options = inspect.signature(self.network.forward).parameters
        self._options = {name: True for name in ("interpolate_pos_encoding",) if name in options}
        self.eval()

    def train(self, mode: bool = True) -> "Backbone":
        """Stay in eval mode: a few images at a time would spoil any batch statistics."""
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (pixels.new_tensor(v, dtype=torch.float32) for v in (self._mean, self._std))
        images = (pixels.float() / 255 - mean.view(-1, 1, 1)) / std.view(-1, 1, 1)
        output = self.network(images, **self._options)
        return nn.functional.normalize(self._as_map(getattr(output, "last_hidden_state", output)))

    def batch_size(self, device: torch.device) -> int:
        """How many images to extract at once."""
        return max(_BATCH_PIXELS[device.type] // self.image_size**2, 1)

    def shrink(self, image: Image.Image) -> Tensor:
        """The bytes (3, S, S) that the network takes."""
        size = (self.image_size,) * 2
        return as_pixels(image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))

    def extract(self, pixels: Sequence[Tensor], device: torch.device) -> Tensor:
        """The maps (B, C, H, W) in half precision, computed on `device`."""
        features: Tensor = self.to(device)(torch.stack(list(pixels)).to(device))
        if not features.isfinite().all():
            raise InputError("the backbone gave features that are not finite")
        return features.half().contiguous()

    @torch.no_grad()
    def signature(self, device: torch.device) -> Tensor:
        """The mean cell (C,) of a fixed picture, which tells this backbone from any other."""
        places = torch.arange(self.image_size, device=device) * 256 // self.image_size
        channels = [
            places[:, None] ^ places,
            (places[:, None] + places) // 2,
            places[:, None] | places,
        ]
        picture = torch.stack(channels)[None].to(torch.uint8)
        try:
            first, second = self(picture), self(picture)
        except InputError:
            raise
        except Exception as error:  # another's code, whose errors have no common type
            shape = f"(B, 3, {self.image_size}, {self.image_size})"
            raise InputError(f"the backbone fails on images {shape}: {error!s:.300}") from error
        if not torch.allclose(first, second, atol=1e-3):
            raise InputError("the backbone's features are not finite, or change from call to call")
        return torch.mean(first, (0, 2, 3))

    def _as_map(self, output: Any) -> Tensor:
        if not isinstance(output, Tensor) or output.dim() not in (3, 4):
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"a backbone returns a map (B, C, H, W) or tokens (B, N, C), got {got}"
            )
        if output.dim() == 4:
            return output.float()
        side = math.isqrt(output.shape[1])  # class and register tokens come first
        patch = getattr(getattr(self.network, "config", None), "patch_size", None)
        side = min(side, self.image_size // patch) if isinstance(patch, int) else side
        return output[:, -side * side :].mT.reshape(len(output), -1, side, side).float()


def _load_pretrained(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """A network and its image settings."""
    with loading(name) as transformers:
        network, report = transformers.AutoModel.from_pretrained(name, **SAFELY)
    check_whole(name, report)
    return getattr(network, "vision_model", network), _image_settings(name)


def _image_settings(name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    try:
        return dict(json.loads(Path(cached_file(name, "preprocessor_config.json")).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
