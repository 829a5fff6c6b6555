import itertools
import re
from math import inf, log

import numpy as np
import pytest
import torch

import structlearn as sl
from structlearn.errors import InputError, InputTypeError
from structlearn.nn import ChainLayer

BIO = ["O", "B-X", "I-X"]
# Each scheme's entities of type {0}, as a pattern over prefix and type.
GRAMMARS = {
    "BIO": ("BI", "B{0}(I{0})*"),
    "IOB1": ("BI", "I{0}([IB]{0})*"),
    "BIOES": ("BIES", "S{0}|B{0}(I{0})*E{0}"),
    "BILOU": ("BILU", "U{0}|B{0}(I{0})*L{0}"),
}


def possible_paths(layer, length):
    paths = torch.tensor(list(itertools.product(range(layer.num_labels), repeat=length)))
    emissions = layer.start.new_zeros(1, length, layer.num_labels)
    return [tuple(p) for p in paths[layer(emissions).score(paths[:, None])[:, 0] > -inf].tolist()]


@pytest.mark.parametrize("scheme", GRAMMARS)
def test_the_paths_are_those_of_the_schemes_grammar(scheme):
    prefixes, entity = GRAMMARS[scheme]
    labels = ["O", *(f"{prefix}-{kind}" for kind in "xy" for prefix in prefixes)]
    grammar = re.compile(f"(O|{entity.format('x')}|{entity.format('y')})*")

    def well_formed(length):
        paths = itertools.product(range(len(labels)), repeat=length)
        return [
            p for p in paths if grammar.fullmatch("".join(labels[i] for i in p).replace("-", ""))
        ]

    assert possible_paths(ChainLayer.from_labels(labels, scheme), 3) == well_formed(3)
    pieces = ChainLayer.from_labels(labels, scheme, boundary_rules=False)
    assert possible_paths(pieces, 2) == sorted({path[1:3] for path in well_formed(4)})


def test_bio_has_13_paths_of_length_3_and_weight_decay_leaves_them():
    layer = ChainLayer.from_labels(BIO, scheme="BIO")
    paths = possible_paths(layer, 3)
    assert len(paths) == 13
    assert not any(path[0] == 2 or (0, 2) in itertools.pairwise(path) for path in paths)
    assert layer(torch.zeros(1, 3, 3)).log_partition().item() == pytest.approx(log(13))
    for kind in (torch.optim.AdamW, torch.optim.SGD):
        optimizer = kind(layer.parameters(), lr=0.1, weight_decay=0.5)
        for loss in [sl.crf_loss, sl.hinge_loss] * 5:
            optimizer.zero_grad()
            loss(layer(torch.zeros(1, 3, 3)), torch.tensor([[1, 2, 0]])).backward()
            optimizer.step()
    assert all(p.isfinite().all() and p.any() for p in layer.parameters())
    assert possible_paths(layer, 3) == paths


@pytest.mark.parametrize("loss", [sl.crf_loss, sl.hinge_loss, sl.perceptron_loss])
@pytest.mark.parametrize("mask", [None, torch.ones(2, 2, dtype=torch.int64)])
def test_a_forbidden_truth_is_an_error_naming_row_and_position(loss, mask):
    chain = ChainLayer.from_labels(BIO)(torch.zeros(2, 2, 3), mask)
    with pytest.raises(InputError, match=r"row 1 .* position 1"):
        loss(chain, torch.tensor([[1, 2], [0, 2]]))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, torch.ByteTensor])
def test_listed_moves(form):
    moves = form([(0, 0), (0, 1), (1, 2), (2, 2)])
    layer = ChainLayer.from_moves(3, moves, start=form([0]), end=form([2]))
    assert possible_paths(layer, 4) == [(0, 0, 1, 2), (0, 1, 2, 2)]


def built_on_meta(build):
    with torch.device("meta"):
        layer = build()
    return layer.to_empty(device="cpu")


@pytest.mark.parametrize(
    "make",
    [
        built_on_meta,
        lambda build: build().half(),
        lambda build: build().bfloat16().double(),
        lambda build: build().type(torch.float16),
    ],
    ids=["meta", "half", "there and back", "type"],
)
def test_constraints_and_costs_survive(make):
    layer = make(lambda: ChainLayer.from_labels(BIO, costs=[1.001, 2.0, 3.0]))
    assert len(possible_paths(layer, 3)) == 13
    cost = layer(torch.zeros(1, 1, 3)).cost(torch.tensor([[0]]), torch.tensor([[1]]))
    assert cost.item() == pytest.approx(1.001)
    assert list(layer.state_dict()) == ["transitions", "start", "end"]


