"""Apple's MPS, played by CPU tensors that claim to be there and refuse float64."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import structlearn as sl
from tests.structures.test_parts import SummedPairs


class OnMps(torch.Tensor):
    """What is computed from such a tensor is one too."""

    is_mps, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            if function is torch.Tensor.cpu:
                return args[0].as_subclass(torch.Tensor)
            for tensor in pytree.tree_leaves(result):
                if isinstance(tensor, cls) and tensor.dtype is torch.float64:
                    raise TypeError("the MPS framework doesn't support float64")
        return result


class Mps(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and isinstance(args[-1], str) and args[-1] == "mps":
            return args[0].as_subclass(OnMps)
        return function(*args, **(kwargs or {}))


BOXES = torch.tensor([[0.0, 0, 2, 2], [1, 1, 3, 3], [0, 0, 3, 3]])
KINDS = {
    "chain": ((2, 4, 3), lambda s: sl.Chain(s, s[0, :3], costs=s.new_ones(3))),
    "layer": ((2, 4, 3), lambda s: sl.nn.ChainLayer(3, costs=[1.0, 2, 3])(s)),
    "candidates": ((2, 3), lambda s: sl.Candidates(s, costs=lambda y: 1 - s.new_ones(3).diag()[y])),
    "listed boxes": ((2, 3), lambda s: sl.Candidates.of_boxes(s, BOXES)),
    "boxes": ((2, 3, 3), lambda s: sl.Boxes(s, size_scores=s[0])),
    "trees": ((2, 4, 4), lambda s: sl.Dependencies(s, projective=True)),
    "spans": ((2, 3, 3, 2), lambda s: sl.TorchStruct("TreeCRF", s)),
    "a user's": ((2, 5), SummedPairs),
}


def results(s):
    y = s.argmax()
    found = [y, s.score(y), s.cost(y, s.loss_augmented_argmax(y)), s.log_prob(y), s.entropy()]
    found += [s.log_partition(), s.marginals(), sl.hinge_loss(s, y), sl.crf_loss(s, y)]
    if isinstance(s, sl.Boxes):
        found += [s.from_pixels(s.to_pixels(y, (30, 30)), (30, 30)), *s.topk(2)]
    elif not isinstance(s, sl.TorchStruct):
        found += [s.given(y).argmax(), sl.hinge_loss(s, y, partial=True)]
    if hasattr(s, "nearest"):
        found += s.nearest(BOXES[:2])
    return found


def test_the_stand_in_refuses_float64():
    with Mps(), pytest.raises(TypeError, match="float64"):
        torch.zeros(1).to("mps").double()


@pytest.mark.parametrize(("shape", "build"), KINDS.values(), ids=KINDS)
def test_results_and_gradients_come_back_on_the_device(shape, build):
    scores = torch.randn(shape, requires_grad=True)
    expected = results(build(scores))
    with Mps():
        found = results(build(scores.to("mps")))
    assert all(each.is_mps for each in found)
    found = [each.cpu() for each in found]
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(each[7] + each[8], scores) for each in (found, expected)])
