"""The thread team's size on a machine with simulated load, clock and counters."""

from itertools import cycle

import pytest
import torch

import relufy
import tiny
from relufy.jit import kernel_lock
from relufy.kernels.cpu import contention
from relufy.kernels.cpu.contention import WINDOW, TeamSizer
from relufy.kernels.cpu.team import ELAPSED, MEMBERS, STALLED, make_team


class Machine:
    def __init__(self, monkeypatch, threads):
        self.windows, self.preemptions, self.faults, self.team = 0, 0, 0, make_team(threads)
        monkeypatch.setattr(contention, "monotonic", lambda: self.windows * WINDOW / 1e9)
        monkeypatch.setattr(contention, "_usage", lambda: (self.preemptions, self.faults))
        self.sizer = TeamSizer(self.team)

    def run(self, windows, free_cores, stall=0.6, preemptions=5, faults=0):
        """Return the team's size in each window. It stalls when it has more members than there are free cores."""
        sizes = []
        for _ in range(windows):
            sizes.append(members := int(self.team[MEMBERS]))
            if members > 1:
                self.team[ELAPSED], self.team[STALLED] = WINDOW, stall * WINDOW * (members > free_cores)
            self.windows += 1
            self.preemptions += preemptions
            self.faults += faults
            self.sizer.adjust()
        return sizes


@pytest.mark.parametrize(("threads", "free"), [(2, 1), (16, 15), (16, 9), (64, 3)])
def test_the_team_takes_the_cores_that_are_free_and_all_again_once_they_are(monkeypatch, threads, free):
    machine = Machine(monkeypatch, threads)
    assert set(machine.run(50, threads)) == {threads}
    assert machine.run(600, free)[-300:].count(free) > 280
    assert machine.run(120, threads)[-1] == threads


@pytest.mark.parametrize("cause", [{"stall": 0.2}, {"preemptions": 0}, {"faults": 1}])
def test_a_small_stall_or_one_that_no_other_thread_caused_costs_no_member(monkeypatch, cause):
    assert set(Machine(monkeypatch, 2).run(20, 1, **cause)) == {2}


def test_torch_follows_a_smaller_team_until_the_step_ends(monkeypatch):
    machine, before = Machine(monkeypatch, 2), torch.get_num_threads()
    with kernel_lock():
        machine.run(1, 1)
        assert torch.get_num_threads() == 1
    machine.sizer.adjust()
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_results_are_bitwise_identical_for_any_team_size(cli, checkpoint, tmp_path, monkeypatch, weights):
    def results():
        engine = relufy.Engine.load(tmp_path, threads=2)
        return engine.logits(tiny.token_ids()).tolist(), engine.generate([5], 20, ignore_eos=True)

    cli("export", checkpoint("llama", 1), "--out", tmp_path, "--weights", weights)
    found = []
    for sizes in map(cycle, ([2], [1], [1, 2, 2])):
        monkeypatch.setattr(TeamSizer, "adjust", lambda self, sizes=sizes: self._team.put(MEMBERS, next(sizes)))
        found.append(results())
    assert found[0] == found[1] == found[2]
