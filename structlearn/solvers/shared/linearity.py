"""The dual solvers' test that a model's scores are linear in its weights."""

import numpy as np
import torch

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import as_array
from structlearn.solvers.shared.problem import Problem

_EXAMPLES_TESTED = 4
_SCALES = (0.7, -2.0, 1e3, -1e3)  # small features bend only under large weights


def require_linear(problem: Problem) -> None:
    """Raise unless a few examples' constraints, taken at w = 0, also hold at other weights.

    Leaves w = 0 in the model.
    """
    weights = problem.weights
    for parameter in weights.parameters:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"a dual solver needs float32 or float64 weights, got {parameter.dtype}"
            )
    tested = np.unique(
        np.linspace(0, len(problem) - 1, min(len(problem), _EXAMPLES_TESTED)).astype(int)
    )
    with problem.ranks.together(), torch.no_grad():
        for scale in _SCALES:
            w = weights.probe(scale)
            for index in tested.tolist():
                weights.write(w)
                searched = scale != _SCALES[0]
                try:
                    rivals, violations, _ = problem.search(problem.batch(np.array([index])))
                    searched = True
                    weights.write(None)
                    indices, values, offset = problem.constraint(index, rivals[0])
                except InputError as error:
                    if searched and "NaN" in str(error):  # the data gave finite scores before
                        raise not_linear(index) from error
                    raise
                terms = values * as_array(w[torch.from_numpy(indices)])
                require_agreement(index, violations.item(), offset, terms)
        weights.write(None)


def require_agreement(index: int, violation: float, offset: float, terms: np.ndarray) -> None:
    """Raise unless the model's `violation` is `offset` less the sum of `terms`, ψᵢwᵢ."""
    tolerance = 2e-3 * (1 + abs(offset) + np.abs(terms).sum())
    if not abs(offset - terms.sum(dtype=np.float64) - violation) <= tolerance:
        raise not_linear(index)


def not_linear(index: int) -> InputError:
    """The error for a model that a dual solver cannot fit."""
    return InputError(
        f"the model is not linear in its weights (seen on example {index}), so a dual solver "
        "cannot fit it. Use solvers.Gradient, or freeze the layers before the last. An "
        "embedding's padding_idx has this effect too, since its row gets no gradient"
    )
