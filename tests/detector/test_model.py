"""The detector's parts, against plain ways to compute the same."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import conv2d

import structlearn as sl
from structlearn.tasks.detecting.confidence import Confidence, Found
from structlearn.tasks.detecting.model import Scorer, SetModel, _bins
from structlearn.tasks.detecting.windows import MAX_CELLS, MAX_SHAPES, choose_limits, choose_shapes
from structlearn.tasks.imaging.backbone import Backbone
from structlearn.tasks.imaging.pyramid import Shape, image_format
from tests.detector.scenes import scenes
from tests.localizer.scenes import small_backbone

IMAGE = Image.fromarray(scenes(1)[0][0])
FORMAT = image_format(*IMAGE.size)


def random_model(backbone=None):
    shapes = [Shape(0.5, 1.0, 3), Shape(0.8, 0.7), Shape(0.8, 1.5, 4)]
    uses, limits = torch.tensor([[True, True, False], [False, True, True]]), torch.ones(2, 2, 2) / 3
    model = SetModel("ab", shapes, uses, limits, 10, True, backbone, 8 if backbone else 0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model


def features(model, image=IMAGE):
    return next(model.look([image], model.device)).features


def test_scoring_all_windows_agrees_with_scoring_some():
    model = random_model(Backbone(small_backbone(), 32))
    model.mean.normal_(std=0.1)
    scorer, own = Scorer(model), features(model)
    scores = scorer.every(own, FORMAT)
    assert torch.equal(scores.isfinite(), model.allowed(FORMAT))
    y = scores.isfinite().nonzero()[::7]
    alone = torch.stack([scorer.some(own, FORMAT, box[None]) for box in y])
    torch.testing.assert_close(alone, scores[y[:, 0], y[:, 1]])
    torch.testing.assert_close(scorer.some(own, FORMAT, y), alone.sum())


def test_matching_is_a_convolution():
    model = random_model()
    (cells,), templates = features(model), model.weight.detach()
    for level in model.pyramid.layout(FORMAT, model.device).levels:
        grid = cells[:, level.cells].float().view(-1, level.rows + 7, level.columns + 7)
        torch.testing.assert_close(
            level.match(templates, cells), conv2d(grid, templates).flatten(1)
        )


def test_bins_average_the_cells_under_them():
    weights = _bins(torch.tensor([0.1]), torch.tensor([0.7]), 10)[0]
    expected = torch.eye(6).repeat_interleave(2, 1)[:5, 1:11] / 2  # the first bin is half outside
    torch.testing.assert_close(weights, expected)


def test_the_mirrored_image_gives_the_mirrored_box():
    model = random_model()
    found, mirrored = (
        model.find(features(model, each), FORMAT) for each in (IMAGE, ImageOps.mirror(IMAGE))
    )
    x1, y1, x2, y2 = found.boxes[found.scores.argmax()].tolist()
    box = mirrored.boxes[mirrored.scores.argmax()]
    assert box.tolist() == pytest.approx([1 - x2, y1, 1 - x1, y2], abs=1e-3)


def test_every_tensor_is_made_on_the_device_of_the_model():
    model = random_model(Backbone(small_backbone(), 32)).place(torch.device("meta"))
    maps = torch.empty(8, 16, 16, device="meta")
    cells = model.pyramid.extract([model.pyramid.shrink(IMAGE)], model.device)[0]
    sets = model.sets(Scorer(model).every((cells, maps), FORMAT), model.boxes(FORMAT))
    assert sets.argmax().is_meta


def test_shapes_fit_each_class_within_the_budget():
    sizes, aspects = torch.tensor([0.02, 0.3, 0.6] * 9), torch.tensor([1.0, 0.3, 3.0] * 9)
    shapes, uses = choose_shapes(sizes, aspects, torch.arange(27) % 3)
    for size, aspect, own in zip(sizes.tolist(), aspects.tolist(), uses, strict=False):
        (shape,) = (shape for shape, used in zip(shapes, own, strict=True) if used)
        assert shape.size * shape.span / 6 == pytest.approx(size, rel=0.13)
        assert shape.aspect == pytest.approx(aspect, rel=0.13)
    wild = torch.rand(400) ** 4 + 1e-4, (2 * torch.randn(400)).exp()
    shapes, uses = choose_shapes(*wild, torch.arange(400) % 100)
    assert len(shapes) <= MAX_SHAPES
    assert sum(shape.cells for shape in shapes) <= MAX_CELLS
    assert uses.any(1).all()


def test_limits_allow_the_overlaps_that_true_boxes_have():
    boxes = torch.tensor([[0.0, 0, 30, 10], [10, 0, 40, 10], [2, 2, 6, 6]])
    iou, cover = choose_limits([boxes, boxes[:0]], [torch.tensor([0, 0, 1]), torch.arange(0)])
    torch.testing.assert_close(iou, torch.tensor([[0.5, 0.3], [0.3, 0.3]]))
    assert (cover[0, 1], cover[1, 0], cover[1, 1] < 1) == (1, 1, True)


def test_confidences_recover_the_true_chances():
    box = torch.tensor([[0.1, 0.1, 0.5, 0.5]])
    scores, labels = torch.randn(1500, 1), torch.randint(2, (1500, 1))
    chances = (2 * scores + labels - 1).sigmoid()
    found = [Found(box, *pair) for pair in zip(labels, scores, strict=True)]
    right = torch.rand(1500, 1) < chances
    truths = [sl.io.Objects(box[own], label[own]) for own, label in zip(right, labels, strict=True)]
    confidence = Confidence(2)
    confidence.fit(found, truths)
    fitted = torch.stack([*map(confidence, found)])
    assert (fitted - chances).abs().max() < 0.08

    def f1(least):
        return 2 * (right & (fitted >= least)).sum() / (right.sum() + (fitted >= least).sum())

    assert f1(confidence.threshold) > max(map(f1, np.linspace(0, 1, 51))) - 0.03
