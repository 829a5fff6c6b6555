"""The two models' searches and features, against plain ways to compute the same."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import conv2d, interpolate

import structlearn as sl
from structlearn.tasks.imaging.backbone import Backbone
from structlearn.tasks.imaging.features import MIRRORED, as_pixels, cell_features, pixel_channels
from structlearn.tasks.imaging.pyramid import Pyramid, Shape, image_format
from structlearn.tasks.imaging.store import FeatureStore
from structlearn.tasks.localizing.cells import CellModel
from structlearn.tasks.localizing.model import Truth
from structlearn.tasks.localizing.windows import WindowModel
from tests.localizer.scenes import scene, scenes, small_backbone

IMAGE = Image.fromarray(scene([[10, 20, 40, 50]]))
TWO_BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.6, 0.4, 0.9, 0.9]])


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def features(image):
    return cell_features(pixel_channels(as_pixels(image)[None]), 7, 9)[0]


def seen(model, image=IMAGE):
    return next(model.look([image], model.device))


def examples(model, boxes, store, ignored=TWO_BOXES[:0]):
    return model.examples(seen(model), Truth(boxes, ignored), store)


def test_mirroring_the_image_permutes_the_features():
    torch.testing.assert_close(features(ImageOps.mirror(IMAGE)), features(IMAGE)[MIRRORED].flip(2))


@pytest.mark.parametrize("columns", [5, 16, 17, 50])
def test_cells_average_their_pixels_as_antialiased_scaling_does(columns):
    channels = torch.rand(2, 24, 40, 211)
    contrasts = cell_features(channels, 7, columns)[:, 29:35, 1:-1, 1:-1]
    scaled = interpolate(channels[:, 18:], (7, columns), mode="bilinear", antialias=True)
    torch.testing.assert_close(contrasts, 0.3 * scaled)


def test_an_image_is_scaled_to_320_pixels_within_the_limits_on_a_cell():
    shapes = tuple(Shape(6 / cells, 1.0) for cells in (10, 40, 100))
    _, scaled = Pyramid(shapes, cell_pixels=(4, 11)).shrink(Image.new("RGB", (50, 50)))
    assert [each.shape[1:] for each in scaled] == [(110, 110), (320, 320), (400, 400)]


@pytest.mark.parametrize("direction", [0, 3, 9, 13])
def test_a_ramp_falls_in_its_own_direction(direction):
    y, x = np.indices((60, 60)) - 30
    ramp = 128 + 2.5 * (x * np.cos(direction * np.pi / 9) + y * np.sin(direction * np.pi / 9))
    cell = features(Image.fromarray(ramp.astype(np.uint8)).convert("RGB"))[:, 4, 5]
    assert (cell[:18].argmax(), cell[18:27].argmax()) == (direction, direction % 9)


@pytest.mark.parametrize("mirror", [True, False])
def test_the_search_over_windows_agrees_with_scoring_each(mirror):
    model = randomised(WindowModel([0.4, 0.7], [0.8, 1.5], mirror))
    with FeatureStore() as store:
        ((x, y, _),) = examples(model, TWO_BOXES[:1], store)
        boxes = model.boxes(x.format)
        every = torch.arange(len(boxes))
        scores, costs = model([x] * len(boxes)).score(every), 1 - sl.box_iou(boxes, boxes[y])
        torch.testing.assert_close(model([x])._candidates(0).scores[0], scores.detach())
        torch.testing.assert_close(model([x] * len(boxes)).cost(y.expand(len(boxes)), every), costs)
        assert y == sl.box_iou(boxes, TWO_BOXES[0]).argmax()
        assert model([x]).argmax() == scores.argmax()
        assert model([x]).loss_augmented_argmax(y[None]) == (scores + costs).argmax()


def test_a_symmetric_template_finds_the_mirrored_box_in_the_mirrored_image():
    model = randomised(WindowModel([0.4, 0.7], [1.0], mirror=True)).requires_grad_(False)
    x1, y1, x2, y2 = model.find(seen(model), 1).boxes[0].tolist()
    mirrored = model.find(seen(model, ImageOps.mirror(IMAGE)), 1).boxes[0]
    assert mirrored.tolist() == pytest.approx([1 - x2, y1, 1 - x1, y2], abs=1e-3)


def test_windows_on_another_true_box_are_no_rivals():
    model = WindowModel([0.3, 0.4], [1.0], mirror=True)
    with FeatureStore() as store:
        first, second = examples(model, TWO_BOXES, store)
        allowed = model([first.x])._candidates(0).scores[0].isfinite()
    on_other = sl.box_iou(model.boxes(first.x.format), TWO_BOXES[1])
    assert torch.equal(allowed, on_other <= 0.3)
    assert not allowed[second.y]


def either_model(kind):
    if kind == "windows":
        return randomised(WindowModel([0.3, 0.4], [1.0], mirror=True))
    return randomised(CellModel(Backbone(small_backbone(), 32), 8, (1.0, 1.0)))


def test_an_ignored_box_is_no_example_and_no_rival(kind):
    model = either_model(kind)
    with FeatureStore() as store:
        (only,) = examples(model, TWO_BOXES[:1], store, ignored=TWO_BOXES[1:])
        first, _ = examples(model, TWO_BOXES, store)
        structures = [model([example.x]) for example in (only, first)]
        scores = [s.cells if kind == "cells" else s._candidates(0).scores for s in structures]
    assert scores[0].isinf().any()
    assert torch.equal(*scores)


def test_a_batch_gives_the_features_of_its_images_alone(kind, monkeypatch):
    model = either_model(kind)
    images = [Image.fromarray(image) for image in scenes(7)[0]]
    alone, batches, extract = [seen(model, image) for image in images], [], model._extract
    monkeypatch.setattr(model, "_batch_size", lambda device: 5)
    monkeypatch.setattr(model, "_extract", lambda *a: batches.append(len(a[0])) or extract(*a))
    for one, batched in zip(alone, model.look(images, model.device), strict=True):
        assert one.size == batched.size
        torch.testing.assert_close(one.features, batched.features, atol=1e-3, rtol=1e-3)
    assert batches == [5, 2]


def test_every_tensor_is_made_on_the_device_of_the_model():
    meta = torch.device("meta")
    windows = WindowModel([0.4], [1.0], mirror=True).place(meta)
    assert windows.scores(seen(windows).features, image_format(*IMAGE.size)).is_meta
    cells = CellModel(Backbone(small_backbone(), 32), 8, (1.0, 1.0)).place(meta)
    assert (
        cells._cells(cells.backbone(cells._shrink(IMAGE)[None].to(meta))) + cells._size_limits()
    ).is_meta


def test_cells_are_a_convolution_and_leave_out_other_true_boxes():
    model = randomised(CellModel(Backbone(small_backbone(), 32), 8, (1.0, 1.0)))
    with FeatureStore() as store:
        first, second = examples(model, TWO_BOXES, store)
        cells, maps = model([first.x]).cells[0], first.x.stored.load(model.device).float()
    scores = conv2d(maps[None], model.weight.flip(1, 2)[None], model.bias[None], padding=1)
    expected = interpolate(scores, 32, mode="bilinear")[0, 0] / 128
    x1, y1, x2, y2 = second.y
    expected[y1:y2, x1:x2] = -torch.inf
    torch.testing.assert_close(cells, expected, atol=1e-8, rtol=1e-4)
