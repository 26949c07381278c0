"""Listing the active rows of a matmul, and assigning them to threads."""

import numpy as np

from relufy.kernels.cpu.arguments import MatrixArguments, Scratch
from relufy.kernels.cpu.llvm import at, fetch_add, helper
from relufy.kernels.cpu.vectors import LARGEST_SHORT

# In fp32, runs of this many rows are assigned round-robin, so that a thread's sum does not depend on the batch.
RUN = 16
CLAIM_BYTES = 1 << 14  # A thread claims at least this much, because each claim moves a cache line between cores.


@helper()
def list_rows(needs: np.ndarray, rows: int, in_runs: bool, scratch: Scratch) -> None:
    """List the rows for which any token has a nonzero value in `needs`, or all rows if `needs` is empty."""
    threads, active, count = len(scratch.sums), scratch.active, 0
    needed = scratch.sums[0]
    if not len(needs) or (scratch.dense and not in_runs):
        for row in range(rows):
            active[row] = row
        count = rows
    else:
        for row in range(rows):
            needed[row] = scratch.dense
        for token in range(len(needs)):
            for row in range(rows):
                needed[row] |= needs[token, row] & 0x7FFFFFFF
        run = RUN if in_runs else rows
        for thread in range(threads):
            scratch.bounds[thread] = count
            for first in range(thread * run, rows, threads * run):
                for row in range(np.uint64(first), np.uint64(min(first + run, rows))):
                    active[np.uint64(count)] = row  # A branch on the value would be mispredicted half of the time.
                    count += needed[row] != 0
    scratch.bounds[threads], scratch.claimed[0] = count, 0
    for thread in range(0 if in_runs else threads):
        scratch.bounds[thread] = count * thread // threads


@helper()
def claim_rows(
    matrix: MatrixArguments, scratch: Scratch, thread: int, tokens: int, depth: int, count: int, unclaimed: int
) -> tuple[int, int]:
    """Add whole panels to a thread's `count` rows. Return its new count and the number of unclaimed rows.

    Cores differ in speed, by design or because of other load. Integer sums do not depend on order, so in integer mode a
    thread claims a share of the remaining rows whenever it runs out (guided self-scheduling).
    """
    first, stop, total = scratch.bounds[thread], scratch.bounds[thread + 1], scratch.bounds[-1]
    if matrix.integers:
        size = max(unclaimed // (3 * len(scratch.sums)), CLAIM_BYTES // matrix.rows.shape[1], 1)
        first = min(fetch_add(at(scratch.claimed, 0), size + -size % depth), total)
        stop = min(first + size + -size % depth, total)
    if first < stop:
        _gather(matrix, scratch, thread, tokens, depth, scratch.active[first:stop], count)
    return count + stop - first, total - stop if matrix.integers else 0


@helper(inline="always")
def _gather(
    matrix: MatrixArguments, scratch: Scratch, thread: int, tokens: int, depth: int, active: np.ndarray, count: int
) -> None:
    """Gather the rows' offsets and each token's inputs. The list is padded with the last row and zero inputs."""
    starts, inverses = scratch.starts[thread, count:], scratch.inverse_scales[thread, count:]
    for index in range(len(active)):
        starts[index] = active[index] * matrix.rows.shape[1]
    for index in range(len(active) if matrix.integers else 0):
        inverses[index] = LARGEST_SHORT / matrix.largest_scales[np.uint64(active[index])]
    for index in range(len(active), len(active) + 2 * depth):
        starts[index], inverses[index] = starts[len(active) - 1], 0
    for token in range(tokens):
        inputs = scratch.inputs[token]
        if matrix.integers:
            shorts = scratch.factors[thread, token].view(np.int16)[count:]
            for index in range(len(active)):
                shorts[index] = inputs[np.uint64(active[index])]
            shorts[len(active) : len(active) + depth] = 0
        else:
            words = scratch.factors[thread, token, count:]
            for index in range(len(active)):
                words[index] = inputs[np.uint64(active[index])]
            words[len(active) : len(active) + depth] = 0
