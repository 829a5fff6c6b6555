"""The two models' searches and features, against plain ways to compute the same."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import conv2d, interpolate

import structlearn as sl
from structlearn.tasks.localizing.backbone import Backbone
from structlearn.tasks.localizing.cells import CellModel
from structlearn.tasks.localizing.features import MIRRORED, as_pixels, cell_features, pixel_channels
from structlearn.tasks.localizing.store import FeatureStore
from structlearn.tasks.localizing.windows import WindowModel, _format, _score_all
from tests.localizer.scenes import scene, small_backbone

IMAGE = Image.fromarray(scene([[10, 20, 40, 50]]))
TWO_BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.5], [0.6, 0.4, 0.9, 0.9]])


def randomised(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def features(image):
    return cell_features(pixel_channels(as_pixels(image)), 7, 9)


def test_mirroring_the_image_permutes_the_features():
    torch.testing.assert_close(features(ImageOps.mirror(IMAGE)), features(IMAGE)[MIRRORED].flip(2))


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
        ((x, y, _),) = model.examples(IMAGE, TWO_BOXES[:1], store)
        boxes = model._layout(x.format).boxes
        every = torch.arange(len(boxes))
        scores, costs = model([x] * len(boxes)).score(every), 1 - sl.box_iou(boxes, boxes[y])
        torch.testing.assert_close(model([x])._candidates(0).scores[0], scores.detach())
        torch.testing.assert_close(model([x] * len(boxes)).cost(y.expand(len(boxes)), every), costs)
        assert y == sl.box_iou(boxes, TWO_BOXES[0]).argmax()
        assert model([x]).argmax() == scores.argmax()
        assert model([x]).loss_augmented_argmax(y[None]) == (scores + costs).argmax()


def test_a_symmetric_template_finds_the_mirrored_box_in_the_mirrored_image():
    model = randomised(WindowModel([0.4, 0.7], [1.0], mirror=True)).requires_grad_(False)
    x1, y1, x2, y2 = model.find(IMAGE, 1).boxes[0].tolist()
    mirrored = model.find(ImageOps.mirror(IMAGE), 1).boxes[0]
    assert mirrored.tolist() == pytest.approx([1 - x2, y1, 1 - x1, y2], abs=1e-3)


def test_windows_on_another_true_box_are_no_rivals():
    model = WindowModel([0.3, 0.4], [1.0], mirror=True)
    with FeatureStore() as store:
        first, second = model.examples(IMAGE, TWO_BOXES, store)
        allowed = model([first.x])._candidates(0).scores[0].isfinite()
    on_other = sl.box_iou(model._layout(first.x.format).boxes, TWO_BOXES[1])
    assert torch.equal(allowed, on_other <= 0.3)
    assert not allowed[second.y]


def test_every_tensor_is_made_on_the_device_of_the_model():
    meta = torch.device("meta")
    windows = WindowModel([0.4], [1.0], mirror=True).place(meta)
    maps, layout = windows._features(IMAGE), windows._layout(_format(IMAGE))
    assert _score_all(windows._template(), windows.prior, maps, layout).is_meta
    cells = CellModel(Backbone(small_backbone(), 32), 8, (1.0, 1.0)).place(meta)
    assert (
        cells._cells(cells.backbone(cells.pixels(IMAGE)[None].to(meta))) + cells._size_limits()
    ).is_meta


def test_cells_are_a_convolution_and_leave_out_other_true_boxes():
    model = randomised(CellModel(Backbone(small_backbone(), 32), 8, (1.0, 1.0)))
    with FeatureStore() as store:
        first, second = model.examples(IMAGE, TWO_BOXES, store)
        cells, maps = model([first.x]).cells[0], first.x.stored.load(model.device).float()
    scores = conv2d(maps[None], model.weight.flip(1, 2)[None], model.bias[None], padding=1)
    expected = interpolate(scores, 32, mode="bilinear")[0, 0] / 128
    x1, y1, x2, y2 = second.y
    expected[y1:y2, x1:x2] = -torch.inf
    torch.testing.assert_close(cells, expected, atol=1e-8, rtol=1e-4)
