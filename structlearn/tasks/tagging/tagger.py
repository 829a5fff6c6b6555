"""From sentences to labels."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from structlearn import metrics
from structlearn.devices import resolve_device
from structlearn.errors import FileFormatError, InputError, TrainingInterrupted
from structlearn.io.text import PathLike
from structlearn.kernels.runtime.compiled import Array, as_array
from structlearn.models.hmm import fit_hmm
from structlearn.models.inference import Inputs
from structlearn.models.linear_chain import LinearChain
from structlearn.models.packed import Packed
from structlearn.padding import PAD
from structlearn.solvers.base import Solver, check_positive
from structlearn.solvers.result import Check, Result
from structlearn.solvers.weights import Weights
from structlearn.structures.chain import Chain
from structlearn.tasks.estimator import Estimator
from structlearn.tasks.solver_names import choose_solver, make_solver
from structlearn.tasks.tagging.file import MAX_WEIGHTS, SavedTagger, read_tagger, write_tagger
from structlearn.tasks.tagging.label_set import LabelSet
from structlearn.tasks.tagging.token_features import (
    Sentences,
    TokenFeatures,
    as_sentences,
    holds_words,
)
from structlearn.tasks.tagging.word_features import TEMPLATES, WORD_ALONE

_DEFAULT_C = {"hinge": 0.1, "crf": 5.0}
_DEFAULT_TOL, _LBFGS_PASSES = 0.2, 50  # going further did not raise the accuracy on dev files
_MACHINE_PARAMS = ("device", "progress")  # these are not saved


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
    seed: int = 0
    device: str = "cpu"
    progress: bool = False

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
        name, loss = choose_solver(self.solver, self.loss, others=["hmm"])
        device = resolve_device(self.device)
        check_positive("miss_cost", self.miss_cost)
        X, y = _paired(X, y)
        if not any(X):
            raise InputError("X holds no tokens: there is nothing to fit")
        if name == "hmm" and any(v is not None for v in (dev, sample_weight, checkpoint)):
            raise InputError(
                "the hmm solver only counts: it takes no dev, sample_weight or checkpoint"
            )
        label_set, ys = LabelSet.learn(y, self.scheme)
        features = TokenFeatures(
            (WORD_ALONE if name == "hmm" else TEMPLATES) if holds_words(X) else None
        )
        xs = features.encode(X, learn=True)
        model = self._new_model(xs.num_features, label_set, sparse_grad=name == "gradient").to(
            device
        )
        if name == "hmm":
            self._adopt(fit_hmm(model, xs, ys), features, label_set, None)
            return self

        best = None if dev is None else _BestPass(model, features, label_set, *_paired(*dev))
        solver = self._solver(name, loss, best)

        def finish(result: Result) -> None:
            if best is not None:
                best.restore()
            self._adopt(model, features, label_set, replace(result, _state={}))

        options = {"sample_weight": sample_weight, "checkpoint": checkpoint, "resume": resume}
        try:
            finish(solver.fit(model, xs, ys, **options))
        except TrainingInterrupted as interrupt:
            finish(interrupt.result)
            raise
        return self

    def _solver(self, name: str, loss: str | None, best: "_BestPass | None") -> Solver:
        on_a_budget = name == "lbfgs" and self.tol is None and self.max_passes is None

        def callback(check: Check) -> bool:
            if best is not None:
                best.consider(check)
            return on_a_budget and check.passes >= _LBFGS_PASSES

        settings = {k: v for k, v in self.get_params().items() if k not in ("solver", "loss")} | {
            "C": _DEFAULT_C.get(str(loss)) if self.C is None else self.C,
            "tol": _DEFAULT_TOL if self.tol is None else self.tol,
            "callback": callback if best or on_a_budget else None,
        }
        return make_solver(name, loss, **settings)

    def _new_model(self, num_features: int, label_set: LabelSet, sparse_grad: bool) -> LinearChain:
        num_labels = len(label_set.labels)
        if num_features * num_labels > MAX_WEIGHTS:
            raise InputError(
                f"{num_features:,} features times {num_labels:,} labels is over the limit of "
                f"{MAX_WEIGHTS:,} weights. Is the label column the right one?"
            )
        rules = {"constraints": label_set.constraints(), "costs": label_set.costs(self.miss_cost)}
        return LinearChain(num_features, num_labels, sparse_grad=sparse_grad, **rules).float()

    def _adopt(
        self,
        model: LinearChain,
        features: TokenFeatures,
        label_set: LabelSet,
        result: Result | None,
    ) -> None:
        """Keep a trained model, without the features whose weights are all zero."""
        weight, keys = model.weight.detach(), features.index.keys
        used = np.flatnonzero(as_array(weight[: len(keys)]).any(1))
        rows = torch.from_numpy(used if len(used) else np.arange(1)).to(weight.device)
        small = self._new_model(len(rows), label_set, sparse_grad=False).to(weight.device)
        small.load_state_dict(model.state_dict() | {"weight": weight[rows]})
        self._features, self._label_set = TokenFeatures(features.templates, keys[used]), label_set
        self.model_, self.result_ = small, result

    def predict(self, X: Sentences) -> list[list[Any]]:
        """The best labels for each sentence."""
        return _decode(*self._encode(X), self._label_set)

    def predict_marginals(self, X: Sentences) -> list[list[dict[Any, float]]]:
        """For each token, the probability of each label.

        Only the CRF loss and the HMM train these as probabilities. After other losses they rank
        labels and tokens by confidence, but are not calibrated.
        """
        model, xs = self._encode(X)
        labels = self._label_set.labels
        rows = _for_each(model, xs, Chain.marginals)
        return [[dict(zip(labels, token, strict=True)) for token in row.tolist()] for row in rows]

    def _encode(self, X: Sentences) -> tuple[LinearChain, Packed]:
        self._check_fitted()
        return self.model_, self._features.encode(as_sentences(X, "X"))

    def score(self, X: Sentences, y: Sentences) -> float:
        """Entity F1 if the labels mark entities, and otherwise the share of right labels."""
        X, y = _paired(X, y)
        return _score(y, self.predict(X), self._label_set)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file. If that fails, a file already there stays whole."""
        self._check_fitted()
        params = {k: v for k, v in self.get_params().items() if k not in _MACHINE_PARAMS}
        write_tagger(
            path, SavedTagger(self.model_, self._features, self._label_set, params, self._columns)
        )

    @classmethod
    def load(cls, path: PathLike, *, device: str = "cpu") -> Self:
        """Read a file that `save` wrote. Loading never runs code."""
        target, saved = resolve_device(device), read_tagger(path)
        try:
            tagger = cls().set_params(**saved.params | {"device": device})
        except InputError as error:
            raise FileFormatError(path, f"the file is damaged: {error}") from None
        tagger._features, tagger._label_set = saved.features, saved.label_set
        tagger.model_, tagger.result_, tagger._columns = saved.model.to(target), None, saved.columns
        return tagger


