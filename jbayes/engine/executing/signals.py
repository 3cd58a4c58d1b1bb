"""Ctrl-C and SIGTERM, held until the chunk that is running has ended."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def held(*numbers: int) -> Iterator[list[int]]:
    """Yields the list of signals that have arrived. A second Ctrl-C stops the program at once."""
    arrived: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in arrived:
            raise KeyboardInterrupt
        arrived.append(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                previous[number] = signal.signal(number, note)
    try:
        yield arrived
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
