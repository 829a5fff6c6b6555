"""The localiser's model file. docs/localizer.md lists what it holds."""

from typing import Any

import numpy as np
import torch
from torch import nn

from structlearn.errors import FileFormatError
from structlearn.io.model_file import Contents, ModelFile
from structlearn.kernels.runtime.compiled import as_array
from structlearn.tasks.localizing import windows
from structlearn.tasks.localizing.backbone import IMAGE_SIZES, Backbone, BackboneLike
from structlearn.tasks.localizing.cells import CellModel
from structlearn.tasks.localizing.model import BoxModel

_SAME_BACKBONE = 0.02  # the relative distance of signatures that devices' rounding may explain


def model_contents(model: BoxModel) -> Contents:
    """What `read_model` needs."""
    tensors = dict(model.state_dict())
    details: dict[str, Any] = {"model": model.kind}
    if isinstance(model, windows.WindowModel):
        details |= {"sizes": model.sizes, "aspects": model.aspects, "mirror": bool(model.mirror)}
    elif isinstance(model, CellModel):
        backbone = model.backbone
        details |= {"backbone": backbone.name, "image_size": backbone.image_size}
        details |= {"largest": model.largest, "backbone_weights": backbone.has_own_weights}
        tensors["signature"] = backbone.signature(model.device)
        if backbone.has_own_weights:
            tensors |= backbone.network.state_dict(prefix="backbone.")
    arrays = {name: as_array(tensor).reshape(tensor.shape) for name, tensor in tensors.items()}
    return Contents(arrays, details)


def read_model(file: ModelFile, backbone: BackboneLike | None) -> BoxModel:
    """A model on the CPU. `backbone` replaces the one that the file names."""
    kind = file.detail("model", str)
    file.require(kind in (windows.WindowModel.kind, CellModel.kind), f"its model is {kind!r:.40}")
    model: BoxModel
    if kind == CellModel.kind:
        model = _cell_model(file, backbone)
    elif backbone is not None:
        raise FileFormatError(file.path, "this model has no backbone, but one was given")
    else:
        model = windows.WindowModel(
            _numbers(file, "sizes", windows.SIZES, range(1, windows.MAX_SIZES + 1)),
            _numbers(file, "aspects", windows.ASPECTS, range(1, windows.MAX_ASPECTS + 1)),
            file.detail("mirror", bool),
        )
    _load_weights(file, model, "")
    return model


def _cell_model(file: ModelFile, source: BackboneLike | None) -> CellModel:
    image_size, largest = (
        file.detail("image_size", int),
        _numbers(file, "largest", (0, 1), range(2, 3)),
    )
    file.require(image_size in IMAGE_SIZES, f"its image size is {image_size}")
    saved = torch.from_numpy(file.array("signature", np.float32, (None,)))
    file.array("weight", np.float32, (len(saved), None, None))
    if source is None and file.details.get("backbone") is None:
        hint = "pass one of the same architecture: Localizer.load(path, backbone=module)"
        raise FileFormatError(file.path, f"the backbone of this model was a module; {hint}")
    backbone = Backbone(file.detail("backbone", str) if source is None else source, image_size)
    if file.detail("backbone_weights", bool):
        try:
            _load_weights(file, backbone.network, "backbone.")
        except FileFormatError as error:
            problem = error.problem.replace("the file is damaged", "the backbone does not fit it")
            raise FileFormatError(file.path, problem) from None
        backbone.has_own_weights = True
    found = backbone.signature(torch.device("cpu"))
    if found.shape != saved.shape or (found - saved).norm() > _SAME_BACKBONE * saved.norm():
        name = backbone.name or "that was given"
        raise FileFormatError(file.path, f"the backbone {name} is not the one it was trained with")
    return CellModel(backbone, len(saved), largest)


def _numbers(file: ModelFile, name: str, limits: tuple[float, float], counts: range) -> list[float]:
    values = file.detail(name, list)
    within = all(isinstance(value, float) and limits[0] <= value <= limits[1] for value in values)
    file.require(within and len(values) in counts, f"its {name!r} are {values!r:.80}")
    return values


def _load_weights(file: ModelFile, module: nn.Module, prefix: str) -> None:
    state = {
        name: torch.from_numpy(file.array(prefix + name, as_array(own).dtype, tuple(own.shape)))
        for name, own in module.state_dict().items()
    }
    module.load_state_dict(state)
