"""Chains too large to enumerate, against other libraries and finite differences."""

from math import inf

import pytest
import torch
import torch_struct
import torchcrf
from torch.autograd import gradcheck, gradgradcheck

import structlearn as sl


@pytest.mark.parametrize("labels", [1, 7, 8, 9, 16, 17, 33, 49, 70, 130])
def test_pytorch_crf_agrees(backend, labels):
    peer = torchcrf.CRF(labels, batch_first=True).double()
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter)
    emissions = torch.randn(4, 70, labels, dtype=torch.float64, requires_grad=True)
    mask = torch.arange(70) < torch.tensor([70, 1, 33, 66])[:, None]
    y = torch.randint(labels, (4, 70))
    boundary = {"start": peer.start_transitions, "end": peer.end_transitions}
    s = sl.Chain(emissions, peer.transitions, **boundary, mask=mask, backend=backend)

    ours, theirs = sl.crf_loss(s, y), -peer(emissions, y, mask, reduction="mean")
    leaves = [emissions, *peer.parameters()]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*[torch.autograd.grad(loss, leaves) for loss in (ours, theirs)])
    assert [path.tolist() for path in s.unbatch(s.argmax())] == peer.decode(emissions, mask)

    single = sl.Chain(emissions.float(), peer.transitions.float(), mask=mask, backend=backend)
    exact = sl.Chain(emissions, peer.transitions, mask=mask, backend="torch")
    for loss in (sl.crf_loss, sl.hinge_loss):
        torch.testing.assert_close(loss(single, y), loss(exact, y).float())


@pytest.mark.filterwarnings("ignore:.*arg_constraints")
@pytest.mark.parametrize("labels", [3, 19])
def test_torch_struct_agrees_on_transitions_by_position(backend, labels):
    transitions = torch.randn(3, 8, labels, labels, dtype=torch.float64)
    s = sl.Chain(torch.zeros(3, 9, labels), transitions, backend=backend)
    peer = torch_struct.LinearChainCRF(transitions.mT.contiguous())
    torch.testing.assert_close(s.log_partition(), peer.partition)
    torch.testing.assert_close(s.marginals()[:, 1:], peer.marginals.sum(3))
    torch.testing.assert_close(s.entropy(), peer.entropy)
    torch.testing.assert_close(s.score(s.argmax()), peer.max)
    torch.testing.assert_close(s.topk(4)[1], peer.kmax(4))


@pytest.mark.parametrize("scale", [1, 100, 1e4])
@pytest.mark.parametrize("labels", [5, 21])
def test_numba_agrees_with_the_reference_on_long_sparse_chains(scale, labels):
    emissions = torch.randn(40, 150, labels, dtype=torch.float64) * scale
    transitions = torch.randn(labels, labels, dtype=torch.float64) * scale
    transitions[torch.rand(labels, labels) < 0.5] = -inf
    options = {"mask": torch.rand(40, 150) < 0.9, "allowed": torch.rand(40, 150, labels) < 0.8}

    def answers(backend):
        s = sl.Chain(emissions, transitions.requires_grad_(), **options, backend=backend)
        total = s.log_partition()
        return (
            total,
            s.marginals(),
            s.score(s.argmax()),
            torch.autograd.grad(total.sum(), transitions),
        )

    torch.testing.assert_close(answers("numba"), answers("torch"), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("edges", [(), (2, 3)])
def test_first_and_second_derivatives(backend, edges):
    shapes = [(2, 4, 3), (*edges, 3, 3), (3,)]
    scores = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    mask = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]])
    allowed = torch.ones(2, 4, 3, dtype=torch.bool)
    allowed[:, 2, 2] = False
    y = torch.randint(2, (2, 4))

    def everything(emissions, transitions, boundary):
        options = {"start": boundary, "end": boundary, "mask": mask, "allowed": allowed}
        s = sl.Chain(emissions, transitions, **options, backend=backend)
        losses = [sl.crf_loss(s, y), sl.hinge_loss(s, y), sl.perceptron_loss(s, y)]
        return s.log_partition(), s.marginals(), s.entropy(), s.score(y), *losses

    assert gradcheck(everything, scores, fast_mode=True)
    assert gradgradcheck(everything, scores, fast_mode=True)
