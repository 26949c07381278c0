"""The bit-plane GEMV. For each strip of COLUMNS outputs, SPLITS programs share the inputs, and one adds the side sums.

As in `input_sparse.py`, a program lists the rows that its token reads, of every plane, and loops over those alone. It
scales its inputs to int16, so that one instruction multiplies a column's fields in two rows.
"""

import triton
import triton.language as tl

from relufy.kernels.triton.loads import load_once, side_by_side
from relufy.kernels.triton.operands import InputOperand
from relufy.kernels.triton.planes.inputs import PLANES, load_scaled, place_value
from relufy.kernels.triton.planes.operands import PlanesOperand
from relufy.kernels.triton.planes.outputs import hadamard, load_column_scales, side_sums, strip_columns
from relufy.kernels.triton.primitives import add_two_products, await_previous_kernel, permute_bytes
from relufy.kernels.triton.row_lists import NO_ENTRY, entries_of, list_places, sum_over_rows
from relufy.kernels.triton.split_k import arrives_last, load_parts, split_inputs, sum_parts

ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.
LARGEST_FIELD = tl.constexpr(0xC0)  # Fields are multiplied where they lie in their byte.


@triton.jit
def planes_gemv(
    inputs: InputOperand,
    matrix: PlanesOperand,
    second: PlanesOperand,
    y: tl.tensor,
    lists: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    ADD: tl.constexpr,
    PAIRED: tl.constexpr,
    DENSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    PADDING: tl.constexpr,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The arguments are those of `input_sparse_gemv`. A thread loads WORDS of a row at a time."""
    strip, token, expert = tl.program_id(0), tl.program_id(2), 0
    STRIPS: tl.constexpr = triton.cdiv(matrix.WIDTH, COLUMNS)
    tile = token * tl.num_programs(0) + strip
    if experts is not None:
        await_previous_kernel(OVERLAP)
        expert = tl.load(experts + token).to(tl.int32)
    lists += (tile * SPLITS + tl.program_id(1)) * (PLANES * SHARE + PADDING)
    shared = expert, lists, parts + tile * (SPLITS + 1) * COLUMNS, arrivals + tile
    y += token * (matrix.WIDTH + (second.WIDTH if PAIRED else 0))
    if not PAIRED or strip < STRIPS:
        _strip(
            inputs,
            matrix,
            y,
            strip,
            *shared,
            ADD,
            DENSE,
            COLUMNS,
            SPLITS,
            SHARE,
            PADDING,
            WORDS,
            UNROLL,
            THREADS,
            OVERLAP,
        )
    else:
        y, strip = y + matrix.WIDTH, strip - STRIPS
        _strip(
            inputs,
            second,
            y,
            strip,
            *shared,
            ADD,
            DENSE,
            COLUMNS,
            SPLITS,
            SHARE,
            PADDING,
            WORDS,
            UNROLL,
            THREADS,
            OVERLAP,
        )


@triton.jit
def _strip(
    inputs: InputOperand,
    matrix: PlanesOperand,
    y: tl.tensor,
    strip: tl.tensor,
    expert: tl.tensor,
    entries: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    PADDING: tl.constexpr,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    split, token, columns = tl.program_id(1), tl.program_id(2), strip_columns(strip, COLUMNS)
    inside, scales = columns < matrix.WIDTH, load_column_scales(matrix, expert, columns)
    if split == SPLITS:
        part = side_sums(inputs, matrix, token, expert, strip, COLUMNS, OVERLAP)
        await_previous_kernel(OVERLAP)
        if inputs.addend is not None:
            part += tl.load(inputs.addend + token * inputs.STRIDE + columns, inside, 0.0)
        if ADD:
            part += tl.load(y + columns, inside, 0.0)
    else:
        rows = split_inputs(split, SPLITS, SHARE, THREADS)
        values, depths = load_scaled(inputs, matrix, token, expert, rows, OVERLAP)
        THREAD_ROWS: tl.constexpr = triton.cdiv(matrix.PLANES * SHARE * COLUMNS, THREADS * WORDS * 16)
        LIMIT: tl.constexpr = min(2**15, 2**31 // (LARGEST_FIELD * THREAD_ROWS)) - 2  # No thread's sum overflows.
        # As integers, the magnitudes are in the same order, and a NaN is the largest.
        largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        step = largest * (place_value(0) / LIMIT) + 1e-35
        count, factor_sum = _list_rows(entries, matrix, expert, rows, values * (1 / step), depths, DENSE, PADDING)
        sums = _sum_rows(matrix, strip, entries, count, COLUMNS, WORDS, UNROLL, THREADS)
        part = (2 * sums - 3 * factor_sum) * step
    parts += tl.arange(0, COLUMNS)
    tl.store(parts + split * COLUMNS, part)
    if arrives_last(arrivals, SPLITS + 1):
        side = load_parts(parts + SPLITS * COLUMNS, True, 0.0)
        tl.store(y + columns, hadamard(sum_parts(parts, True, COLUMNS, SPLITS)) * scales + side, inside)


@triton.jit
def _list_rows(
    entries: tl.tensor,
    matrix: PlanesOperand,
    expert: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    depths: tl.tensor,
    DENSE: tl.constexpr,
    PADDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """List each plane's rows with their int16 factors. Return their number, and the sum of the factors."""
    listed = tl.where(rows < matrix.HEIGHT, matrix.PLANES, 0) if DENSE else depths
    places, count = list_places(listed)
    factor_sums = tl.zeros(rows.shape, tl.int32)
    for plane in tl.static_range(matrix.PLANES):
        rounded = (values * place_value(plane) + ROUNDER).to(tl.int32, bitcast=True).to(tl.int16)
        factors = tl.where(depths > plane, rounded, 0).to(tl.int32)
        own = entries_of(factors, plane * matrix.plane_rows + expert * matrix.HEIGHT + rows)
        tl.store(entries + places + plane, own, listed > plane)
        factor_sums += factors
    tl.store(entries + count + tl.arange(0, PADDING), NO_ENTRY)  # The loop then loads entries without a mask.
    factor_sum = tl.sum(factor_sums)
    tl.debug_barrier()
    return count, factor_sum


@triton.jit
def _sum_rows(
    matrix: PlanesOperand,
    strip: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tensor:
    """Return the strip's sums of fields over the listed rows, of which the threads take ROWS at a time."""
    PER_ROW: tl.constexpr = COLUMNS // (16 * WORDS)
    ROWS: tl.constexpr = THREADS // PER_ROW
    STEP: tl.constexpr = ROWS * UNROLL
    threads = tl.arange(0, THREADS)
    slots, first_words = threads // PER_ROW, (strip * PER_ROW + threads % PER_ROW) * WORDS
    even = tl.zeros([THREADS, WORDS, 2, 2, 2], tl.int32)  # By pair of bytes and by field.
    odd = even
    # A step's entries load two steps ahead of its arithmetic, and its weights one.
    step = _load_step(matrix, _load_entries(entries + slots, ROWS, UNROLL), first_words, WORDS)
    listed, done = _load_entries(entries + slots + STEP, ROWS, UNROLL), 0
    while done < count:
        following = _load_step(matrix, listed, first_words, WORDS)
        listed = _load_entries(entries + slots + done + 2 * STEP, ROWS, UNROLL)
        for index in tl.static_range(0, UNROLL, 2):
            upper_factors, upper = step[index]
            lower_factors, lower = step[index + 1]
            factors = permute_bytes(upper_factors, lower_factors, 0x5410)[:, None, None, None, None]
            # Each half of a word gets the two rows' bytes of the same columns.
            both = tl.join(permute_bytes(upper, lower, 0x5140), permute_bytes(upper, lower, 0x7362))
            fields = side_by_side(both & 0x03030303, both & 0x0C0C0C0C, both & 0x30303030, both & 0xC0C0C0C0)
            even, odd = add_two_products(even, factors, fields, 0), add_two_products(odd, factors, fields, 1)
        step, done = following, done + STEP
    sums = tl.reshape(tl.join(even, odd), [THREADS, 16 * WORDS]) >> (tl.arange(0, 16 * WORDS) & 6)[None, :]
    return sum_over_rows(sums, COLUMNS)


@triton.jit
def _load_entries(first: tl.tensor, ROWS: tl.constexpr, UNROLL: tl.constexpr) -> tl.tuple:
    listed: tl.tuple = ()
    for index in tl.static_range(UNROLL):
        listed += (tl.load(first + index * ROWS),)
    return listed


@triton.jit
def _load_step(matrix: PlanesOperand, listed: tl.tuple, first_words: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    step: tl.tuple = ()
    for index in tl.static_range(len(listed)):
        rows = listed[index].to(tl.int32)
        starts = matrix.codes.to(tl.pointer_type(tl.uint32)) + rows.to(tl.uint32).to(tl.int64) * (matrix.ROW_BYTES // 4)
        inside = (rows >= 0) & (4 * first_words < matrix.ROW_BYTES)
        words = load_once((starts + first_words)[:, None] + tl.arange(0, WORDS)[None, :], inside[:, None])
        step += (((listed[index] >> 32).to(tl.uint32), words),)
    return step
