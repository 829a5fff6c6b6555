"""`compat.CRF` beside pytorch-crf itself."""

import inspect
from math import nan

import pytest
import torch
import torchcrf
from hypothesis import given
from hypothesis import strategies as st

import structlearn as sl
from structlearn.compat import CRF

pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8")
REDUCTIONS = ["none", "sum", "mean", "token_mean"]


@given(
    st.tuples(st.integers(1, 5), st.integers(1, 12), st.integers(1, 20)),
    st.booleans(),
    st.sampled_from([None, torch.bool, torch.uint8]),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(0, 2**16),
)
def test_values_gradients_and_decoding_equal_the_peers(shape, batch_first, mask_type, dtype, seed):
    torch.manual_seed(seed)
    rows, length, count = shape
    peer, ours = torchcrf.CRF(count, batch_first).to(dtype), CRF(count, batch_first).to(dtype)
    ours.load_state_dict({name: value.normal_() for name, value in peer.state_dict().items()})
    emissions, tags = torch.randn(shape, dtype=dtype), torch.randint(count, shape[:2])
    mask = torch.arange(length) <= torch.randint(length, (rows, 1))
    if not batch_first:
        emissions, tags, mask = (
            each.transpose(0, 1).contiguous() for each in (emissions, tags, mask)
        )
    mask = None if mask_type is None else mask.to(mask_type)
    emissions.requires_grad_()

    def results(crf, reduction):
        value = crf(emissions, tags, mask, reduction)
        leaves = [emissions, *crf.parameters()]
        return value, torch.autograd.grad(value.sum(), leaves, materialize_grads=True)

    tolerance = 2e-4 if dtype is torch.float32 else 1e-9
    for reduction in REDUCTIONS:
        actual, expected = results(ours, reduction), results(peer, reduction)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert ours.decode(emissions, mask) == peer.decode(emissions, mask)


def test_signatures_repr_and_seeded_checkpoints_are_the_peers():
    for name in ("__init__", "forward", "decode", "reset_parameters"):
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (CRF, torchcrf.CRF))
        assert [(p.name, p.default, p.kind) for p in ours.parameters.values()] == [
            (p.name, p.default, p.kind) for p in theirs.parameters.values()
        ]
    ours, peer = (torch.manual_seed(3) and kind(4) for kind in (CRF, torchcrf.CRF))
    assert (repr(ours), list(ours.state_dict())) == (repr(peer), list(peer.state_dict()))
    torch.testing.assert_close(ours.state_dict(), peer.state_dict(), rtol=0, atol=0)


EMISSIONS, TAGS = torch.zeros(3, 2, 4), torch.zeros(3, 2, dtype=torch.int64)
LATE = torch.tensor([[1, 0], [1, 1], [0, 1]]).bool()
MISTAKES = {
    "no tags": lambda kind: kind(0),
    "two axes": lambda kind: kind(4)(EMISSIONS[0], TAGS),
    "other tags": lambda kind: kind(5)(EMISSIONS, TAGS),
    "tags transposed": lambda kind: kind(4)(EMISSIONS, TAGS.T),
    "mask transposed": lambda kind: kind(4)(EMISSIONS, TAGS, LATE.T),
    "late start": lambda kind: kind(4)(EMISSIONS, TAGS, LATE, "bad as well"),
    "late start, batch first": lambda kind: kind(4, True)(EMISSIONS, TAGS, LATE),
    "reduction": lambda kind: kind(4)(EMISSIONS, TAGS, reduction="max"),
    "decode two axes": lambda kind: kind(4).decode(EMISSIONS[0]),
    "decode mask": lambda kind: kind(4).decode(EMISSIONS, LATE.T),
    "decode late start": lambda kind: kind(4).decode(EMISSIONS, LATE),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_errors_are_the_peers(mistake):
    with pytest.raises(ValueError, match=r"\w") as theirs:
        mistake(torchcrf.CRF)
    with pytest.raises(sl.errors.InputError) as ours:
        mistake(CRF)
    assert str(ours.value) == str(theirs.value)


def test_a_masked_first_position_is_sent_to_the_layer_that_takes_it():
    with pytest.raises(ValueError, match=r"(?s)first timestep.*ChainLayer"):
        CRF(4).decode(EMISSIONS, LATE)
    path = sl.nn.ChainLayer(4)(EMISSIONS.transpose(0, 1), LATE.T).argmax()
    assert torch.equal(path != -100, LATE.T.bool())


LAYERS = [sl.nn.ChainLayer(4), sl.nn.BoxLayer(4), sl.nn.GridLayer(4), sl.nn.SegmentLayer(4, 2)]


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize("layer", [CRF(4), *LAYERS, sl.models.LinearChain(2, 4)])
def test_torchscript_is_refused_with_the_way_out(layer):
    message = f"{type(layer).__name__} does not support TorchScript.*torch.export"
    for module in (layer, torch.nn.Sequential(torch.nn.Linear(2, 4), layer)):
        with pytest.raises(sl.errors.NotSupportedError, match=message):
            torch.jit.script(module)


def test_a_hole_in_the_mask_is_left_out_and_never_read():
    ours, peer = CRF(4), torchcrf.CRF(4)
    peer.load_state_dict(ours.state_dict())
    emissions, tags, kept = torch.randn(4, 1, 4), torch.tensor([[1], [-100], [3], [2]]), [0, 2, 3]
    emissions[1] = nan
    mask = (tags != -100).long()
    torch.testing.assert_close(ours(emissions, tags, mask), peer(emissions[kept], tags[kept]))
    assert ours.decode(emissions, mask) == peer.decode(emissions[kept])


@pytest.mark.parametrize("tag", [-1, 4, -100])
def test_a_tag_out_of_range_is_an_error(tag):
    with pytest.raises(ValueError, match=f"is {tag}"):
        CRF(4)(EMISSIONS, TAGS + tag)


def test_an_error_says_which_way_round_its_index_is():
    tags = TAGS.clone()
    tags[2, 1] = 7
    with pytest.raises(ValueError, match=r"y = tags\.T,.* y\[1, 2\] is 7"):
        CRF(4)(EMISSIONS, tags)
