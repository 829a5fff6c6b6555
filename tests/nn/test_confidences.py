import itertools
from collections import Counter
from math import inf, nan

import pytest
import torch
from seqeval.metrics.sequence_labeling import get_entities

import structlearn as sl
from structlearn.nn import span_confidences, token_confidences


def test_token_confidences_are_the_marginals_of_the_best_path():
    chain = sl.Chain(torch.zeros(1, 2, 2), torch.tensor([[0.4, 0], [0.3, 0.3]]).log())
    torch.testing.assert_close(token_confidences(chain), torch.tensor([[0.4, 0.7]]))
    other = token_confidences(chain, torch.tensor([[1, 1]]))
    torch.testing.assert_close(other, torch.tensor([[0.6, 0.3]]))


def test_masked_positions_and_rows_without_a_path_have_no_confidence():
    emissions = torch.zeros(3, 2, 2)
    emissions[0, 0], emissions[1] = nan, -inf
    chain = sl.Chain(emissions, torch.zeros(2, 2), mask=torch.tensor([[0, 1], [1, 1], [0, 0]]))
    assert token_confidences(chain).tolist() == [[0, 0.5], [0, 0], [0, 0]]
    assert span_confidences(chain, ["B-X", "O"]) == [[("X", 0, 1, 0.5)], [], []]


@pytest.mark.parametrize(
    ("scheme", "labels"),
    [
        ("BIO", ["O", "B-X", "I-X", "B-Y", "I-Y"]),
        ("IOB1", ["O", "B-X", "I-X", "I-Y"]),
        ("BIOES", ["B-X", "I-X", "E-X", "S-X", "O"]),
    ],
)
@pytest.mark.parametrize("form", ["constrained", "free", "by position"])
def test_span_confidences_add_up_the_paths_that_hold_the_entity(scheme, labels, form):
    count, mask = len(labels), torch.tensor([[1, 1, 0, 1, 1], [0, 1, 1, 1, 1]]).bool()
    layer = sl.nn.ChainLayer.from_labels(labels, scheme).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    emissions = torch.randn(2, 5, count).double()
    shape = (count, count) if form == "free" else (2, 4, count, count)
    free = sl.Chain(emissions, torch.randn(shape), start=layer.start, end=layer.end, mask=mask)
    chain = layer(emissions, mask) if form == "constrained" else free

    def entities(path):
        return [(kind, a, b + 1) for kind, a, b in get_entities([labels[i] for i in path])]

    paths = list(itertools.product(range(count), repeat=4))
    padded = torch.full((len(paths), 2, 5), -100)
    padded[:, mask] = torch.tensor(paths).repeat(1, 2)
    expected = [Counter(), Counter()]
    for path, chances in zip(paths, chain.score(padded).softmax(0).tolist(), strict=True):
        for row, entity in itertools.product(range(2), entities(path)):
            expected[row][entity] += chances[row]
    for y in [chain.argmax(), *chain.sample(5), *padded[::61]]:
        for row, spans in enumerate(span_confidences(chain, labels, y)):
            assert [span[:3] for span in spans] == entities(y[row, mask[row]].tolist())
            assert [s.confidence for s in spans] == pytest.approx(
                [expected[row][s[:3]] for s in spans]
            )


def test_a_position_with_a_large_mask_keeps_its_digits():
    emissions, transitions = torch.randn(1, 4, 3), torch.randn(3, 3)
    y, found = torch.tensor([[1, 2, 0, 1]]), []
    for mask in (0, torch.finfo().min):
        emissions[0, 1] = mask
        (spans,) = span_confidences(sl.Chain(emissions, transitions), ["O", "B-X", "I-X"], y)
        found.append([span.confidence for span in spans])
    assert found[1] == pytest.approx(found[0], abs=1e-6)


def test_mistakes_are_named():
    chain = sl.Chain(torch.zeros(1, 2, 2), torch.zeros(2, 2))
    for call in (token_confidences, lambda chain, y: span_confidences(chain, ["O", "B-X"], y)):
        with pytest.raises(ValueError, match="is 2, but labels run"):
            call(chain, torch.tensor([[0, 2]]))
        with pytest.raises(TypeError, match="must be a Chain"):
            call(chain.emissions, None)
    with pytest.raises(ValueError, match="3 names for 2 labels"):
        span_confidences(chain, ["O", "B-X", "I-X"])
    with pytest.raises(TypeError, match="in order"):
        span_confidences(chain, {"B-X": 1, "O": 0})
    with pytest.raises(ValueError, match="NOUN"):
        span_confidences(chain, ["O", "NOUN"])
