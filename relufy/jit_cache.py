"""A cache of compiled code that cannot go stale, in place of Numba's `cache=True`.

Numba's own raises if no folder is writable, and runs whatever a damaged file holds.
"""

import hashlib
import logging
import pickle
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import numba
from numba.core import caching, config, event, serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from relufy.cache import read_entry, write_entry

log = logging.getLogger(__name__)


def with_disk_cache(dispatcher: Any) -> Any:
    """Keep what a jitted function compiles for later processes."""
    function = dispatcher.py_func
    # Numba names the compiled symbols after this, so code from other sources cannot be mistaken for it.
    function.__qualname__ += "_" + _source_key(function.__module__)
    dispatcher._cache = _VerifiedCache(function)
    return dispatcher


class _VerifiedCache(caching.NullCache):
    """Each signature has a file of its own, so processes that compile at once share no index."""

    def __init__(self, function: Any) -> None:
        self._function, self._source = function, function.__code__.co_filename

    def load_overload(self, signature: Any, context: Any) -> Any:
        """A read-only folder counts too, since a container's image may hold compiled kernels."""
        rtsys.initialize(context)  # Numba would refresh the whole context, which imports its compiler and SciPy.
        name = self._file_name(signature, context.codegen())
        for kind in _locators():
            if stored := read_entry(Path(kind(self._function, self._source).get_cache_path()), name):
                return CompileResult._rebuild(context, *pickle.loads(stored))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:
            raise TypeError(f"{self._function.__qualname__} holds addresses of this process, so it cannot be cached.")
        for kind in _locators():
            if writable := kind.from_function(self._function, self._source):
                name = self._file_name(signature, compiled.codegen)
                return write_entry(Path(writable.get_cache_path()), name, serialize.dumps(compiled._reduce()))

    def _file_name(self, signature: Any, codegen: Any) -> str:
        versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        key = repr((self._function.__module__, str(signature), codegen.magic_tuple(), versions))
        return f"{self._function.__qualname__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.bin"


def _locators() -> list[Any]:
    """Return Numba's kinds of folder: NUMBA_CACHE_DIR, or else the source's __pycache__ and then the user's cache."""
    if config.CACHE_DIR:
        return [caching.UserProvidedCacheLocator]
    return [caching.InTreeCacheLocator, caching.UserWideCacheLocator]


@cache
def announce_compiles() -> None:
    """From now on, say when a function with a `label` is not in the cache, since the wait is long."""

    class Announcer(event.Listener):
        def on_start(self, compiling: Any) -> None:
            if label := getattr(compiling.data["dispatcher"].py_func, "label", None):
                log.warning(f"Compiling {label} for this CPU. Later runs reuse it.", extra={"notice": True})

        def on_end(self, compiling: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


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
