"""A team of threads that stays together for a whole step, and shares out each of its loops.

Numba takes the GIL at both ends of a `prange`, so a server's other threads would stall every product. And a small model
has hundreds of loops a token. So one `prange` opens the team: its leader runs the step, and the others spin for work.
"""

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.extending import intrinsic

from relufy.kernels.cpu import isa
from relufy.kernels.cpu.llvm import at, fetch_add, helper
from relufy.kernels.cpu.workers import WORD, address_of, call_worker, on_stack

# A team is an array of these words. The first three share a cache line, so that one miss brings a whole loop.
UNCLAIMED, LOOP_WORKER, LOOP_ARGUMENTS, FINISHED, THREADS, JOINED = 0, 1, 2, 16, 32, 33
DISMISSED = -(1 << 40)  # in UNCLAIMED, which late claims take only a little under zero


def make_team(threads: int) -> np.ndarray:
    team = torch.zeros(48, dtype=torch.int64).numpy()  # torch starts it on a cache line.
    team[THREADS] = threads
    return team


@intrinsic
def _acquire(typing: Any, place: Any) -> Any:
    return types.intp(place), lambda context, builder, _, args: builder.load_atomic(args[0], "acquire", 8, typ=WORD)


@intrinsic
def _release(typing: Any, place: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("xchg", *args, "release")

    return types.void(place, types.intp), build


@intrinsic
def _pause(typing: Any) -> Any:
    return types.void(), lambda context, builder, signature, args: isa.available()[0].pause(builder)


@helper(parallel=True)
def _open(threads: int, member: int, arguments: int) -> None:
    for thread in prange(threads):  # It takes no tuples, and compiles its body three times over.
        call_worker(member, thread, arguments)


@helper()
def _join(_: int, team: np.ndarray, worker: int, arguments: int) -> None:
    """The first to come leads. It needs none of the others, so a pool may start them late, or one after another."""
    if not fetch_add(at(team, JOINED), 1):
        call_worker(worker, 0, arguments)
        _release(at(team, UNCLAIMED), DISMISSED)
    while _acquire(at(team, UNCLAIMED)) > DISMISSED // 2:
        if _work(team):
            fetch_add(at(team, FINISHED), 1)


@helper()
def _work(team: np.ndarray) -> bool:
    """Do an item of the present loop. Return whether there was one left to claim."""
    item = fetch_add(at(team, UNCLAIMED), -1) if _acquire(at(team, UNCLAIMED)) > 0 else 0
    if item > 0:
        call_worker(team[LOOP_WORKER], item, team[LOOP_ARGUMENTS])
    else:
        _pause()
    return item > 0


@helper()
def lead(team: np.ndarray, worker: int, arguments: int) -> None:
    """Call the worker for item 0, with the team open."""
    team[UNCLAIMED] = team[JOINED] = 0
    if team[THREADS] > 1:
        joining = team, worker, arguments
        _open(team[THREADS], address_of(_join, joining), on_stack(joining))
    else:
        call_worker(worker, 0, arguments)


@helper()
def _share(team: np.ndarray, worker: int, arguments: int, items: int) -> None:
    if items <= 1 or team[THREADS] == 1:
        for item in range(items):
            call_worker(worker, item, arguments)
        return
    team[LOOP_WORKER], team[LOOP_ARGUMENTS], goal = worker, arguments, team[FINISHED] + items - 1
    _release(at(team, UNCLAIMED), items - 1)
    call_worker(worker, 0, arguments)
    while _acquire(at(team, FINISHED)) < goal:
        goal -= _work(team)


@helper(inline="always")
def parallel_for(worker: int, arguments: Any, items: int, team: np.ndarray) -> None:
    """Call the worker at that address for each item, on whichever threads are free. Only the leader calls this.

    The arguments must have the types that the worker was compiled for.
    """
    _share(team, worker, on_stack(arguments), items)
