import os

import numpy as np
import psutil
import pytest

from relufy.jit import share_threads_with_numba
from relufy.kernels.cpu.contention import TeamSizer
from relufy.kernels.cpu.llvm import helper, kernel
from relufy.kernels.cpu.team import MEMBERS, lead, make_team, parallel_for
from relufy.kernels.cpu.workers import address_of, on_stack

pytestmark = pytest.mark.slow


@helper()
def add_neighbor(item, before, after):
    after[item] += before[(item + 1) % len(before)]


@helper()
def loops(_, team, rows):
    for row in range(1, len(rows)):
        arguments = rows[row - 1], rows[row]
        parallel_for(address_of(add_neighbor, arguments), arguments, rows.shape[1], team)


@kernel()
def run(team, rows):
    lead(team, address_of(loops, (team, rows)), on_stack((team, rows)))


@pytest.mark.parametrize("members", [1, 2, 5])  # The pool has two threads, so some of five start after the end.
@pytest.mark.parametrize("items", [1, 2, 7])
def test_each_item_is_done_once_and_before_the_next_loop_begins(members, items):
    share_threads_with_numba()
    team, rows = make_team(members), np.random.default_rng(0).integers(1, 99, (2000, items))
    expected = rows.copy()
    for row in range(1, len(rows)):
        expected[row] += np.roll(expected[row - 1], -1)
    for _ in range(3):
        run(team, found := rows.copy())
        assert (found == expected).all()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs two cores to pin")
def test_two_threads_that_share_one_core_become_one_with_the_same_result():
    share_threads_with_numba()
    team, rows = make_team(2), np.random.default_rng(0).integers(1, 99, (200_000, 2))
    sizer, cores, sizes = TeamSizer(team), os.sched_getaffinity(0), set()
    run(make_team(2), expected := rows.copy())
    threads = [each.id for each in psutil.Process().threads()]
    try:
        for thread in threads:
            os.sched_setaffinity(thread, [min(cores)])
        for _ in range(50):
            sizer.adjust()
            sizes.add(team[MEMBERS])
            run(team, found := rows.copy())
            assert (found == expected).all()
    finally:
        for thread in threads:
            os.sched_setaffinity(thread, cores)
    assert sizes == {1, 2}
