"""A linear layer in bit planes.

Every kernel adds the same integers, so a token's result is bitwise the same in a batch of any size.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from relufy.formats.weights import Norm
from relufy.kernels.cpu.arguments import Scratch
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for, locator
from relufy.kernels.cpu.planes.arguments import (
    BLOCK_SUMS,
    MIN_PASS_TOKENS,
    OUTPUT_COLUMNS,
    WIDEST_STRIP,
    PlaneArguments,
)
from relufy.kernels.cpu.planes.decoding import strip_columns
from relufy.kernels.cpu.planes.gemm import Tokens, columns_worker, rows_worker
from relufy.kernels.cpu.planes.gemv import gemv_worker
from relufy.kernels.cpu.planes.inputs import PREFETCHED_WORDS, prefetch_words, prepare
from relufy.kernels.cpu.planes.outputs import finisher
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.workers import address_of

MANY_TOKENS = 24  # From here on, threads share the columns and not the rows.


@cache
def project_planes(isa: Generic) -> Callable[..., int]:
    """Return the locator of the function that computes a matmul, like `project` in cpu/linear.py."""
    width, finish = strip_columns(isa), finisher(isa)
    # A pass's sums must stay in the L2 cache. It has 1 MB or more on most CPUs with AVX-512, and often half on others.
    pass_sums = 2 * BLOCK_SUMS if width == WIDEST_STRIP else 3 * BLOCK_SUMS // 2
    gemv, by_rows, by_columns = gemv_worker(isa), rows_worker(isa), columns_worker(isa)

    def reduce(
        thread: int, expert: int, matrix: PlaneArguments, shared: Scratch, tokens: Tokens, y: np.ndarray, mode: int
    ) -> None:
        """Finish a thread's share of the outputs, from all threads' partial sums."""
        scratch, strips, across = shared.planes, -(-y.shape[1] // width), OUTPUT_COLUMNS // width
        threads, blocks = len(scratch.sums), -(-strips // across)
        for item in range(thread, (tokens[1] - tokens[0]) * blocks, threads):
            token, low = item // blocks, item % blocks * across
            sums, high = scratch.sums[0, (token * strips + low) * width :], min(low + across, strips)
            finish(thread, expert, matrix, scratch, tokens[0] + token, sums, threads, low, high, y, mode)

    reducer = helper_for(isa, reduce)

    def project(
        expert: int,
        matrix: PlaneArguments,
        shared: Scratch,
        norm: Norm,
        x: np.ndarray,
        dense: np.ndarray,
        wanted: np.ndarray,
        y: np.ndarray,
        mode: int,
    ) -> None:
        team, threads, count, masked = shared.team, len(shared.planes.sums), len(x), len(x)
        while masked and len(dense) and dense[masked - 1]:
            masked -= 1
        preparing = expert, matrix, shared.planes, norm, x, dense
        parallel_for(address_of(prepare, preparing), preparing, min(threads, count), team)
        if count >= MANY_TOKENS:
            shared.claimed[0], whole = 0, (expert, matrix, shared, masked, y, mode)
            parallel_for(address_of(by_columns, whole), whole, threads, team)
            return
        columns = y.shape[1] + -y.shape[1] % width
        prefetch_words(matrix.column_scales[expert, :PREFETCHED_WORDS])
        prefetch_words(matrix.outlier_columns[expert])
        prefetch_words(matrix.outliers_before[expert, :1])
        passes = -(-count // max(MIN_PASS_TOKENS, pass_sums // columns))
        for index in range(passes):
            shared.claimed[0], tokens = 0, (count * index // passes, count * (index + 1) // passes, masked, count)
            if count == 1 and not shared.dense:
                alone = expert, matrix, shared
                parallel_for(address_of(gemv, alone), alone, threads, team)
            else:
                together = expert, matrix, shared, tokens
                parallel_for(address_of(by_rows, together), together, threads, team)
            reducing = expert, matrix, shared, tokens, y, mode
            items = (tokens[1] - tokens[0]) * -(-columns // OUTPUT_COLUMNS)
            parallel_for(address_of(reducer, reducing), reducing, min(threads, items), team)

    return locator(project, f"planes_{isa.name}".replace("-", "_"), "the bit-plane matmul")
