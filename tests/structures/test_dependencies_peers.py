"""Dependency trees against networkx, torch-struct, a plain determinant and enumeration."""

from math import inf

import networkx
import pytest
import torch
import torch_struct
from torch.testing import assert_close

import structlearn as sl
from tests.conformance.test_dependencies import all_trees, is_tree

pytestmark = pytest.mark.filterwarnings("ignore:.*arg_constraints")
either = pytest.mark.parametrize("single_root", [True, False])


@either
@pytest.mark.parametrize("length", [2, 5, 17, 31, 60])
def test_the_best_tree_is_that_of_networkx(length, single_root):
    smooth, noise = torch.randn(2, length + 1, length + 1, dtype=torch.float64)
    many_cycles = smooth + smooth.T
    tied_and_sparse = smooth.round().masked_fill((noise > 0.5).triu(1), -inf)
    arcs = torch.stack([smooth, many_cycles, tied_and_sparse])
    expected = []
    for scores in arcs.tolist():
        graph = networkx.DiGraph()
        graph.add_weighted_edges_from(
            (head, word, score - 1000 * (single_root and head == 0))
            for word in range(1, length + 1)
            for head, score in enumerate(scores[word])
            if head != word and score > -inf
        )
        tree = networkx.maximum_spanning_arborescence(graph)
        expected.append(sum(scores[word][head] for head, word in tree.edges))
    for backend in ("numba", "torch"):
        s = sl.Dependencies(arcs, single_root=single_root, backend=backend)
        assert s.score(s.argmax()).tolist() == pytest.approx(expected, abs=1e-9)


@either
def test_projective_trees_are_those_of_torch_struct(backend, single_root):
    arcs, lengths = torch.randn(3, 21, 21, dtype=torch.float64), torch.tensor([20, 17, 8])
    s = sl.Dependencies(
        arcs, lengths=lengths, projective=True, single_root=single_root, backend=backend
    )

    def as_theirs(matrix):
        """[head, dependent], with the root's arcs on the diagonal."""
        return matrix[:, 1:, 1:].mT.diagonal_scatter(matrix[:, 1:, 0], 0, 1, 2)

    potentials = as_theirs(arcs).requires_grad_()
    peer = torch_struct.DependencyCRF(potentials, lengths, multiroot=not single_root)
    assert_close(s.log_partition(), peer.partition)
    assert_close(as_theirs(s.marginals()), peer.marginals)
    assert_close(s.topk(5)[1], peer.kmax(5))
    assert_close(s.score(s.argmax()), peer.max)


@either
def test_mild_scores_give_the_plain_determinant(backend, single_root):
    arcs = torch.randn(2, 26, 26, dtype=torch.float64, requires_grad=True)
    weights, roots = arcs[:, 1:, 1:].exp() * (1 - torch.eye(25)), arcs[:, 1:, 0].exp()
    laplacian = (weights.sum(2) + (0 if single_root else roots)).diag_embed() - weights
    if single_root:
        laplacian[:, :, 0] = roots
    s = sl.Dependencies(arcs, single_root=single_root, backend=backend)
    assert_close(s.log_partition(), laplacian.logdet())
    assert_close(s.marginals(), torch.autograd.grad(laplacian.logdet().sum(), arcs)[0])


@either
@pytest.mark.parametrize("projective", [True, False])
def test_the_back_ends_agree_from_flat_scores_to_steep_ones(projective, single_root):
    scales = torch.tensor([0.1, 3, 10, 20, 40, 80, 160, 320, 1e4], dtype=torch.float64).repeat(2)
    arcs = torch.randn(18, 28, 28, dtype=torch.float64)
    arcs[9:] += arcs[9:].mT.clone()
    arcs = (arcs * scales[:, None, None]).masked_fill(torch.rand(arcs.shape) < 0.1, -inf)
    lengths = torch.randint(15, 28, (18,))
    options = {"lengths": lengths, "projective": projective, "single_root": single_root}
    fast, plain = [sl.Dependencies(arcs, backend=name, **options) for name in ("numba", "torch")]
    exactly = {"atol": 1e-9, "rtol": 1e-12}
    assert_close(fast.score(fast.argmax()), plain.score(plain.argmax()), **exactly)
    assert_close(fast.log_partition(), plain.log_partition(), **exactly)
    assert_close(fast.marginals(), plain.marginals(), **exactly)
    assert_close(fast.marginals()[:, 1:].sum(2), (fast.argmax() >= 0).double(), **exactly)


@either
@pytest.mark.parametrize("projective", [True, False])
def test_many_sparse_graphs_against_enumeration(backend, projective, single_root):
    arcs = torch.randn(300, 6, 6, dtype=torch.float64) * 10 ** (4 * torch.rand(300, 1, 1) - 1)
    arcs = arcs.masked_fill(torch.rand(arcs.shape) < 0.8 * torch.rand(300, 1, 1), -inf)
    listed = torch.tensor(all_trees(5, projective, single_root))
    scores = arcs[:, range(1, 6), listed].sum(2)
    parts = torch.nn.functional.one_hot(listed).double()
    s = sl.Dependencies(arcs, projective=projective, single_root=single_root, backend=backend)
    assert_close(s.score(s.argmax()), scores.amax(1))
    assert_close(s.score(s.sample(1)[0]) > -inf, scores.amax(1) > -inf)
    assert_close(s.log_partition(), scores.logsumexp(1), atol=1e-10, rtol=0)
    expected = torch.tensordot(scores.softmax(1).nan_to_num(), parts, 1)
    assert_close(s.marginals()[:, 1:], expected, atol=1e-10, rtol=0)


@either
@pytest.mark.parametrize("projective", [True, False])
def test_samples_follow_the_marginals(projective, single_root):
    arcs = torch.randn(1, 12, 12)
    s = sl.Dependencies(2 * (arcs + arcs.mT), projective=projective, single_root=single_root)
    samples = s.sample(2000)
    assert s.score(samples).isfinite().all()
    shares = torch.nn.functional.one_hot(samples, 12).float().mean(0)
    assert_close(shares, s.marginals()[:, 1:], atol=0.05, rtol=0)


@pytest.mark.parametrize("projective", [True, False])
def test_500_words(projective):
    s = sl.Dependencies(torch.randn(1, 501, 501), projective=projective)
    best = s.argmax()
    assert is_tree(best[0].tolist(), projective, True)
    assert s.score(best) < s.log_partition()
    assert_close(s.marginals()[0, 1:].sum(1), torch.ones(500))
    planted = s.arcs.clone()
    planted[0, range(1, 501), range(500)] += 20
    assert sl.Dependencies(planted, projective=projective).argmax()[0].tolist() == list(range(500))
