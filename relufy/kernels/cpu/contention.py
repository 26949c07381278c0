"""Shrinking the team while other work holds some of its cores.

Every loop waits for its slowest member. One that is descheduled stalls the rest for a whole time slice, in which they
spin and so keep it off their own cores too. Fewer threads that all run are many times faster.
"""

import sys
from time import monotonic

import numpy as np

from relufy.jit import limit_torch_threads
from relufy.kernels.cpu.team import ELAPSED, MEMBERS, STALLED, THREADS

WINDOW = 30_000_000  # The team is judged after this many nanoseconds of work, which is several time slices.
LEAST_STALL_SHARE = 0.1  # Less is noise.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.03, 1.0  # the seconds until a larger team is tried


class TeamSizer:
    """Drops members while the team stalls, and tries them again with exponential backoff."""

    def __init__(self, team: np.ndarray) -> None:
        self._team, self._usage = team, _usage()
        self._drop, self._backoff, self._retry_at = 1, FIRST_BACKOFF, 0.0

    def adjust(self) -> None:
        """Call this while the team is closed."""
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
        elif team[MEMBERS] == 1:  # A thread alone measures nothing.
            self._grow()
        if team[MEMBERS] < team[THREADS] or self._backoff > FIRST_BACKOFF:
            limit_torch_threads(int(team[MEMBERS]))

    def _was_contended(self) -> bool:
        """A member is worth its share of the work, so smaller stalls are borne. Waiting for the disk is no stall."""
        team, (switches, faults), self._usage = self._team, self._usage, _usage()
        preempted = self._usage[0] > switches and self._usage[1] == faults
        return preempted and team[STALLED] > team[ELAPSED] * max(1 / (team[MEMBERS] + 1), LEAST_STALL_SHARE)

    def _shrink(self) -> None:
        members = int(self._team[MEMBERS])
        self._team[MEMBERS], self._drop = max(1, members - self._drop), min(2 * self._drop, members // 2 or 1)
        self._retry_at, self._backoff = monotonic() + self._backoff, min(2 * self._backoff, LONGEST_BACKOFF)

    def _grow(self) -> None:
        if self._team[MEMBERS] < self._team[THREADS] and monotonic() >= self._retry_at:
            self._team[MEMBERS] += 1


def _usage() -> tuple[int, int]:
    """Return how often this process was preempted, and how often it waited for a page from the disk."""
    if sys.platform == "win32":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nivcsw, usage.ru_majflt
