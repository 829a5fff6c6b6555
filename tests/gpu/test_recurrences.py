"""The engine and the matrix-tree kernel beside the CPU, on sizes that span several tiles."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import structlearn as sl
from structlearn.kernels.recurrence import ops


class Wide(sl.Recurrence):
    """More items in a level than a tile has, and more ways for one of them."""

    @staticmethod
    def define(rules, parts):
        lower, top = rules.items(*parts.shape[:1]), rules.items()
        rules.add(lower[:, None], parts)
        rules.add(top, lower[1:], lower[:-1], parts[0, 0])
        return top


@pytest.mark.parametrize("shape", [(36, 5), (300, 2)], ids=["many ways", "few ways"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_kernel_agrees_with_the_reference(device, shape, dtype):
    scores = (3 * torch.randn(4, *shape, dtype=dtype)).round(decimals=1)  # some tie
    scores[0, 3], scores[1, 0, 0], scores[2, 5, 1] = -inf, -inf, nan
    flat, ends, name, sizes = Wide(scores)._arguments()
    uniforms = ops.draw_uniforms(flat, name, sizes, 2, None)

    def answers(device, backend):
        rows, draws = (flat.to(device), ends.to(device)), uniforms.to(device)
        found = ops.inside_outside.with_gradients(*rows, name, sizes, backend)
        found += ops.derive(*rows, None, name, sizes, 4, backend)
        return [each.cpu() for each in found + ops.derive(*rows, draws, name, sizes, 2, backend)]

    tolerance = 1e-5 if dtype is torch.float32 else 1e-11
    found, expected = answers(device, "triton"), answers("cpu", "torch")
    assert_close(found, expected, equal_nan=True, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("single_root", [True, False])
def test_the_matrix_tree_kernel_agrees_with_the_cpu(device, single_root):
    size = 70 if device.type == "cuda" else 19
    arcs, lengths = torch.randn(2, size, size, dtype=torch.float64), torch.tensor([size - 1, 5])
    arcs[0, 7, 1:], arcs[1, 3, 1:] = -inf, -1e18  # these words must go last
    arcs[0, 2, 3] = arcs[0, 3, 2] = 4000

    def answers(device, backend):
        options = {"lengths": lengths.to(device), "single_root": single_root, "backend": backend}
        total, (marginals,) = sl.Dependencies(arcs.to(device), **options)._marginals()
        return total.cpu(), marginals.cpu()

    assert_close(answers(device, "triton"), answers("cpu", "numba"), atol=1e-10, rtol=1e-12)


LARGE = {
    "segments": lambda r: sl.Segments(r(5, 300, 8, 17), r(17, 17), start=r(17)),
    "constituents": lambda r: sl.Constituents(r(5, 70, 70, 3)),
    "alignment": lambda r: sl.Alignment(r(5, 300, 200), gap=r(), gap_open=r(5)),
    "projective": lambda r: sl.Dependencies(r(5, 70, 70), projective=True),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", LARGE)
def test_large_problems_agree_with_the_cpu_repeat_exactly_and_never_wait(card, name):
    def answers(device, check_waits="default"):
        torch.manual_seed(0)
        s = LARGE[name](lambda *shape: torch.randn(shape).to(device))
        s.validate = False
        torch.cuda.set_sync_debug_mode(check_waits)
        try:
            y, ranked = s.argmax(), s.topk(20)[1]
            losses = [loss(s, y, "none") for loss in (sl.crf_loss, sl.hinge_loss)]
            found = [y, ranked, s.marginals(), s.entropy(), *losses, s.score(s.sample(3)) > -inf]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return [each.cpu() for each in found]

    found = answers(card)
    assert_close(found, answers("cpu"), atol=1e-4, rtol=1e-4)
    assert_close(answers(card, "error"), found, atol=0, rtol=0)
