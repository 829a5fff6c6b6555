"""Turns kernels into torch custom ops, which `torch.compile` and `torch.export` can trace.

There are two kinds. A *search* returns integers. A *value op* returns one float64 number per row
and that number's gradient in each score tensor; for a log partition, those are the marginals.

An op's arguments are its kernel's, then `backend`. On ordinary tensors a call skips the dispatcher,
which would cost more than a small search does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from structlearn.kernels.backends import run_kernel
from structlearn.kernels.runtime.derivatives import refuse_forward_mode, second_order, weigh_rows

_LIBRARY = torch.library.Library("structlearn", "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)
# From a value op's inputs and what flows into its gradient outputs, to what flows into its scores.
_Curvature = Callable[[Sequence[Any], Sequence[Tensor | None]], Sequence[Tensor]]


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


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the call. It cannot translate custom ops."""
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


def register_op(
    name: str, schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Register `structlearn::name` for every device, and return it."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    # After a graph break, the compiler would otherwise try to trace the kernel itself.
    _LIBRARY.impl(name, _disable_dynamo(implementation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"structlearn::{name}", fake, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.structlearn, name).default
    torch.library.register_vmap(f"structlearn::{name}", partial(_map_in_turn, op), lib=_LIBRARY)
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
            result = op(*_detached(arguments))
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

    def backward(
        curvature: _Curvature, ctx: Any, upstream: Tensor | None, *of_gradients: Tensor | None
    ) -> Any:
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
                results[index] = weigh_rows(gradients[index], weights, inputs[index].dim())
        if had_gradients and not piecewise_linear and any(g is not None for g in of_gradients):
            terms = curvature(inputs, of_gradients)
            for index in wanted:
                first_order = results[index]
                results[index] = terms[index] if first_order is None else first_order + terms[index]
        return tuple(results)

    name = f"{family}_{kernel}"
    returns = ", ".join(["Tensor"] * (num_scores + 1))
    implementation = _implementation(family, kernel)
    op = register_op(
        name,
        f"({parameters}, bool need_gradients, str backend) -> ({returns})",
        _reverse_mode_only(implementation),
        _reverse_mode_only(fake),
    )
    reference = partial(run_kernel, family, kernel, "torch")
    plain = partial(second_order, reference, functional=False)
    traceable = plain if piecewise_linear else _opaque(name, parameters, num_scores, reference)
    torch.library.register_autograd(
        f"structlearn::{name}",
        partial(backward, traceable),
        setup_context=setup_context,
        lib=_LIBRARY,
    )

    def forward_eagerly(ctx: Any, *inputs: Any) -> Any:
        output = implementation(*inputs)
        setup_context(ctx, inputs, output)
        return output

    eager = _function(name, forward=forward_eagerly, backward=partial(backward, plain))
    # torch.func needs a separate setup_context, which makes every call inspect a signature.
    transformable = _function(
        name,
        forward=lambda *inputs: op(*inputs),
        setup_context=setup_context,
        backward=partial(backward, partial(second_order, reference, functional=True)),
        jvp=refuse_forward_mode,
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


def _reverse_mode_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for the bare op in a compiled or exported graph, which would drop tangents."""

    def guarded(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            refuse_forward_mode()
        return function(*arguments)

    return guarded


def _opaque(
    name: str, parameters: str, num_scores: int, reference: Callable[..., Any]
) -> _Curvature:
    """The second-order term as an op: a compiler would unroll the reference for each length."""

    def implementation(*arguments: Any) -> list[Tensor]:
        # An op runs with autograd switched off, deeper than `enable_grad` reaches.
        keys, set_excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with (
            set_excluded(keys.AutogradFunctionality, False),
            set_excluded(keys.ADInplaceOrView, False),
            torch.no_grad(),
        ):
            terms = second_order(reference, arguments[:-1], arguments[-1], functional=False)
        return [term.clone(memory_format=torch.contiguous_format) for term in terms]

    op = register_op(
        f"{name}_second_order",
        f"({parameters}, Tensor?[] upstream) -> Tensor[]",
        _reverse_mode_only(implementation),
        lambda *arguments: [scores.new_empty(scores.shape) for scores in arguments[:num_scores]],
    )

    def curvature(inputs: Sequence[Any], upstream: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if torch.is_grad_enabled():  # a third derivative may follow
            return second_order(reference, inputs, upstream, functional=False)
        terms: list[Tensor] = op(*_detached(inputs), _detached(upstream))
        return terms

    return curvature


def _detached(arguments: Sequence[Any]) -> list[Any]:
    return [value.detach() if isinstance(value, Tensor) else value for value in arguments]


def _function(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd function, whose nodes are named after the op."""
    members = {"generate_vmap_rule": True} | {k: staticmethod(v) for k, v in methods.items()}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), members)
    apply: Callable[..., Any] = function.apply
    return apply


def _map_in_turn(op: Callable[..., Any], info: Any, axes: Any, *arguments: Any) -> tuple[Any, Any]:
    """An op's rule for `vmap`: one call for each slice."""

    def pick(index: int, value: Any, axis: int | None) -> Any:
        return value if axis is None else value.select(axis, index)

    slices = [pytree.tree_map(partial(pick, i), arguments, axes) for i in range(info.batch_size)]
    results = pytree.tree_map(lambda *parts: torch.stack(parts), *[op(*each) for each in slices])
    return results, pytree.tree_map(lambda _: 0, results)
