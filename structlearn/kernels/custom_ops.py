"""Turns kernels into torch custom ops, which `torch.compile` and `torch.export` can trace.

There are two kinds. A *search* returns integers. A *value op* returns one float64 number per row
and that number's gradient in each score tensor; for a log partition, those are the marginals.

An op's arguments are its kernel's, then `backend`. On ordinary tensors a call skips the dispatcher,
which would cost more than a small search does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from structlearn.kernels.backends import run_kernel

_LIBRARY = torch.library.Library("structlearn", "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)


def is_concrete(*arguments: object) -> bool:
    """Whether the tensors among `arguments` hold values to read, with nothing tracing the call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and (type(argument) not in _ORDINARY or argument.is_meta):
            return False
    return True


def register_op(
    name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `structlearn::name` for every device, and return it."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"structlearn::{name}", fake, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.structlearn, name).default
    return op


def define_search(
    family: str, kernel: str, parameters: str, fake: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Register a search, and return the function that calls it.

    Args:
        family: the package of `structlearn.kernels` that holds the back ends.
        kernel: the function's name in each back end.
        parameters: the kernel's parameters, in torch's schema language.
        fake: gives an empty result of the right shape from the kernel's arguments.
    """
    implementation = _implementation(family, kernel)
    op = register_op(
        f"{family}_{kernel}",
        f"({parameters}, str backend) -> Tensor",
        implementation,
        lambda *arguments: fake(*arguments[:-1]),
    )

    def search(*arguments: Any) -> Tensor:
        if is_concrete(*arguments):
            result: Tensor = implementation(*arguments)
        else:
            result = op(*[a.detach() if isinstance(a, Tensor) else a for a in arguments])
        return result

    return search


def define_value_op(
    family: str,
    kernel: str,
    parameters: str,
    *,
    num_scores: int,
    gradient_shapes: Callable[..., list[tuple[int, ...]]],
    piecewise_linear: bool = False,
) -> Callable[..., tuple[Tensor, ...]]:
    """Register a value op, and return the function that calls it.

    The kernel takes `parameters` and then `need_gradients`. It returns the values, (B,) float64,
    and then one contiguous gradient per score tensor, in the scores' dtype: shaped as that tensor,
    or with a leading axis B if the rows share it. Without `need_gradients` each has shape (0,).

    The function returned takes `parameters`, `backend` and the keyword `need_gradients`, which it
    also turns on whenever autograd needs them. Every result is differentiable.

    Args:
        family, kernel, parameters: as in `define_search`. The score tensors come first.
        num_scores: how many score tensors there are. The first has the batch axis.
        gradient_shapes: gives the shape of each gradient from the score tensors.
        piecewise_linear: whether the second derivative is zero. Otherwise it is found by
            differentiating the torch reference, which must allow that.
    """

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        scores, need_gradients = arguments[:num_scores], arguments[-2]
        shapes = gradient_shapes(*scores) if need_gradients else [(0,)] * num_scores
        values = scores[0].new_empty(scores[0].shape[0], dtype=torch.float64)
        return values, *[scores[0].new_empty(shape) for shape in shapes]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        ctx.save_for_backward(*output[1:], *tensors)

    def backward(ctx: Any, upstream: Tensor | None, *upstream_of_gradients: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        gradients, tensors = saved[:num_scores], saved[num_scores:]
        *inputs, had_gradients, backend = [
            constant if tensor is None else tensor
            for constant, tensor in zip(ctx.constants, tensors, strict=True)
        ]
        wanted = [index for index in range(num_scores) if ctx.needs_input_grad[index]]
        results: list[Tensor | None] = [None] * len(tensors)
        if upstream is not None:
            if not had_gradients:  # a program exported for inference, and then trained
                gradients = call(*inputs, backend, need_gradients=True)[1:]
            weights = upstream.to(gradients[0].dtype)
            for index in wanted:
                results[index] = _weigh_rows(gradients[index], weights, inputs[index].dim())
        if had_gradients and not piecewise_linear:
            terms = _second_order(family, kernel, inputs, wanted, upstream_of_gradients)
            for index, term in terms.items():
                first_order = results[index]
                results[index] = term if first_order is None else first_order + term
        return tuple(results)

    name = f"{family}_{kernel}"
    returns = ", ".join(["Tensor"] * (num_scores + 1))
    implementation = _implementation(family, kernel)
    op = register_op(
        name,
        f"({parameters}, bool need_gradients, str backend) -> ({returns})",
        implementation,
        fake,
    )
    torch.library.register_autograd(
        f"structlearn::{name}", backward, setup_context=setup_context, lib=_LIBRARY
    )

    def forward_eagerly(ctx: Any, *inputs: Any) -> Any:
        output = implementation(*inputs)
        setup_context(ctx, inputs, output)
        return output

    # torch.func needs a separate setup_context, which makes every call inspect a signature. Neither
    # function has a forward-mode rule, so `jvp` raises where the bare op would silently give zero.
    eager = _function(name, forward=forward_eagerly, backward=backward)
    transformable = _function(
        name, forward=lambda *inputs: op(*inputs), setup_context=setup_context, backward=backward
    )

    def call(*arguments: Any, need_gradients: bool = False) -> tuple[Tensor, ...]:
        recording = torch.is_grad_enabled() and any(a.requires_grad for a in arguments[:num_scores])
        inputs = (*arguments[:-1], need_gradients or recording, arguments[-1])
        if torch.compiler.is_compiling():
            route = op
        elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            route = transformable
        elif not is_concrete(*arguments):
            route = op
        else:
            route = eager if recording else implementation
        return tuple(route(*inputs))

    return call


def _implementation(family: str, kernel: str) -> Callable[..., Any]:
    def implementation(*arguments: Any) -> Any:
        return run_kernel(family, kernel, arguments[-1], *arguments[:-1])

    return implementation


def _function(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd function, whose nodes are named after the op."""
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    apply: Callable[..., Any] = function.apply
    return apply


def _weigh_rows(gradient: Tensor, weights: Tensor, score_dim: int) -> Tensor:
    """Scale each row of `gradient` by `weights` (B,), and add the rows up if they share a score."""
    weighted = gradient * weights.view(-1, *[1] * (gradient.dim() - 1))
    return weighted if gradient.dim() == score_dim else weighted.sum(0)


def _second_order(
    family: str,
    kernel: str,
    inputs: list[Any],
    wanted: list[int],
    upstream: tuple[Tensor | None, ...],
) -> dict[int, Tensor]:
    """What flows back through an op's gradient outputs into the `wanted` scores."""
    if all(weights is None for weights in upstream):
        return {}
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views keep the arguments apart when one tensor is passed twice.
        inputs = [value.view_as(value) if i in wanted else value for i, value in enumerate(inputs)]
        gradients = run_kernel(family, kernel, "torch", *inputs, True)[1:]
    used = [
        (gradient, weights)
        for gradient, weights in zip(gradients, upstream, strict=True)
        if weights is not None and gradient.requires_grad
    ]
    if not used:
        return {}
    terms = torch.autograd.grad(
        [gradient for gradient, _ in used],
        [inputs[index] for index in wanted],
        [weights for _, weights in used],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(wanted, terms, strict=True))
