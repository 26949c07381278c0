"""Launching kernels, replaying a recorded tape of launches, and caching compiled kernels on disk."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from relufy.jit_cache import announce_compiles, with_disk_cache
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.llvm import at, helper, kernel, load, store
from relufy.kernels.cpu.team import lead
from relufy.kernels.cpu.workers import WORD, address_of, call_worker, on_stack
from relufy.numba_internals import abi_size

CALL_WORDS = 768  # The maximum size of one call on a tape.


def cached(label: str) -> Callable[[Any], Any]:
    """Compile a function once per machine. `label` names it in the notice that the user sees."""

    def decorate(function: Any) -> Any:
        announce_compiles()
        function.label = label
        return with_disk_cache(kernel()(function), __package__)

    return decorate


@intrinsic
def _store(typing: Any, arguments: Any, place: Any) -> Any:
    """Copy the arguments to that address, and return their size in words."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        store(builder, args[1], args[0])
        return WORD(abi_size(context, args[0].type) // 8 + 1)

    return types.intp(arguments, place), build


@cached("the threads' scratch memory")
def store_tuple(value: Any, words: np.ndarray) -> None:
    """Store a tuple for `load_tuple`, so that a kernel can take any number of tuples without recompiling."""
    _store(value, at(words, 0))


@intrinsic
def load_tuple(typing: Any, example: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return load(builder, args[1], args[0].type)

    return example(example, place), build


@helper(inline="always")
def launch(worker: int, arguments: Any, tape: np.ndarray, team: np.ndarray) -> None:
    """Call `worker(0, *arguments)` as the team's leader. Unless `tape` is empty, also record the call for `replay`.

    A tape's first word is the number of words that follow. Each call is stored as the worker's address, the size of its
    arguments, and the arguments.
    """
    if len(tape):
        end = tape[0] + 1
        tape[end], tape[end + 1] = worker, _store(arguments, at(tape, end + 2))
        tape[0] += 2 + tape[end + 1]
    lead(team, worker, on_stack(arguments))


@cached("the replay of a step")
def replay(tape: np.ndarray, team: np.ndarray) -> None:
    """Repeat the calls on a tape. All arrays that they reference must still be alive."""
    lead(team, address_of(_replay, (tape,)), on_stack((tape,)))


@helper()
def _replay(_: int, tape: np.ndarray) -> None:
    index = 1
    while index <= tape[0]:
        call_worker(tape[index], 0, np.intp(tape.ctypes.data) + 8 * (index + 2))
        index += 2 + tape[index + 1]


def helper_for(instructions: Generic, function: Any, **options: Any) -> Any:
    """Compile a helper that closes over an instruction set. Cached code is linked by name, so each gets its own."""
    function.__qualname__ += "_" + instructions.name.replace("-", "_")
    return helper(**options)(function)


def _locate(*arguments: Any) -> int:
    return address_of(worker, arguments)  # type: ignore[name-defined]  # noqa: F821  # `locator` supplies it.


def locator(worker: Any, name: str, label: str) -> Callable[..., int]:
    """Return a function that compiles `worker` for the types of its own arguments, and returns the worker's address.

    `name` must be unique. Numba cannot cache a closure over compiled code, so the worker is passed as a global.
    """
    worker.__qualname__ = f"{name}_worker"
    function = FunctionType(_locate.__code__, globals() | {"worker": helper(worker)})
    function.__qualname__, function.__module__ = name, worker.__module__
    return cached(label)(function)
