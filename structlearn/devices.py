"""Turns a device's name into a device that is really there."""

import torch

from structlearn.errors import BackendError


def resolve_device(name: str | torch.device) -> torch.device:
    """The device "cpu", "cuda" or "cuda:N"; "auto" is CUDA if there is a card, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise BackendError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'auto', got {name!r}")
    if device.type == "cuda" and (device.index or 0) >= (cards := torch.cuda.device_count()):
        cause = f"torch finds {cards} CUDA cards" if torch.version.cuda else "torch has no CUDA"
        raise BackendError(f"device '{device}' is not available: this build of {cause}")
    return device
