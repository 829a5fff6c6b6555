from math import nan

import torch
from hypothesis import strategies as st

import structlearn as sl
from tests.conformance.suite import Case, StructureSuite, bool_tensors, score_tensors
from tests.conformance.test_boxes import all_boxes, cells_of
from tests.conformance.test_candidates import backend  # noqa: F401


class ListedBoxesCase(Case):
    def __init__(self, draw):
        self.rows, self.count = draw(st.integers(1, 3)), draw(st.integers(1, 5))
        self.mask = draw(st.none() | bool_tensors(self.rows, self.count))
        self.tensors = {"scores": draw(score_tensors(self.rows, self.count))}
        shape = torch.Size((*draw(st.sampled_from([(), (1,), (self.rows,)])), self.count))
        listed = [draw(st.sampled_from(all_boxes(3, 4))) for _ in range(shape.numel())]
        self.boxes = torch.tensor(listed).view(*shape, 4)
        if self.mask is not None:
            self.tensors["scores"][~self.mask] = nan
            if shape == self.mask.shape:
                self.boxes = self.boxes.half().masked_fill(~self.mask[:, :, None], nan)
        self.costs = draw(st.sampled_from([1.0, 7.5]))

    def build(self, tensors, **options):
        return sl.Candidates.of_boxes(
            tensors["scores"], self.boxes, mask=self.mask, costs=self.costs, **options
        )

    def outputs(self, row):
        return [n for n in range(self.count) if self.mask is None or self.mask[row, n]]

    def score(self, tensors, row, y):
        return tensors["scores"][row, y]

    def cost(self, row, y_true, y):
        a, b = (cells_of(self.boxes.expand(self.rows, -1, -1)[row, n]) for n in (y_true, y))
        return self.costs * (1 - len(a & b) / len(a | b))

    def parts(self, row, y):
        return torch.arange(self.count) == y


class TestListedBoxes(StructureSuite):
    cases = st.composite(lambda draw: ListedBoxesCase(draw))()
