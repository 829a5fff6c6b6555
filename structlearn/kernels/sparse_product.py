"""A sparse matrix of features times a dense matrix of weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from structlearn.errors import InputError
from structlearn.kernels.runtime import simd
from structlearn.kernels.runtime.compiled import Array, as_array, kernel
from structlearn.kernels.runtime.tracing import is_concrete

_LOOKAHEAD = 48  # entries


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed rows. Row r holds the entries from `starts[r]` up to `starts[r + 1]`."""

    starts: Tensor  # (N + 1,) int64
    columns: Tensor  # int32, and known to be in range
    values: Tensor | None  # None if every entry is 1

    @classmethod
    def of(cls, matrix: Tensor) -> "SparseRows":
        """The rows of a dense or sparse matrix."""
        matrix = matrix.to_sparse_coo()
        limits = torch.tensor(matrix.shape, device=matrix.device)[:, None]
        if ((matrix._indices() < 0) | (matrix._indices() >= limits)).any():  # torch does not check
            raise InputError(f"a sparse index lies outside its {matrix.shape[1]} features")
        matrix = matrix.coalesce()
        rows, columns = matrix.indices()
        starts = torch.searchsorted(rows, torch.arange(len(matrix) + 1, device=rows.device))
        return cls(starts, columns.int(), matrix.values())

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.columns.device

    def to(self, device: torch.device, dtype: torch.dtype) -> "SparseRows":
        """These rows on `device`, with values of `dtype`."""
        values = None if self.values is None else self.values.to(device, dtype)
        return SparseRows(self.starts.to(device), self.columns.to(device), values)

    def __getitem__(self, rows: Tensor) -> "SparseRows":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        entries = (self.starts[rows] - starts[:-1]).repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=self.device)
        values = None if self.values is None else self.values[entries]
        return SparseRows(starts, self.columns[entries], values)

    def as_tensor(self, num_columns: int) -> Tensor:
        """A sparse COO tensor, (N, `num_columns`)."""
        rows = torch.repeat_interleave(self.starts.diff())
        values = torch.ones(len(rows), device=self.device) if self.values is None else self.values
        shape = (len(self.starts) - 1, num_columns)
        index = torch.stack([rows, self.columns.long()])
        return torch.sparse_coo_tensor(index, values, shape, check_invariants=False)

    def arrays(self, dtype: Any) -> tuple[Array, Array, Array]:
        """The three fields for a Numba kernel, with no values if every entry is 1."""
        values = np.empty(0) if self.values is None else as_array(self.values)
        return as_array(self.starts), as_array(self.columns), values.astype(dtype, copy=False)


def sparse_product(rows: SparseRows, weight: Tensor, sparse_grad: bool) -> Tensor:
    """`rows` (N, F) times `weight` (F, K), whose gradient is a sparse tensor if `sparse_grad`."""
    fixed_values = rows.values is None or not rows.values.requires_grad
    native = weight.is_cpu and weight.dtype in (torch.float32, torch.float64)
    if native and fixed_values and not sparse_grad and is_concrete(weight):
        return _product(weight, rows)
    return _bag(rows, weight, sparse_grad)


def _bag(rows: SparseRows, weight: Tensor, sparse_grad: bool) -> Tensor:
    return torch.nn.functional.embedding_bag(
        rows.columns,
        weight,
        rows.starts.int() if len(rows.columns) < 2**31 else rows.starts,
        mode="sum",
        sparse=sparse_grad,
        per_sample_weights=rows.values,
        include_last_offset=True,
    )


class _Product(torch.autograd.Function):
    """`embedding_bag` with a faster backward: its own sorts every entry on every call."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: SparseRows) -> Tensor:
        ctx.rows, ctx.num_columns = rows, len(weight)
        return _bag(rows, weight.detach(), False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        rows = ctx.rows
        if is_concrete(upstream):
            return _transposed(upstream, rows, ctx.num_columns), None
        terms = upstream[torch.repeat_interleave(rows.starts.diff())]  # as under `vmap`
        terms = terms if rows.values is None else terms * rows.values[:, None]
        result = upstream.new_zeros(ctx.num_columns, upstream.shape[1])
        return result.index_add_(0, rows.columns.long(), terms), None


class _Transposed(torch.autograd.Function):
    """The product with the transposed rows. Each of the two is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, rows: SparseRows, num_columns: int) -> Tensor:
        ctx.rows, array = rows, as_array(dense)
        result = np.zeros((num_columns, dense.shape[1]), array.dtype)
        _scatter(*rows.arrays(array.dtype), array, result)
        return torch.from_numpy(result)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _product(upstream, ctx.rows), None, None


_product: Callable[..., Tensor] = _Product.apply
_transposed: Callable[..., Tensor] = _Transposed.apply


@kernel
def _scatter(starts: Array, columns: Array, values: Array, dense: Array, result: Array) -> None:
    width = dense.shape[1]
    whole = width - width % simd.lane_count(dense)
    for row in range(len(dense)):
        for entry in range(starts[row], starts[row + 1]):
            coming = columns[min(entry + _LOOKAHEAD, len(columns) - 1)]
            simd.prefetch(result, (coming, 0))
            simd.prefetch(result, (coming, width - 1))
            column, value = columns[entry], values[entry] if len(values) else 1.0
            for j in range(0, whole, simd.lane_count(dense)):
                added = simd.splat(dense, value) * simd.load(dense, (row, j))
                simd.store(result, (column, j), simd.load(result, (column, j)) + added)
            for j in range(whole, width):
                result[column, j] += value * dense[row, j]
