"""Describes this installation, and checks its kernels against the torch reference."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from itertools import permutations
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from structlearn.kernels.backends import (
    CompileError,
    automatic_backend,
    has_kernels,
    is_interpreting,
)
from structlearn.losses import crf_loss, hinge_loss
from structlearn.structures.alignment import Alignment
from structlearn.structures.boxes import Boxes
from structlearn.structures.chain import Chain
from structlearn.structures.constituents import Constituents
from structlearn.structures.dependencies import Dependencies
from structlearn.structures.grid import Grid
from structlearn.structures.matching import Matching
from structlearn.structures.segments import Segments
from structlearn.version import __version__

_TOLERANCE = 1e-4
_CPU = torch.device("cpu")

_Scores = Callable[..., Tensor]


def _chains(scores: _Scores, large: bool) -> Iterator[Chain]:
    """Between them, the label counts hold a table in one warp, in several, and in none."""
    length = 150 if large else 4
    mask = torch.ones(2, length, dtype=torch.bool)
    mask[0, 1] = False
    for labels in (20, 100, 150) if large else (5,):
        transitions = scores(labels, labels).fill_diagonal_(-inf)
        yield Chain(scores(2, length, labels), transitions, start=scores(labels), mask=mask)
    yield Chain(scores(2, length, 3), scores(2, length - 1, 3, 3), end=scores(3), mask=mask)


def _boxes(scores: _Scores, large: bool) -> Iterator[Boxes]:
    height, width = (20, 40) if large else (3, 2)
    shapes = torch.tensor([[height, width], [height - 1, width - 1]])
    yield Boxes(scores(2, height, width), shapes=shapes)
    yield Boxes(scores(2, height, width), size_scores=scores(height, width), costs=3.0)


def _trees(scores: _Scores, large: bool) -> Iterator[Dependencies]:
    size = 40 if large else 3
    for projective in (False, True):
        arcs, lengths = scores(2, size + 1, size + 1), torch.tensor([size, size - 1])
        yield Dependencies(arcs, lengths=lengths, projective=projective)


def _recurrences(scores: _Scores, large: bool) -> Iterator[Any]:
    size = 40 if large else 2
    lengths = torch.tensor([size, size - 1])
    yield Segments(scores(2, size, 3, 2), scores(2, 2), lengths=lengths)
    yield Constituents(scores(2, size, size, 2), lengths=lengths)
    yield Alignment(scores(2, size, size + 1), gap=-0.5, gap_open=-1.0)


def _grids(scores: _Scores, large: bool) -> Iterator[Grid]:
    """Their edges are weak, so that every back end's messages lead to the best output."""
    shape, sweeps = ((2, 3, 40, 5), 30) if large else ((2, 2, 2, 3), 2)
    for table in (torch.eye(shape[3]), scores(shape[3], shape[3])):
        yield Grid(scores(*shape), 0.1 * table, method="messages", sweeps=sweeps)


_FAMILIES: dict[str, Callable[[_Scores, bool], Iterator[Any]]] = {
    "chain": _chains,
    "boxes": _boxes,
    "dependencies": _trees,
    "recurrence": _recurrences,
    "graph": _grids,
}


def _augmented_score(s: Any, y: Tensor) -> Any:
    found = s.loss_augmented_argmax(y)
    return s.score(found) + s.cost(y, found)


# Searches are compared by score, since ties may go either way.
_ORACLES: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "argmax": lambda s, y: s.score(s.argmax()).detach(),
    "loss_augmented_argmax": lambda s, y: _augmented_score(s, y).detach(),
    "hinge_loss": lambda s, y: hinge_loss(s, y, "none"),
    "crf_loss": lambda s, y: crf_loss(s, y, "none"),
}


