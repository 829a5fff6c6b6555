"""The conformance suites on the Triton kernels, and on a card for the other structures too."""

import pytest
import torch
from hypothesis import Phase, settings
from torch.utils import _pytree as pytree

from tests.conformance import (
    test_boxes,
    test_candidates,
    test_chain,
    test_dependencies,
    test_recurrences,
)


class OnDevice:
    """Moves each case of a suite to the `device`."""

    test_copies_give_the_same_answers = None  # it takes no back end

    @pytest.fixture(autouse=True)
    def _place(self, request, monkeypatch, device):
        self.device = device
        if device.type == "cpu":
            # The interpreter takes a second over an example, and minutes to shrink a failure.
            test, name = request.function.__func__, "_hypothesis_internal_use_settings"
            usual = getattr(test, name)
            count = min(usual.max_examples, 10 if "enumeration" in request.node.name else 3)
            fewer = settings(usual, max_examples=count, phases=[Phase.generate])
            monkeypatch.setattr(test, name, fewer)

    def draw(self, data):
        case = super().draw(data)
        score, parts = case.score, case.parts
        vars(case).update(pytree.tree_map_only(torch.Tensor, self._move, vars(case)))
        case.score = lambda *arguments: self._move(score(*arguments))
        case.parts = lambda row, y: parts(row, y.cpu())
        return case

    def _move(self, tensor):
        return tensor.to(self.device)


class TestChain(OnDevice, test_chain.TestChain):
    pass


class TestBoxes(OnDevice, test_boxes.TestBoxes):
    pass


class TestProjective(OnDevice, test_dependencies.TestProjective):
    pass


class TestNonProjective(OnDevice, test_dependencies.TestNonProjective):
    pass


class TestSegments(OnDevice, test_recurrences.TestSegments):
    pass


class TestConstituents(OnDevice, test_recurrences.TestConstituents):
    pass


class TestAlignment(OnDevice, test_recurrences.TestAlignment):
    pass


class TestOwnRecurrence(OnDevice, test_recurrences.TestOwnRecurrence):
    pass


@pytest.mark.cuda
class WithoutTriton(OnDevice):
    @pytest.fixture
    def device(self, card):
        return card

    @pytest.fixture
    def backend(self):
        return "auto"


class TestCandidates(WithoutTriton, test_candidates.TestCandidates):
    pass
