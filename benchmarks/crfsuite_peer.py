"""python-crfsuite with a usual set of features. It imports no torch, so that its process is fair.

As a program: python -m benchmarks.crfsuite_peer FILE LABEL ALGORITHM MODEL
"""

import sys
from functools import cache
from itertools import groupby

import pycrfsuite

from structlearn.io.tokens import read_tagged

METHODS = {
    "ap": ("ap", {"max_iterations": 10}),
    "lbfgs": ("lbfgs", {"c2": 0.1, "max_iterations": 100}),
    "elastic": ("lbfgs", {"c1": 0.1, "c2": 0.1, "max_iterations": 100}),
}


@cache
def shape(word):
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word
    )
    return "".join(kind for kind, _ in groupby(kinds))


def features(words):
    lower = ["<s>", "<s>", *(word.lower() for word in words), "</s>", "</s>"]
    shapes = ["<s>", "<s>", *map(shape, words), "</s>"]
    return [
        [
            "bias",
            f"word={word}",
            *(f"lower{offset}={lower[i + offset]}" for offset in (-2, -1, 0, 1, 2)),
            *(f"prefix{size}={lower[i][:size]}" for size in (1, 2, 3)),
            *(f"suffix{size}={lower[i][-size:]}" for size in (1, 2, 3, 4)),
            *(f"shape{offset}={shapes[i + offset]}" for offset in (-1, 0, 1)),
            *(f"ending{offset}={lower[i + offset][-3:]}" for offset in (-1, 1)),
            f"left={lower[i - 1]} {lower[i]}",
            f"right={lower[i]} {lower[i + 1]}",
        ]
        for i, word in enumerate(words, 2)
    ]


def train(path, label, algorithm, model):
    trainer = pycrfsuite.Trainer(*METHODS[algorithm], verbose=False)
    for words, labels in zip(*read_tagged(path, label), strict=True):
        trainer.append(features(words), labels)
    trainer.train(model)


def load(model):
    """A function from sentences to their labels."""
    tagger = pycrfsuite.Tagger()
    tagger.open(str(model))
    return lambda sentences: [tagger.tag(features(words)) for words in sentences]


if __name__ == "__main__":
    train(*sys.argv[1:])
