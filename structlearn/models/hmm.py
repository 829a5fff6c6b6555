"""The hidden Markov model, as one setting of a linear chain's weights."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.models.inference import Inputs, by_position
from structlearn.models.linear_chain import LinearChain
from structlearn.padding import pad


def fit_hmm(
    model: LinearChain, xs: Sequence[Any], ys: Sequence[Any], *, smoothing: float = 0.1
) -> LinearChain:
    """Set the weights to an HMM's log probabilities, from counts, and return the model.

    With one-hot rows in each x, `model([x]).score(y[None])` is then log P(x, y). Other non-negative
    features count as a bag of symbols that the label emits. With `boundary`, ending the sequence is
    one more move from each label, so the probabilities sum to 1 over all lengths.

    Args:
        model: a `LinearChain` with `boundary=True`.
        xs, ys: n matrices (T, F), dense or sparse, and their labels (T,).
        smoothing: added to every count that the model's constraints allow; above zero.

    >>> symbols = torch.eye(2)
    >>> model = sl.models.fit_hmm(sl.models.LinearChain(2, 2), [symbols], [[1, 0]])
    >>> sl.predict(model, [symbols])
    [tensor([1, 0])]
    """
    if not isinstance(model, LinearChain) or model.start is None or model.end is None:
        raise InputError("an HMM needs a LinearChain with boundary=True, for its start and end")
    if not 0 < smoothing < inf:
        raise InputError(f"smoothing must be above zero and finite, got {smoothing}")
    if len(xs) != len(ys) or len(xs) == 0:
        raise InputError(f"xs and ys must hold the same examples, got {len(xs)} and {len(ys)}")

    # φ counts the symbols and moves, and it is the gradient of the score at any weights.
    parameters = [model.weight, model.transitions, model.start, model.end]
    counts = [torch.zeros_like(parameter, dtype=torch.float64) for parameter in parameters]
    inputs, ys = Inputs(model, xs), by_position(ys, "ys")
    for indices in inputs.group(None):
        batch = inputs.take(indices)
        for index, length in zip(indices, batch.lengths, strict=True):
            if len(ys[index]) != length:
                raise InputError(f"example {index} has {length} rows but {len(ys[index])} labels")
        symbols = batch.rows if isinstance(batch.rows, Tensor) else batch.rows.values
        if symbols is not None and not (symbols.isfinite() & (symbols >= 0)).all():
            raise InputError("an HMM's features are counts, but xs holds a negative or NaN one")
        with torch.inference_mode(False), torch.enable_grad():
            scores = model(batch).score(pad([ys[i] for i in indices]).to(model.weight.device))
            for place in (scores == -inf).nonzero()[:1, 0].tolist():
                raise InputError(f"example {indices[place]}: its labels are forbidden or -100")
            for count, more in zip(
                counts, torch.autograd.grad(scores.sum(), parameters), strict=True
            ):
                count += more

    emitted, moves, first, last = [(count + smoothing).log() for count in counts]
    if model.constraints is not None:
        moves, first, last = model.constraints.apply(moves, first, last)
    leaving = torch.cat([moves, last[:, None]], 1).log_softmax(1)
    weights = [emitted.log_softmax(0), leaving[:, :-1], first.log_softmax(0), leaving[:, -1]]
    with torch.no_grad():
        for parameter, values in zip(parameters, weights, strict=True):
            parameter.copy_(values.where(values > -inf, 0))  # the constraints forbid those anyway
    return model
