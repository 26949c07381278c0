"""Sharing work among Numba's threads, and keeping compiled kernels for later processes.

`prange` takes no tuples, and compiles its body three times over. So there is one such loop, which calls a worker by its
address. That also lets one compiled caller serve the workers of every format.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from relufy.jit import announce_compiles, keyed_by_sources
from relufy.kernels.cpu.llvm import at, helper, kernel, put

CALL_WORDS = 256  # No call takes more of a tape than this.
_WORD = ir.IntType(64)
_WORKER = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])


class _QuickCache(FunctionCache):
    """Numba's own cache first imports its whole compiler and SciPy, which compiled code does not need."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def cached(label: str) -> Callable[[Any], Any]:
    """Compile a function once for each machine. The `label` tells the user what is being compiled."""

    def decorate(function: Any) -> Any:
        announce_compiles()
        function.label = label
        dispatcher = kernel()(keyed_by_sources(function))
        dispatcher._cache = _QuickCache(function)
        return dispatcher

    return decorate


@intrinsic
def address_of(typing: Any, worker: Any, arguments: Any) -> Any:
    """Return the address by which `parallel_for` calls `worker(item, *arguments)`, for arguments of those types."""
    typed = worker.get_call_type(typing, (types.intp, *arguments), {})

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compiled = worker.dispatcher.overloads[typed.args]
        context.add_linking_libs([compiled.library])
        entry = ir.Function(builder.module, _WORKER, builder.module.get_unique_name("worker"))
        entry.linkage, inside = "internal", ir.IRBuilder(entry.append_basic_block())
        values = inside.load(inside.inttoptr(entry.args[1], args[1].type.as_pointer()), typ=args[1].type)
        given = [entry.args[0], *cgutils.unpack_tuple(inside, values)]
        context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, given)
        inside.ret_void()
        return builder.ptrtoint(entry, _WORD)

    return types.intp(worker, arguments), build


@intrinsic
def _on_stack(typing: Any, arguments: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), _WORD)

    return types.intp(arguments), build


@intrinsic
def _store(typing: Any, arguments: Any, place: Any) -> Any:
    """Copy the arguments to that place, and return how many words they take."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        put(builder, args[1], args[0])
        return _WORD(context.get_abi_sizeof(args[0].type) // 8 + 1)

    return types.intp(arguments, place), build


@intrinsic
def _call(typing: Any, worker: Any, item: Any, arguments: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _WORKER.as_pointer()), args[1:])

    return types.void(types.intp, types.intp, types.intp), build


@helper(parallel=True)
def _share(worker: int, arguments: int, items: int, threads: int) -> None:
    for thread in prange(threads):
        for item in range(thread, items, threads):
            _call(worker, item, arguments)


@helper(inline="always")
def parallel_for(worker: int, arguments: Any, items: int, threads: int) -> None:
    """Call the worker at that address for each item. The arguments must have the types that it was compiled for."""
    if min(items, threads) > 1:
        _share(worker, _on_stack(arguments), items, min(items, threads))
    else:
        for item in range(items):
            _call(worker, item, _on_stack(arguments))


@helper(inline="always")
def launch(worker: int, arguments: Any, tape: np.ndarray) -> None:
    """Call `worker(0, *arguments)`, and unless the tape is empty, add the call to it for `replay`.

    A tape's first word counts those that follow. A call has its worker, its arguments' length, and those arguments.
    """
    if len(tape):
        end = tape[0] + 1
        tape[end], tape[end + 1] = worker, _store(arguments, at(tape, end + 2))
        tape[0] += 2 + tape[end + 1]
    _call(worker, 0, _on_stack(arguments))


@cached("the replay of a step")
def replay(tape: np.ndarray) -> None:
    """Make a tape's calls again. All the arrays that they were given must still be there."""
    index = 1
    while index <= tape[0]:
        _call(tape[index], 0, np.intp(tape.ctypes.data) + 8 * (index + 2))
        index += 2 + tape[index + 1]


def _locate(*arguments: Any) -> int:
    return address_of(worker, arguments)  # type: ignore[name-defined]  # noqa: F821  # `locator` supplies it.


def locator(worker: Any, name: str, label: str) -> Callable[..., int]:
    """Return a function that gives the address of `worker`, compiled for arguments like its own.

    `name` must tell the worker from all others. Numba cannot cache a closure over compiled code, so it is a global.
    """
    worker.__qualname__ = f"{name}_worker"
    function = FunctionType(_locate.__code__, globals() | {"worker": helper(worker)})
    function.__qualname__, function.__module__ = name, worker.__module__
    return cached(label)(function)
