"""Spreads a serial, GIL-free kernel over the rows of a batch.

Numba's own `parallel=True` is of no use here: it changes torch's thread count, and kills forked
DataLoader workers. Threads of our own would compete for cores with torch's OpenMP threads, which
spin for milliseconds after every torch call. So those very threads do the work, and a thread pool
stands in only where torch has no OpenMP that we can reach.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

# A thread takes about this long to start work, so a smaller share is not worth handing over.
_LEAST_NANOSECONDS_PER_THREAD = 60_000
_IMPORTED_IN = os.getpid()


def run_rows(function: Callable[..., None], rows: int, nanoseconds: float, *arguments: Any) -> None:
    """Call `function(first, last, *arguments)` on ranges that cover `rows`.

    `nanoseconds` estimates the work on one thread. At most `torch.get_num_threads()` threads run.
    """
    shares = min(rows, int(nanoseconds / _LEAST_NANOSECONDS_PER_THREAD), torch.get_num_threads())
    if shares <= 1:
        function(0, rows, *arguments)
        return
    ranges = iter([(rows * i // shares, rows * (i + 1) // shares) for i in range(shares)])
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for first, last in ranges:
                function(first, last, *arguments)
        except BaseException as error:  # it cannot pass through OpenMP's C frames
            errors.append(error)

    _team(os.getpid())(work, shares)
    if errors:
        raise errors[0]
    for first, last in ranges:  # none is left, unless Ctrl-C stopped a thread before it began
        function(first, last, *arguments)


@cache
def _team(process: int) -> Callable[[Callable[[], None], int], None]:
    """A function that runs `work` on this thread and others at once, and waits for them all."""
    # A forked child inherits OpenMP's record of its threads but not the threads, and would hang.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None and process == _IMPORTED_IN and not multiprocessing.parent_process():
        entry_type = ctypes.CFUNCTYPE(None, ctypes.py_object)
        entry = entry_type(lambda work: work())
        parallel.argtypes = [entry_type, ctypes.py_object, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        # Asking for fewer threads than torch does would make OpenMP stop and restart the rest.
        return lambda work, _: parallel(entry, work, torch.get_num_threads(), 0)

    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="structlearn")

    def run_in_pool(work: Callable[[], None], threads: int) -> None:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        work()
        wait([helper for helper in helpers if not helper.cancel()])

    return run_in_pool
