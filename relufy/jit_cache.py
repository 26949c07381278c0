"""A disk cache for compiled code that cannot go stale. It replaces Numba's `cache=True`.

Numba's cache raises an error if no folder is writable, and executes the contents of a corrupted file.
"""

import hashlib
import logging
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numba

from relufy import numba_internals
from relufy.cache import read_entry, write_entry

log = logging.getLogger(__name__)


def with_disk_cache(dispatcher: Any, package: str | None = None) -> Any:
    """Cache a jitted function's compiled code on disk. The code that it calls is in `package`, by default its own."""
    function = dispatcher.py_func
    # Numba derives symbol names from this, so code that was compiled from other sources cannot collide with it.
    function.__qualname__ += "_" + _source_key(function.__module__, package or function.__module__.rpartition(".")[0])
    numba_internals.set_cache(dispatcher, partial(_read, function), partial(_write, function))
    return dispatcher


def _read(function: Any, key: str) -> bytes | None:
    """Read-only folders are searched too, because a container image may ship compiled kernels."""
    for folder in numba_internals.cache_folders(function, writable=False):
        if stored := read_entry(folder, _file_name(function, key)):
            return stored
    return None


def _write(function: Any, key: str, code: bytes) -> None:
    if folder := next(numba_internals.cache_folders(function, writable=True), None):
        write_entry(folder, _file_name(function, key), code)


def _file_name(function: Any, key: str) -> str:
    """Each signature has its own file, so processes that compile concurrently share no index."""
    versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    digest = hashlib.sha256(repr((function.__module__, key, versions)).encode())
    return f"{function.__qualname__}-{digest.hexdigest()[:24]}.bin"


@cache
def announce_compiles() -> None:
    """From now on, log a notice when a function with a `label` is compiled, because the wait is long."""

    def announce(function: Any) -> None:
        if label := getattr(function, "label", None):
            log.warning(f"Compiling {label} for this CPU. Later runs reuse it.", extra={"notice": True})

    numba_internals.on_compile(announce)


def _source_key(module: str, package: str) -> str:
    """Hash the package's files, and the constants and named tuples that the module uses through it from anywhere."""
    digest = _files_hash(Path(str(sys.modules[package].__file__)).parent).copy()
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
    files = *sorted(folder.rglob("*.py")), Path(numba_internals.__file__)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files))


def _modules_used(module: ModuleType, package: str, seen: set[ModuleType]) -> Iterator[ModuleType]:
    seen.add(module)
    yield module
    for value in list(vars(module).values()):
        home = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
        if home and home not in seen and home.__name__.startswith(f"{package}."):
            yield from _modules_used(home, package, seen)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
