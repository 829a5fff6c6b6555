"""Train a dependency parser with the hinge, and write its trees as CoNLL-U.

    python examples/parser.py en_ewt-ud-train.conllu en_ewt-ud-dev.conllu -o parsed.conllu

The model is linear and arc-factored, on the features of McDonald et al. (2005). It reads the words
and their UPOS tags, and predicts heads without relations.
"""

import argparse
import zlib

import numpy as np
import torch

import structlearn as sl
from structlearn.errors import FileFormatError
from structlearn.io.output import atomic_write, check_writable
from structlearn.io.tokens import TokenFile

ATTRIBUTES = ["word", "suffix", "tag", "tag-1", "tag+1", "tag-2", "tag+2", "word-1", "word+1"]
# What a feature reads of the head, and of the dependent. Each is joined once with the arc's
# direction, and once with its direction and length.
TEMPLATES = [
    ("word tag", ""),
    ("", "word tag"),
    ("tag", "tag"),
    ("word", "word"),
    ("word tag", "tag"),
    ("tag", "word tag"),
    ("suffix tag", "tag"),
    ("tag", "suffix tag"),
    ("tag tag-1", "tag"),
    ("tag tag+1", "tag"),
    ("tag", "tag tag-1"),
    ("tag", "tag tag+1"),
    ("tag tag-1", "tag tag-1"),
    ("tag tag-1", "tag tag+1"),
    ("tag tag+1", "tag tag-1"),
    ("tag tag+1", "tag tag+1"),
    ("tag tag-1 tag-2", "tag"),
    ("tag tag+1 tag+2", "tag"),
    ("tag", "tag tag-1 tag-2"),
    ("tag", "tag tag+1 tag+2"),
    ("tag word-1", "tag"),
    ("tag word+1", "tag"),
    ("tag", "tag word-1"),
    ("tag", "tag word+1"),
]
# The two tags and the direction are also joined with how often each of these lies between the two
# words, and with how often their own tags do.
BETWEEN = ["VERB", "AUX", "NOUN", "PROPN", "PRON", "ADP", "PUNCT", "CCONJ", "SCONJ"]
LENGTHS = [2, 3, 4, 5, 6, 8, 11, 16]


def code(text):
    return zlib.crc32(text.encode())


class ArcFeatures:
    """The hashed features (T+1, T+1, M) of each sentence, made anew when asked for.

    A hash is the top bits of a sum of the attributes' codes times random numbers, modulo 2³². So
    the head's and the dependent's shares are found once per word, and only added for each arc.
    """

    def __init__(self, sentences, bits):
        self.bits = bits
        self.sentences = [self.encode(words, tags) for words, tags in sentences]
        random = np.random.default_rng(0)

        def odd_numbers(*shape):
            return random.integers(2**32, size=shape, dtype=np.uint32) | 1

        templates = TEMPLATES * 2 + [("tag", "tag")] * (len(BETWEEN) + 2)
        self.of_head, self.of_dependent = [
            odd_numbers(len(ATTRIBUTES), len(templates))
            * np.array([[name in names.split() for names in side] for name in ATTRIBUTES])
            for side in zip(*templates, strict=True)
        ]
        self.of_between = odd_numbers(len(BETWEEN) + 2)
        self.of_place = odd_numbers(2, len(LENGTHS) + 1, len(templates))  # by direction and length
        self.of_place[:, :, len(TEMPLATES) :] = self.of_place[:, :1, len(TEMPLATES) :]
        self.between_codes = np.array([code(tag) for tag in BETWEEN], np.uint32)

    @staticmethod
    def encode(words, tags):
        """The codes of each position's attributes, (T+1, len(ATTRIBUTES))."""
        words = ["<root>", *[word.lower() for word in words]]
        columns = {"word": words, "suffix": [word[-3:] for word in words], "tag": ["<root>", *tags]}
        codes = {name: np.pad([*map(code, texts)], 2) for name, texts in columns.items()}
        for name in ATTRIBUTES[len(columns) :]:
            codes[name] = np.roll(codes[name[:-2]], -int(name[-2:]))
        return np.stack([codes[name][2:-2] for name in ATTRIBUTES], 1).astype(np.uint32)

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        codes = self.sentences[index]
        tags, heads = codes[:, ATTRIBUTES.index("tag")], np.arange(len(codes))
        dependents = heads[:, None]
        left, right = np.minimum(heads, dependents), np.maximum(heads, dependents)
        hashes = self.of_place[1 * (heads > dependents), np.digitize(right - left, LENGTHS)]
        hashes += codes @ self.of_head
        hashes += (codes @ self.of_dependent)[:, None]

        common = (tags[:, None] == self.between_codes).cumsum(0, dtype=np.int32)
        own = (tags[:, None] == tags).cumsum(0, dtype=np.int32)
        counts = [common[right - 1] - common[left]]
        counts += [own[right - 1, end] - own[left, end] for end in (heads, dependents)]
        between = np.dstack(counts).clip(0, 2).view(np.uint32)
        hashes[:, :, -len(self.of_between) :] += between * self.of_between
        hashes >>= 32 - self.bits
        return torch.from_numpy(hashes.view(np.int32))


