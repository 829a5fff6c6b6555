import itertools
from math import nan

import torch
from hypothesis import strategies as st

import structlearn as sl
from tests.conformance.suite import Case, StructureSuite, score_tensors


def all_boxes(height, width):
    lines, columns = (itertools.combinations(range(side + 1), 2) for side in (height, width))
    return [[x1, y1, x2, y2] for (y1, y2), (x1, x2) in itertools.product(lines, columns)]


def cells_of(box):
    x1, y1, x2, y2 = map(int, box)
    return set(itertools.product(range(y1, y2), range(x1, x2)))


class BoxesCase(Case):
    def __init__(self, draw):
        self.rows = draw(st.integers(1, 3))
        self.shape = draw(st.integers(1, 3)), draw(st.integers(1, 4))
        self.tensors = {"cells": draw(score_tensors(self.rows, *self.shape))}
        leading = draw(st.sampled_from([None, (), (self.rows,)]))
        if leading is not None:
            self.tensors["size_scores"] = draw(score_tensors(*leading, *self.shape))
        own_shape = st.tuples(*[st.integers(1, side) for side in self.shape])
        self.shapes = draw(st.none() | st.lists(own_shape, min_size=self.rows, max_size=self.rows))
        for scores in self.tensors.values():
            for row, (height, width) in enumerate(self.shapes or []):
                if scores.dim() == 3:
                    scores[row, height:] = scores[row, :, width:] = nan
        self.costs = draw(st.sampled_from([1.0, 1.0, 0, 7.5]))

    def build(self, tensors, **options):
        shapes = self.shapes and torch.tensor(self.shapes, device=tensors["cells"].device)
        return sl.Boxes(**tensors, shapes=shapes, costs=self.costs, **options)

    def outputs(self, row):
        return all_boxes(*(self.shapes[row] if self.shapes else self.shape))

    def score(self, tensors, row, y):
        x1, y1, x2, y2 = y.tolist()
        score = tensors["cells"][row, y1:y2, x1:x2].double().sum()
        if "size_scores" not in tensors:
            return score
        sizes = tensors["size_scores"]
        return score + (sizes if sizes.dim() == 2 else sizes[row])[y2 - y1 - 1, x2 - x1 - 1]

    def cost(self, row, y_true, y):
        a, b = cells_of(y_true), cells_of(y)
        return self.costs * (1 - len(a & b) / len(a | b))

    def parts(self, row, y):
        x1, y1, x2, y2 = y.tolist()
        covered = torch.zeros(self.shape)
        covered[y1:y2, x1:x2] = 1
        return covered


class TestBoxes(StructureSuite):
    cases = st.composite(lambda draw: BoxesCase(draw))()
