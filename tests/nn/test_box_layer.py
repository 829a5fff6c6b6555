from math import log2, nan

import pytest
import torch

import structlearn as sl
from structlearn.nn import BoxLayer


def test_a_box_scores_its_pooled_features_and_area():
    layer, features = (
        BoxLayer(3, costs=2.0, backend="torch", validate=False),
        torch.randn(1, 3, 4, 6),
    )
    boxes = layer(features)
    expected = (
        features[0, :, 1:3, 2:5].sum((1, 2)) @ layer.conv.weight.flatten() + 6 * layer.conv.bias
    )
    torch.testing.assert_close(boxes.score(torch.tensor([[2, 1, 5, 3]])), expected)
    assert (boxes.costs, boxes.backend, boxes.validate, boxes.size_scores) == (
        2,
        "torch",
        False,
        None,
    )


def test_the_size_prior_is_interpolated_in_the_logarithm_of_each_side():
    layer = BoxLayer(1, size_prior=True)
    with torch.no_grad():
        layer.size_table += 10 * torch.arange(9)[:, None] + torch.arange(9)
    sizes = layer(torch.zeros(1, 1, 7, 300)).size_scores
    expected = [[10 * log2(h) + min(log2(w), 8) for w in range(1, 301)] for h in range(1, 8)]
    torch.testing.assert_close(sizes, torch.tensor(expected))


def test_a_padded_map_scores_as_it_would_alone():
    layer = BoxLayer(2, kernel_size=3, size_prior=True)
    torch.nn.init.normal_(layer.size_table)
    alone, padded = torch.randn(1, 2, 3, 4), torch.full((1, 2, 6, 5), nan)
    padded[:, :, :3, :4] = alone

    def results(boxes):
        loss = sl.crf_loss(boxes, torch.tensor([[1, 0, 4, 2]]))
        return boxes.argmax(), loss, torch.autograd.grad(loss, list(layer.parameters()))

    torch.testing.assert_close(
        results(layer(padded, torch.tensor([[3, 4]]))), results(layer(alone))
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: BoxLayer(0), "channels"),
        (lambda: BoxLayer(1, kernel_size=2), "odd"),
        (lambda: BoxLayer(1, costs=-1), "costs"),
        (
            lambda: BoxLayer(3)(torch.zeros(1, 8, 8, 3)),
            r"\(B, 3, H, W\) with H, W ≥ 1, got \(1, 8, 8, 3\)",
        ),
        (lambda: BoxLayer(1)(torch.zeros(2, 1, 3, 3), torch.tensor([3, 3])), "shapes has shape"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_map_without_cells_is_an_error():
    with pytest.raises(ValueError, match=r"H, W ≥ 1, got \(1, 3, 0, 4\)"):
        sl.nn.BoxLayer(3)(torch.zeros(1, 3, 0, 4))
