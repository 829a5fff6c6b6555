"""Scores and costs of given outputs, for a structure that states nothing but its `parts`."""

from collections.abc import Callable
from math import inf, nan
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from structlearn.errors import InputError, NotSupportedError
from structlearn.kernels.runtime.tracing import is_concrete
from structlearn.padding import PAD
from structlearn.structures.checks import Fault, check_tensor

if TYPE_CHECKING:
    from structlearn.structures.parts import PartStructure


def as_tuple(tensors: Any) -> tuple[Tensor, ...]:
    """One tensor or several, as `scores` and `parts` may hold."""
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def by_row(values: Tensor) -> Tensor:
    """(B, ...) as (B, N)."""
    return values.unsqueeze(-1).flatten(1)


def output_rank(s: "PartStructure", y: Tensor) -> int:
    """How many of the axes of `y` are those of a batch of outputs. The others lead."""
    if y.dim() == 1 or s._tensors()[0].shape[0] not in y.shape[1:]:
        return y.dim()
    if "_output_rank" not in vars(s):  # only a search can tell
        vars(s)["_output_rank"] = s._search(None).dim()
    return min(y.dim(), int(vars(s)["_output_rank"]))


def score(s: "PartStructure", y: Tensor, may_be_absent: bool = True) -> Tensor:
    """F, (..., B) float64: `-inf` for an absent output, and NaN for one with a negative part."""
    if y.dim() > output_rank(s, y):
        return torch.stack([score(s, each, may_be_absent) for each in y])
    y, absent = _without_absent(s, y) if may_be_absent else (y, None)
    pairs = zip(s._tensors(), _parts(s, y), strict=True)
    total = torch.stack([_dot(scores, parts) for scores, parts in pairs]).sum(0)
    return total if absent is None else total.masked_fill(absent, -inf)


def cost(
    s: "PartStructure", y_true: Tensor, y: Tensor, partial: bool, may_be_absent: bool = True
) -> Tensor:
    """Δ, (..., B) float64: `inf` for an absent `y`, and NaN if either has a negative part."""
    if any(each.dim() > output_rank(s, each) for each in (y_true, y)):
        pairs = zip(*torch.broadcast_tensors(y_true, y), strict=True)
        return torch.stack([cost(s, truth, each, partial, may_be_absent) for truth, each in pairs])
    y, absent = _without_absent(s, y) if may_be_absent else (y, None)
    costs = s._costs(y_true, partial)
    _check_shape(s, "part_costs(y_true)", costs, s._tensors()[0])
    total = _dot(costs.detach(), _parts(s, y)[0])
    total = total if absent is None else total.masked_fill(absent, inf)
    return total if partial else total.masked_fill(_is_negative(s, y_true), nan)


def faults(s: "PartStructure", y: Tensor, name: str, may_be_absent: bool) -> list[Fault]:
    """What can be seen to be wrong with `y`: that some part is used less than never."""
    if y.dim() > output_rank(s, y):
        return [fault for each in y for fault in faults(s, each, name, may_be_absent)]
    wrong = _is_negative(s, _without_absent(s, y)[0] if may_be_absent else y)
    message = f"parts({name}) is negative in row {{0}}. To take -100 as unknown, pass partial=True"
    return [Fault(wrong, wrong, message)]


def known_parts(s: "PartStructure", y: Tensor) -> tuple[Tensor, Tensor]:
    """Which parts the known entries of `y` decide, and which of those they use: two of bools.

    The entry `y[b, i]` must alone decide the parts `[b, i, ...]`, as a label or a 0/1 choice does.
    """
    first = s._tensors()[0]
    if y.shape == first.shape[: y.dim()]:
        known = (y != PAD).view(*y.shape, *[1] * (first.dim() - y.dim())).expand(first.shape)
        fills = range(2 if first[0].numel() > y[0].numel() or first.dim() == y.dim() else 1)
        used = [_parts(s, y.masked_fill(y == PAD, fill))[0].to_dense() * known for fill in fills]
        decided = torch.equal(used[0], used[-1]) and bool(((used[0] == 0) | (used[0] == 1)).all())
        if decided and not _is_ambiguous(s, y, used[0]):
            return known, used[0].bool()
    raise NotSupportedError(
        f"{type(s).__name__} does not offer unknown parts: for that, each entry y[b, i] must be a "
        "label or a 0/1 choice that alone decides parts(y)[b, i], and can be read back from it"
    )


def _is_ambiguous(s: "PartStructure", y: Tensor, used: Tensor) -> bool:
    """Whether some known label uses no part, as another label in its place would."""
    if used.dim() != y.dim() + 1 or not (idle := (y != PAD) & ~used.any(-1)).any():
        return False
    return any(
        (idle & (y != label) & ~_parts(s, torch.full_like(y, label))[0].to_dense().any(-1)).any()
        for label in range(used.shape[-1])
    )


def known_costs(s: "PartStructure", y: Tensor) -> Tensor:
    """`part_costs`, with 0 for the parts that the entries of `y` that are -100 decide."""
    return s.part_costs(y.masked_fill(y == PAD, 0)) * known_parts(s, y)[0]


def _parts(s: "PartStructure", y: Tensor) -> tuple[Tensor, ...]:
    tensors, parts = s._tensors(), as_tuple(s.parts(y))
    if len(parts) != len(tensors):
        raise InputError(f"parts(y) has {len(parts)} tensors, but scores has {len(tensors)}")
    for scores, each in zip(tensors, parts, strict=True):
        check_tensor("scores", scores, "floats")
        _check_shape(s, "parts(y)", each, scores)
    return tuple(each.coalesce() if each.is_sparse else each for each in parts)


def _check_shape(s: "PartStructure", name: str, values: Tensor, scores: Tensor) -> None:
    if values.shape != scores.shape:
        raise InputError(
            f"in {type(s).__name__}, {name} has shape {tuple(values.shape)}, but must have the "
            f"shape of the scores, {tuple(scores.shape)}"
        )


def _row_sums(parts: Tensor, term: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """The float64 sum in each row of `term(counts, index)`, over the entries that `parts` holds."""
    if not parts.is_sparse:
        return by_row(term(parts, ...)).sum(1, dtype=torch.float64)
    index = tuple(parts.indices())
    terms = by_row(term(parts.values(), index)).sum(1, dtype=torch.float64)
    return terms.new_zeros(parts.shape[0]).index_add(0, index[0], terms)


def _dot(values: Tensor, parts: Tensor) -> Tensor:
    """Σ values · parts in each row. A part that is not used is not read."""

    def term(counts: Tensor, index: Any) -> Tensor:
        return (values[index].double().where(counts != 0, 0) * counts).masked_fill(counts < 0, nan)

    return _row_sums(parts, term)


def _is_negative(s: "PartStructure", y: Tensor) -> Tensor:
    return _row_sums(_parts(s, y)[0], lambda counts, _: counts < 0) > 0


def _without_absent(s: "PartStructure", y: Tensor) -> tuple[Tensor, Tensor]:
    """`y` with something that `parts` can take in its absent rows, and which rows those are.

    An empty row is -100 throughout as well, but so is what a search finds for it.
    """
    blank = by_row(y == PAD).all(1)
    if not is_concrete(blank) or not blank.any():
        return y, torch.zeros_like(blank)
    found = s._search(None).long()
    absent = blank & ~by_row(found == PAD).all(1)
    return found.where(absent.view(-1, *[1] * (y.dim() - 1)), y), absent
