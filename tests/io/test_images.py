import io
import random
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from structlearn.errors import FileFormatError, InputError, InputTypeError
from structlearn.io.images import image_size, read_image

GREY = np.add.outer(np.arange(24) * 4, np.arange(32) * 5).astype(np.uint8)
RGB = np.stack([GREY] * 3, 2)


def distance(image, expected=RGB):
    assert image.mode == "RGB"
    return np.abs(np.asarray(image).astype(int) - np.asarray(expected)).max()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[(mode, "PNG") for mode in ("L", "LA", "RGB", "RGBA")],
        *[(mode, "JPEG") for mode in ("L", "RGB", "CMYK")],
        *[("RGB", format) for format in ("BMP", "TIFF", "PPM", "GIF")],
    ],
)
def test_modes_and_formats_go_by_content(tmp_path, mode, format):
    path = tmp_path / "a #1.JPG"
    options = {"quality": 98} if format == "JPEG" else {}
    Image.fromarray(GREY).convert(mode).save(path, format, **options)
    assert distance(read_image(path)) <= (3 if format == "JPEG" else 0)
    assert image_size(path) == (24, 32)


@pytest.mark.parametrize(
    ("pixels", "format"),
    [
        (GREY.astype("<u2") * 257, "PNG"),
        (GREY.astype(">u2") * 257, "TIFF"),
        (GREY.astype("<u2") * 16, "PNG"),
        (GREY.astype("f") / 255, "TIFF"),
    ],
)
def test_deep_images_are_scaled_and_not_clipped(tmp_path, pixels, format):
    Image.fromarray(pixels.astype(pixels.dtype.newbyteorder("="))).save(tmp_path / "a", format)
    assert distance(read_image(tmp_path / "a")) <= 1


def test_transparent_palette_entries_are_white(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([9, 9, 9, 200, 0, 0])
    image.save(tmp_path / "a.png", transparency=0)
    assert np.asarray(read_image(tmp_path / "a.png")).tolist() == [[[255] * 3, [200, 0, 0]]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, format, orientation):
    exif, stored = Image.Exif(), Image.fromarray(RGB)
    exif[0x0112] = orientation
    stored.save(tmp_path / "a", format, exif=exif)
    stored.info["exif"] = exif.tobytes()
    expected, image = ImageOps.exif_transpose(stored), read_image(tmp_path / "a")
    assert distance(image, expected) < 12
    assert image_size(tmp_path / "a") == expected.size[::-1]
    with Image.open(tmp_path / "a") as opened:
        assert distance(read_image(opened), image) == distance(read_image(image), image) == 0


@pytest.mark.parametrize("orientation", [0, 9, 65535, None])
def test_invalid_exif_is_ignored(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation or 0
    content = b"Exif\0\0II*\0\xff\xff" if orientation is None else exif.tobytes()
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=content)
    assert distance(read_image(tmp_path / "a.jpg")) < 12


@pytest.mark.parametrize(
    "image",
    [
        GREY,
        GREY[..., None],
        RGB / 255,
        RGB.astype("f"),
        RGB.astype(int),
        RGB[:, ::-1].copy()[:, ::-1],
        torch.tensor(RGB),
        torch.tensor(RGB).permute(2, 0, 1).div(255).requires_grad_(),
    ],
)
def test_arrays_and_tensors(image):
    assert distance(read_image(image)) == 0


def test_what_is_no_image():
    for image in np.zeros((4, 4, 5)), np.zeros((0, 4)), np.zeros(4), np.full((4, 4), np.nan):
        with pytest.raises(InputError, match="an image must"):
            read_image(image)
    with pytest.raises(InputTypeError, match="got NoneType"):
        read_image(None)


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(FileFormatError, match="limit of 150,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_postscript_is_not_run(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(FileFormatError, match="not an image"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF", "WEBP"])
def test_damaged_bytes_give_our_own_error(tmp_path, format):
    buffer, generator, path = io.BytesIO(), random.Random(0), tmp_path / "a"
    Image.fromarray(RGB).save(buffer, format)
    content = buffer.getvalue()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(FileFormatError):
        read_image(path)
    for _ in range(60):
        place = generator.randrange(len(content))
        path.write_bytes(content[:place] + generator.randbytes(1) + content[place + 1 :])
        try:
            outcome = read_image(path).mode
        except FileFormatError as error:
            outcome = error.path
        assert outcome in ("RGB", str(path))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1, 1, "f"),
        (-2.1, 2.6, "f"),  # normalised for ImageNet
        (0, 1.2, "f"),
        (-1000, 2000, "i2"),  # Hounsfield units
        (-1000, 5000, "i2"),
        (4150, 4450, "u2"),
        (7000, 8000, "u2"),  # a thermal camera
    ],
)
def test_values_in_no_usual_range_keep_their_contrast(low, high, dtype):
    ramp = np.arange(256).reshape(16, 16)
    image = read_image((low + ramp / 255 * (high - low)).astype(dtype))
    assert distance(image, ramp[..., None]) <= 1


def test_values_just_beyond_12_bits_are_not_clipped():
    assert np.asarray(read_image(np.array([[0, 4112, 4369]], "u2")))[0, :, 0].tolist() == [
        0,
        16,
        17,
    ]


@pytest.mark.parametrize("mode", ["La", "RGBa"])
def test_premultiplied_transparency_becomes_white(mode):
    assert read_image(Image.new(mode, (2, 2))).getpixel((0, 0)) == (255, 255, 255)
