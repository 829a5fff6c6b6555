"""The default scorer: a linear chain over sparse features."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.io.model_file import Contents, ModelFile
from structlearn.kernels.runtime.compiled import as_array
from structlearn.models.hmm import fit_hmm
from structlearn.models.linear_chain import LinearChain
from structlearn.models.packed import Packed
from structlearn.solvers import Check, Result
from structlearn.solvers.base import Solver
from structlearn.tasks.solver_names import choose_solver, make_solver
from structlearn.tasks.tagging.scorer import Callback, Scorer, Sentences
from structlearn.tasks.tagging.token_features import TokenFeatures, holds_words
from structlearn.tasks.tagging.word_features import TEMPLATES, WORD_ALONE, parse_templates

MAX_WEIGHTS = 500_000_000
"""Features times labels. Training holds three copies, of 2 GB each at the limit."""

_DEFAULT_C = {"hinge": 0.1, "crf": 5.0}
_DEFAULT_TOL, _LBFGS_PASSES = 0.2, 50  # going further did not raise the accuracy on dev files
_MAX_TEMPLATES = 1000


class LinearScorer(Scorer):
    """A weight for each feature and label."""

    quick_to_train = True
    model: LinearChain
    features: TokenFeatures

    def train(
        self, X: Sentences, ys: Sequence[Tensor], callback: Callback | None, **options: Any
    ) -> Result | None:
        name, loss = choose_solver(self.params["solver"], self.params["loss"], others=["hmm"])
        self.features = TokenFeatures(
            (WORD_ALONE if name == "hmm" else TEMPLATES) if holds_words(X) else None
        )
        xs = self.features.encode(X, learn=True)
        self.model = self._new_model(xs.num_features, sparse_grad=name == "gradient")
        if name == "hmm":
            if callback or options["sample_weight"] is not None or options["checkpoint"]:
                raise InputError(
                    "the hmm solver only counts: it takes no dev, sample_weight or checkpoint"
                )
            fit_hmm(self.model, xs, ys)
            return None
        if name == "lbfgs":  # the others visit a few sentences at a time, and would wait for a card
            self.model.to(self.device)
        return self._solver(name, loss, callback).fit(self.model, xs, ys, **options)

    def _solver(self, name: str, loss: str | None, callback: Callback | None) -> Solver:
        params = self.params
        on_a_budget = name == "lbfgs" and params["tol"] is None and params["max_passes"] is None

        def within_budget(check: Check) -> bool:
            return bool(callback and callback(check)) or check.passes >= _LBFGS_PASSES

        settings = {k: v for k, v in params.items() if k not in ("solver", "loss")} | {
            "C": _DEFAULT_C.get(str(loss)) if params["C"] is None else params["C"],
            "tol": _DEFAULT_TOL if params["tol"] is None else params["tol"],
            "callback": within_budget if on_a_budget else callback,
        }
        return make_solver(name, loss, **settings)

    def _new_model(self, num_features: int, **options: Any) -> LinearChain:
        num_labels = len(self.label_set.labels)
        if num_features * num_labels > MAX_WEIGHTS:
            raise InputError(
                f"{num_features:,} features times {num_labels:,} labels is over the limit of "
                f"{MAX_WEIGHTS:,} weights. Is the label column the right one?"
            )
        options["constraints"] = self.label_set.constraints()
        options["costs"] = self.label_set.costs(self.params["miss_cost"])
        return LinearChain(max(num_features, 1), num_labels, **options).float()

    def finish(self) -> LinearChain:
        """The model without the features whose weights are all zero."""
        weight, keys = self.model.weight.detach(), self.features.index.keys
        used = np.flatnonzero(as_array(weight[: len(keys)]).any(1))
        rows = torch.from_numpy(used if len(used) else np.arange(1)).to(weight.device)
        small = self._new_model(len(rows))
        small.load_state_dict(self.model.state_dict() | {"weight": weight[rows]})
        self.features = TokenFeatures(self.features.templates, keys[used])
        self.model = small.to(self.device)
        return self.model

    def encode(self, sentences: Sentences) -> Packed:
        return self.features.encode(sentences)

    def contents(self) -> Contents:
        """Only the weights that are not zero."""
        arrays = {name: as_array(parameter) for name, parameter in self.model.named_parameters()}
        keys = self.features.index.keys
        weight = arrays.pop("weight")[: len(keys)]
        places = np.flatnonzero(weight != 0)
        rows, labels = np.divmod(places, weight.shape[1])
        arrays |= {
            "feature_keys": keys,
            "feature_sizes": np.bincount(rows, minlength=len(keys)).astype(np.uint16),
            "weight_labels": labels.astype(np.uint16),
            "weight_values": weight.ravel()[places],
        }
        return Contents(arrays, {"templates": self.features.templates})

    def read(self, file: ModelFile) -> Self:
        with file.checking():
            self.features = _read_features(file)
            model = self._new_model(num_features := len(self.features.index))
        sizes = file.array("feature_sizes", np.uint16, (num_features,))
        labels = file.array("weight_labels", np.uint16, (int(sizes.sum()),))
        values = file.array("weight_values", np.float32, labels.shape)
        file.require((labels < model.num_labels).all(), "a weight belongs to no label")
        with torch.no_grad():
            as_array(model.weight)[np.repeat(np.arange(num_features), sizes), labels] = values
            for name, parameter in list(model.named_parameters())[1:]:
                parameter.copy_(torch.tensor(file.array(name, np.float32, tuple(parameter.shape))))
        self.model = model.to(self.device)
        return self


def _read_features(file: ModelFile) -> TokenFeatures:
    templates = None
    if file.details.get("templates") is not None:
        templates = tuple(map(str, file.detail("templates", list)))
        file.require(len(templates) <= _MAX_TEMPLATES, "it has too many templates")
        parse_templates(templates)
    keys = file.array("feature_keys", np.uint64, (None,))
    features = TokenFeatures(templates, keys)
    file.require(len(features.index) == len(keys), "a feature is listed twice")
    return features
