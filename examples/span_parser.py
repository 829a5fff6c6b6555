"""Train a constituency parser with the CRF loss, on a BiLSTM's score for each labelled span.

    python examples/span_parser.py train.mrg.gz test.mrg.gz --picture tree.png

It reads Penn Treebank trees, one a line, and is given the words and their tags. Punctuation, empty
elements, markup, function tags and all but the top of a unary chain are dropped. Trees are
binarised to the right, with the label "" on the spans that this adds. The other spans are scored as
brackets, less single words and whole sentences, so the F1 is not evalb's. It trains on sentences of
up to 40 words, and parses all.
"""

import argparse
import re
from collections import Counter
from fileinput import hook_compressed

import torch
from torch import nn
from torch.nn.utils import rnn

import structlearn as sl

SHOWN = "the/DT small/JJ parser/NN drew/VBD a/DT tree/NN that/WDT nobody/NN had/VBD seen/VBN"


def parse(line):
    """A tree's (word, tag) pairs, and the label of each span (first, last) once it is binary."""
    tokens, spans, stack = [], {}, [("", [])]  # each open phrase, and where its children start
    for tag, word, opening in re.findall(r"\(([^\s()]+) ([^\s()]+)\)|(\([A-Z]*)|\)", line):
        if opening:
            stack.append((opening[1:], []))
        elif not word:
            (label, starts), last = stack.pop(), len(tokens) - 1
            spans = {(first, last): "" for first in starts} | spans
            spans |= {(first, last): label for first in starts[:1] if label}
            stack[-1][1].extend(starts[:1])
        elif tag[0].isalpha() and tag not in ("CODE", "HYPH", "SU"):
            stack[-1][1].append(len(tokens))
            tokens.append((word.lower(), tag))
    return tokens, {(n, n): "" for n in range(len(tokens))} | spans


def read(path, longest=torch.inf):
    with hook_compressed(path, "r", encoding="utf-8") as lines:
        return zip(*[t for t in map(parse, lines) if 0 < len(t[0]) <= longest], strict=True)


class SpanParser(nn.Module):
    """A span's scores come from the states at its first word and at its last."""

    def __init__(self, sentences, num_labels, size=128):
        super().__init__()
        counts = Counter(name for tokens in sentences for token in tokens for name in token)
        common = [name for name, count in counts.items() if count > 2]  # the others share number 0
        self.numbers = {name: number for number, name in enumerate(common, 1)}
        self.weight = nn.Parameter(0.1 * torch.randn(len(common) + 1, size // 2))
        self.lstm = nn.LSTM(size, size, batch_first=True, bidirectional=True)
        self.ends = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * size, 2 * size))
        self.labels = nn.Sequential(nn.ReLU(), nn.Linear(size, num_labels))

    def forward(self, sentences):
        xs = [[[self.numbers.get(name, 0) for name in token] for token in x] for x in sentences]
        packed = rnn.pack_sequence([*map(torch.tensor, xs)], enforce_sorted=False)
        packed = packed._replace(data=self.weight[packed.data].flatten(1))
        states, lengths = rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        first, last = self.ends(states).chunk(2, 2)
        return sl.Constituents(self.labels(first[:, :, None] + last[:, None]), lengths=lengths)


def bracket_f1(trees, predictions, labelled):
    true, found = [
        {
            (index, first, last, labelled and label)
            for index, spans in enumerate(each)
            for (first, last), label in spans.items()
            if label and first < last and 2 * (last - first) + 1 < len(spans)
        }
        for each in (trees, predictions)
    ]
    return 2 * len(true & found) / (len(true) + len(found))


def draw(words, spans, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(8, 3), layout="constrained")
    phrases = [span for span, label in spans.items() if label]
    for first, last in phrases:
        depth = sum(start <= first and last <= end for start, end in phrases)
        bar = ax.barh(-depth, last - first + 0.9, left=first - 0.45, color="lightblue")
        ax.bar_label(bar, [spans[first, last]], label_type="center")
    ax.set(xticks=range(len(words)), xticklabels=words, yticks=[], frame_on=False)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--picture", help="where to draw the tree of a made-up sentence")
    parser.add_argument("--passes", type=int, default=6)
    arguments = parser.parse_args(argv)

    sentences, trees = read(arguments.train, longest=40)
    labels = sorted({label for spans in trees for label in spans.values()})
    ys = [torch.tensor([(*span, labels.index(tree[span])) for span in tree]) for tree in trees]
    torch.manual_seed(0)
    model = SpanParser(sentences, len(labels))
    sl.solvers.Gradient(
        C=100.0,
        loss="crf",
        optimizer=lambda parameters: torch.optim.Adam(parameters, 0.006),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7),
        max_passes=arguments.passes,
        batch_size=16,
        progress=True,
    ).fit(model, sentences, ys)

    def predict(sentences):
        outputs = sl.predict(model, sentences, batch_size=8)
        return [{(first, last): labels[k] for first, last, k in y.tolist()} for y in outputs]

    sentences, trees = read(arguments.test)
    parsed = predict(sentences)
    print(f"labelled bracket F1: {bracket_f1(trees, parsed, True):.2%}")
    print(f"unlabelled: {bracket_f1(trees, parsed, False):.2%}")
    right = [parse("(X (X x) " * len(tokens) + ")" * len(tokens))[1] for tokens in sentences]
    print(f"unlabelled, of right-branching trees: {bracket_f1(trees, right, False):.2%}")
    if arguments.picture:
        words, tags = zip(*[token.split("/") for token in SHOWN.split()], strict=True)
        draw(words, predict([[*zip(words, tags, strict=True)]])[0], arguments.picture)


if __name__ == "__main__":
    main()
