"""What every user of Numba needs: its threads, and a cache of compiled code that cannot go stale."""

import hashlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from relufy.errors import UserError

log = logging.getLogger(__name__)
_WORKQUEUE_LOCK = threading.RLock()


def share_threads_with_numba() -> int:
    """Give Numba the threads that torch has, and return their number."""
    import numba  # after torch, so that both share one OpenMP runtime

    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if numba.threading_layer() == "omp":
        check_not_forked(_first_process())
    elif numba.threading_layer() == "workqueue" and threads > 1:
        _warn_of_workqueue()
    torch.set_num_threads(threads)  # starting Numba's pool resets the count in that runtime
    return threads


def kernel_lock() -> AbstractContextManager[Any]:
    """Return what to hold while kernels run. Numba's own pool aborts the process if two threads use it at once."""
    import numba

    share_threads_with_numba()  # Numba chooses its pool as it starts it.
    return _WORKQUEUE_LOCK if numba.threading_layer() == "workqueue" else nullcontext()


def check_not_forked(owner: int) -> None:
    """OpenMP kills or hangs a forked child that uses its parent's threads, and CUDA refuses to work in one."""
    if os.getpid() != owner:
        raise UserError(
            "This process was forked after an engine was loaded, and the engine's threads did not come along. "
            "Load engines only after the fork, or start processes with multiprocessing's 'spawn' method."
        )


def keyed_by_sources(function: Any) -> Any:
    """Put all that `function` is compiled from into its name, since Numba notices changes to its own file alone."""
    function.__qualname__ += "_" + _source_key(function.__module__)
    return function


@cache
def announce_compiles() -> None:
    """From now on, say when a function with a `label` is not in Numba's cache, since the wait is long."""
    from numba.core import event

    class Announcer(event.Listener):
        def on_start(self, compiling: Any) -> None:
            if label := getattr(compiling.data["dispatcher"].py_func, "label", None):
                log.warning(f"Compiling {label} for this CPU. Later runs reuse it.", extra={"notice": True})

        def on_end(self, compiling: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


@cache
def _first_process() -> int:
    return os.getpid()


@cache
def _warn_of_workqueue() -> None:
    log.warning(
        "Numba has no OpenMP or TBB, so the cpu kernels use its slower pool of threads. "
        "Install one (libgomp1 on Debian, or `pip install tbb`), and leave NUMBA_THREADING_LAYER unset."
    )


def _source_key(module: str) -> str:
    """Hash the files of the module's package, and the constants and named tuples that they use from anywhere."""
    package, digest = module.rpartition(".")[0], _files_hash(Path(str(sys.modules[module].__file__)).parent).copy()
    for each in sorted(_modules_used(sys.modules[module], package, set()), key=lambda each: each.__name__):
        constants = {name: value for name, value in vars(each).items() if name.isupper() and _is_plain(value)}
        fields = {
            name: getattr(value, "_fields", ())
            for name, value in vars(each).items()
            if isinstance(value, type) and issubclass(value, tuple)
        }
        digest.update(repr((constants, fields)).encode())
    return digest.hexdigest()[:12]


@cache
def _files_hash(folder: Path) -> Any:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.py"))))


def _modules_used(module: ModuleType, package: str, seen: set[ModuleType]) -> Iterator[ModuleType]:
    seen.add(module)
    yield module
    for value in list(vars(module).values()):
        home = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
        if home and home not in seen and home.__name__.startswith(f"{package}."):
            yield from _modules_used(home, package, seen)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
