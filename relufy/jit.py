"""Numba's thread pool, which it shares with torch."""

import ctypes
import logging
import os
import threading
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from relufy.errors import UserError

log = logging.getLogger(__name__)
_WORKQUEUE_LOCK = threading.RLock()


def share_threads_with_numba() -> int:
    """Set Numba's thread count to torch's, and return it."""
    import numba  # It is imported after torch, so that both share one OpenMP runtime.

    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if numba.threading_layer() == "omp":
        check_not_forked(_first_process())
    elif numba.threading_layer() == "workqueue" and threads > 1:
        _warn_of_workqueue()
    torch.set_num_threads(threads)  # Starting Numba's pool resets the count in that runtime.
    return threads


def kernel_lock() -> AbstractContextManager[Any]:
    """Return the lock to hold during a step. Numba's workqueue pool aborts the process on concurrent use."""
    import numba

    share_threads_with_numba()  # Numba selects its threading layer when it starts the pool.
    return _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else _STEP


class _Step(threading.local):
    """The per-thread scope in which `limit_torch_threads` applies."""

    active = False
    threads: int | None = None  # torch's original thread count, if it has been limited.

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        if self.threads:
            _set_own_threads(self.threads)
        self.active, self.threads = False, None


_STEP = _Step()


def limit_torch_threads(threads: int) -> None:
    """Limit torch's threads for the rest of this step, because each torch op waits for all of its threads."""
    if _STEP.active:
        _STEP.threads = _STEP.threads or torch.get_num_threads()
        _set_own_threads(min(threads, _STEP.threads))


def _set_own_threads(threads: int) -> None:
    """Set the thread count for the calling thread only. `torch.set_num_threads` would also affect new threads."""
    for setter in _thread_setters():
        setter(threads)


@cache
def _thread_setters() -> list[Any]:
    library = ctypes.CDLL(torch._C.__file__)  # Symbol lookup also covers the libraries that it links.
    names = "omp_set_num_threads", "MKL_Set_Num_Threads_Local"
    return [getattr(library, name) for name in names if hasattr(library, name)]


def check_not_forked(owner: int) -> None:
    """OpenMP kills or hangs a forked child that uses its parent's threads, and CUDA refuses to work in one."""
    if os.getpid() != owner:
        raise UserError(
            "This process was forked after an engine was loaded, and the engine's threads did not come along. "
            "Load engines only after the fork, or start processes with multiprocessing's 'spawn' method."
        )


@cache
def _first_process() -> int:
    return os.getpid()


@cache
def _warn_of_workqueue() -> None:
    log.warning(
        "Numba has no OpenMP or TBB, so the cpu kernels use its slower pool of threads. "
        "Install one (libgomp1 on Debian, or `pip install tbb`), and leave NUMBA_THREADING_LAYER unset."
    )
