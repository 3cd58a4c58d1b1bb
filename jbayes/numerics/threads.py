"""The threads that keep every core busy. XLA and NumPy both release the GIL."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from jbayes.errors import InputError
from jbayes.numerics.compat import backends_have_started

T = TypeVar("T")
R = TypeVar("R")

_blas_lock = threading.Lock()
_blas_holders: list[None] = []
_blas_limit = contextlib.ExitStack()
_forked_with_jax_running = False


def cores() -> int:
    """The cores that this process may use: under SLURM or `taskset`, fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def most_threads() -> int:
    """For work that alternates between XLA and NumPy, where spare threads fill the waits and save 10%."""
    return cores() * 3 // 2


def widen_xla_pool() -> None:
    """Give XLA more CPU threads than there are programs running at once, if it has not started.

    A large batch of Cholesky factors or triangular solves hands work to XLA's pool and waits for
    it. With a program on each core and a pool of that size, all threads wait for ever.
    """
    if cores() > 1 and not backends_have_started():
        os.environ.setdefault("PJRT_NPROC", str(2 * cores()))


def refuse_if_forked() -> None:
    """A forked child has none of XLA's threads, and would wait for them for ever."""
    if _forked_with_jax_running:
        raise InputError(
            "This process was forked from one in which JAX had started, so it would hang. Use "
            'multiprocessing.get_context("spawn"), or jb.sample_many or jb.study, which use every core.'
        )


def watch_for_forks() -> None:
    started = False

    def before() -> None:
        nonlocal started
        started = backends_have_started()

    def in_child() -> None:
        global _forked_with_jax_running
        _forked_with_jax_running = started

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)


@functools.cache
def lapack_turns() -> threading.Semaphore | None:
    """If XLA's pool could not be widened, programs that call LAPACK leave one thread of it free."""
    pool = int(os.environ.get("PJRT_NPROC") or cores())
    return None if pool > most_threads() else threading.Semaphore(max(pool - 1, 1))


def in_parallel(function: Callable[[T], R], items: Iterable[T], workers: int = 0) -> list[R]:
    """`[function(item) for item in items]` on `workers` threads, by default one per core."""
    items = list(items)
    _keep_freed_blocks()
    workers = min(workers or cores(), len(items))
    if workers <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    queue = iter(enumerate(items))

    def work() -> None:
        for index, item in queue:
            results[index] = function(item)

    helpers = [in_background(work) for _ in range(workers - 1)]
    try:
        work()
    finally:
        for _ in queue:  # After an error, start nothing more.
            pass
        # A helper that has not begun may be queued behind this very thread.
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    for helper in helpers:
        helper.result()
    return results


def in_background(function: Callable[[], R]) -> Future[R]:
    return _pool(os.getpid()).submit(function)


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """BLAS threads spin after each product, on the cores that the chains need."""
    # The limit is process-wide: the first to enter sets it and the last to leave lifts it.
    with _blas_lock:
        if not _blas_holders:
            _blas_limit.enter_context(_blas_controller().limit(limits=1, user_api="blas"))
        _blas_holders.append(None)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders.pop()
            if not _blas_holders:
                _blas_limit.close()


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed, so over many batches a process seems to grow."""
    if trim := sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits no threads."""
    return ThreadPoolExecutor(max(most_threads(), 16), thread_name_prefix="jbayes")


@functools.cache
def _keep_freed_blocks() -> None:
    # glibc returns freed blocks to the system, and faults them in again, unless it has seen a larger
    # one freed. This one is never touched, and it halves the time of diagnostics.
    np.empty(31 * 2**20, np.uint8)


@functools.cache
def _blas_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
