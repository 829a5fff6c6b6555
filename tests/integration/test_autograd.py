"""Second derivatives, torch.func and activation checkpointing."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import structlearn as sl
from tests.integration.networks import (
    Answering,
    Applying,
    assert_same,
    for_each_kind,
    needs_recent_torch,
    outcome,
    randomized,
)

pytestmark = [for_each_kind, pytest.mark.filterwarnings("ignore:There is a performance drop")]


@pytest.mark.parametrize(
    "method", ["log_partition", "marginals", "entropy", "crf_loss", "hinge_loss"]
)
def test_first_and_second_derivatives_match_finite_differences(kind, method, backend):
    scores = [each.requires_grad_() for each in kind.scores()]
    y = kind.structure(*kind.scores()).argmax()

    def result(*scores):
        s = kind.structure(*scores, backend=backend)
        return getattr(sl, method)(s, y, "none") if "loss" in method else getattr(s, method)()

    assert gradcheck(result, scores, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(result, scores, fast_mode=True)


def test_second_derivatives_hold_through_masks_and_constraints(kind):
    network = randomized(kind()).double()
    x, extent, y = kind.batch(2, 3)
    names = [name for name, _ in network.named_parameters()]

    def result(*parameters):
        s = func.functional_call(
            network, dict(zip(names, parameters, strict=True)), (x.double(), extent)
        )
        return s.marginals(), sl.crf_loss(s, y)

    assert gradgradcheck(result, list(network.parameters()), fast_mode=True)


def totals(kind):
    """The summed log partition by the library, and by enumeration in plain torch."""
    return (
        lambda *scores: kind.structure(*scores).log_partition().sum(),
        lambda *scores: kind.brute_log_partition(*scores).sum(),
    )


def twice(transform):
    return lambda f, every: transform(transform(f, every), every)


TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacrev of jacrev": twice(func.jacrev),
    "jacrev of grad": lambda f, every: func.jacrev(func.grad(f, every), every),
    "grad of grad": lambda f, every: func.grad(lambda *s: func.grad(f)(*s).square().sum(), every),
    "third order": lambda f, every: func.jacrev(func.jacrev(func.grad(f)), every),
    "autograd hessian": lambda f, _: lambda *s: functional.hessian(f, s),
    "vectorized hessian": lambda f, _: lambda *s: functional.hessian(f, s, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_reverse_mode_transforms_agree_with_enumeration(kind, transform):
    scores = kind.scores()
    every = tuple(range(len(scores)))
    assert_same(*[transform(f, every)(*scores) for f in totals(kind)], 1e-9)


def test_the_jacobian_of_the_marginals_is_the_hessian(kind):
    scores = kind.scores()
    expected = func.hessian(totals(kind)[1])(*scores)
    marginals = lambda first: kind.structure(first, *scores[1:]).marginals()  # noqa: E731
    assert_same(func.jacrev(marginals)(scores[0]), expected, 1e-9)
    weights = torch.randn_like(scores[0])
    (pulled,) = func.vjp(marginals, scores[0])[1](weights)
    assert_same(pulled, torch.tensordot(weights, expected, 3), 1e-9)


def test_vmap_gives_per_example_answers_and_gradients(kind):
    module = Answering(randomized(kind()))
    parameters = dict(module.named_parameters())
    batch = kind.batch(3, 4)

    def one(parameters, *example):
        return func.functional_call(module, parameters, tuple(part[None] for part in example))

    mapped = func.vmap(func.grad(one, has_aux=True), (None, 0, 0, 0))
    gradients, best = mapped(parameters, *batch)
    for row in range(3):
        _, *expected = outcome(module, [part[row : row + 1] for part in batch])
        assert_same([best[row], tuple(each[row] for each in gradients.values())], expected)
    with pytest.raises(sl.errors.InputError, match="99"):
        mapped(parameters, batch[0], batch[1].clamp(min=1), torch.full_like(batch[2], 99))


@needs_recent_torch
def test_gradients_flow_back_through_vmap(kind):
    scores = [
        torch.stack(pair).requires_grad_()
        for pair in zip(kind.scores(), kind.scores(), strict=True)
    ]
    assert_same(*[torch.autograd.grad(func.vmap(f)(*scores).prod(), scores) for f in totals(kind)])


def with_dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


def exported_jvp(f, x):
    return func.jvp(torch.export.export(Applying(f), (x,)).module(), (x,), (x,))


def compiled_jvp(f, x):
    torch.compiler.reset()
    return torch.compile(lambda x: func.jvp(f, (x,), (x,)), backend="aot_eager")(x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: func.jvp(f, (x,), (x,)),
        lambda f, x: func.jacfwd(f)(x),
        lambda f, x: func.hessian(f)(x),
        lambda f, x: func.linearize(f, x),
        with_dual,
        exported_jvp,
        compiled_jvp,
    ],
    ids=["jvp", "jacfwd", "hessian", "linearize", "dual", "exported", "compiled"],
)
def test_forward_mode_raises_rather_than_giving_zero(kind, transform):
    first, *rest = kind.scores()
    with pytest.raises(RuntimeError, match="no forward-mode derivatives"):
        transform(lambda x: kind.structure(x, *rest).log_partition().sum(), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_keeps_the_gradients(kind, reentrant):
    module = Answering(randomized(kind()))
    x, extent, y = kind.batch(3, 5)
    checkpoint(module, x.requires_grad_(), extent, y, use_reentrant=reentrant)[0].backward()
    assert_same(tuple(p.grad for p in module.parameters()), outcome(module, (x, extent, y))[2])


def test_saved_tensor_hooks_keep_the_gradients(kind):
    module, batch = Answering(randomized(kind())), kind.batch(3, 5)
    with torch.autograd.graph.save_on_cpu():
        offloaded = outcome(module, batch)
    assert_same(offloaded, outcome(module, batch))
