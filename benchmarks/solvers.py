"""The solvers on the OCR problem beside a NumPy baseline, their growth with n, and `yeast`."""

import argparse
import statistics
import warnings
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC

import structlearn as sl
from benchmarks import numpy_frank_wolfe
from benchmarks.any_model import MODELS
from benchmarks.data import ocr_words
from benchmarks.harness import (
    data_folder,
    describe_machine,
    milliseconds,
    print_table,
    ratio,
    run_python,
    time_calls,
)
from structlearn.solvers import CuttingPlane, FrankWolfe, Gradient, OneSlack

C, OPTIMUM = 0.1, 246.154  # a known lower bound, for the solver that has none of its own
DUAL = {"FrankWolfe": FrankWolfe, "CuttingPlane": CuttingPlane, "OneSlack": OneSlack}


def fit(solver, xs, ys, kind="LinearChain"):
    model = MODELS[kind]()
    return model, solver.fit(model, xs, ys)


def ocr(plot):
    (xs, ys), (test_xs, test_ys) = ocr_words(data_folder())
    baseline = numpy_frank_wolfe.fit(xs, ys, 26, C, 5e-3)
    yield ["NumPy baseline", f"{baseline[-1].seconds:.1f} s", "1×", "", "", ""]
    curves = {"NumPy baseline": [(row.seconds, row.passes, row.gap) for row in baseline]}
    runs = [(name, kind, {}, "LinearChain") for name, kind in DUAL.items()]
    runs += [("OneSlack, cache_size=10", OneSlack, {"cache_size": 10}, "LinearChain")]
    runs += [(f"{name}, any model", kind, {}, "a plain module") for name, kind in DUAL.items()]
    for name, kind, options, model_kind in runs:
        fit(kind(C, tol=0.5, **options), xs[:20], ys[:20], model_kind)  # loads the kernels
        to_half_a_percent = partial(fit, kind(C, tol=5e-3, **options), xs, ys, model_kind)
        seconds = statistics.median(time_calls(to_half_a_percent, 3, least=1, warm_up=False))
        model, result = fit(kind(C, tol=1e-3, **options), xs, ys, model_kind)
        # Frank-Wolfe's checks are further passes of the oracle.
        searches = [
            row.passes + (i if kind is FrankWolfe else 0) + 1
            for i, row in enumerate(result.history)
        ]
        curves[name] = [
            (row.seconds, n, row.gap) for row, n in zip(result.history, searches, strict=True)
        ]
        accuracy = sl.metrics.accuracy(test_ys, sl.predict(model, test_xs))
        bracket = f"{result.dual:.3f} to {result.primal:.3f}"
        yield [
            name,
            f"{seconds:.2f} s",
            ratio(baseline[-1].seconds, seconds),
            bracket,
            searches[-1],
            f"{accuracy:.1%}",
        ]
    model, result = fit(Gradient(C), xs, ys)
    curves["Gradient, above the optimum"] = [
        (r.seconds, 2 * r.passes + 1, 1 - OPTIMUM / r.primal) for r in result.history
    ]
    accuracy = sl.metrics.accuracy(test_ys, sl.predict(model, test_xs))
    yield [
        "Gradient",
        "",
        "",
        f"{result.primal:.3f}",
        2 * result.history[-1].passes + 1,
        f"{accuracy:.1%}",
    ]
    draw(curves, plot)


def draw(curves, path):
    figure = Figure((11, 4), layout="constrained")
    by_time, by_passes = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        seconds, passes, gaps = zip(*curve, strict=True)
        by_time.loglog(seconds, gaps)
        by_passes.loglog(passes, gaps, label=name)
    by_time.set(xlabel="seconds", ylabel="relative duality gap")
    by_passes.set(xlabel="passes of the oracle")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=90)


def seconds_per_pass(name, count):
    """Ten passes over `count` words, with C such that the sizes are equally hard."""
    xs, ys = (side[:count] for side in ocr_words(data_folder())[1])
    solver, _, general = name.partition(", ")
    kind = "a plain module" if general else "LinearChain"
    fit(DUAL[solver](tol=0.5), xs[:5], ys[:5], kind)
    history = fit(DUAL[solver](70 / count, max_passes=10), xs, ys, kind)[1].history
    return (history[-1].seconds - history[0].seconds) / history[-1].passes


def growth():
    for name in [*DUAL, "FrankWolfe, any model"]:
        runs = [run_python("-m", "benchmarks.solvers", "--once", name, n) for n in (6, 600, 6000)]
        times = [float(run[0]) for run in runs[1:]]
        extra = [run[2] - runs[0][2] for run in runs[1:]]
        yield [
            name,
            *map(milliseconds, times),
            ratio(times[1], times[0]),
            *(f"{e:.0f} MB" for e in extra),
        ]


def yeast():
    """C is chosen for each method on the last third of the training rows."""
    arrays = np.load(data_folder() / "yeast" / "yeast.npz")
    x, test_x = (
        np.column_stack([a, np.ones(len(a))]) for a in (arrays["X_train"], arrays["X_test"])
    )
    y, test_y = arrays["y_train"].astype(int), arrays["y_test"]

    def ours(chained):
        def train(x, y, C):
            model = sl.models.MultiLabel(x.shape[1], y.shape[1], chained=chained)
            OneSlack(C, batch_size=2000).fit(model, x, y)
            return lambda x: torch.stack(sl.predict(model, x)).numpy()

        return train

    def peer(x, y, C):
        return (
            OneVsRestClassifier(LinearSVC(C=C, loss="hinge", fit_intercept=False, max_iter=10**5))
            .fit(x, y)
            .predict
        )

    for name, train in {
        "independent": ours(False),
        "chained": ours(True),
        "scikit-learn one-against-rest": peer,
    }.items():
        held_out = {
            C: np.mean(train(x[:1000], y[:1000], C)(x[1000:]) != y[1000:]) for C in (0.1, 0.3, 1, 3)
        }
        best = min(held_out, key=held_out.get)
        yield [name, best, f"{np.mean(train(x, y, best)(test_x) != test_y):.4f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["ocr", "growth", "yeast"])
    parser.add_argument("--plot", default="solvers.png")
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        warnings.simplefilter("ignore", sl.errors.ConvergenceWarning)
        print(seconds_per_pass(arguments.once[0], int(arguments.once[1])))
        return
    print(describe_machine("scikit-learn"))
    if "ocr" in arguments.parts:
        header = ["Solver", "To a 0.5% gap", "Against the baseline", "Objective at `tol=1e-3`"]
        print_table([*header, "Oracle passes", "Test accuracy"], ocr(arguments.plot))
    if "growth" in arguments.parts:
        header = ["Solver", "A pass over 600 words", "Over 6,000", "Ratio"]
        print_table([*header, "Extra memory, 600", "6,000"], growth())
    if "yeast" in arguments.parts:
        print_table(["Labels", "C", "Test Hamming loss"], yeast())


if __name__ == "__main__":
    main()
