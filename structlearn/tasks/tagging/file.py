"""A tagger's model file. docs/files.md describes it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from structlearn.errors import FileFormatError, InputError
from structlearn.io.model_file import ModelFile, write_model_file
from structlearn.io.text import PathLike
from structlearn.kernels.runtime.compiled import as_array
from structlearn.labels import schemes
from structlearn.models.linear_chain import LinearChain
from structlearn.tasks.tagging.label_set import MAX_LABELS, LabelSet
from structlearn.tasks.tagging.token_features import TokenFeatures
from structlearn.tasks.tagging.word_features import parse_templates

MAX_WEIGHTS = 500_000_000
"""Features times labels. Training holds three copies, of 2 GB each at the limit."""

_KIND, _VERSION = "tagger", 1
_MAX_TEMPLATES = 1000


class SavedTagger(NamedTuple):
    """What the file holds."""

    model: LinearChain
    features: TokenFeatures
    label_set: LabelSet
    params: dict[str, Any]
    columns: dict[str, Any]


def write_tagger(path: PathLike, tagger: SavedTagger) -> None:
    """Save the weights that are not zero."""
    arrays = {name: as_array(parameter) for name, parameter in tagger.model.named_parameters()}
    keys = tagger.features.index.keys
    weight = arrays.pop("weight")[: len(keys)]
    places = np.flatnonzero(weight != 0)
    rows, labels = np.divmod(places, weight.shape[1])
    arrays |= {
        "feature_keys": keys,
        "feature_sizes": np.bincount(rows, minlength=len(keys)).astype(np.uint16),
        "weight_labels": labels.astype(np.uint16),
        "weight_values": weight.ravel()[places],
    }
    details = {
        "labels": tagger.label_set.labels,
        "scheme": tagger.label_set.scheme,
        "templates": tagger.features.templates,
        "params": tagger.params,
        "columns": tagger.columns,
    }
    write_model_file(path, _KIND, _VERSION, arrays, details)


def read_tagger(path: PathLike) -> SavedTagger:
    """Load a tagger onto the CPU, checking every size and index."""
    file = ModelFile(path, _KIND, _VERSION)
    try:
        label_set, features = _read_labels(file), _read_features(file)
        constraints = label_set.constraints()
    except FileFormatError:
        raise
    except InputError as error:
        raise FileFormatError(path, f"the file is damaged: {error}") from None
    num_features, num_labels = len(features.index), len(label_set.labels)
    file.require(num_features * num_labels <= MAX_WEIGHTS, f"it has over {MAX_WEIGHTS:,} weights")
    sizes = file.array("feature_sizes", np.uint16, (num_features,))
    labels = file.array("weight_labels", np.uint16, (int(sizes.sum()),))
    values = file.array("weight_values", np.float32, labels.shape)
    file.require((labels < num_labels).all(), "a weight belongs to no label")

    model = LinearChain(max(num_features, 1), num_labels, constraints=constraints).float()
    with torch.no_grad():
        as_array(model.weight)[np.repeat(np.arange(num_features), sizes), labels] = values
        for name, parameter in list(model.named_parameters())[1:]:
            parameter.copy_(torch.tensor(file.array(name, np.float32, tuple(parameter.shape))))
    return SavedTagger(
        model, features, label_set, file.detail("params", dict), file.detail("columns", dict)
    )


def _read_labels(file: ModelFile) -> LabelSet:
    labels, scheme = file.detail("labels", list), file.details.get("scheme")
    sound = (
        set(map(type, labels)) in ({str}, {int}, {bool})
        and len(set(labels)) == len(labels) <= MAX_LABELS
    )
    file.require(sound, "its labels are not distinct strings or integers")
    return LabelSet(labels, None if scheme is None else schemes.scheme_name(scheme))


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
