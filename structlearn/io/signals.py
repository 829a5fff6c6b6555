"""Treats SIGTERM, which containers and schedulers send, as Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_actions: list[Callable[[], None] | None] = []  # of the open blocks, outermost first
_received: list[int] = []


def _handle(number: int, _: object) -> None:
    # The `timeout` command sends SIGTERM twice, and the second must not cut a save short.
    if number == signal.SIGTERM and _received:
        return
    _received.append(number)
    if _actions[-1] is None:
        raise KeyboardInterrupt
    _actions[-1]()


@contextmanager
def on_interrupt(action: Callable[[], None] | None = None) -> Iterator[list[int]]:
    """Within the block, SIGINT and SIGTERM call `action`, or else raise `KeyboardInterrupt`.

    A signal that the program handles or ignores is left alone, and so is every signal outside the
    main thread. This yields the signals received since the outermost block began.
    """
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    if not _actions:
        _received.clear()
    wanted = [signal.SIGTERM] if action is None else _DEFAULTS  # Python raises for SIGINT
    taken = [number for number in wanted if signal.getsignal(number) is _DEFAULTS[number]]
    _actions.append(action)
    try:
        for number in taken:
            signal.signal(number, _handle)
        yield _received
    finally:
        for number in taken:
            if signal.getsignal(number) is _handle:
                signal.signal(number, _DEFAULTS[number])
        _actions.pop()


@contextmanager
def finishing_first() -> Iterator[None]:
    """Hold an interrupt back until the block ends. A second Ctrl-C within it raises at once."""
    held: list[bool] = []

    def hold() -> None:
        if held:
            raise KeyboardInterrupt
        held.append(True)

    with on_interrupt(hold):
        yield
    if held:
        raise KeyboardInterrupt
