"""Keeps a fit's history, its best weights, its limits and its progress bar."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import numpy as np
import torch
from numba.core import event
from torch import Tensor

from structlearn.errors import InputError
from structlearn.optional import progress_bar
from structlearn.solvers.result import Check
from structlearn.solvers.shared.problem import Problem


class Monitor:
    """What a run may ask about the fit that it is part of.

    Attributes:
        passes: training passes so far.
        interrupted: whether Ctrl-C has asked the fit to end.
        watched: whether a callback wants a check after every pass.
        kept: the weights (D,) that the latest row of the history describes.
    """

    kept: Tensor

    def __init__(
        self, max_passes: int, max_seconds: float | None, seed: int, watched: bool
    ) -> None:
        self.max_passes, self.watched, self._seed = max_passes, watched, int(seed)
        self.passes, self.interrupted = 0, False
        self.history: list[Check] = []
        self._compiling = event.TimingListener()
        self._began, self._deadline = self._now(), inf
        self._max_seconds = inf if max_seconds is None else max_seconds

    def _now(self) -> float:
        """A clock that stands still while Numba compiles or loads a kernel."""
        return time.perf_counter() - (self._compiling.duration if self._compiling.done else 0.0)

    @contextmanager
    def watch(self, problem: Problem, progress: bool) -> Iterator[None]:
        """Show progress, and however the block ends, leave the kept weights in the model.

        If it fails before any training, the model gets back the weights that it came with.
        """
        self.ranks, self._weights = problem.ranks, problem.weights
        original = self._weights.saved()
        self._buffers = list(problem.model.buffers())
        self._kept_buffers = [buffer.clone() for buffer in self._buffers]
        shown = progress and self.ranks.rank == 0
        self._bar = (
            progress_bar(unit=" passes", desc="training", mininterval=0.3) if shown else None
        )
        failed = False
        try:
            with (
                self._ending_on_ctrl_c(),
                event.install_listener("numba:compiler_lock", self._compiling),
            ):
                yield
        except Exception:
            failed = True
            raise
        finally:
            self._weights.write(self.kept if len(self.history) > failed else original)
            for buffer, kept in zip(self._buffers, self._kept_buffers, strict=True):
                if not torch.equal(buffer, kept):  # a constant one may not be writable
                    buffer.copy_(kept)
            if self._bar is not None:
                self._bar.close()

    @contextmanager
    def _ending_on_ctrl_c(self) -> Iterator[None]:
        """Let Ctrl-C act as the time limit does, so that the last steps are checked and saved.

        A second one raises at once, and so does the first if no step has been taken.
        """
        ours = threading.current_thread() is threading.main_thread() and self.ranks.group is None
        if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def end_soon(*_: object) -> None:
            if self.interrupted or not self.history:
                raise KeyboardInterrupt
            self.interrupted, self._deadline = True, -inf

        signal.signal(signal.SIGINT, end_soon)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def random(self) -> np.random.Generator:
        """This pass's random numbers, which a resumed fit draws again."""
        return np.random.default_rng([self._seed, self.passes, self.ranks.rank])

    def count_pass(self) -> None:
        """Note that a training pass has ended."""
        self.passes += 1
        if self._bar is not None:
            self._bar.update(self.passes - self._bar.n)

    def out_of_time(self) -> bool:
        """Whether `max_seconds` have passed on some rank."""
        return self._deadline < inf and self.ranks.any(self._now() >= self._deadline)

    def at_limit(self) -> bool:
        """Whether no further pass may begin."""
        return self.passes >= self.max_passes or self.out_of_time()

    def write_kept(self) -> None:
        """Put the kept weights in the model."""
        self._weights.write(self.kept)

    def restore(self, history: list[Check], kept: Tensor) -> None:
        """Go on from a checkpoint."""
        self.history, self.kept, self.passes = history, kept, history[-1].passes
        self._began -= history[-1].seconds

    def record(self, primal: float, dual: float | None, keep_best: bool) -> Check:
        """Add a row for the weights now in the model, and keep them if they are the best."""
        last = self.history[-1] if self.history else None
        if last is None or primal <= last.primal or not keep_best:
            self.kept = self._weights.read(self.kept if last else None)
            self._kept_buffers = [buffer.clone() for buffer in self._buffers]
        else:
            primal = last.primal
        if dual is not None:
            dual = max(dual, last.dual if last and last.dual is not None else -inf)
            if dual > primal * (1 + 1e-4) + 1e-12:
                raise InputError(
                    f"the lower bound {dual:.6g} is above the objective {primal:.6g}, so "
                    "loss_augmented_argmax is not exact; or the model is not linear in its weights "
                    "and needs solvers.Gradient; or its scores need float64"
                )
            dual = min(float(dual), float(primal))  # they may cross by rounding at the optimum
        check = Check(self.passes, self._now() - self._began, float(primal), dual)
        self.history.append(check)
        if self._deadline == inf:  # the first check has compiled any CUDA kernels too
            self._deadline = self._now() + self._max_seconds
        if self._bar is not None:
            gap = "" if check.gap is None else f", gap {check.gap:.2%}"
            self._bar.set_postfix_str(f"objective {primal:.6g}{gap}", refresh=False)
        return check
