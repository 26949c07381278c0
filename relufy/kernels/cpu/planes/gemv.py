"""The GEMV for one token, which reads each row to a depth of its own.

Threads claim ranges of rows, and add them to sums of their own. A plane is added independently of the others, so the
rows that are needed of each are read in address order.
"""

from functools import cache
from typing import Any

import numpy as np

from relufy.formats.bit_planes import INPUT_GROUP, PLANES
from relufy.kernels.cpu.arguments import Scratch
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import at, fetch_add, helper, prefetch
from relufy.kernels.cpu.planes.arguments import PlaneArguments, PlaneScratch
from relufy.kernels.cpu.planes.decoding import QUAD, strip_columns
from relufy.kernels.cpu.planes.inputs import input_index
from relufy.kernels.cpu.planes.outputs import strip_start
from relufy.kernels.cpu.planes.prefetching import FRACTION_BITS
from relufy.kernels.cpu.planes.row_lists import list_quads, run_adder

RUN_ROWS = 2 * QUAD  # The rows that one token streams at once. More collide in the L1 cache.
LEAD_BYTES = 10 << 10  # One token prefetches this far ahead, so that the lines are still in the L1 cache when needed.
CLAIM_ROWS = 32
CLAIM_BYTES = 1 << 13  # A thread claims at least this much of a plane, because each claim moves a line between cores.


@helper()
def claim_rows(shared: Scratch, height: int, row_bytes: int, done: int, step: int) -> tuple[int, int]:
    """Return a range of rows, which is a share of those after `done` (guided self-scheduling)."""
    size = max((height - done) // (2 * len(shared.planes.sums)), CLAIM_BYTES // row_bytes, 1)
    first = fetch_add(at(shared.claimed, 0), size + -size % step)
    return min(first, height), min(first + size + -size % step, height)


@helper()
def _list_runs(scratch: PlaneScratch, thread: int, codes: Any, top: int, span: Any, count: int) -> int:
    """Append one token's rows in `span` to a thread's `count` runs of RUN_ROWS, and return the new count."""
    runs, rows, inputs, row = scratch.runs[thread], scratch.listed_rows[thread], scratch.listed_inputs[thread], span[0]
    while row < span[1]:
        group, first = row // INPUT_GROUP, count * RUN_ROWS
        size, start = (
            min(span[1], (group + 1) * INPUT_GROUP) - row,
            input_index(row, 0, 1),
        )
        second = first + QUAD * list_quads(scratch, thread, codes, start, top + row, size, 0, first)
        third = second + QUAD * list_quads(scratch, thread, codes, start, top + row, size, 1, second)
        end = third + QUAD * list_quads(scratch, thread, codes, start, top + row, size, 2, third)
        for index in range(end, end + (first - end) % RUN_ROWS):
            rows[index], inputs[index] = rows[end - 1], 0
        for index in range(first, end, RUN_ROWS):
            run = runs[np.uint64(count)]
            run[0], run[2] = (index < second) + (index + QUAD < second), (index >= third) + (index + QUAD >= third)
            run[1], run[PLANES], count = 2 - run[0] - run[2], scratch.multipliers[group, 0], count + 1
        row += size
    return count


@cache
def gemv_worker(isa: Generic) -> Any:
    """Return the worker that leaves a thread's partial sums in the scratch. It streams a few rows at a time."""
    add_run, width = run_adder(isa), strip_columns(isa)

    def multiply_one(thread: int, expert: int, matrix: PlaneArguments, shared: Scratch) -> None:
        scratch, codes, height = shared.planes, matrix.codes, matrix.row_scales.shape[1]
        sums, runs, row_bytes = scratch.sums[thread], scratch.runs[thread], codes.shape[2]
        rows, inputs, strips = scratch.listed_rows[thread], scratch.listed_inputs[thread], -(-4 * row_bytes // width)
        lead_runs, lead_strips = divmod(LEAD_BYTES // (RUN_ROWS * width // 4), strips)
        count = done = run = 0
        while True:
            while done < height and run + lead_runs + 1 >= count:
                span = claim_rows(shared, height, row_bytes, done, CLAIM_ROWS)
                count, done = _list_runs(scratch, thread, codes, expert * height, span, count), span[1]
            if not run:
                for index in range(min(count, lead_runs + 1) * RUN_ROWS):
                    for strip in range(strips if index < lead_runs * RUN_ROWS else lead_strips):
                        prefetch(at(codes, rows[index] + strip * width // 4))
                for index in range(strips * width):
                    sums[index] = 0
            if run >= count:
                return
            own_rows, own_inputs, own = (
                at(rows, run * RUN_ROWS),
                at(inputs, run * RUN_ROWS),
                at(runs, run * (PLANES + 1)),
            )
            for strip in range(strips):
                wraps = strip + lead_strips >= strips
                column, later = strip + lead_strips - wraps * strips, min(run + lead_runs + wraps, count - 1)
                schedule = at(codes, column * (width // 4)), at(rows, later * RUN_ROWS), QUAD << FRACTION_BITS
                place = at(codes, strip_start(codes, strip, width))
                add_run((place, own_rows, own_inputs, own, at(sums, strip * width)), schedule, 0)
            run += 1

    return helper_for(isa, multiply_one)
