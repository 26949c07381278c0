"""Shrinking the thread team while other processes occupy some of its cores.

Every loop waits for its slowest thread. A descheduled thread stalls the others for a whole time slice, during which
they spin and so keep it off their cores too. Fewer threads that all run are many times faster.
"""

import sys
from time import monotonic

import numpy as np

from relufy.jit import limit_torch_threads
from relufy.kernels.cpu.team import ELAPSED, MEMBERS, STALLED, THREADS

WINDOW = 30_000_000  # The team is evaluated after this many nanoseconds of work, which is several time slices.
MIN_STALL_SHARE = 0.1  # Smaller stalls are noise.
FIRST_BACKOFF, MAX_BACKOFF = 0.03, 1.0  # The seconds until a larger team is tried.


class TeamSizer:
    """Removes threads while the team stalls, and adds them back with exponential backoff."""

    def __init__(self, team: np.ndarray) -> None:
        self._team, self._usage = team, _usage()
        self._drop, self._backoff, self._retry_at = 1, FIRST_BACKOFF, 0.0

    def adjust(self) -> None:
        """Update the team's size. Call this only between kernel launches."""
        team = self._team
        if team[ELAPSED] >= WINDOW:
            if self._was_contended():
                self._shrink()
            else:
                self._drop = 1
                if team[MEMBERS] == team[THREADS]:
                    self._backoff = FIRST_BACKOFF
                self._grow()
            team[ELAPSED] = team[STALLED] = 0
        elif team[MEMBERS] == 1:  # A single thread records no timings.
            self._grow()
        if team[MEMBERS] < team[THREADS] or self._backoff > FIRST_BACKOFF:
            limit_torch_threads(int(team[MEMBERS]))

    def _was_contended(self) -> bool:
        """Return whether stalls cost more than one thread's share of the work. Waiting for the disk does not count."""
        team, (switches, faults), self._usage = self._team, self._usage, _usage()
        preempted = self._usage[0] > switches and self._usage[1] == faults
        return preempted and team[STALLED] > team[ELAPSED] * max(1 / (team[MEMBERS] + 1), MIN_STALL_SHARE)

    def _shrink(self) -> None:
        members = int(self._team[MEMBERS])
        self._team[MEMBERS], self._drop = max(1, members - self._drop), min(2 * self._drop, members // 2 or 1)
        self._retry_at, self._backoff = monotonic() + self._backoff, min(2 * self._backoff, MAX_BACKOFF)

    def _grow(self) -> None:
        if self._team[MEMBERS] < self._team[THREADS] and monotonic() >= self._retry_at:
            self._team[MEMBERS] += 1


def _usage() -> tuple[int, int]:
    """Return this process's involuntary context switches and major page faults."""
    if sys.platform == "win32":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nivcsw, usage.ru_majflt
