"""The GEMV for one token, which reads each row to a depth of its own.

Threads claim ranges of rows, and add them to sums of their own. A plane is added independently of the others, so the
rows that are needed of each are read in address order.
"""

from functools import cache
from typing import Any

from relufy.kernels.cpu.arguments import Scratch
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import LINE_BYTES, at, fetch_add, helper, prefetch
from relufy.kernels.cpu.planes.arguments import PlaneArguments
from relufy.kernels.cpu.planes.decoding import strip_columns
from relufy.kernels.cpu.planes.outputs import strip_start
from relufy.kernels.cpu.planes.row_lists import RUN_ROWS, list_runs, run_adder

LEAD_BYTES = 10 << 10  # One token prefetches this far ahead, so that the lines are still in the L1 cache when needed.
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
    add_run, width = run_adder(isa), strip_columns(isa)
    turns = 4 * LINE_BYTES // width  # A cache line holds this many strips, so the rows take turns to be prefetched.

    def multiply_one(thread: int, expert: int, matrix: PlaneArguments, shared: Scratch) -> None:
        scratch, codes, height = shared.planes, matrix.codes, matrix.row_scales.shape[1]
        sums, multipliers, row_bytes = scratch.sums[thread], scratch.run_multipliers[thread], codes.shape[2]
        rows, inputs, strips = scratch.listed_rows[thread], scratch.listed_inputs[thread], -(-4 * row_bytes // width)
        lead_runs, lead_strips = divmod(LEAD_BYTES // (RUN_ROWS * width // 4), strips)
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
            own_rows, own_inputs, multiplier = at(rows, run * RUN_ROWS), at(inputs, run * RUN_ROWS), multipliers[run]
            for strip in range(strips):
                wraps = strip + lead_strips >= strips
                column, later = strip + lead_strips - wraps * strips, min(run + lead_runs + wraps, count - 1)
                turn = (column & turns - 1) * (RUN_ROWS // turns)
                ahead = at(codes, column * (width // 4)), at(rows, later * RUN_ROWS + turn)
                place = at(codes, strip_start(codes, strip, width))
                add_run((place, own_rows, own_inputs, multiplier, at(sums, strip * width)), ahead)
            run += 1

    return helper_for(isa, multiply_one)
