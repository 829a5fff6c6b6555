"""The latent SVM beside the partial CRF loss, with half of EWT's UPOS labels hidden at random."""

import argparse
import time
import warnings

import torch

import structlearn as sl
from benchmarks.data import treebank
from benchmarks.harness import data_folder, describe_machine, print_table
from structlearn.io import read_tagged
from structlearn.solvers import FrankWolfe, Gradient, Latent


def features(words):
    """Each word's nine features: a bias, its form, affixes and case, and its neighbours."""
    lower = ["", *map(str.lower, words), ""]
    for before, word, after, cased in zip(lower, lower[1:], lower[2:], words, strict=False):
        shape = cased[0].isupper(), cased.isalpha(), cased.isdigit()
        yield list(
            enumerate(["", word, word[:2], word[-1:], word[-2:], word[-3:], shape, before, after])
        )


def encode(sentences, index):
    """A sparse matrix for each sentence. Features that `index` lacks share its last column."""
    for words in sentences:
        columns = torch.tensor([[index.get(f, len(index)) for f in row] for row in features(words)])
        entries = torch.stack([torch.arange(columns.numel()) // 9, columns.flatten()])
        shape = len(words), len(index) + 1
        yield torch.sparse_coo_tensor(
            entries, torch.ones(columns.numel()), shape, check_invariants=False
        )


def rows(sentences, part):
    (words, tags), (test_words, test_tags) = (
        read_tagged(treebank(data_folder(), "ud_english_ewt", name), "upos")
        for name in ("train", part)
    )
    words, labels = words[:sentences], sorted({tag for row in tags for tag in row})
    seen = dict.fromkeys(f for sentence in words for row in features(sentence) for f in row)
    index = {feature: column for column, feature in enumerate(seen)}
    xs, test_xs = list(encode(words, index)), list(encode(test_words, index))
    ys, test_ys = (
        [torch.tensor([*map(labels.index, row)]) for row in side]
        for side in (tags[:sentences], test_tags)
    )
    torch.manual_seed(0)
    half = [y.where(torch.rand(len(y)) < 0.5, -100) for y in ys]
    svm = FrankWolfe(C=0.1, tol=0.05)
    crf = Gradient(C=3, loss="crf", optimizer="lbfgs", partial=True, max_passes=40)
    for name, share, solver, known in [
        ("`FrankWolfe`", "all", svm, ys),
        ("`Latent(FrankWolfe)`", "half", Latent(svm), half),
        ("`crf_loss(partial=True)`, L-BFGS", "half", crf, half),
    ]:
        model = sl.models.LinearChain(len(index) + 1, len(labels), sparse_grad=solver is not crf)
        began = time.perf_counter()
        history = solver.fit(model, xs, known).history
        seconds = time.perf_counter() - began
        accuracy = sl.metrics.accuracy(test_ys, sl.predict(model, test_xs))
        yield [name, share, f"{accuracy:.2%}", history[-1].passes, f"{seconds:.1f} s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, help="train on the first so many")
    parser.add_argument("--part", choices=["dev", "test"], default="test")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", sl.errors.ConvergenceWarning)  # L-BFGS has a budget
    print(describe_machine())
    header = ["Solver", "Labels", "Accuracy", "Passes or rounds", "Training"]
    print_table(header, rows(arguments.sentences, arguments.part))


if __name__ == "__main__":
    main()
