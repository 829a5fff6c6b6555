"""Spreads a serial, GIL-free kernel over the rows of a batch.

Numba's own `parallel=True` is of no use here: it changes torch's thread count, and kills forked
DataLoader workers. Threads of our own would compete for cores with torch's OpenMP threads, which
spin for milliseconds after every torch call. So those very threads do the work, through the
`parallel_for` of torch's stable C interface. A thread pool stands in where that cannot be reached,
as on Windows, and in forked processes.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from math import sqrt
from pathlib import Path
from typing import Any

import torch

_Team = Callable[[Callable[[], None], int], None]

# Threads take the GIL in turn to start their shares, so n of them need work / n + n · handover.
_HANDOVER_NANOSECONDS = 30_000
_IMPORTED_IN = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


def run_rows(function: Callable[..., Any], rows: int, nanoseconds: float, *arguments: Any) -> bool:
    """Call `function(first, last, *arguments)` on ranges that cover `rows`; whether any is true.

    `nanoseconds` estimates the work on one thread. At most `torch.get_num_threads()` threads run.
    """
    worth = rows > 1 and nanoseconds >= 4 * _HANDOVER_NANOSECONDS
    if not worth or (threads := torch.get_num_threads()) == 1:
        return bool(function(0, rows, *arguments))
    shares, results = min(rows, int(sqrt(nanoseconds / _HANDOVER_NANOSECONDS)), threads), []
    ranges = iter([(rows * i // shares, rows * (i + 1) // shares) for i in range(shares)])
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for first, last in ranges:
                results.append(function(first, last, *arguments))
        except BaseException as error:  # it cannot pass through OpenMP's C frames
            errors.append(error)

    _team(os.getpid())(work, shares)
    if errors:
        raise errors[0]
    for first, last in ranges:  # none is left, unless a thread was stopped before it began
        results.append(function(first, last, *arguments))
    return any(results)


@cache
def _team(process: int) -> _Team:
    """A function that runs `work` on this thread and others at once, and waits for them all."""
    # A forked child inherits OpenMP's record of its threads but not the threads, and would hang.
    if not _is_forked(process):
        with suppress(OSError, AttributeError):
            return _torch_team()
    return _pool_team()


def _is_forked(process: int) -> bool:
    if process != _IMPORTED_IN:
        return True
    try:  # the fork may have come before this module was imported
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        flags = 0
    # Where the system tells nothing, any child process may be a fork.
    return bool(flags & _FORKED_WITHOUT_EXEC if flags else multiprocessing.parent_process())


def _torch_team() -> _Team:
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    index = ctypes.c_int64
    entry_type = ctypes.CFUNCTYPE(None, index, index, ctypes.py_object)
    entry = entry_type(lambda _begin, _end, work: work())
    parallel_for.argtypes = [index, index, index, entry_type, ctypes.py_object]
    parallel_for.restype = None  # if it fails, `run_rows` does what is left
    return lambda work, threads: parallel_for(0, threads, 1, entry, work)


def _pool_team() -> _Team:
    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="structlearn")

    def run_in_pool(work: Callable[[], None], threads: int) -> None:
        helpers = []
        with suppress(RuntimeError):  # no thread can start, or the interpreter is shutting down
            for _ in range(threads - 1):
                helpers.append(pool.submit(work))
        work()
        wait([helper for helper in helpers if not helper.cancel()])

    return run_in_pool
