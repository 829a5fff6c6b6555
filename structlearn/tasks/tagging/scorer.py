"""What gives a tagger's tokens their scores. The rest of `Tagger` sees only chains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from structlearn.io.model_file import Contents, ModelFile
from structlearn.kernels.runtime.compiled import Array
from structlearn.models.inference import Inputs, in_mode
from structlearn.solvers import Check, Result
from structlearn.structures.chain import Chain
from structlearn.tasks.tagging.label_set import LabelSet

Sentences = Sequence[Sequence[Any]]
Callback = Callable[[Check], bool | None]


class Scorer(ABC):
    """Turns sentences into chains, and learns to.

    Args:
        params: the tagger's arguments, by name.
        label_set: the K labels, with their constraints and costs.
        device: where to predict.

    Attributes:
        model: set by `train` before its first check, and by `read`. It takes a list of what
            `encode` gives. Its `Chain` obeys the constraints, has transitions (K, K), and has one
            unmasked position for each token. Given no sentences, it gives a chain of no rows.
    """

    quick_to_train: ClassVar[bool] = False
    """Whether to calibrate on a second model, rather than withhold sentences from this one."""

    model: nn.Module

    def __init__(self, params: dict[str, Any], label_set: LabelSet, device: torch.device) -> None:
        self.params, self.label_set, self.device = params, label_set, device

    @abstractmethod
    def train(
        self, X: Sentences, ys: Sequence[Tensor], callback: Callback | None, **options: Any
    ) -> Result | None:
        """Fit `model` to the label numbers `ys`, as a solver's `fit` does, interrupts included.

        `callback` is a solver's. `options` are `sample_weight`, `checkpoint` and `resume`.
        """

    def finish(self) -> nn.Module:
        """`model` as it is to be kept, once it holds its last weights."""
        return self.model

    @abstractmethod
    def encode(self, sentences: Sentences) -> Sequence[Any]:
        """The model's input for each sentence, which may be empty."""

    def chains(self, xs: Sequence[Any]) -> Iterator[tuple[Array, Chain]]:
        """Batches that cover the encoded sentences: their indices (B,), and their chain."""
        inputs = Inputs(self.model, xs)
        for indices in inputs.group(None):
            with torch.no_grad(), in_mode(self.model, training=False):
                chain = self.model(inputs.take(indices))
            yield indices, chain

    @abstractmethod
    def contents(self) -> Contents:
        """What `read` needs. The tagger adds the labels and its own arguments."""

    @abstractmethod
    def read(self, file: ModelFile) -> Self:
        """Take the model from a file, checking every size and index."""
