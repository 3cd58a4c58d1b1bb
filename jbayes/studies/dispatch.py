"""Running a study's tasks, in this process or on a dask cluster."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jbayes.studies.design import StudyDesign

T = TypeVar("T")
R = TypeVar("R")

_IN_FLIGHT = 256


def run_tasks(
    work: Callable[[StudyDesign, T], R],
    design: StudyDesign,
    tasks: Iterable[T],
    client: Any,
    deadline: float = math.inf,
) -> Iterator[tuple[T, R]]:
    """Each task with its result, as they come. Only the first ones begin whatever the time."""
    if client is None:
        for task in tasks:
            yield task, work(design, task)
            if time.monotonic() >= deadline:
                return
        return
    from distributed import as_completed

    # The scheduler gives the batches of a worker that dies to another. Only this process writes.
    waiting, sent, pool = iter(tasks), {}, as_completed()

    def send(count: int) -> None:
        for task in itertools.islice(waiting, max(count, 0)):
            future = client.submit(work, design, task, pure=False)
            sent[future] = task
            pool.add(future)

    def room() -> int:
        """With a deadline, no task may wait in the scheduler's queue."""
        return _IN_FLIGHT if deadline == math.inf else max(sum(client.nthreads().values()), 1)

    try:
        send(room())
        for future in pool:
            yield sent.pop(future), future.result()
            if time.monotonic() < deadline:
                send(room() - len(sent))
    finally:
        client.cancel(list(sent))
