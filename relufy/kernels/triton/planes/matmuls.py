"""The bit-plane GEMV and GEMM. SPLITS programs share the inputs, for each strip of COLUMNS outputs."""

import triton
import triton.language as tl

from relufy.formats import bit_planes
from relufy.kernels.triton.loads import INPUT_GAIN, OUTPUT_GAIN, load_once, side_by_side
from relufy.kernels.triton.planes.inputs import GROUP
from relufy.kernels.triton.planes.operands import PlanesOperand, QuantizedInputs
from relufy.kernels.triton.planes.outputs import finish
from relufy.kernels.triton.primitives import await_previous_kernel
from relufy.kernels.triton.split_k import compact, split_inputs

PLANES = tl.constexpr(bit_planes.PLANES)


@triton.jit
def planes_gemv(
    quantized: QuantizedInputs,
    matrix: PlanesOperand,
    y: tl.tensor,
    addend: tl.tensor,
    lists: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    experts: tl.tensor,
    ADDEND_STRIDE: tl.constexpr,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    DEPTH: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program lists the rows that its token reads of every plane, and loops over those alone, DEPTH at a time."""
    strip, split, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lists += ((token * tl.num_programs(0) + strip) * SPLITS + split) * PLANES * SHARE
    rows = split_inputs(split, SPLITS, SHARE, THREADS)
    inside, places = rows < matrix.HEIGHT, token * matrix.HEIGHT + rows
    await_previous_kernel(OVERLAP)
    expert = 0 if experts is None else tl.load(experts + token).to(tl.int32)
    steps = tl.load(quantized.steps + token * triton.cdiv(matrix.HEIGHT, GROUP) + rows // GROUP, inside, 0.0)
    values, depths = (
        tl.load(quantized.integers + places, inside, 0) * steps,
        tl.load(quantized.depths + places, inside, 0),
    )
    count = 0
    for plane in tl.static_range(matrix.PLANES):
        factors = tl.where(depths > plane, values * (INPUT_GAIN * 4 ** (PLANES - 1 - plane)), 0.0)
        # An entry has its factor's bits in the upper half, and its row among all planes in the lower.
        entries = factors.to(tl.int32, bitcast=True).to(tl.int64) << 32
        entries |= (plane * matrix.plane_rows + expert * matrix.HEIGHT + rows).to(tl.int64)
        count += compact(lists + count, entries, inside if DENSE else depths > plane)
    sums, token = _sum_listed(matrix, lists, count, COLUMNS, DEPTH), tl.full([1, 1], 0, tl.int32) + token
    own_addend = None if addend is None else addend + token * ADDEND_STRIDE
    finish(sums, matrix, expert, quantized.floats, token, token >= 0, y, own_addend, parts, arrivals, ADD, SPLITS)


@triton.jit
def _sum_listed(
    matrix: PlanesOperand, entries: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Return the sums of the levels, [1, COLUMNS]. A masked field of a word is a subnormal float, as in loads.py."""
    WORDS: tl.constexpr = COLUMNS // 16
    slots, words = tl.arange(0, DEPTH * WORDS) // WORDS, tl.program_id(0) * WORDS + tl.arange(0, DEPTH * WORDS) % WORDS
    sums, factor_sums = tl.zeros([DEPTH * WORDS, 16], tl.float32), tl.zeros([DEPTH * WORDS], tl.float32)
    factors, codes = _load_words(matrix, entries, slots, count, words)
    done = 0
    while done < count:  # A step's words load one step ahead of its arithmetic.
        done += DEPTH
        following = _load_words(matrix, entries, slots + done, count, words)
        sums += tl.reshape(_fields(codes), [DEPTH * WORDS, 16]).to(tl.float32, bitcast=True) * factors[:, None]
        factor_sums += factors
        factors, codes = following
    gains = (2 * OUTPUT_GAIN) / (1 << 2 * (tl.arange(0, 16) % 8)).to(tl.float32)
    levels = sums * gains[None, :] - (factor_sums * (3 / INPUT_GAIN))[:, None]
    return tl.sum(tl.reshape(levels, [DEPTH, COLUMNS]), 0, keep_dims=True)


@triton.jit
def _load_words(
    matrix: PlanesOperand, entries: tl.tensor, slots: tl.tensor, count: tl.tensor, words: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    listed = tl.load(entries + slots, slots < count, 0)
    starts = matrix.codes.to(tl.pointer_type(tl.uint32)) + (listed & 0xFFFFFFFF) * (matrix.ROW_BYTES // 4)
    codes = load_once(starts + words, (slots < count) & (4 * words < matrix.ROW_BYTES))
    return (listed >> 32).to(tl.int32).to(tl.float32, bitcast=True), codes


@triton.jit
def _fields(codes: tl.tensor) -> tl.tensor:
    """Return a word's 16 fields along new axes. Each stays in its place within its half of the word."""
    halves = tl.join(codes, codes >> 16)
    return side_by_side(
        tl.join(halves & 0x3, halves & 0x300),
        tl.join(halves & 0xC, halves & 0xC00),
        tl.join(halves & 0x30, halves & 0x3000),
        tl.join(halves & 0xC0, halves & 0xC000),
    )


@triton.jit(do_not_specialize=["tokens"])
def planes_gemm(
    quantized: QuantizedInputs,
    matrix: PlanesOperand,
    y: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    ADD: tl.constexpr,
    DENSE: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiply a tile of TOKENS on tensor cores. Both operands are small integers, which fp16 holds exactly.

    Each plane is multiplied by the inputs that read it. If all read all planes, as in a prompt, one product does.
    """
    token = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    own_bytes = tl.program_id(0) * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
    sums, present, first = tl.zeros([TOKENS, COLUMNS], tl.float32), token < tokens, tl.program_id(1) * DEPTH
    await_previous_kernel(OVERLAP)
    while first < matrix.HEIGHT:
        rows = first + tl.arange(0, DEPTH)
        places, inside = token * matrix.HEIGHT + rows[None, :], present & (rows[None, :] < matrix.HEIGHT)
        integers, depths = (
            tl.load(quantized.integers + places, inside, 0),
            tl.load(quantized.depths + places, inside, 0),
        )
        read = tl.where(rows < matrix.HEIGHT, PLANES if DENSE else tl.max(depths, 0), 0)
        levels: tl.tuple = ()
        for plane in tl.static_range(matrix.PLANES):
            starts = matrix.codes + (plane * matrix.plane_rows + rows[:, None]).to(tl.int64) * matrix.ROW_BYTES
            codes = load_once(starts + own_bytes, (read[:, None] > plane) & (own_bytes < matrix.ROW_BYTES)).to(tl.int32)
            fields = tl.reshape(side_by_side(codes, codes >> 2, codes >> 4, codes >> 6) & 3, [DEPTH, COLUMNS])
            levels += (((2 * fields - 3) << 2 * (PLANES - 1 - plane)).to(tl.float16),)
        products = tl.zeros([TOKENS, COLUMNS], tl.float32)
        if tl.min(tl.where(integers == 0, matrix.PLANES, depths)) == matrix.PLANES:
            whole = levels[0]
            for plane in tl.static_range(1, matrix.PLANES):
                whole += levels[plane]
            products = tl.dot(integers.to(tl.float16), whole, products)
        else:
            for plane in tl.static_range(matrix.PLANES):
                products = tl.dot(tl.where(depths > plane, integers, 0).to(tl.float16), levels[plane], products)
        sums += products * tl.load(
            quantized.steps + token * triton.cdiv(matrix.HEIGHT, GROUP) + first // GROUP, present, 0.0
        )
        first += SPLITS * DEPTH
    finish(sums, matrix, 0, quantized.floats, token, present, y, None, parts, arrivals, ADD, SPLITS)