class Treebank:
    """The sentences of a CoNLL-U file."""

    def __init__(self, path):
        self.file = TokenFile(path, format="conllu")
        self.blocks = list(self.file)  # some may hold no words
        self.sentences = [sentence for sentence in self.blocks if sentence.rows]
        if not self.sentences:
            raise FileFormatError(self.file.name, "the file holds no words")

    def column(self, name):
        index = self.file.column(name)
        return [self.file.cells(sentence, index) for sentence in self.sentences]

    def features(self, bits):
        return ArcFeatures(zip(self.column("form"), self.column("upos"), strict=True), bits)

    def trees(self):
        """The heads of each sentence, which must form a tree with one root."""
        trees = []
        for sentence, heads in zip(self.sentences, self.column("head"), strict=True):
            try:
                trees.append(tree := torch.tensor([int(head) for head in heads]))
                sl.Dependencies(torch.zeros(1, len(tree) + 1, len(tree) + 1)).score(tree[None])
            except (ValueError, RuntimeError) as error:  # the latter for an overflow in older torch
                problem = f"the HEAD column of this sentence is not a tree ({error})"
                raise FileFormatError(self.file.name, problem, sentence.first_line) from None
        return trees

    def write(self, trees, path):
        """The file again with these heads. The old relations would not fit them."""
        trees, (head, relation) = iter(trees), map(self.file.column, ("head", "deprel"))
        with atomic_write(path) as output:
            for sentence in self.blocks:
                heads = next(trees).tolist() if sentence.rows else []
                for column, cells in [
                    (head, [str(number) for number in heads]),
                    (relation, ["dep" if number else "root" for number in heads]),
                ]:
                    text = self.file.render(sentence, cells, column)
                    sentence.lines = text.split("\n")[:-1]
                output.write(text.encode())


def nearest_projective(heads):
    """The projective tree that keeps the most arcs of a tree. Ties go to shorter arcs."""
    positions = torch.arange(len(heads) + 1)
    arcs = -(positions - positions[:, None]).abs().double() / len(positions) ** 2
    arcs[positions[1:], heads] += 1
    return sl.Dependencies(arcs[None], projective=True).argmax()[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a CoNLL-U file with heads")
    parser.add_argument("test", help="a CoNLL-U file to parse; it is scored if it has heads")
    parser.add_argument("-o", "--output", help="where to write the parsed file")
    parser.add_argument("--picture", help="where to draw the first tree of 10 to 12 words")
    parser.add_argument("--non-projective", action="store_true", help="let arcs cross")
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("-C", type=float, default=0.03)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument(
        "--bits", type=int, default=22, choices=range(1, 31), metavar="B", help="use 2^B weights"
    )
    arguments = parser.parse_args(argv)
    if arguments.output:
        check_writable(arguments.output)

    train, test = Treebank(arguments.train), Treebank(arguments.test)
    has_heads = any(head != "_" for heads in test.column("head") for head in heads)
    trees, expected = train.trees(), test.trees() if has_heads else None
    if not arguments.non_projective:
        given, trees = trees, [nearest_projective(heads) for heads in trees]
        changed = sum(not torch.equal(*pair) for pair in zip(given, trees, strict=True))
        print(f"{changed} of {len(trees)} training trees were non-projective; made them projective")

    model = sl.models.LinearArcs(2**arguments.bits, projective=not arguments.non_projective)
    solver = sl.solvers.Gradient(
        arguments.C, loss="hinge", lr=arguments.lr, max_passes=arguments.passes, progress=True
    )
    solver.fit(model, train.features(arguments.bits), trees)

    parsed = sl.predict(model, test.features(arguments.bits))
    if expected is not None:
        right = torch.cat(parsed) == torch.cat(expected)
        print(f"unlabelled attachment: {right.double().mean():.2%} of {len(right)} words")
    if arguments.output:
        test.write(parsed, arguments.output)
    if arguments.picture:
        n = next((n for n, heads in enumerate(parsed) if 10 <= len(heads) <= 12), 0)
        ax = sl.plot.trees(parsed[n], test.column("form")[n], truth=expected and expected[n])
        ax.figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
