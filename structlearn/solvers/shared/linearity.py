"""The dual solvers' test that a model's scores are linear in its weights."""

from copy import copy
from itertools import product

import numpy as np
import torch

from structlearn.errors import InputError
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.solvers.shared.differences import Constraints, Differences
from structlearn.solvers.shared.problem import Problem

_EXAMPLES_TESTED = 4
_SCALES = (0.7, -2.0, 1e3, -1e3)  # small features bend only under large weights


def require_linear(problem: Problem) -> None:
    """Raise unless a few examples' constraints, taken at w = 0, also hold at other weights."""
    weights, differences = problem.weights, Differences(problem)
    for parameter in weights.parameters:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"a dual solver needs float32 or float64 weights, got {parameter.dtype}"
            )
    count = 0 if problem.steps else min(len(problem), _EXAMPLES_TESTED)
    tested = np.linspace(0, len(problem) - 1, count).astype(int)
    with problem.ranks.together(), torch.no_grad():
        for scale, example in product(_SCALES, tested[:, None]):
            is_first = scale == _SCALES[0]
            # Large scores switch a problem to centring for good, so those go to a copy.
            _probe(problem if is_first else copy(problem), differences, example, scale, is_first)


def _probe(
    problem: Problem, differences: Differences, example: Array, scale: float, is_first: bool
) -> None:
    """Test one `example` (1,) at random weights of a `scale`."""
    w, data_is_finite = problem.weights.probe(scale), not is_first
    problem.weights.write(w)
    try:
        found, data_is_finite = problem.search(problem.batch(example)), True
        if found.violations < 0:  # an inexact search may give a forbidden output
            return
        problem.weights.write(None)
        psi = differences.find(example, problem.unstack(example, found.outputs))
    except InputError as error:
        if data_is_finite and "NaN" in str(error):
            raise _not_linear(example[0]) from error
        raise
    margins = as_array(found.costs - found.violations.double())
    require_linear_scores(example, psi, as_array(w[torch.from_numpy(psi.indices)]), margins)


def require_linear_scores(examples: Array, psi: Constraints, w: Array, margins: Array) -> None:
    """Raise unless `psi`, taken at zero, gives the model's `margins`, F(y*) − F(y).

    `w` holds the weights at `psi.indices`.
    """
    terms = psi.values * w
    sums, sizes = (np.bincount(psi.rows, t, len(examples)) for t in (terms, abs(terms)))
    tolerance = 2e-3 * (1 + abs(psi.margins) + sizes)
    for index in examples[~(abs(psi.margins + sums - margins) <= tolerance)]:
        raise _not_linear(index)


def _not_linear(index: int) -> InputError:
    return InputError(
        f"the model is not linear in its weights (seen on example {index}), so a dual solver "
        "cannot fit it. Use solvers.Gradient, or freeze the layers before the last. An "
        "embedding's padding_idx has this effect too, since its row gets no gradient"
    )
