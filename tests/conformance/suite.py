"""The tests that every structure inherits.

A structure joins by subclassing `StructureSuite` with `cases`, a strategy of `Case`. A case states
the structure's meaning in plain Python, by listing and scoring each output.
"""

import copy
import pickle
from abc import ABC, abstractmethod
from math import inf

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import structlearn as sl

LOSSES = [sl.crf_loss, sl.hinge_loss, sl.perceptron_loss]


class Case(ABC):
    """One small batch. `tensors` maps the constructor's argument names to float64 scores."""

    rows: int
    tensors: dict[str, torch.Tensor]

    @abstractmethod
    def build(self, tensors, **options):
        """The structure, from scores like `self.tensors`, and `backend` or `validate`."""

    @abstractmethod
    def outputs(self, row):
        """Every output of a row, padded."""

    @abstractmethod
    def score(self, tensors, row, y):
        """A scalar tensor, differentiable in `tensors`."""

    @abstractmethod
    def cost(self, row, y_true, y):
        """A number."""

    @abstractmethod
    def parts(self, row, y):
        """The 0/1 tensor whose expectation the marginals are."""

    def is_feasible(self):
        return all(
            any(self.score(self.tensors, row, torch.as_tensor(y)) > -inf for y in self.outputs(row))
            for row in range(self.rows)
        )

    def leaves(self, dtype=torch.float64):
        return {k: v.to(dtype, copy=True).requires_grad_() for k, v in self.tensors.items()}

    def __repr__(self):
        return f"{type(self).__name__}({vars(self)})"


@st.composite
def score_tensors(draw, *shape):
    """Scores that are smooth, tied, all zero or far apart, and sometimes partly `-inf`."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    scores = torch.randn(shape, generator=generator, dtype=torch.float64)
    kind = draw(st.sampled_from(["smooth", "smooth", "tied", "zero", "far apart"]))
    scores = {
        "smooth": scores,
        "tied": scores.round(),
        "zero": scores * 0,
        "far apart": (scores * 400).round(),
    }[kind]
    forbidden = torch.rand(shape, generator=generator) < draw(st.sampled_from([0, 0, 0.2]))
    return scores.masked_fill(forbidden, -inf)


@st.composite
def bool_tensors(draw, *shape, share=0.7):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    return torch.rand(shape, generator=generator) < share


class StructureSuite:
    cases: st.SearchStrategy

    def draw(self, data):
        case = data.draw(self.cases)
        assume(case.is_feasible())
        return case

    @pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-3)])
    @given(data=st.data())
    def test_every_method_agrees_with_enumeration(self, backend, dtype, tolerance, data):
        case = self.draw(data)
        tensors = case.leaves(dtype)
        sl.testing.check_structure(
            case.build(tensors, backend=backend),
            case.outputs,
            score=lambda row, y: case.score(tensors, row, y),
            cost=case.cost,
            parts=case.parts,
            parameters=list(tensors.values()),
            tolerance=tolerance,
            seed=data.draw(st.integers(0, 100)),
            num_truths=2,
        )

    @given(data=st.data())
    def test_half_precision_is_computed_and_returned_in_float32(self, backend, data):
        case = self.draw(data)
        dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])
        mixed = {name: scores.to(data.draw(dtypes)) for name, scores in case.tensors.items()}
        narrow = case.build(mixed, backend=backend)
        wide = case.build({name: scores.float() for name, scores in mixed.items()}, backend=backend)
        y = wide.argmax()
        assert torch.equal(narrow.argmax(), y)
        for loss in LOSSES:
            torch.testing.assert_close(loss(narrow, y, "none"), loss(wide, y, "none"))
        assert narrow.score(y).dtype == narrow.log_partition().dtype == torch.float32

    @given(data=st.data())
    def test_inputs_are_unchanged_and_strides_and_modes_do_not_matter(self, backend, data):
        case = self.draw(data)
        before = {name: scores.clone() for name, scores in case.tensors.items()}

        def answers(tensors, **options):
            s = case.build(tensors, backend=backend, **options)
            y = s.argmax()
            losses = [loss(s, y, "none") for loss in LOSSES]
            return [y, s.loss_augmented_argmax(y), s.marginals(), s.entropy(), *losses]

        expected = answers(case.tensors)
        strided = {name: torch.stack([v, v], -1)[..., 0] for name, v in before.items()}
        torch.testing.assert_close(answers(strided), expected)
        torch.testing.assert_close(answers(case.leaves(), validate=False), expected)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                torch.testing.assert_close(answers(case.leaves()), expected)
        torch.testing.assert_close(case.tensors, before, rtol=0, atol=0, equal_nan=True)
        assert not any(scores.requires_grad for scores in case.tensors.values())

    @given(data=st.data())
    def test_a_leading_axis_is_accepted(self, backend, data):
        case = self.draw(data)
        s = case.build(case.tensors, backend=backend)
        truth, samples = s.argmax(), s.sample(3)
        for method in (s.score, s.log_prob, lambda y: s.cost(truth, y), lambda y: s.cost(y, truth)):
            torch.testing.assert_close(method(samples), torch.stack([method(y) for y in samples]))

    @given(data=st.data())
    def test_the_hinge_bounds_the_cost_of_the_prediction(self, backend, data):
        case = self.draw(data)
        s = case.build(case.tensors, backend=backend)
        truth = s.sample(1)[0]
        assert (sl.hinge_loss(s, truth, "none") >= s.cost(truth, s.argmax()) - 1e-9).all()

    @given(data=st.data())
    def test_copies_give_the_same_answers(self, data):
        case = self.draw(data)
        s = case.build(case.tensors)
        rebuilt = pytree.tree_map_only(torch.Tensor, torch.clone, s)
        for other in (rebuilt, copy.deepcopy(s), pickle.loads(pickle.dumps(s))):
            assert type(other) is type(s)
            torch.testing.assert_close(other.log_partition(), s.log_partition())
