"""python-crfsuite with a usual set of features. It imports no torch, so that its process is fair.

As a program: python -m benchmarks.crfsuite_peer FILE LABEL METHOD MODEL [FEATURE COLUMN]
"""

import sys
from functools import cache
from itertools import combinations, groupby

import pycrfsuite

from structlearn.io.tokens import TokenFile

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


def with_column(sentence):
    """The features of (word, value) pairs. The values count in the usual windows of chunking."""
    words, values = zip(*sentence, strict=True)
    padded, spans = ["<s>", "<s>", *values, "</s>", "</s>"], combinations(range(6), 2)
    windows = [(begin, end) for begin, end in spans if end - begin <= 3]
    return [
        own + [f"column{a}:{b}={' '.join(padded[i + a : i + b])}" for a, b in windows]
        for i, own in enumerate(features(words))
    ]


def featurised(sentence):
    return features(sentence) if isinstance(sentence[0], str) else with_column(sentence)


def read(path, label, column=None):
    """Sentences of words, or with a `column` of (word, value) pairs, and their labels."""
    file = TokenFile(path)
    words, labels, *more = file.tagged(*map(file.column, filter(None, [label, column])))
    if more:
        words = [list(zip(*pair, strict=True)) for pair in zip(words, *more, strict=True)]
    return words, labels


def train(path, label, method, model, column=None):
    trainer = pycrfsuite.Trainer(*METHODS[method], verbose=False)
    for sentence, labels in zip(*read(path, label, column), strict=True):
        trainer.append(featurised(sentence), labels)
    trainer.train(model)


def load(model):
    """A function from sentences to their labels."""
    tagger = pycrfsuite.Tagger()
    tagger.open(str(model))
    return lambda sentences: [tagger.tag(featurised(sentence)) for sentence in sentences]


if __name__ == "__main__":
    train(*sys.argv[1:])
