"""Train a word segmenter with the hinge, on torch-struct's semi-Markov model.

    python examples/segmenter.py vi_vtb-ud-train.conllu vi_vtb-ud-dev.conllu

Vietnamese puts a space between syllables, and a word may have several. The model joins syllables
into words, and labels each word as a noun, a verb or neither. It reads CoNLL-U files.
"""

import argparse
import zlib
from itertools import pairwise
from math import inf

import torch
from torch import nn

import structlearn as sl
from structlearn.io import read_tagged

LABELS = {"NOUN": 1, "PROPN": 1, "VERB": 2}  # every other tag is 0, and so is the start
NUM_LABELS, NUM_FEATURES, WIDEST = 3, 2**18, 4


def segment_features(syllables, start, width):
    """The feature numbers of the segment `syllables[start : start + width]`."""
    inside = syllables[start : start + width] or [""]
    before, after = syllables[start - 1 : start], syllables[start + width : start + width + 1]
    shape = ["A" if s[:1].isupper() else "a" if s.isalpha() else "." for s in inside]
    first, last = inside[0].lower(), inside[-1].lower()
    features = [
        (width,),
        (" ".join(inside).lower(),),
        (width, first),
        (width, last),
        (width, before),
        (width, after),
        (before, first),
        (last, after),
        (shape, [s[:1].isupper() for s in before + after]),
    ]
    return [zlib.crc32(repr(named).encode()) % NUM_FEATURES for named in enumerate(features)]


def read(path):
    """Each sentence's features (T, WIDEST + 1, M), by start and width, and its output (T + 1,)."""
    xs, ys = [], []
    for words, tags in zip(*read_tagged(path, "upos"), strict=True):
        syllables, y = [], [0]
        for word, tag in zip(words, tags, strict=True):
            syllables += word.split(" ")
            y += [-1] * word.count(" ") + [LABELS.get(tag, 0)]
        starts, widths = range(len(syllables)), range(WIDEST + 1)
        xs.append(
            torch.tensor([[segment_features(syllables, t, w) for w in widths] for t in starts])
        )
        ys.append(torch.tensor(y))
    return xs, ys


class Segmenter(nn.Module):
    """A segment scores its features' weights for its label, and the move from the label before."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(NUM_FEATURES, NUM_LABELS))
        self.transitions = nn.Parameter(torch.zeros(NUM_LABELS, NUM_LABELS))

    def forward(self, xs):
        features = nn.utils.rnn.pad_sequence(xs, batch_first=True)
        segments = nn.functional.embedding(features, self.weight, sparse=True).sum(3)
        scores = segments[:, :, :, None, :] + self.transitions  # [start, width, previous, next]
        scores[:, 0, :, 1:] = -inf  # the label before the first word is 0
        lengths = torch.tensor([len(x) + 1 for x in xs])
        return sl.TorchStruct("SemiMarkovCRF", scores, lengths=lengths)


def words_of(y):
    """The (start, end) of each segment."""
    return list(pairwise((y >= 0).nonzero()[:, 0].tolist()))


def word_f1(ys, predictions):
    true, found = [
        {(index, word) for index, y in enumerate(outputs) for word in words_of(y)}
        for outputs in (ys, predictions)
    ]
    return 2 * len(true & found) / (len(true) + len(found))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("-C", type=float, default=0.3)
    arguments = parser.parse_args(argv)

    xs, ys = read(arguments.train)
    kept = [i for i, y in enumerate(ys) if all(end - start <= WIDEST for start, end in words_of(y))]
    print(f"skipped {len(ys) - len(kept)} of {len(ys)} sentences with words of over {WIDEST} parts")
    model = Segmenter()
    solver = sl.solvers.Gradient(
        arguments.C, loss="hinge", max_passes=arguments.passes, batch_size=16, progress=True
    )
    solver.fit(model, [xs[i] for i in kept], [ys[i] for i in kept])

    xs, ys = read(arguments.test)
    print(f"word F1: {word_f1(ys, sl.predict(model, xs, batch_size=16)):.2%}")
    print(f"with a word for each syllable: {word_f1(ys, [y.clamp(min=0) for y in ys]):.2%}")


if __name__ == "__main__":
    main()
