"""The only module that uses Numba's private API, which may change in any minor release. Review it on an upgrade."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from numba.core import caching, cgutils, codegen, config, event, serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

# Helpers for LLVM's IR builder.
alloca, alloca_with_value, for_range = cgutils.alloca_once, cgutils.alloca_once_value, cgutils.for_range
declare_function, unpack_tuple, VOID_POINTER = cgutils.get_or_insert_function, cgutils.unpack_tuple, cgutils.voidptr_t
# Options of `njit`.
NO_REFCOUNTS = {"_nrt": False}
NO_C_WRAPPER, NO_PYTHON_WRAPPER = {"no_cfunc_wrapper": True}, {"no_cpython_wrapper": True}
# The C functions behind `numba.get_num_threads` and `numba.set_num_threads`, whose callers cannot be cached.
GET_NUM_THREADS, SET_NUM_THREADS = "get_num_threads", "set_num_threads"


def cpu_features() -> str:
    """Return the features of the CPU that Numba compiles for, as LLVM's comma-separated list."""
    return codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return a pointer to an array's first element."""
    return context.make_array(array_type)(context, builder, array).data


def abi_size(context: Any, llvm_type: Any) -> int:
    return context.get_abi_sizeof(llvm_type)


def compile_for(typing: Any, function_type: Any, argument_types: Sequence[Any]) -> Any:
    """Compile a jitted function for those argument types, and return the result for `call_compiled`."""
    signature = function_type.get_call_type(typing, tuple(argument_types), {})
    return function_type.dispatcher.overloads[signature.args]


def call_compiled(context: Any, builder: Any, compiled: Any, arguments: Sequence[Any]) -> None:
    """Link a compiled function and emit a call to it. Its return value and any exception are discarded."""
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)


def on_compile(callback: Callable[[Any], None]) -> None:
    """From now on, call `callback` with each Python function that Numba starts to compile."""

    class Listener(event.Listener):
        def on_start(self, compiling: Any) -> None:
            callback(compiling.data["dispatcher"].py_func)

        def on_end(self, compiling: Any) -> None:
            pass

    event.register("numba:compile", Listener())


def set_cache(dispatcher: Any, read: Callable[[str], bytes | None], write: Callable[[str, bytes], None]) -> None:
    """Make a jitted function cache its code through `read` and `write`. A key describes a signature and the CPU."""

    class Cache(caching.NullCache):
        def load_overload(self, signature: Any, context: Any) -> Any:
            rtsys.initialize(context)  # Numba would refresh the whole context, which imports its compiler and SciPy.
            stored = read(repr((str(signature), context.codegen().magic_tuple())))
            return CompileResult._rebuild(context, *pickle.loads(stored)) if stored else None

        def save_overload(self, signature: Any, compiled: Any) -> None:
            if compiled.library.has_dynamic_globals:
                raise TypeError(f"{compiled.fndesc.qualname} holds addresses of this process, so it cannot be cached.")
            write(repr((str(signature), compiled.codegen.magic_tuple())), serialize.dumps(compiled._reduce()))

    dispatcher._cache = Cache()


def cache_folders(function: Any, writable: bool) -> Iterator[Path]:
    """Yield NUMBA_CACHE_DIR if it is set, and otherwise the source's __pycache__ and then the user's cache."""
    defaults = caching.InTreeCacheLocator, caching.UserWideCacheLocator
    for kind in (caching.UserProvidedCacheLocator,) if config.CACHE_DIR else defaults:
        if locator := (kind.from_function if writable else kind)(function, function.__code__.co_filename):
            yield Path(locator.get_cache_path())
