"""Loading a tile of a matrix in any weight format. formats/weight_formats.py defines the bit layouts."""

import triton
import triton.language as tl

from relufy.formats import weight_formats

GROUP = tl.constexpr(weight_formats.GROUP)


def format_code(stored: weight_formats.Format) -> int:
    """Return the kernels' FORMAT: 0 for floating point, and otherwise `header_bytes << 5 | bits << 1 | grouped`."""
    encoding = stored.encoding
    return stored.header_bytes << 5 | encoding.bits << 1 | encoding.grouped if encoding.packed else 0


@triton.constexpr_function
def span(columns: int) -> int:
    """Return the width of a tile that holds whole rows."""
    return max(weight_formats.GROUP, 1 << (int(columns) - 1).bit_length())


@triton.jit
def load_weights(
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    rows: tl.tensor,
    active: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Load COLUMNS columns of the `active` rows, starting at `first`. Both must be multiples of GROUP.

    Weights outside the matrix are finite.
    """
    rows = rows[:, None].to(tl.int64)  # An LM head can exceed 2**31 weights.
    if FORMAT == 0:
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tile = _load_once(weight + rows * WIDTH + columns, active[:, None] & (columns < WIDTH))
    else:
        groups = first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :]
        inside = active[:, None] & (groups * GROUP < WIDTH)
        GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        BITS: tl.constexpr = FORMAT % 32 // 2
        GROUPED: tl.constexpr = FORMAT % 2
        HEADER: tl.constexpr = FORMAT // 32
        GROUP_BYTES: tl.constexpr = GROUP // 8 * BITS
        starts = weight + rows * (HEADER + GROUPS * GROUP_BYTES)
        scales = _load_once(starts.to(tl.pointer_type(tl.float16)) + groups * GROUPED, inside).to(tl.float32)
        codes = starts + HEADER + groups * GROUP_BYTES
        if BITS == 8:
            bytes_ = codes.to(tl.pointer_type(tl.int8))[:, :, None] + tl.arange(0, GROUP)[None, None, :]
            tile = _load_once(bytes_, inside[:, :, None]).to(tl.float32) * scales[:, :, None]
        else:
            shifts = BITS * tl.arange(0, 8)[None, None, :, None]
            indices = _load_words(codes, inside, BITS)[:, :, None, :] >> shifts
            tile = _look_up(codebook, indices, BITS).to(tl.float32) * scales[:, :, None, None]
        tile = tl.reshape(tile, [rows.shape[0], COLUMNS])
        if column_scales is not None:
            columns = first + tl.arange(0, COLUMNS)[None, :]
            tile *= tl.load(column_scales + columns, columns < WIDTH, 0.0)
    return tile


@triton.jit(do_not_specialize=["first", "height"])
def unpack(
    weight: tl.tensor,
    codebook: tl.tensor,
    column_scales: tl.tensor,
    y: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fill `y`, [height, count], with the weights from column `first` on."""
    rows, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    tile = load_weights(weight, codebook, column_scales, rows, rows < height, first + start, COLUMNS, WIDTH, FORMAT)
    columns = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(y + rows[:, None] * count + columns, tile, (rows < height)[:, None] & (columns < count))


@triton.jit
def _load_words(codes: tl.tensor, inside: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Load each group's four words, of BITS bytes each."""
    four, inside = tl.arange(0, 4)[None, None, :], inside[:, :, None]
    if BITS == 4:
        words = _load_once(codes.to(tl.pointer_type(tl.int32))[:, :, None] + four, inside)
    elif BITS == 2:
        words = _load_once(codes.to(tl.pointer_type(tl.int16))[:, :, None] + four, inside).to(tl.int32)
    else:
        low = codes[:, :, None] + 3 * four
        words = _load_once(low, inside).to(tl.int32) | _load_once(low + 1, inside).to(tl.int32) << 8
        words |= _load_once(low + 2, inside).to(tl.int32) << 16
    return words


@triton.jit
def _look_up(codebook: tl.tensor, indices: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Index the codebook by the lowest BITS bits. It stays in registers, because a gather costs a load per weight."""
    words, odd = codebook.to(tl.pointer_type(tl.int32)), (indices & 4) != 0
    word = tl.load(words)
    if BITS > 2:
        word = tl.where(odd, tl.load(words + 1), word)
    if BITS > 3:
        word = tl.where((indices & 8) != 0, tl.where(odd, tl.load(words + 3), tl.load(words + 2)), word)
    return word << (~indices & 3) * 8 >> 24


@triton.jit
def _load_once(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # A weight is used once per token, so it should not evict the activations from the caches.
    return tl.load(pointers, mask, 0, eviction_policy="evict_first")
