"""The int8 GEMM for several tokens, in two ways of sharing it among threads. Both add up *panels* of rows.

A few tokens are limited by memory, so threads claim whole rows, read them in order, and add up their sums last.
Many tokens are limited by arithmetic, and have too many sums for that, so threads claim blocks of columns and tokens.
"""

from functools import cache
from typing import Any

import numpy as np

from relufy.formats.bit_planes import INPUT_GROUP, PLANES, STEP_ROWS
from relufy.kernels.cpu.arguments import Scratch
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import LINE_BYTES, at, fetch_add, helper, prefetch
from relufy.kernels.cpu.planes.arguments import BLOCK_SUMS, TILE_TOKENS, PlaneArguments, PlaneScratch
from relufy.kernels.cpu.planes.decoding import strip_columns
from relufy.kernels.cpu.planes.gemv import claim_rows
from relufy.kernels.cpu.planes.inputs import MASKS, input_index
from relufy.kernels.cpu.planes.outputs import finisher, strip_start
from relufy.kernels.cpu.planes.prefetching import list_lines
from relufy.kernels.cpu.planes.tiles import panel_adder

Tokens = tuple[int, int, int, int]  # As `add_panel` takes them.
PANEL_BYTES = 1 << 16  # Of one plane, when whole rows are claimed. A panel and the next must fit in the L2 cache.
AHEAD_TOKENS = 4  # The outputs of a block are scattered, so they are prefetched this far ahead.
MIN_BLOCK_TOKENS = 48  # Each block of tokens unpacks the weights again.


@helper()
def _union(scratch: PlaneScratch, tokens: Tokens, row: int, reads_all: bool, planes: int, masks: np.ndarray) -> None:
    """Find the bits that any of the tokens reads of each row from `row` on."""
    for index in range(len(masks)):
        masks[index] = MASKS[planes] if reads_all else 0
    for token in range(tokens[0], tokens[0] if reads_all else tokens[1]):
        own = scratch.masks[input_index(row, token, tokens[3]) :]
        for index in range(len(masks)):
            masks[index] |= own[index]


@helper()
def _locate(codes: np.ndarray, row: int, masks: np.ndarray, offsets: np.ndarray) -> None:
    """Fill `offsets`, [rows, PLANES]. A plane that no token reads, and the padding, get a row that is in the cache."""
    _, height, row_bytes = codes.shape
    spare = row * row_bytes
    for index in range(len(masks)):
        spare = (row + index) * row_bytes if masks[index] else spare
    for index in range(len(masks)):
        for plane in range(PLANES):
            offsets[index, plane] = (plane * height + row + index) * row_bytes if masks[index] > MASKS[plane] else spare
    for index in range(len(masks), len(masks) + -len(masks) % STEP_ROWS):
        for plane in range(PLANES):
            offsets[index, plane] = spare


@cache
def rows_worker(isa: Generic) -> Any:
    """Return the worker that leaves a thread's partial sums in the scratch."""
    add_panel, width = panel_adder(isa), strip_columns(isa)

    def by_rows(thread: int, expert: int, matrix: PlaneArguments, shared: Scratch, tokens: Tokens) -> None:
        scratch, codes, height = shared.planes, matrix.codes, matrix.row_scales.shape[1]
        sums, lines, row_bytes, top = scratch.sums[thread], scratch.lines[thread], codes.shape[2], expert * height
        strips, panel = -(-4 * row_bytes // width), STEP_ROWS
        while (
            panel < INPUT_GROUP // 2
            and 2 * panel * row_bytes <= PANEL_BYTES
            and 16 * panel * len(scratch.sums) <= height
        ):
            panel *= 2
        for index in range((tokens[1] - tokens[0] + TILE_TOKENS // 2) * strips * width):
            sums[index] = 0
        first = following = claimed = -panel  # The first turn only prefetches.
        masks = scratch.union[thread, :0]
        while first < height:
            if (following := following + panel) >= claimed:
                following, claimed = claim_rows(shared, height, row_bytes, following, panel)
            _locate(codes, top + first, masks, scratch.offsets[thread])
            rows, masks = (first, len(masks)), scratch.union[thread, : min(panel, height - following)]
            _union(scratch, tokens, following, shared.dense, len(codes), masks)
            listed = list_lines(codes, top + following, masks, 0, row_bytes, lines)
            if first >= 0:
                add_panel(thread, scratch, codes, rows, (0, strips), tokens, listed)
            for index in range(listed if first < 0 else 0):
                prefetch(at(codes, lines[index]))
            first = following

    return helper_for(isa, by_rows)


@helper(inline="always")
def _block_shape(tokens: int, strips: int, width: int, threads: int) -> tuple[int, int]:
    """Return a block's tokens and strips. Wide blocks read memory faster, and every thread should get several."""
    widest = strips // (4 * threads) if threads > 1 else strips
    across = max(1, min(BLOCK_SUMS // ((tokens + TILE_TOKENS) * width), widest))
    blocks, parts = -(-strips // across), 1
    while blocks * parts % threads and blocks * parts < 8 * threads and tokens >= (parts + 1) * MIN_BLOCK_TOKENS:
        parts += 1
    return -(-tokens // parts), across


@cache
def columns_worker(isa: Generic) -> Any:
    """Return the worker that updates `y`. It finishes a block's outputs while their sums are still in the cache."""
    add_panel, finish, width = panel_adder(isa), finisher(isa), strip_columns(isa)

    def by_columns(
        thread: int, expert: int, matrix: PlaneArguments, shared: Scratch, masked: int, y: np.ndarray, mode: int
    ) -> None:
        scratch, codes, height = shared.planes, matrix.codes, matrix.row_scales.shape[1]
        row_bytes, top, masks = codes.shape[2], expert * height, scratch.union[thread]
        strips, sums, lines = -(-4 * row_bytes // width), scratch.sums[thread], scratch.lines[thread]
        down, across = _block_shape(len(y), strips, width, len(scratch.sums))
        parts = -(-len(y) // down)
        _union(scratch, (0, 0, 0, 0), 0, True, len(codes), masks)
        block, blocks = fetch_add(at(shared.claimed, 0), 1), parts * -(-strips // across)
        while block < blocks:
            low, first = block // parts * across, block % parts * down
            high, stop = min(low + across, strips), min(first + down, len(y))
            stride, tokens = (high - low) * width, (first, stop, masked, len(y))
            for index in range((stop - first + TILE_TOKENS // 2) * stride):
                sums[index] = 0
            for row in range(0, height, INPUT_GROUP):
                later, left, count = row + INPUT_GROUP, low, min(INPUT_GROUP, height - row)
                if later >= height:  # The next block is claimed early, to prefetch it.
                    block = fetch_add(at(shared.claimed, 0), 1)
                    later, left = 0, block // parts * across
                span = strip_start(codes, left, width), min(row_bytes, (left + across) * width // 4)
                listed = list_lines(
                    codes, top + later, masks[: height - later if left < strips else 0], span[0], span[1], lines
                )
                _locate(codes, top + row, masks[:count], scratch.offsets[thread])
                add_panel(thread, scratch, codes, (row, count), (low, high), tokens, listed)
            for token in range(first, stop):
                for column in range(low * width, high * width, LINE_BYTES // 4):
                    prefetch(at(y, (token + AHEAD_TOKENS) * y.shape[1] + column))
                finish(thread, expert, matrix, scratch, token, sums[(token - first) * stride :], 1, low, high, y, mode)

    return helper_for(isa, by_columns)
