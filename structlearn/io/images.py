"""Reads pictures of any common format and colour mode as upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from structlearn.errors import FileFormatError, InputError, InputTypeError
from structlearn.io.text import PathLike

ImageLike: TypeAlias = Any
"""A path, a Pillow image, an array or a tensor; see `read_image`."""

MAX_IMAGE_PIXELS = 150_000_000
"""Width times height. A larger file is refused from its header."""

# Formats go by content. The list leaves out those that Pillow hands to another program (EPS).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm jp2 avif".split()  # noqa: SIM905
)


def read_image(image: ImageLike) -> Image.Image:
    """A picture as upright 8-bit RGB, with anything transparent laid over white.

    Args:
        image: a path; a Pillow image; an array (H, W) or (H, W, C) with 1, 3 or 4 channels; or a
            tensor, which may also be (C, H, W). Floats run from 0 to 1, or from 0 to 255.

    >>> image = sl.io.read_image(torch.zeros(60, 80))
    >>> image.mode, image.size
    ('RGB', (80, 60))
    """
    if isinstance(image, str | os.PathLike):
        with _opened(image) as opened:
            return _upright_rgb(opened)
    if isinstance(image, Image.Image):
        if 0 in image.size:
            raise InputError(f"an image must have pixels, got one of size {image.size}")
        return _upright_rgb(image)
    return _as_rgb(_from_array(image))


def image_size(image: ImageLike) -> tuple[int, int]:
    """The height and width of `read_image(image)`, from the header alone where that is enough."""
    if not isinstance(image, str | os.PathLike):
        return read_image(image).size[::-1]
    with _opened(image) as opened:
        if opened.format == "TIFF":  # Pillow turns these itself, as it loads them
            opened.load()
        with suppress(Exception):  # damaged EXIF data says nothing about the pixels
            if opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # a quarter turn
                return opened.size
        return opened.size[::-1]


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    Image.init()
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's own, about large pictures and damaged EXIF
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except Image.DecompressionBombError:
            problem = f"the image is larger than the limit of {MAX_IMAGE_PIXELS:,} pixels"
            raise FileFormatError(path, problem) from None
        except UnidentifiedImageError:
            problem = f"this is not an image in one of the formats {', '.join(_FORMATS)}"
            raise FileFormatError(path, problem) from None
        except Exception as error:  # the decoders' errors have no common type
            problem = f"the image is damaged or cut short ({error!s:.80})"
            raise FileFormatError(path, problem) from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = image.copy()
    with suppress(Exception):  # in place, it is turned even if the rest of its EXIF is damaged
        ImageOps.exif_transpose(image, in_place=True)
    rgb = _as_rgb(image)
    rgb.info = {}  # or a second reading might turn it again
    return rgb


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    if image.mode == "La":  # Pillow converts it to this mode alone
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(array: Any) -> Image.Image:
    if hasattr(array, "detach"):  # a tensor
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
        if array.ndim == 3 and array.shape[0] in (1, 3, 4):
            array = array.transpose(1, 2, 0)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "buif":
        kinds = "a path, a Pillow image, or an array or tensor of numbers"
        raise InputTypeError(f"an image must be {kinds}, got {type(array).__name__}")
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        shapes = "(H, W) or (H, W, C) with 1, 3 or 4 channels"
        raise InputError(f"an image must have shape {shapes}, got {array.shape}")
    if not np.isfinite(array).all():
        raise InputError("an image must be finite, but this one holds NaN or infinity")
    return Image.fromarray(_as_bytes(array[..., 0] if array.shape[2:] == (1,) else array))


def _as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale from the first usual range that suits the values, or else from their own range."""
    if values.dtype == np.uint8:
        return values
    ranges = (255, 4095, 65535) if values.dtype.kind in "iu" else (1, 255, 4095, 65535)
    slack = 0 if values.dtype.kind == "u" else 0.1  # resampling and added noise overshoot a little
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    top = next((top for top in ranges if -slack * high <= low and high <= (1 + slack) * top), None)
    if top and top != ranges[0] and 0 < high - low < top / 16:  # too few greys would be left
        top = None
    scaled = values / top if top else (values - low) / (high - low or 1)
    return np.asarray((scaled.clip(0, 1) * 255).round(), np.uint8)