class _BestPass:
    """Remembers the weights of the best score on held-out data, among those of each check."""

    def __init__(
        self,
        model: LinearChain,
        features: TokenFeatures,
        label_set: LabelSet,
        X: Sentences,
        y: Sentences,
    ) -> None:
        self._model, self._label_set, self._xs, self._y = model, label_set, features.encode(X), y
        self._weights = Weights(model)
        self._best: Tensor | None = None
        self._score, self._passes = -1.0, 0

    def consider(self, check: Check) -> None:
        score = _score(self._y, _decode(self._model, self._xs, self._label_set), self._label_set)
        if check.passes > 0 and score >= self._score:
            self._best = self._weights.read(self._best)
            self._score = score
            self._passes = check.passes

    def restore(self) -> None:
        if self._best is not None:
            self._weights.write(self._best)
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


def _for_each(model: LinearChain, xs: Packed, question: Callable[[Chain], Tensor]) -> list[Array]:
    """The answer for each sentence, (T, ...), from batches of like length."""
    inputs, lengths, answers = Inputs(model, xs), xs.lengths, {}
    with torch.no_grad():
        for indices in inputs.group(None):
            padded = as_array(question(model(inputs.take(indices))))
            for index, row, length in zip(
                indices.tolist(), padded, lengths[indices].tolist(), strict=True
            ):
                answers[index] = row[:length]
    return [answers[index] for index in range(len(xs))]


def _decode(model: LinearChain, xs: Packed, label_set: LabelSet) -> list[list[Any]]:
    names = np.array(label_set.labels, object)
    return [names[path].tolist() for path in _for_each(model, xs, _best_labels)]


def _best_labels(chain: Chain) -> Tensor:
    labels = chain.argmax()
    if ((labels == PAD) & chain._mask()).any():
        raise InputError("a sentence's scores overflowed; scale its feature values down")
    return labels


def _score(y_true: Sentences, y: Sentences, label_set: LabelSet) -> float:
    if label_set.scheme is None:
        return metrics.accuracy(y_true, y)
    return metrics.entity_report(y_true, y).overall.f1
