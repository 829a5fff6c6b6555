"""The compiled twin of `paths`: scores, costs and counts of given label paths."""

from math import inf, isnan, nan

from structlearn.kernels.runtime.compiled import Array, helper, kernel

Gradients = tuple[Array, Array, Array, Array]


@helper
def _add_paths(
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    labels: Array,
    sign: float,
    values: Array,
    gradients: Gradients,
) -> None:
    """Add `sign` times each path's score to `values` (B,), and its counts to any `gradients`.

    A path that is forbidden or has a label out of range makes its value NaN.
    """
    of_emissions, of_transitions, of_start, of_end = gradients
    rows, size, num_labels = emissions.shape
    counting = len(of_emissions) > 0
    for row in range(rows):
        score, previous = 0.0, -1
        for t in range(size):
            if not mask[row, t]:
                continue
            label, slot = labels[row, t], 0 if shared else t - 1
            if not 0 <= label < num_labels:
                score = nan
                break
            score += emissions[row, t, label]
            if previous < 0:
                score += start[label]
            else:
                score += transitions[0 if shared else row, slot, previous, label]
            if counting:
                of_emissions[row, t, label] += sign
                if previous < 0:
                    of_start[row, label] += sign
                else:
                    of_transitions[row, slot, previous, label] += sign
            previous = label
        if previous >= 0:
            score += end[previous]
            if counting:
                of_end[row, previous] += sign
        values[row] += sign * score if -inf < score < inf else nan


@helper
def _add_costs(
    mask: Array, truths: Array, guesses: Array, costs: Array, normalize: bool, values: Array
) -> None:
    """Add Δ to `values` (B,). Rows that are not NaN already must hold labels in range."""
    for row in range(len(mask)):
        if isnan(values[row]):
            continue
        cost, length = 0.0, 0
        for t in range(mask.shape[1]):
            if mask[row, t]:
                cost += label_cost(costs, truths[row, t], guesses[row, t])
                length += 1
        values[row] += cost / length if normalize and length else cost


@helper
def label_cost(costs: Array, truth: int, guess: int) -> float:
    """The cost of one position. `costs` is (K, K), or empty for Hamming."""
    if len(costs) == 0:
        return 0.0 if truth == guess else 1.0
    return float(costs[truth, guess])


@helper
def _settle(mask: Array, floor: float, values: Array, gradients: Gradients) -> None:
    """Raise `values` to `floor`, and give NaN rows the gradients that `paths.results` describes."""
    of_emissions, of_transitions, of_start, of_end = gradients
    for row in range(len(values)):
        if values[row] < floor:
            values[row] = floor
        if isnan(values[row]) and len(of_emissions):
            for j in range(of_start.shape[1]):
                of_start[row, j] = of_end[row, j] = 0
                for t in range(mask.shape[1]):
                    of_emissions[row, t, j] = nan if mask[row, t] else 0
                for slot in range(of_transitions.shape[1]):
                    for i in range(of_start.shape[1]):
                        of_transitions[row, slot, i, j] = 0


@kernel
def finish_values(
    emissions: Array,
    transitions: Array,
    shared: bool,
    start: Array,
    end: Array,
    mask: Array,
    truths: Array,
    rivals: Array,
    costs: Array,
    normalize: bool,
    with_cost: bool,
    values: Array,
    gradients: Gradients,
) -> None:
    """Turn `values` (B,) and `gradients` into a value op's results.

    Adds the paths `rivals` and subtracts the paths `truths`, each (B, T) or empty.
    """
    for labels, sign in ((rivals, 1.0), (truths, -1.0)):
        if len(labels):
            _add_paths(
                emissions, transitions, shared, start, end, mask, labels, sign, values, gradients
            )
    if with_cost:
        _add_costs(mask, truths, rivals, costs, normalize, values)
    _settle(mask, 0.0 if len(truths) else -inf, values, gradients)
