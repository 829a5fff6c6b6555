"""Train a word segmenter with the hinge, on a semi-Markov model.

    python examples/segmenter.py vi_vtb-ud-train.conllu vi_vtb-ud-dev.conllu --picture words.png

Vietnamese puts a space between syllables, and a word may have several. The model joins syllables
into words, and labels each word as a noun, a verb or neither. It reads CoNLL-U files.
"""

import argparse
import zlib
from itertools import pairwise

import torch
from torch import nn

import structlearn as sl
from structlearn.io import read_tagged

LABELS = {"NOUN": 1, "PROPN": 1, "VERB": 2}  # every other tag is 0
NUM_LABELS, NUM_FEATURES, WIDEST = 3, 2**18, 4


def segment_features(syllables, start, width):
    """The feature numbers of the segment `syllables[start : start + width]`."""
    inside = syllables[start : start + width]
    before, after = syllables[start - 1 : start], syllables[start + width : start + width + 1]
    shape = ["A" if s[:1].isupper() else "a" if s.isalpha() else "." for s in inside]
    first, last = inside[0].lower(), inside[-1].lower()
    features = [(width,), (" ".join(inside).lower(),), (before, first), (last, after)]
    features += [(width, near) for near in (first, last, before, after)]
    features += [(shape, [s[:1].isupper() for s in before + after])]
    return [zlib.crc32(repr(named).encode()) % NUM_FEATURES for named in enumerate(features)]


def read(path):
    """Each sentence's syllables, and its output (T,): a label where a word ends, and else -1."""
    sentences, ys = [], []
    for words, tags in zip(*read_tagged(path, "upos"), strict=True):
        y = [[-1] * w.count(" ") + [LABELS.get(tag, 0)] for w, tag in zip(words, tags, strict=True)]
        sentences.append(" ".join(words).split(" "))
        ys.append(torch.tensor([entry for word in y for entry in word]))
    return sentences, ys


def encode(syllables):
    """The features (T, WIDEST, M) of every segment, by its start and its width."""
    starts, widths = range(len(syllables)), range(1, WIDEST + 1)
    return torch.tensor([[segment_features(syllables, t, w) for w in widths] for t in starts])


class Segmenter(nn.Module):
    """A segment scores its features' weights for its label, and the move from the label before."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(NUM_FEATURES, NUM_LABELS))
        self.transitions = nn.Parameter(torch.zeros(NUM_LABELS, NUM_LABELS))

    def forward(self, xs):
        features = nn.utils.rnn.pad_sequence(xs, batch_first=True)
        scores = nn.functional.embedding(features, self.weight, sparse=True).sum(3)
        return sl.Segments(scores, self.transitions, lengths=torch.tensor([len(x) for x in xs]))


def words_of(y):
    """The (start, end) of each segment."""
    return list(pairwise([0, *((y >= 0).nonzero()[:, 0] + 1).tolist()]))


def word_f1(ys, predictions):
    true, found = [
        {(index, word) for index, y in enumerate(outputs) for word in words_of(y)}
        for outputs in (ys, predictions)
    ]
    return 2 * len(true & found) / (len(true) + len(found))


def draw(sentences, ys, predictions, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(10, 3), layout="constrained")
    for row, n in enumerate([n for n, y in enumerate(ys) if len(y) <= 14][:6]):
        for start, end in words_of(predictions[n]):
            colour = ["0.92", "lightblue", "moccasin"][predictions[n][end - 1]]
            edge = "none" if (start, end) in words_of(ys[n]) else "red"
            ax.barh(-row, end - start - 0.1, 0.7, start, color=colour, edgecolor=edge)
            word = " ".join(sentences[n][start:end])
            ax.text((start + end - 0.1) / 2, -row, word, ha="center", va="center", size=8.5)
    ax.set_title("nouns are blue, verbs yellow, and wrongly cut words have a red edge")
    ax.axis("off")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--picture", help="where to draw the words of the first short sentences")
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("-C", type=float, default=0.3)
    arguments = parser.parse_args(argv)

    sentences, ys = read(arguments.train)
    kept = [i for i, y in enumerate(ys) if all(end - start <= WIDEST for start, end in words_of(y))]
    print(f"skipped {len(ys) - len(kept)} of {len(ys)} sentences with words of over {WIDEST} parts")
    solver = sl.solvers.Gradient(
        arguments.C, loss="hinge", max_passes=arguments.passes, batch_size=16, progress=True
    )
    solver.fit(model := Segmenter(), [encode(sentences[i]) for i in kept], [ys[i] for i in kept])

    sentences, ys = read(arguments.test)
    predictions = sl.predict(model, [*map(encode, sentences)])
    print(f"word F1: {word_f1(ys, predictions):.2%}")
    print(f"with a word for each syllable: {word_f1(ys, [y.clamp(min=0) for y in ys]):.2%}")
    if arguments.picture:
        draw(sentences, ys, predictions, arguments.picture)


if __name__ == "__main__":
    main()
