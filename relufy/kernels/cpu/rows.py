"""Which rows of a matrix a product reads, and which thread reads them."""

import numpy as np

from relufy.kernels.cpu.arguments import MatrixArguments, Scratch
from relufy.kernels.cpu.llvm import at, fetch_add, helper
from relufy.kernels.cpu.vectors import LARGEST_SHORT

# In fp32, runs of this many rows go to the threads in turn, so that what a thread sums does not depend on the batch.
RUN = 16
CLAIM_BYTES = 1 << 14  # A thread claims at least this much, since each claim moves a cache line between cores.


@helper()
def list_rows(needs: np.ndarray, rows: int, in_runs: bool, scratch: Scratch) -> None:
    """List the rows for which any token `needs` a value other than zero, or all if there are no such tokens."""
    threads, live, count = len(scratch.sums), scratch.live, 0
    needed = scratch.sums[0]
    if not len(needs) or (scratch.dense and not in_runs):
        for row in range(rows):
            live[row] = row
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
                    live[np.uint64(count)] = row  # A branch on the value would be mispredicted half of the time.
                    count += needed[row] != 0
    scratch.bounds[threads], scratch.claimed[0] = count, 0
    for thread in range(0 if in_runs else threads):
        scratch.bounds[thread] = count * thread // threads


@helper()
def claim_rows(
    matrix: MatrixArguments, scratch: Scratch, thread: int, tokens: int, depth: int, count: int, unclaimed: int
) -> tuple[int, int]:
    """Add whole panels to the `count` rows that a thread has. Return its new count, and how many no one had claimed.

    Cores differ in speed, by design or through their neighbours. Integers sum alike in any order, so there a thread
    takes a part of what is left whenever it runs out, which is guided self-scheduling.
    """
    first, stop, total = scratch.bounds[thread], scratch.bounds[thread + 1], scratch.bounds[-1]
    if matrix.integers:
        size = max(unclaimed // (3 * len(scratch.sums)), CLAIM_BYTES // matrix.rows.shape[1], 1)
        first = min(fetch_add(at(scratch.claimed, 0), size + -size % depth), total)
        stop = min(first + size + -size % depth, total)
    if first < stop:
        _gather(matrix, scratch, thread, tokens, depth, scratch.live[first:stop], count)
    return count + stop - first, total - stop if matrix.integers else 0


@helper(inline="always")
def _gather(
    matrix: MatrixArguments, scratch: Scratch, thread: int, tokens: int, depth: int, live: np.ndarray, count: int
) -> None:
    """Note where the rows start, and each token's inputs for them. The last row pads the list, with zeros."""
    starts, inverses = scratch.starts[thread, count:], scratch.inverse_scales[thread, count:]
    for index in range(len(live)):
        starts[index] = live[index] * matrix.rows.shape[1]
    for index in range(len(live) if matrix.integers else 0):
        inverses[index] = LARGEST_SHORT / matrix.largest_scales[np.uint64(live[index])]
    for index in range(len(live), len(live) + 2 * depth):
        starts[index], inverses[index] = starts[len(live) - 1], 0
    for token in range(tokens):
        inputs = scratch.inputs[token]
        if matrix.integers:
            shorts = scratch.factors[thread, token].view(np.int16)[count:]
            for index in range(len(live)):
                shorts[index] = inputs[np.uint64(live[index])]
            shorts[len(live) : len(live) + depth] = 0
        else:
            words = scratch.factors[thread, token, count:]
            for index in range(len(live)):
                words[index] = inputs[np.uint64(live[index])]
            words[len(live) : len(live) + depth] = 0
