"""Prefetching the next panel of weights from within the inner loops that multiply the current one.

A core is limited by how many cache misses it has in flight. So the lines are requested at an even rate, and in address
order, which lets the hardware prefetcher help.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import PLANES
from relufy.kernels.cpu.llvm import LINE_BYTES, at, broadcast, helper, prefetch_line, ptr_add, store
from relufy.kernels.cpu.planes.inputs import MASKS
from relufy.kernels.cpu.workers import WORD
from relufy.numba_internals import unpack_tuple

FRACTION_BITS = 16  # A position in the list of lines is a fixed-point number.
LINES_AT_ONCE = 4
_LISTED_AT_ONCE = 8


@intrinsic
def _store_lines(typing: Any, place: Any, first: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        steps = ir.VectorType(WORD, _LISTED_AT_ONCE)([line * LINE_BYTES for line in range(_LISTED_AT_ONCE)])
        store(builder, args[0], builder.add(broadcast(builder, args[1], _LISTED_AT_ONCE), steps))

    return types.void(place, types.intp), build


@helper()
def list_lines(codes: np.ndarray, first: int, masks: np.ndarray, start: int, stop: int, lines: np.ndarray) -> int:
    """List the lines of the bytes `start` to `stop`, of the masked rows from `first` on. Return the count."""
    _, rows, row_bytes = codes.shape
    count, each = 0, (stop - start + (LINE_BYTES - 16) * (row_bytes % LINE_BYTES != 0) + LINE_BYTES - 1) // LINE_BYTES
    for row in range(len(masks)):
        mask = masks[row]
        for plane in range(PLANES):  # A branch on the depth would be mispredicted.
            offset = (plane * rows + first + row) * row_bytes + start
            _store_lines(at(lines, count), offset)
            for line in range(_LISTED_AT_ONCE, each, _LISTED_AT_ONCE):
                _store_lines(at(lines, count + line), offset + line * LINE_BYTES)
            count += each * (mask > MASKS[plane])
    return count


def prefetch_step(builder: Any, schedule: Any, position: Any) -> None:
    """Emit one step's prefetches, and advance the `position`. A schedule is the weights, their lines and the rate.

    The count is rounded up, because a repeated line costs less than a mispredicted branch.
    """
    codes, lines, rate = unpack_tuple(builder, schedule)
    first = ptr_add(builder, lines, builder.lshr(now := builder.load(position), WORD(FRACTION_BITS)))
    with rolled_loop(builder, rate, LINES_AT_ONCE << FRACTION_BITS) as progress:
        own = ptr_add(builder, first, builder.lshr(progress, WORD(FRACTION_BITS)))
        for each in range(LINES_AT_ONCE):
            prefetch_line(builder, builder.gep(codes, [builder.load(ptr_add(builder, own, each))]))
    builder.store(builder.add(now, rate), position)


@contextmanager
def rolled_loop(builder: Any, stop: Any, step: int) -> Iterator[Any]:
    """Emit a loop that runs at least once. Its counter is hidden from LLVM, which would unroll it dozens of times."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    (counter := builder.phi(WORD)).add_incoming(WORD(0), entry)
    yield counter
    following = builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [builder.add(counter, WORD(step))], False)
    counter.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, end)
    builder.position_at_end(end)
