"""Which labels may start a chain, follow one another, and end it."""

from collections.abc import Iterable, Sequence
from math import inf

import torch
from torch import Tensor

from structlearn import schemes
from structlearn.errors import InputError, InputTypeError


class Constraints:
    """The allowed moves between K labels, for a layer or a model to put on its chains.

    They are no parameters or buffers, so no cast, optimizer or checkpoint loader can change them.

    Args:
        transitions: (K, K) bools, indexed [previous, next].
        start, end: (K,) bools; every label by default.
    """

    def __init__(
        self, transitions: Tensor, start: Tensor | None = None, end: Tensor | None = None
    ) -> None:
        for name, mask in {"transitions": transitions, "start": start, "end": end}.items():
            if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
                raise InputTypeError(f"{name} must be a tensor of bools, got {mask!r:.60}")
        count = len(transitions)
        anything = torch.ones(count, dtype=torch.bool, device="cpu")
        self.transitions = transitions.cpu()
        self.start, self.end = [anything if mask is None else mask.cpu() for mask in (start, end)]
        shapes = [tuple(mask.shape) for mask in (self.transitions, self.start, self.end)]
        if shapes != [(count, count), (count,), (count,)]:
            raise InputError(f"constraints must have shapes (K, K), (K,) and (K,), got {shapes}")
        self._copies: dict[torch.device, list[Tensor]] = {}

    @classmethod
    def from_labels(
        cls, labels: Sequence[str], scheme: str = "BIO", *, boundary_rules: bool = True
    ) -> "Constraints":
        """The rules of "BIO", "IOB1", "BIOES" or "BILOU" for labels such as "O" and "B-PER".

        Without `boundary_rules` a chain may start and end inside an entity, as a piece of a longer
        document does.
        """
        scheme = schemes.scheme_name(scheme)
        schemes.check_labels(labels, scheme)
        if len(set(labels)) != len(labels):
            raise InputError(f"labels must differ from one another, got {list(labels)}")
        names = [*labels, schemes.OUTSIDE]
        moves = [[schemes.may_follow(before, after, scheme) for after in names] for before in names]
        table = torch.tensor(moves, device="cpu")
        boundary = (table[-1, :-1].clone(), table[:-1, -1].clone()) if boundary_rules else ()
        return cls(table[:-1, :-1].contiguous(), *boundary)

    @classmethod
    def from_moves(
        cls,
        num_labels: int,
        moves: Iterable[tuple[int, int]],
        *,
        start: Iterable[int] | None = None,
        end: Iterable[int] | None = None,
    ) -> "Constraints":
        """Allow only the (previous, next) pairs in `moves`, and the labels in `start` and `end`."""

        def mask(name: str, entries: Iterable[tuple[int, ...]], dims: int) -> Tensor:
            allowed = torch.zeros([num_labels] * dims, dtype=torch.bool, device="cpu")
            for entry in map(tuple, entries):
                if len(entry) != dims or not all(label in range(num_labels) for label in entry):
                    raise InputError(f"{name} holds {entry}; labels run from 0 to {num_labels - 1}")
                allowed[entry] = True
            return allowed

        boundary = [
            None if labels is None else mask(name, zip(labels), 1)
            for name, labels in (("start", start), ("end", end))
        ]
        return cls(mask("moves", moves, 2), *boundary)

    @property
    def num_labels(self) -> int:
        """K."""
        return len(self.start)

    def apply(
        self, transitions: Tensor, start: Tensor | None, end: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The scores (K, K), (K,) and (K,), with `-inf` where forbidden. None stands for zeros."""
        zeros = transitions.new_zeros(self.num_labels)
        moves, first, last = self._on(transitions.device)
        return (
            transitions.where(moves, -inf),
            (zeros if start is None else start).where(first, -inf),
            (zeros if end is None else end).where(last, -inf),
        )

    def _on(self, device: torch.device) -> list[Tensor]:
        masks = [self.transitions, self.start, self.end]
        if device.type != "cuda" or torch.compiler.is_compiling():
            return [mask.to(device) for mask in masks]
        if device not in self._copies:  # copying to a card waits for it, so do it once
            with torch.inference_mode(False):
                self._copies[device] = [mask.to(device) for mask in masks]
        return self._copies[device]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_copies": {}}
