"""Keeps each image's features for the length of a training run, in bounded memory."""

import tempfile
from contextlib import ExitStack
from typing import IO, NamedTuple

import torch
from torch import Tensor

MEMORY_BUDGET = 400_000_000
"""Bytes of features kept in memory. The rest go to a temporary file."""


class FeatureStore(ExitStack):
    """Tensors that are written once and read often. Leaving the `with` block frees them."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[Tensor] = []
        self._spilled: list[tuple[int, torch.Size, torch.dtype]] = []
        self._file: IO[bytes] | None = None
        self._size = 0
        self.callback(self._kept.clear)

    def add(self, features: Tensor) -> "Stored":
        """Keep `features`, on their own device while the budget lasts."""
        content = features.contiguous().numpy(force=True).data
        self._size += content.nbytes
        if self._size <= MEMORY_BUDGET:
            self._kept.append(features)
        else:
            self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._spilled.append((self._file.seek(0, 2), features.shape, features.dtype))
            try:
                self._file.write(content)
                self._file.flush()
            except OSError as error:
                error.filename = f"{tempfile.gettempdir()} (TMPDIR, where features are kept)"
                raise
        return Stored(self, len(self._kept) + len(self._spilled) - 1)

    def __getitem__(self, number: int) -> Tensor:
        if self._file is None or number < len(self._kept):
            return self._kept[number]
        # A memory map would do, but its pages count as the process's own.
        offset, shape, dtype = self._spilled[number - len(self._kept)]
        if not shape.numel():
            return torch.empty(shape, dtype=dtype)
        content = bytearray(shape.numel() * dtype.itemsize)
        self._file.seek(offset)
        self._file.readinto(content)  # type: ignore[attr-defined]
        return torch.frombuffer(content, dtype=dtype).view(shape)


class Stored(NamedTuple):
    """A tensor in a store."""

    store: FeatureStore
    number: int

    def load(self, device: torch.device) -> Tensor:
        """The tensor, on `device`."""
        return self.store[self.number].to(device)