def examine(show: Callable[[str], None]) -> bool:
    """Pass the report to `show`, a line at a time. Returns whether every answer was right.

    A back end that cannot be built is reported, and the one that "auto" then uses is checked.
    """
    show(f"structlearn {__version__}, Python {platform.python_version()}, {platform.platform()}")
    show(", ".join(_version(name) for name in ("torch", "numba", "numpy", "triton")))
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not cards:
        show("CUDA: " + ("no card found" if torch.version.cuda else "not in this build of torch"))
    healthy = True
    for device in [_CPU, *cards]:
        show(f"\n{device}: {_describe(device)}")
        for family in _FAMILIES:
            backend = automatic_backend(family, device)
            show(f"  {family}: the back end chosen is {backend}")
            try:
                healthy &= _check(family, backend, device, show)
            except CompileError as error:
                show(f"    {error}")
                if device == _CPU:
                    healthy = False
                else:
                    show("    'auto' will use torch instead")
                    healthy &= _check(family, "torch", device, show)
            if device == _CPU and is_interpreting() and has_kernels(family, "triton"):
                show(f"  {family}: triton, through its interpreter")
                healthy &= _check(family, "triton", device, show)
        healthy &= _check_matching(device, show)
    show("\nEvery check passed." if healthy else "\nSome checks FAILED.")
    return healthy


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"


def _describe(device: torch.device) -> str:
    if device == _CPU:
        return f"{platform.machine()}, torch.get_num_threads() is {torch.get_num_threads()}"
    card = torch.cuda.get_device_properties(device)
    memory = f"{card.total_memory / 2**30:.0f} GiB"
    return f"{card.name}, sm_{card.major}{card.minor}, {memory}, CUDA {torch.version.cuda}"


def _check(family: str, backend: str, device: torch.device, show: Callable[[str], None]) -> bool:
    """Compare each oracle's float32 results and gradients with the reference's on the CPU."""
    generator = torch.Generator().manual_seed(0)
    large = device.type == "cuda"
    problems = list(
        _FAMILIES[family](lambda *shape: torch.randn(shape, generator=generator), large)
    )
    truths = [_moved(s, "torch", _CPU).sample(1, generator)[0] for s in problems]
    healthy = True
    for name, oracle in _ORACLES.items():
        errors = []
        for s, y in zip(problems, truths, strict=True):
            found = _answer(oracle, s, y, backend, device)
            wanted = _answer(oracle, s, y, "torch", _CPU)
            errors.append((found - wanted).abs() / (1 + wanted.abs()))
        error = float(torch.cat(errors).max())
        right = error <= _TOLERANCE
        show(f"    {name:<22} {'ok' if right else 'WRONG'}, largest error {error:.0e}")
        healthy &= right
    return healthy


def _check_matching(device: torch.device, show: Callable[[str], None]) -> bool:
    scores = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    s, every = Matching(scores.to(device)), torch.tensor([*permutations(range(4), 3)])
    best = s.score(every[:, None].expand(-1, 2, -1).to(device)).amax(0)
    right = torch.equal(s.score(s.argmax()), best)
    show(f"  matching: SciPy's argmax, on the CPU, is {'right' if right else 'WRONG'}")
    return right


def _moved(s: Any, backend: str, device: torch.device) -> Any:
    s = pytree.tree_map_only(Tensor, lambda value: value.to(device, copy=True), s)
    s.backend = backend
    return s


def _answer(
    oracle: Callable[[Any, Tensor], Tensor], s: Any, y: Tensor, backend: str, device: torch.device
) -> Tensor:
    """The oracle's values and then any gradients, as one vector on the CPU."""
    s = _moved(s, backend, device)
    leaves = [
        value.requires_grad_() for value in pytree.tree_leaves(s) if value.is_floating_point()
    ]
    with torch.enable_grad():
        values = oracle(s, y.to(device))
        gradients = torch.autograd.grad(values.sum(), leaves) if values.requires_grad else ()
    return torch.cat([part.detach().flatten().cpu() for part in (values, *gradients)])
