"""The derivatives of a value op, which returns values (B,) and their gradient in each score tensor.

The first derivative only weighs those gradients. The second differentiates the torch reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from structlearn.errors import NotSupportedError
from structlearn.kernels.runtime.tracing import is_transformed


def weigh_rows(gradient: Tensor, weights: Tensor, score_dim: int) -> Tensor:
    """Scale each row of `gradient` by `weights`, (B,) or (), and add up a shared score's."""
    weighted = gradient * weights.reshape(-1, *[1] * (gradient.dim() - 1))
    return weighted if gradient.dim() == score_dim else weighted.sum(0)


def second_order(
    reference: Callable[..., tuple[Tensor, ...]],
    inputs: Sequence[Any],
    upstream: Sequence[Tensor | None],
) -> Sequence[Tensor]:
    """What flows back into each score tensor from the op's gradient outputs.

    Args:
        reference: the torch kernel.
        inputs: its arguments, the score tensors first, without `need_gradients`.
        upstream: for each gradient output, what flows into it, or None.
    """
    scores, rest = inputs[: len(upstream)], inputs[len(upstream) :]
    weights = [each for each in upstream if each is not None]

    def gradients(*scores: Tensor) -> list[Tensor]:
        pairs = zip(reference(*scores, *rest, True)[1:], upstream, strict=True)
        return [gradient for gradient, each in pairs if each is not None]

    # `torch.func` alone is right under its own transforms, but refuses saved-tensor hooks.
    if is_transformed() or any(map(is_functorch_wrapped_tensor, scores)):
        terms: Sequence[Tensor] = torch.func.vjp(gradients, *scores)[1](weights)
        return terms
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the arguments apart when one tensor is passed twice.
        scores = [s.view_as(s) if s.requires_grad else s.detach().requires_grad_() for s in scores]
        used = [
            pair for pair in zip(gradients(*scores), weights, strict=True) if pair[0].requires_grad
        ]
    if not used:
        return [torch.zeros_like(s) for s in scores]
    outputs, cotangents = zip(*used, strict=True)
    return torch.autograd.grad(
        outputs, scores, cotangents, create_graph=create_graph, materialize_grads=True
    )


def inside_an_op(reference: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> list[Tensor]:
    """`second_order` of the inputs and `upstream`, where autograd is off beyond `enable_grad`."""
    keys, set_excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        set_excluded(keys.AutogradFunctionality, False),
        set_excluded(keys.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        terms = second_order(reference, arguments[:-1], arguments[-1])
    return [term.clone(memory_format=torch.contiguous_format) for term in terms]


def reverse_mode_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for the bare op in a compiled or exported graph, which would drop tangents."""

    def guarded(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_forward_mode()
        return function(*arguments)

    return guarded


def refuse_forward_mode(*_: Any) -> None:
    """Raise, where torch would silently take an op's forward-mode derivative to be zero."""
    raise NotSupportedError(
        "structlearn has no forward-mode derivatives (jvp, jacfwd, hessian). "
        "Use reverse mode: grad, vjp, jacrev, or jacrev(jacrev(f)) for a Hessian"
    )
