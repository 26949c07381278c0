"""The GEMV for one token, which reads each row to a depth of its own.

Threads claim ranges of rows, and add them to sums of their own. A plane is added independently of the others, so the
rows that are needed of each are read in address order.
"""

from functools import cache
from typing import Any

from relufy.kernels.cpu.arguments import Scratch
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import at, fetch_add, helper, prefetch
from relufy.kernels.cpu.planes.arguments import PlaneArguments
from relufy.kernels.cpu.planes.decoding import strip_columns
from relufy.kernels.cpu.planes.row_lists import RUN_ROWS, list_runs
from relufy.kernels.cpu.planes.runs import prefetches_by_column, run_adder

LEAD_BYTES = 10 << 10  # One token prefetches this far ahead, so that the lines are still in the L1 cache when needed.
LEAD_BYTES_IN_ORDER = 4 << 10  # This is rounded up to whole runs.
CLAIM_ROWS = 32
CLAIM_BYTES = 1 << 13  # A thread claims at least this much of a plane, because each claim moves a line between cores.
SMALL_SHARE_BYTES = 1 << 17  # A smaller share of a plane is claimed at once, since it ends before threads drift apart.


@helper()
def claim_rows(shared: Scratch, height: int, row_bytes: int, done: int, step: int) -> tuple[int, int]:
    """Return a range of rows, which is a share of those after `done` (guided self-scheduling)."""
    threads = len(shared.planes.sums)
    size = max((height - done) // (2 * threads), CLAIM_BYTES // row_bytes, 1)
    if height * row_bytes < threads * SMALL_SHARE_BYTES:
        size = -(-height // threads)
    first = fetch_add(at(shared.claimed, 0), size + -size % step)
    return min(first, height), min(first + size + -size % step, height)


@cache
def gemv_worker(isa: Generic) -> Any:
    """Return the worker that leaves a thread's partial sums in the scratch. It streams a few rows at a time."""
    add_run, width, by_column = run_adder(isa), strip_columns(isa), prefetches_by_column(isa)

    def multiply_one(thread: int, expert: int, matrix: PlaneArguments, shared: Scratch) -> None:
        scratch, codes, height = shared.planes, matrix.codes, matrix.row_scales.shape[1]
        sums, pending, row_bytes = scratch.sums[thread], scratch.pending[thread], codes.shape[2]
        rows, inputs, strips = scratch.listed_rows[thread], scratch.listed_inputs[thread], -(-4 * row_bytes // width)
        lead_runs, lead_strips = divmod(LEAD_BYTES // (RUN_ROWS * width // 4), strips)
        if not by_column:
            lead_runs, lead_strips = -(-LEAD_BYTES_IN_ORDER // (RUN_ROWS * row_bytes)), 0
        multipliers, ends = scratch.run_multipliers[thread], scratch.run_ends[thread]
        count = done = run = 0
        while True:
            while done < height and run + lead_runs + 1 >= count:
                span = claim_rows(shared, height, row_bytes, done, CLAIM_ROWS)
                count, done = list_runs(scratch, thread, codes, expert * height, span, count), span[1]
            if not run:
                for index in range(min(count, lead_runs + 1) * RUN_ROWS):
                    for strip in range(strips if index < lead_runs * RUN_ROWS else lead_strips):
                        prefetch(at(codes, rows[index] + strip * width // 4))
                for index in range(strips * width):
                    sums[index] = 0
            if run >= count:
                return
            later, following = min(run + lead_runs, count - 1), min(run + lead_runs + 1, count - 1)
            ahead = at(rows, later * RUN_ROWS), lead_strips * width // 4, at(rows, following * RUN_ROWS)
            own = at(rows, run * RUN_ROWS), at(inputs, run * RUN_ROWS), multipliers[run], ends[run]
            add_run(at(codes, 0), row_bytes, own, ahead, at(sums, 0), at(pending, 0))
            run += 1

    return helper_for(isa, multiply_one)