def test_listed_costs_keep_their_digits_in_float64():
    chain = ChainLayer(2, costs=[0.1, 0.1]).double()(torch.zeros(1, 1, 2))
    assert sl.hinge_loss(chain, torch.tensor([[0]])).item() == 0.1


def test_costs_are_copied_to_another_device_once_per_change():
    layer, emissions = ChainLayer(2, costs=[1, 2], device="meta"), torch.zeros(1, 1, 2).to("meta")
    with torch.inference_mode():
        first = layer(emissions).costs
    assert layer(emissions).costs is first
    assert not first.is_inference()
    layer.costs[0] = 3
    assert layer(emissions).costs is not first


def test_settings_and_parameters_reach_the_chain():
    options = {"costs": "normalized", "backend": "torch", "validate": False}
    layer = ChainLayer(2, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        assert not parameter.any()
        torch.nn.init.normal_(parameter)
    given = {"mask": torch.ones(1, 3).bool(), "allowed": torch.ones(1, 3, 2).bool()}
    emissions = torch.randn(1, 3, 2)
    expected = sl.Chain(emissions, **dict(layer.named_parameters()), **given, **options)
    for name, value in vars(layer(emissions, **given)).items():
        wanted = getattr(expected, name)
        assert torch.equal(value, wanted) if torch.is_tensor(value) else value == wanted


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ChainLayer(0), "num_labels"),
        (lambda: ChainLayer(BIO), "num_labels must be an integer"),
        (lambda: ChainLayer(2, backend="gpu"), "backend"),
        (lambda: ChainLayer(2, costs=None), "costs"),
        (lambda: ChainLayer(2, costs="squared"), "costs"),
        (lambda: ChainLayer(2, costs=[1, 2, 3]), r"costs has shape \(3,\)"),
        (lambda: ChainLayer(2, costs=torch.ones(2, device="meta")), "pass it as a list"),
        (lambda: ChainLayer.from_labels(["O", "NOUN"]), "NOUN"),
        (lambda: ChainLayer.from_labels(set(BIO)), "in order"),
        (lambda: ChainLayer.from_labels({"B-X": 1, "I-X": 2, "O": 0}), "in order"),
        (lambda: ChainLayer.from_labels({"B-X": 1, "I-X": 2, "O": 0}.keys()), "in order"),
        (lambda: ChainLayer.from_moves(2, torch.eye(2).bool()), "pairs as integers"),
        (lambda: ChainLayer.from_moves(2, [(0.0, 1.0)]), "pairs as integers"),
        (lambda: ChainLayer.from_moves(2, [0, 1]), "pairs as integers"),
        (lambda: ChainLayer.from_moves(2, [], start=[True, False]), "start must list labels"),
        (lambda: ChainLayer.from_moves(2, [], end=1), "end must list labels"),
        (lambda: ChainLayer.from_labels(BIO, "IO"), "scheme"),
        (lambda: ChainLayer.from_moves(2, [(0, 2)]), "moves"),
        (lambda: ChainLayer(2)(torch.zeros(1, 4, 3)), r"\(B, T, 2\), got \(1, 4, 3\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        mistake()


def test_the_first_piece_mask():
    mask = sl.nn.first_piece_mask
    pair = [None, 0, 0, 1, None, 0, 2, 2, None]
    assert mask(pair).tolist() == [bool(int(digit)) for digit in "010101100"]
    expected = torch.tensor([[0, 1, 0, 1], [1, 1, 0, 0]]).bool()
    padded = torch.tensor([[-1, 0, 0, 1], [5, 6, -100, -100]])
    for ids in ([[None, 0, 0, 1], [5, 6]], padded, padded.numpy(), list(padded)):
        assert torch.equal(mask(ids), expected)
    assert (mask([]).shape, mask([[], []]).shape) == ((0,), (2, 0))
    for wrong in (["a", "b"], [0.5], None, [[0], 1]):
        with pytest.raises(InputTypeError, match="word_ids"):
            mask(wrong)
