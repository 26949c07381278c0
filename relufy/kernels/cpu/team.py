"""A team of threads that persists for a whole step, and runs each of its parallel loops.

Numba takes the GIL at both ends of a `prange`, so a server's other threads would stall every matmul, and a small model
has hundreds of loops per token. A single `prange` therefore opens the team: the leader runs the step, and the other
members spin until there is work.

A loop is always partitioned for THREADS, whichever threads run its items. `contention.py` can therefore open the team
with fewer MEMBERS without changing any result.
"""

import time
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from relufy.kernels.cpu import isa
from relufy.kernels.cpu.llvm import INT, at, call, fetch_add, helper
from relufy.kernels.cpu.workers import WORD, address_of, call_worker, on_stack
from relufy.numba_internals import (
    GET_NUM_THREADS,
    SET_NUM_THREADS,
    alloca,
)

# A team is an array of these words. The first three share a cache line, so one miss fetches a loop's description.
UNCLAIMED, LOOP_WORKER, LOOP_ARGUMENTS, FINISHED, THREADS, JOINED = 0, 1, 2, 16, 32, 33
MEMBERS = 34  # The number of threads that the team opens with.
MIN_CPU_TIME = 35  # The smallest CPU time of any member since the team opened. All times are in nanoseconds.
ELAPSED, STALLED = 36, 37  # How long the team has been open, and how long a member was descheduled.
DISMISSED = -(1 << 40)  # A sentinel in UNCLAIMED, which late claims take only slightly below zero.
MIN_STALL = 500_000  # This is longer than waking a thread, and shorter than another process's time slice.
# Windows has neither clock, so stalls are not detected there.
WALL_CLOCK, CPU_CLOCK = getattr(time, "CLOCK_MONOTONIC", -1), getattr(time, "CLOCK_THREAD_CPUTIME_ID", -1)


def make_team(threads: int) -> np.ndarray:
    team = torch.zeros(48, dtype=torch.int64).numpy()  # torch aligns it to a cache line.
    team[THREADS] = team[MEMBERS] = threads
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


@intrinsic
def _store_min(typing: Any, place: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("min", *args, "release")

    return types.void(place, types.intp), build


@intrinsic
def _nanoseconds(typing: Any, clock: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if CPU_CLOCK < 0:
            return WORD(0)
        timespec = alloca(builder, WORD, 2)
        call(builder, "clock_gettime", INT, builder.trunc(args[0], INT), timespec)
        seconds, rest = (builder.load(builder.gep(timespec, [INT(field)]), typ=WORD) for field in range(2))
        return builder.add(builder.mul(seconds, WORD(10**9)), rest)

    return types.intp(types.intp), build


@intrinsic
def _pool_threads(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sext(call(builder, GET_NUM_THREADS, INT), WORD)

    return types.intp(), build


@intrinsic
def _set_pool_threads(typing: Any, threads: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call(builder, SET_NUM_THREADS, ir.VoidType(), builder.trunc(args[0], INT))

    return types.void(types.intp), build


@helper(parallel=True)
def _open(threads: int, member: int, arguments: int) -> None:
    for thread in prange(threads):  # `prange` cannot take tuples, and compiles its body three times.
        call_worker(member, thread, arguments)


@helper()
def _join(_: int, team: np.ndarray, worker: int, arguments: int) -> None:
    """The first thread to join leads. It depends on no other, so the pool may start them late or serially."""
    joined = _nanoseconds(CPU_CLOCK)
    if not fetch_add(at(team, JOINED), 1):
        call_worker(worker, 0, arguments)
        _release(at(team, UNCLAIMED), DISMISSED)
    while _acquire(at(team, UNCLAIMED)) > DISMISSED // 2:
        if _work(team):
            fetch_add(at(team, FINISHED), 1)
    _store_min(at(team, MIN_CPU_TIME), _nanoseconds(CPU_CLOCK) - joined)


@helper()
def _work(team: np.ndarray) -> bool:
    """Run one item of the current loop. Return whether there was one to claim."""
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
    if team[MEMBERS] == 1:
        call_worker(worker, 0, arguments)
        return
    joining, pool, opened = (team, worker, arguments), _pool_threads(), _nanoseconds(WALL_CLOCK)
    members, team[MIN_CPU_TIME] = min(pool, team[MEMBERS]), 1 << 62
    _set_pool_threads(members)  # A `prange` waits for all threads of the pool, even idle ones.
    _open(members, address_of(_join, joining), on_stack(joining))
    _set_pool_threads(pool)
    elapsed = _nanoseconds(WALL_CLOCK) - opened
    stalled = elapsed - team[MIN_CPU_TIME]  # Members spin while they wait, so any other time is CPU time.
    team[ELAPSED] += elapsed
    team[STALLED] += stalled * (stalled >= MIN_STALL)


@helper()
def _share(team: np.ndarray, worker: int, arguments: int, items: int) -> None:
    if items <= 1 or team[MEMBERS] == 1:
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
