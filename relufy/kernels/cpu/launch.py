"""Launching kernels, replaying a tape of launches, and keeping compiled kernels for later processes."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from relufy.jit_cache import announce_compiles, with_disk_cache
from relufy.kernels.cpu.llvm import at, fetch, helper, kernel, put
from relufy.kernels.cpu.team import lead
from relufy.kernels.cpu.workers import WORD, address_of, call_worker, on_stack

CALL_WORDS = 768  # No call takes more of a tape than this.


def cached(label: str) -> Callable[[Any], Any]:
    """Compile a function once for each machine. The `label` tells the user what is being compiled."""

    def decorate(function: Any) -> Any:
        announce_compiles()
        function.label = label
        return with_disk_cache(kernel()(function))

    return decorate


@intrinsic
def _store(typing: Any, arguments: Any, place: Any) -> Any:
    """Copy the arguments to that place, and return how many words they take."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        put(builder, args[1], args[0])
        return WORD(context.get_abi_sizeof(args[0].type) // 8 + 1)

    return types.intp(arguments, place), build


@cached("the threads' own memory")
def store(value: Any, words: np.ndarray) -> None:
    """Leave a tuple for `load_like`, which lets a kernel take any number of them without being compiled anew."""
    _store(value, at(words, 0))


@intrinsic
def load_like(typing: Any, example: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return fetch(builder, args[1], args[0].type)

    return example(example, place), build


@helper(inline="always")
def launch(worker: int, arguments: Any, tape: np.ndarray, team: np.ndarray) -> None:
    """Call `worker(0, *arguments)` as the team's leader, and unless the tape is empty, add the call to it for `replay`.

    A tape's first word counts those that follow. A call has its worker, its arguments' length, and those arguments.
    """
    if len(tape):
        end = tape[0] + 1
        tape[end], tape[end + 1] = worker, _store(arguments, at(tape, end + 2))
        tape[0] += 2 + tape[end + 1]
    lead(team, worker, on_stack(arguments))


@cached("the replay of a step")
def replay(tape: np.ndarray, team: np.ndarray) -> None:
    """Make a tape's calls again. All the arrays that they were given must still be there."""
    lead(team, address_of(_replay, (tape,)), on_stack((tape,)))


@helper()
def _replay(_: int, tape: np.ndarray) -> None:
    index = 1
    while index <= tape[0]:
        call_worker(tape[index], 0, np.intp(tape.ctypes.data) + 8 * (index + 2))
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
