"""`structlearn tag train` with its defaults, beside python-crfsuite. Times are whole processes."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import structlearn as sl
from benchmarks import crfsuite_peer
from benchmarks.data import treebank
from benchmarks.harness import (
    compare,
    data_folder,
    describe_machine,
    print_table,
    ratio,
    run_python,
)

TREEBANKS = {
    "ewt-upos": ("ud_english_ewt", "upos"),
    "ewt-xpos": ("ud_english_ewt", "xpos"),
    "vietnamese": ("ud_vietnamese_vtb", "upos"),
    "lithuanian-xpos": ("ud_lithuanian_alksnis", "xpos"),
}
# Our options, and CRFsuite's algorithm.
METHODS = {
    "default": ([], "ap"),
    "crf": (["--loss", "crf"], "lbfgs"),
    "upos": (["--features", "upos"], "ap"),
}
RUNS = [
    *(f"{name}:default" for name in [*TREEBANKS, "wnut17"]),
    *(f"{name}:crf" for name in ["ewt-upos", "vietnamese", "wnut17"]),
    "ewt-xpos:upos",
]


def files(name):
    if name == "wnut17":
        folder = data_folder() / name
        return folder / "wnut17train.conll", folder / "emerging.test.annotated", "2"
    folder, label = TREEBANKS[name]
    return *(treebank(data_folder(), folder, part) for part in ("train", "test")), label


def train_ours(path, model, *options):
    return run_python("-m", "structlearn", "tag", "train", path, "-o", model, "-q", *options)[1:]


def measure(run, scratch):
    name, method = run.split(":")
    (train, test, label), (options, algorithm) = files(name), METHODS[method]
    ours, theirs = scratch / "ours", scratch / "theirs"
    seconds, peak = train_ours(train, ours, "--label", label, *options)
    column = ["upos"] * (method == "upos")
    _, their_seconds, _ = run_python(
        "-m", "benchmarks.crfsuite_peer", train, label, algorithm, theirs, *column
    )

    words, truth = crfsuite_peer.read(test, label, *column)
    tokens = [[{"word": w, "upos": u} for w, u in s] for s in words] if column else words
    taggers = {
        "ours": partial(sl.Tagger.load(ours).predict, tokens),
        "theirs": partial(crfsuite_peer.load(theirs), words),
    }
    report = sl.metrics.entity_report if name == "wnut17" else sl.metrics.label_report
    scores = [report(truth, tag()).overall.f1 for tag in taggers.values()]
    took = compare(taggers, rounds=2)
    return [
        f"{name}, {method}",
        "{:.2%} / {:.2%}".format(*scores),
        f"{seconds:.1f} s / {their_seconds:.1f} s, {ratio(their_seconds, seconds)}",
        f"{sum(map(len, words)) / took['ours']:,.0f}, {ratio(took['theirs'], took['ours'])}",
        "{:.1f} / {:.1f} MB".format(*(model.stat().st_size / 1e6 for model in (ours, theirs))),
        f"{peak:,.0f} MB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS, help=f"default: {' '.join(RUNS)}")
    runs = parser.parse_args().runs
    print(describe_machine("python-crfsuite"))
    with tempfile.TemporaryDirectory() as folder:
        for options in ([], ["--loss", "crf"]):  # fills the cache of kernels
            train_ours(
                treebank(data_folder(), "ud_marathi_ufal", "train"), Path(folder, "ours"), *options
            )
        header = [
            "Data, method",
            "Test score",
            "Training",
            "Words tagged a second",
            "Model",
            "Peak memory",
        ]
        print_table(header, (measure(run, Path(folder)) for run in runs))


if __name__ == "__main__":
    main()
