"""A large finite mask or offset that every output shares changes nothing but the log partition."""

from math import inf, log

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

import structlearn as sl

# Each kind has its scores' shapes, a constructor, and groups of which every output has one part.
CHAIN = [(2, 5, 3), (3, 3), (3,), (3,)]
WHOLE = (slice(None),)


def chain(emissions, transitions, start, end, **options):
    return sl.Chain(emissions, transitions, start=start, end=end, **options)


def trees(projective):
    return lambda arcs, **options: sl.Dependencies(arcs, projective=projective, **options)


def boxes(cells, sizes, **options):
    return sl.Boxes(cells, size_scores=sizes, shapes=torch.tensor([[3, 3], [2, 3]]), **options)


def spans(scores, backend):
    return sl.TorchStruct("TreeCRF", scores)


def segments(scores, backend):
    return sl.TorchStruct("SemiMarkovCRF", scores)


GROUPS = {
    "a position": (CHAIN, chain, 0, (0, 2)),
    "the first position": (CHAIN, chain, 0, (0, 0)),
    "two positions": (CHAIN, chain, 0, (0, slice(3, 5))),
    "the transitions": (CHAIN, chain, 1, WHOLE),
    "the start": (CHAIN, chain, 2, WHOLE),
    "one table": ([CHAIN[0], (2, 4, 3, 3), *CHAIN[2:]], chain, 1, (0, 1)),
    "candidates": ([(2, 4)], sl.Candidates, 0, (0,)),
    "a word's heads": ([(2, 5, 5)], trees(False), 0, (0, 2)),
    "two words' projective heads": ([(2, 5, 5)], trees(True), 0, (0, slice(2, 4))),
    "box sizes": ([(2, 3, 3), (3, 3)], boxes, 1, WHOLE),
    "a word's spans": ([(2, 4, 4, 2)], spans, 0, (0, 1, 1)),
    "a token's segments": ([(2, 3, 2, 2, 2)], segments, 0, (0, 1)),
}


def answers(s, y, leaves):
    losses = [loss(s, y, "none") for loss in (sl.crf_loss, sl.hinge_loss, sl.perceptron_loss)]
    if not isinstance(s, sl.Boxes):
        losses.append(sl.crf_loss(s, y, "none", margin=True))
    if isinstance(s, sl.Chain | sl.Dependencies):
        known = y.where(torch.arange(y.shape[1]) % 2 == 0, -100)
        losses += [loss(s, known, "none", partial=True) for loss in (sl.crf_loss, sl.hinge_loss)]
    gradients = torch.autograd.grad(losses[0].sum(), leaves)
    return [*losses, *gradients, s.marginals(), s.entropy(), s.log_prob(y)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mask", [-1e9, "lowest"])
@pytest.mark.parametrize(("shapes", "build", "which", "index"), GROUPS.values(), ids=GROUPS)
def test_a_masked_group_counts_as_zero(backend, shapes, build, which, index, mask, dtype):
    scores, found = [torch.randn(shape, dtype=dtype) for shape in shapes], []
    y = build(*scores, backend=backend).sample(1)[0]
    for value in (0, torch.finfo(dtype).min if mask == "lowest" else mask):
        scores[which][index] = value
        leaves = [each.clone().requires_grad_() for each in scores]
        found.append(build(*leaves, backend=backend))
        found.append(answers(found[-1], y, leaves))
    plain, expected, masked, actual = found
    assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert_close(plain.score(masked.argmax()), plain.score(plain.argmax()))


@pytest.mark.parametrize(
    ("shapes", "build"),
    [
        (CHAIN, chain),
        ([(2, 4)], sl.Candidates),
        ([(2, 5, 5)], trees(False)),
        ([(2, 4, 4, 2)], spans),
    ],
)
def test_an_offset_on_every_score_changes_no_probability(backend, shapes, build):
    scores = [(3 * torch.randn(shape)).round() for shape in shapes]
    plain, raised = [build(*[s + add for s in scores], backend=backend) for add in (0, 1e7)]
    assert_close(raised.marginals(), plain.marginals())
    assert_close(raised.entropy(), plain.entropy())
    assert_close(sl.hinge_loss(raised, plain.argmax()), sl.hinge_loss(plain, plain.argmax()))


def test_the_log_partition_keeps_the_mask(backend):
    emissions = torch.tensor([[[0.0, 0], [-1e9, -1e9]]], dtype=torch.float64)
    s = sl.Chain(emissions, torch.full((2, 2), 5.0), start=torch.ones(2), backend=backend)
    assert s.log_partition().item() + 1e9 == approx(6 + log(4))


@pytest.mark.parametrize("position", [0, 3, 8, 11])
def test_a_penalty_that_every_path_pays_leaves_the_other_digits(backend, position):
    emissions, transitions = torch.randn(2, 12, 3), torch.randn(3, 3)
    transitions[:, 0], emissions[0, position, 1:] = -inf, 0
    start, y = torch.tensor([-inf, 0, 0]), torch.ones(2, 12, dtype=torch.int64)
    plain = sl.Chain(emissions.clone(), transitions, start=start, backend=backend)
    emissions[0, position, 1:] = -1e9  # label 0 stays high there, but no path can take it
    masked = sl.Chain(emissions, transitions, start=start, backend=backend)
    assert torch.equal(masked.argmax(), plain.argmax())
    for loss in (sl.hinge_loss, sl.crf_loss):
        assert_close(loss(masked, y, "none"), loss(plain, y, "none"))


def test_candidates_that_are_all_masked():
    s = sl.Candidates(torch.full((1, 4), torch.finfo(torch.float32).min))
    assert s.marginals().tolist() == [[0.25] * 4]
    assert [s.entropy().item(), sl.crf_loss(s, torch.tensor([1])).item()] == approx([log(4)] * 2)
    assert len(s.sample(200).unique()) == 4


def test_a_row_with_no_constituency_tree_has_no_marginals():
    scores = torch.zeros(2, 3, 3, 2)
    scores[0, 0, 2] = -inf
    s = sl.TorchStruct("TreeCRF", scores.requires_grad_())
    s.log_partition()[0].backward()
    assert s.log_partition()[0] == -inf
    assert not scores.grad.any()
    assert s.marginals().sum((1, 2, 3)).tolist() == approx([0, 5])


def test_a_matching_avoids_a_masked_column_that_it_can_spare():
    scores = torch.tensor([[[-1e9, -5, -7], [-1e9, -8, -6]]])
    assert sl.Matching(scores).argmax().tolist() == [[1, 2]]
