"""From sentences to labels."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from structlearn import metrics
from structlearn.errors import InputError
from structlearn.io.model_file import Contents, ModelFile
from structlearn.io.text import PathLike
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.labels import schemes
from structlearn.padding import PAD
from structlearn.solvers.base import check_positive
from structlearn.solvers.result import Check
from structlearn.structures.chain import Chain
from structlearn.tasks.estimator import Estimator
from structlearn.tasks.tagging.label_set import MAX_LABELS, LabelSet
from structlearn.tasks.tagging.linear import LinearScorer
from structlearn.tasks.tagging.scorer import Scorer, Sentences
from structlearn.tasks.tagging.token_features import as_sentences


@dataclass(eq=False, repr=False)
class Tagger(Estimator):
    """Labels each token of a sentence, with a linear chain. It follows scikit-learn's habits.

    A sentence is a list of words, which get built-in features that assume no language; or a list of
    the feature dicts that sklearn-crfsuite takes. Labels are strings or integers.

    Args:
        C: the weight of the summed losses; by default 0.1 for the hinge and 5 for the CRF loss.
        solver: "frank-wolfe" (the default), "cutting-plane", "one-slack", "perceptron", "lbfgs",
            "gradient", or "hmm" for a hidden Markov model of the words alone.
        loss: "hinge", "crf" or "perceptron". Either of `solver` and `loss` implies the other.
        tol: the relative duality gap at which to stop; 0.2 by default. If neither this nor
            `max_passes` is given, L-BFGS makes at most 50 passes.
        max_passes, max_seconds, seed, progress: passed to the solver.
        scheme: "BIO", "IOB1", "BIOES" or "BILOU" if labels mark entities, None if they do not, or
            "auto" to tell from the labels. Predictions then always follow the scheme.
        miss_cost: with a scheme, the hinge's cost for calling an entity's token O. Every other
            mistake costs 1. A higher cost trades precision for recall.
        backbone: a text encoder on Hugging Face, or its folder, to fine-tune in place of the
            features.
        lr, batch_size: the learning rate and the sentences in a step, for a backbone or the
            gradient solver.
        max_length: the most pieces of words that a backbone sees at once.
        frozen_layers: how many of a backbone's first layers are not trained, which saves time.
        device: "cpu", "cuda", "cuda:N" or "auto".

    Attributes:
        model_: the fitted `LinearChain`.
        result_: the solver's `Result`, without its state; None for an HMM and after `load`. With
            `dev`, it describes the pass of the lowest objective, which need not be the one kept.
    """

    C: float | None = None
    _: KW_ONLY
    solver: str | None = None
    loss: str | None = None
    tol: float | None = None
    max_passes: int | None = None
    max_seconds: float | None = None
    scheme: str | None = "auto"
    miss_cost: float = 3.0
    backbone: PathLike | None = None
    lr: float | None = None
    batch_size: int | None = None
    max_length: int | None = None
    frozen_layers: int = 0
    seed: int = 0
    device: str | torch.device = "cpu"
    progress: bool = False

    _KIND, _VERSION = "tagger", 1

    def __post_init__(self) -> None:
        self._columns: dict[str, Any] = {}  # those of the training file, for the command line

    @property
    def classes_(self) -> list[Any]:
        """The labels, in the order of the model's weights."""
        self._check_fitted()
        return list(self._label_set.labels)

    @property
    def scheme_(self) -> str | None:
        """The scheme that the labels follow, if they mark entities."""
        self._check_fitted()
        return self._label_set.scheme

    @property
    def transitions_(self) -> Tensor:
        """The score of each move, (K, K) as [previous, next]; `-inf` if the scheme forbids it."""
        self._check_fitted()
        chain: Chain = self.model_([])
        return chain.transitions.detach().cpu().clone()

    def fit(
        self,
        X: Sentences,
        y: Sentences,
        *,
        dev: tuple[Sentences, Sentences] | None = None,
        sample_weight: Any = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Train on the sentences `X` and their labels `y`.

        After Ctrl-C the tagger holds the best model so far, and `TrainingInterrupted` is raised.

        Args:
            X, y: n lists of tokens, and n lists of labels of the same lengths.
            dev: held-out (X, y). The pass of the best `score` on it is kept.
            sample_weight, checkpoint, resume: as in a solver's `fit`.
        """
        check_positive("miss_cost", self.miss_cost)
        X, y = _paired(X, y)
        if not any(X):
            raise InputError("X holds no tokens: there is nothing to fit")
        options = {"sample_weight": sample_weight, "checkpoint": checkpoint, "resume": resume}
        with self._fitting(checkpoint, resume) as device:
            label_set, ys = LabelSet.learn(y, self.scheme)
            scorer = self._new_scorer(label_set, device)
            best = None if dev is None else _BestPass(scorer, *_paired(*dev))

            def finish() -> nn.Module:
                if best is not None:
                    best.restore()
                self._scorer = scorer
                return scorer.finish()

            self._train(lambda: scorer.train(X, ys, best, **options), finish)
        return self

    def _new_scorer(self, label_set: LabelSet, device: torch.device) -> Scorer:
        kind: type[Scorer] = LinearScorer
        if self.backbone is not None:  # this imports transformers, which takes seconds
            kind = import_module("structlearn.tasks.tagging.backbone").BackboneScorer
        return kind(self.get_params(), label_set, device)

    @property
    def _label_set(self) -> LabelSet:
        return self._scorer.label_set

    def _takes_dicts(self) -> bool:
        return isinstance(self._scorer, LinearScorer) and self._scorer.features.templates is None

    def predict(self, X: Sentences) -> list[list[Any]]:
        """The best labels for each sentence."""
        return _decode(*self._encode(X))

    def predict_marginals(self, X: Sentences) -> list[list[dict[Any, float]]]:
        """For each token, the probability of each label.

        Only the CRF loss and the HMM train these as probabilities. After other losses they rank
        labels and tokens by confidence, but are not calibrated.
        """
        scorer, xs = self._encode(X)
        labels = self._label_set.labels
        rows = _for_each(scorer, xs, Chain.marginals)
        return [[dict(zip(labels, token, strict=True)) for token in row.tolist()] for row in rows]

    def _encode(self, X: Sentences) -> tuple[Scorer, Sequence[Any]]:
        self._check_fitted()
        return self._scorer, self._scorer.encode(as_sentences(X, "X"))

    def score(self, X: Sentences, y: Sentences) -> float:
        """Entity F1 if the labels mark entities, and otherwise the share of right labels."""
        X, y = _paired(X, y)
        return _score(y, self.predict(X), self._label_set)

    @classmethod
    def load(cls, path: PathLike, *, device: str | torch.device = "cpu") -> Self:
        """Read a file that `save` wrote. Loading never runs code."""
        return cls._load(path, device)

    def _contents(self) -> Contents:
        arrays, details = self._scorer.contents()
        labels = {"labels": self._label_set.labels, "scheme": self._label_set.scheme}
        return Contents(arrays, details | labels | {"columns": self._columns})

    def _restore(self, file: ModelFile, device: torch.device) -> nn.Module:
        with file.checking():
            label_set = _read_labels(file)
            label_set.constraints()
        self._scorer = self._new_scorer(label_set, device).read(file)
        self._columns = file.detail("columns", dict)
        return self._scorer.model


def _read_labels(file: ModelFile) -> LabelSet:
    labels, scheme = file.detail("labels", list), file.details.get("scheme")
    sound = (
        set(map(type, labels)) in ({str}, {int}, {bool})
        and len(set(labels)) == len(labels) <= MAX_LABELS
    )
    file.require(sound, "its labels are not distinct strings or integers")
    return LabelSet(labels, None if scheme is None else schemes.scheme_name(scheme))


class _BestPass:
    """A solver's callback, which remembers the weights of the best score on held-out data."""

    def __init__(self, scorer: Scorer, X: Sentences, y: Sentences) -> None:
        self._scorer, self._X, self._y = scorer, X, y
        self._xs: Sequence[Any] | None = None
        self._best: dict[str, Tensor] = {}
        self._score, self._passes = -1.0, 0

    def __call__(self, check: Check) -> None:
        if self._xs is None:  # only now does the scorer know its features
            self._xs = self._scorer.encode(self._X)
        score = _score(self._y, _decode(self._scorer, self._xs), self._scorer.label_set)
        if check.passes > 0 and score >= self._score:
            state = self._scorer.model.state_dict()
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            self._score, self._passes = score, check.passes

    def restore(self) -> None:
        if self._best:
            self._scorer.model.load_state_dict(self._best)
            log = logging.getLogger("structlearn")
            log.info(
                "keeping pass %d, whose score on the dev data is %.2f%%",
                self._passes,
                100 * self._score,
            )


def _paired(X: Any, y: Any) -> tuple[list[Sequence[Any]], list[Sequence[Any]]]:
    X, y = as_sentences(X, "X"), as_sentences(y, "y")
    if len(X) != len(y):
        raise InputError(f"X has {len(X)} sentences, but y has {len(y)}")
    for index, (tokens, labels) in enumerate(zip(X, y, strict=True)):
        if len(tokens) != len(labels):
            raise InputError(
                f"X[{index}] has {len(tokens)} tokens, but y[{index}] has {len(labels)} labels"
            )
    return X, y


def _for_each(
    scorer: Scorer, xs: Sequence[Any], question: Callable[[Chain], Tensor]
) -> list[Array]:
    """The answer for each sentence, (T, ...), from batches of like length."""
    answers: dict[int, Array] = {}
    with torch.no_grad():
        for indices, chain in scorer.chains(xs):
            mask = as_array(chain._mask())
            rows = np.split(as_array(question(chain))[mask], mask.sum(1).cumsum()[:-1])
            answers.update(zip(indices.tolist(), rows, strict=True))
    return [answers[index] for index in range(len(xs))]


def _decode(scorer: Scorer, xs: Sequence[Any]) -> list[list[Any]]:
    names = np.array(scorer.label_set.labels, object)
    return [names[path].tolist() for path in _for_each(scorer, xs, _best_labels)]


def _best_labels(chain: Chain) -> Tensor:
    labels = chain.argmax()
    if ((labels == PAD) & chain._mask()).any():
        raise InputError("a sentence's scores overflowed; scale its feature values down")
    return labels


def _score(y_true: Sentences, y: Sentences, label_set: LabelSet) -> float:
    if label_set.scheme is None:
        return metrics.accuracy(y_true, y)
    return metrics.entity_report(y_true, y).overall.f1
