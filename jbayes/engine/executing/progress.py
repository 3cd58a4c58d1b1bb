"""A progress bar for terminals and notebooks, which stays out of logs."""

import sys
import time
from typing import Any

_DELAY = 1.0


class Progress:
    """By default the bar appears after a second, and only where a person is watching."""

    def __init__(self, wanted: bool | None) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._enabled = watched if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else _DELAY)
        self._bar: Any = None
        self._label = ""

    def show(self, label: str, done: int, total: int | None) -> None:
        if not self._enabled or time.monotonic() < self._due:
            return
        if label != self._label:
            # The text bar needs no widgets, so it works in every kind of notebook.
            from tqdm import tqdm

            self.close()
            self._label = label
            self._bar = tqdm(desc=label, total=total, initial=done, leave=False, dynamic_ncols=True)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._label = None, ""
