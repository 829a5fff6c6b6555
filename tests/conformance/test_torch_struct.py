import itertools
from math import nan

import pytest
import torch
from hypothesis import strategies as st

import structlearn as sl
from tests.conformance.suite import Case, StructureSuite, score_tensors


@pytest.fixture
def backend():
    return "torch"


class AdapterCase(Case):
    """Scores that are NaN wherever no output has a part."""

    def fill(self, draw, *shape):
        lengths = st.lists(st.integers(0, self.size), min_size=self.rows, max_size=self.rows)
        self.lengths = draw(st.none() | lengths)
        self.shape = shape
        scores = draw(score_tensors(self.rows, *shape))
        for row in range(self.rows):
            used = sum(self.parts(row, torch.tensor(y)) for y in self.outputs(row))
            scores[row][used == 0] = nan
        self.tensors = {"scores": scores}

    def length(self, row):
        return self.size if self.lengths is None else self.lengths[row]

    def build(self, tensors, **options):
        device = tensors["scores"].device
        lengths = None if self.lengths is None else torch.tensor(self.lengths, device=device)
        return sl.TorchStruct(self.kind, **tensors, lengths=lengths, **options)

    def score(self, tensors, row, y):
        return tensors["scores"][row][self.parts(row, y)].double().sum()

    def parts(self, row, y):
        marks = torch.zeros(self.shape, dtype=torch.bool)
        for part in self.listed_parts(y.tolist()):
            marks[part] = True
        return marks


class SegmentsCase(AdapterCase):
    kind = "SemiMarkovCRF"

    def __init__(self, draw):
        self.rows, self.size = draw(st.integers(1, 3)), draw(st.sampled_from([4, 5, 3, 2, 1]))
        self.widest, self.labels = draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from([2, 1]))
        self.fill(draw, self.size - 1, self.widest + 1, self.labels, self.labels)

    def listed_parts(self, y):
        ends = [t for t, label in enumerate(y) if label >= 0]
        return [(a, b - a, y[a], y[b]) for a, b in itertools.pairwise(ends)]

    def outputs(self, row):
        for y in itertools.product(range(-1, self.labels), repeat=self.length(row)):
            fits = all(part[1] <= self.widest for part in self.listed_parts(y))
            if fits and -1 not in y[:1] + y[-1:]:
                yield [*y, *[-100] * (self.size - len(y))]

    def cost(self, row, y_true, y):
        return sum(a != b for a, b in zip(y_true.tolist(), y.tolist(), strict=True))


def bracketings(first, last):
    if first == last:
        yield [(first, last)]
    for split in range(first, last):
        for left, right in itertools.product(
            bracketings(first, split), bracketings(split + 1, last)
        ):
            yield [(first, last), *left, *right]


class SpansCase(AdapterCase):
    kind = "TreeCRF"

    def __init__(self, draw):
        self.rows = draw(st.integers(1, 3))
        self.size, self.labels = draw(st.sampled_from([(3, 2), (5, 1), (2, 3), (1, 2), (0, 2)]))
        self.fill(draw, self.size, self.size, self.labels)

    def listed_parts(self, y):
        return [tuple(span) for span in y if span[0] >= 0]

    def outputs(self, row):
        for spans in bracketings(0, self.length(row) - 1) if self.length(row) else [[]]:
            for labels in itertools.product(range(self.labels), repeat=len(spans)):
                y = torch.full((max(2 * self.size - 1, 0), 3), -100)
                for slot, (span, label) in enumerate(zip(spans, labels, strict=True)):
                    y[slot] = torch.tensor([*span, label])
                yield y.numpy()

    def cost(self, row, y_true, y):
        return len({*self.listed_parts(y.tolist())} - {*self.listed_parts(y_true.tolist())})


class TestSegments(StructureSuite):
    cases = st.composite(lambda draw: SegmentsCase(draw))()


class TestSpans(StructureSuite):
    cases = st.composite(lambda draw: SpansCase(draw))()
