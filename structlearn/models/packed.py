"""Many feature matrices stored as one, so that a linear model scores them in a single product."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError, InputTypeError
from structlearn.kernels.runtime.compiled import Array
from structlearn.kernels.sparse_product import SparseRows, sparse_product
from structlearn.padding import as_tensor


def ranges(starts: Array, lengths: Array) -> Array:
    """The integers from each start, for each length, joined into one array."""
    ends = np.cumsum(lengths)
    joined: Array = np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum())
    return joined


def bounds_of(lengths: Any) -> Array:
    """Where pieces of these n lengths begin and end when joined: (n + 1,) int64."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Packed(Sequence[Tensor]):
    """A sequence of n matrices (T_i, F). Matrix i is `rows[bounds[i] : bounds[i + 1]]`."""

    rows: Tensor | SparseRows
    bounds: Array
    num_features: int

    @classmethod
    def of(cls, xs: Sequence[Any], num_features: int, like: Tensor) -> "Packed":
        """Pack dense or sparse matrices, in the dtype and on the device of `like`."""
        if isinstance(xs, Packed):
            if xs.num_features != num_features:
                raise InputError(f"xs has {xs.num_features} features, but the model {num_features}")
            return replace(xs, rows=xs.rows.to(like.device, like.dtype))
        matrices = [as_features(x, f"xs[{i}]", 2, num_features) for i, x in enumerate(xs)]
        bounds = bounds_of([x.shape[0] for x in matrices])
        rows: Tensor | SparseRows
        if all(x.layout is torch.strided for x in matrices):
            rows = torch.cat(matrices) if matrices else like.new_zeros(0, num_features)
        else:
            rows = SparseRows.of(torch.cat([x.to_sparse_coo().to(like.dtype) for x in matrices]))
        return cls(rows.to(like.device, like.dtype), bounds, num_features)

    @property
    def lengths(self) -> Array:
        """T_i, (n,)."""
        return np.diff(self.bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "Packed": ...
    def __getitem__(self, index: int | slice) -> "Tensor | Packed":
        chosen = np.array(range(len(self))[index])
        if chosen.ndim:
            return self.take(chosen.astype(np.int64))
        begin, end = self.bounds[chosen], self.bounds[chosen + 1]
        return self.rows_at(torch.arange(begin, end, device=self.rows.device))

    def rows_at(self, indices: Tensor) -> Tensor:
        """The rows at `indices` (B,), as a dense or sparse matrix (B, F)."""
        rows = self.rows[indices]
        return rows if isinstance(rows, Tensor) else rows.as_tensor(self.num_features)

    def take(self, indices: Array) -> "Packed":
        """The matrices at `indices`."""
        lengths = self.bounds[indices + 1] - self.bounds[indices]
        chosen = torch.from_numpy(ranges(self.bounds[indices], lengths)).to(self.rows.device)
        return Packed(self.rows[chosen], bounds_of(lengths), self.num_features)

    def times(self, weight: Tensor, sparse_grad: bool = False) -> Tensor:
        """Every row times `weight` (F, K): (sum of T_i, K)."""
        if isinstance(self.rows, Tensor):
            return self.rows @ weight
        return sparse_product(self.rows, weight, sparse_grad)

    def unpack(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`values`, one per row, as (n, T, ...) padded with zeros, and the mask (n, T)."""
        lengths = self.lengths
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        slots = torch.from_numpy(np.flatnonzero(mask)).to(values.device)
        padded = values.new_zeros(mask.size, *values.shape[1:]).index_copy_(0, slots, values)
        return padded.view(*mask.shape, *values.shape[1:]), torch.from_numpy(mask).to(values.device)


def _from_scipy(matrix: Any) -> Tensor:
    """A SciPy sparse matrix as a sparse tensor."""
    entries = matrix.tocoo()
    index = torch.from_numpy(np.stack(entries.coords))
    return torch.sparse_coo_tensor(index, entries.data, entries.shape, check_invariants=True)


def as_features(x: Any, name: str, dims: int, num_features: int) -> Tensor:
    """A tensor, an array or a SciPy sparse matrix as a tensor with `dims` axes, F the last."""
    if hasattr(x, "tocoo"):
        x = _from_scipy(x)
    try:
        tensor = as_tensor(x)
    except (TypeError, ValueError, RuntimeError):
        raise InputTypeError(f"{name} must be a tensor of features, got {x!r:.60}") from None
    if tensor.dim() != dims or tensor.shape[-1] != num_features:
        wanted = f"({', '.join([*'BT'[3 - dims :], str(num_features)])}{',' * (dims == 1)})"
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but must have shape {wanted}")
    return tensor


def pack_vectors(xs: Sequence[Any], weight: Tensor) -> Packed:
    """B dense or sparse vectors (F,), or one matrix (B, F), as B rows for `weight` (F, K)."""
    count = len(weight)
    matrices: list[Any] = [xs]
    if not hasattr(xs, "shape"):
        matrices = [as_features(x, f"xs[{i}]", 1, count).unsqueeze(0) for i, x in enumerate(xs)]
    return Packed.of(matrices, count, weight)
