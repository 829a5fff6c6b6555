from math import nan

import pytest
import torch
from hypothesis import strategies as st

import structlearn as sl
from tests.conformance.suite import Case, StructureSuite, bool_tensors, score_tensors


@pytest.fixture
def backend():
    """Candidates have no kernels, so every back end runs the same code."""
    return "numba"


class CandidatesCase(Case):
    def __init__(self, draw):
        self.rows, self.count = draw(st.integers(1, 3)), draw(st.integers(1, 5))
        self.mask = draw(st.none() | bool_tensors(self.rows, self.count))
        self.tensors = {"scores": draw(score_tensors(self.rows, self.count))}
        if self.mask is not None:
            self.tensors["scores"][~self.mask] = nan
        self.kind = draw(st.sampled_from(["0/1", "shared", "per row", "function"]))
        table = torch.arange(self.rows * self.count**2).view(self.rows, self.count, self.count) % 7
        self.table = (1 - torch.eye(self.count)) * {
            "0/1": torch.ones_like(table),
            "shared": table[:1].expand_as(table),
        }.get(self.kind, table)

    def costs_from(self, y_true):
        return self.table[torch.arange(self.rows), y_true]

    def build(self, tensors, **options):
        costs = {"shared": self.table[:1], "per row": self.table, "function": self.costs_from}
        return sl.Candidates(**tensors, mask=self.mask, costs=costs.get(self.kind), **options)

    def outputs(self, row):
        return [n for n in range(self.count) if self.mask is None or self.mask[row, n]]

    def score(self, tensors, row, y):
        return tensors["scores"][row, y]

    def cost(self, row, y_true, y):
        return float(self.table[row, y_true, y])

    def parts(self, row, y):
        return torch.arange(self.count) == y


class TestCandidates(StructureSuite):
    cases = st.composite(lambda draw: CandidatesCase(draw))()
