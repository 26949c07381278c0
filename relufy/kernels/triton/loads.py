"""Loading and decoding chunks of a matrix in any weight format. formats/weight_formats.py defines the bit layouts.

Chunks are listed along one axis, so that Triton gives each thread whole chunks and decoding stays in its registers.

Converting an integer to a float is slow, so a GEMV never does it. A level plus LEVEL_BIAS is a byte, and a byte's bits
are a subnormal float of that many units of 2**-149, which a GPU multiplies at full speed. The inputs are multiplied by
INPUT_GAIN beforehand, so that the products are normal floats, and the sums by OUTPUT_GAIN afterwards.
"""

import triton
import triton.language as tl

from relufy.formats import weight_formats
from relufy.kernels.triton.operands import MatrixOperand
from relufy.kernels.triton.primitives import byte_at, per_thread, permute_bytes

GROUP = tl.constexpr(weight_formats.GROUP)
LEVEL_BIAS = tl.constexpr(128.0)
INPUT_GAIN = tl.constexpr(2.0**80)  # An input times a scale may then be between 2**-57 and 2**47.
OUTPUT_GAIN = tl.constexpr(2.0**69)


@triton.jit
def load_chunks(matrix: MatrixOperand, top: tl.tensor, rows: tl.tensor, chunks: tl.tensor) -> tl.tuple:
    """Return each chunk's four words, and its scale if it is packed. Rows count from `top`, and -1 gives zeros."""
    starts, inside = _locate(matrix, top, rows, chunks)
    if matrix.BITS != 0:
        # Without the hint, a thread would load the scales of adjacent chunks, and not those of its own.
        scales = tl.max_contiguous(starts.to(tl.pointer_type(tl.float16)) + _groups(matrix, chunks), 1)
        loaded: tl.tuple = _load_codes(matrix, starts, chunks, inside), load_once(scales, inside)
    elif matrix.WIDTH % matrix.CHUNK == 0:
        loaded = (_load_words(starts + chunks * matrix.CHUNK, inside),)
    elif matrix.CHUNK == 4:
        loaded = (_load_floats(matrix, starts, chunks, inside).to(tl.uint32, bitcast=True),)
    else:
        halves = _load_floats(matrix, starts, chunks, inside).to(tl.uint16, bitcast=True).to(tl.uint32)
        low, high = tl.split(tl.reshape(halves, [rows.shape[0], 4, 2]))
        loaded = (low | high << 16,)
    return loaded


@triton.jit
def floats_of(words: tl.tensor, matrix: MatrixOperand) -> tl.tensor:
    """Return the weights of floating-point chunks in fp32, [chunks, CHUNK]."""
    if matrix.weight.dtype.element_ty == tl.bfloat16:
        floats = tl.join(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)
    elif matrix.weight.dtype.element_ty == tl.float16:
        floats = tl.join(words, words >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        floats = words.to(tl.float32, bitcast=True)
    return tl.reshape(floats, [words.shape[0], matrix.CHUNK])


@triton.jit
def load_codebook(matrix: MatrixOperand) -> tl.tuple:
    """Return the biased levels, four to a word. They stay in registers, because a gather costs a load per weight."""
    words: tl.tuple = ()
    if matrix.codebook is not None:
        for index in tl.static_range(2**matrix.BITS // 4):
            words += (per_thread(_biased(tl.load(matrix.codebook.to(tl.pointer_type(tl.uint32)) + index))),)
    return words


@triton.jit
def subnormal_levels(words: tl.tensor, codebook: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """Return the biased levels of packed chunks as subnormal floats, [chunks, CHUNK]."""
    COUNT: tl.constexpr = words.shape[0]
    if BITS == 8:
        levels = tl.reshape(_bytes(_biased(words)), [COUNT, 16])
    else:
        by_word = tl.reshape(_bytes(_look_up(words, codebook, BITS)), [COUNT, 4, 8])
        levels = tl.reshape(tl.permute(by_word, 0, 2, 1), [COUNT, GROUP])
    return levels.to(tl.float32, bitcast=True)


@triton.jit
def load_tile(matrix: MatrixOperand, rows: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Load COLUMNS weights of some rows from column `first` on. `rows` follows the pattern of `tile_rows`."""
    chunks = first // matrix.CHUNK + tl.arange(0, rows.shape[0]) % (COLUMNS // matrix.CHUNK)
    return load_chunks(matrix, 0, rows, chunks)


@triton.jit
def decode_tile(matrix: MatrixOperand, codebook: tl.tuple, loaded: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return the weights of a loaded tile in fp32, without column scales."""
    if matrix.BITS == 0:
        weights = floats_of(loaded[0], matrix)
    else:
        scales = loaded[1].to(tl.float32)[:, None]
        levels = subnormal_levels(loaded[0], codebook, matrix.BITS) * INPUT_GAIN
        weights = levels * (scales * OUTPUT_GAIN) - scales * LEVEL_BIAS
    return tl.reshape(weights, [weights.numel // COLUMNS, COLUMNS])


@triton.jit
def tile_rows(matrix: MatrixOperand, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return the row of each chunk in a tile."""
    return tl.arange(0, ROWS * COLUMNS // matrix.CHUNK) // (COLUMNS // matrix.CHUNK)


@triton.jit
def column_scaled(values: tl.tensor, matrix: MatrixOperand, columns: tl.tensor) -> tl.tensor:
    if matrix.column_scales is not None:
        values *= tl.load(matrix.column_scales + columns, columns < matrix.WIDTH, 0.0)
    return values


@triton.jit(do_not_specialize=["first"])
def unpack(
    matrix: MatrixOperand, y: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Fill `y`, [rows, count], with the weights from column `first` on."""
    top, left = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    listed = top + tile_rows(matrix, ROWS, COLUMNS)
    loaded = load_tile(matrix, tl.where(listed < matrix.HEIGHT, listed, -1), first + left, COLUMNS)
    tile = decode_tile(matrix, load_codebook(matrix), loaded, COLUMNS)
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    tile = column_scaled(tile, matrix, first + columns)
    tl.store(y + rows * count + columns, tile, (rows < matrix.HEIGHT) & (columns < count))


@triton.jit
def _locate(matrix: MatrixOperand, top: tl.tensor, rows: tl.tensor, chunks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the start of each chunk's row, and whether the chunk exists."""
    # An LM head can exceed 2**31 weights.
    starts = matrix.weight + tl.cast(top, tl.int64) * matrix.STRIDE + rows.to(tl.uint32).to(tl.int64) * matrix.STRIDE
    return starts, (rows >= 0) & (chunks * matrix.CHUNK < matrix.WIDTH)


@triton.jit
def _groups(matrix: MatrixOperand, chunks: tl.tensor) -> tl.tensor:
    return chunks // (GROUP // matrix.CHUNK) * matrix.GROUPED


@triton.jit
def _load_floats(matrix: MatrixOperand, starts: tl.tensor, chunks: tl.tensor, inside: tl.tensor) -> tl.tensor:
    columns = chunks[:, None] * matrix.CHUNK + tl.arange(0, matrix.CHUNK)[None, :]
    return load_once(starts[:, None] + columns, inside[:, None] & (columns < matrix.WIDTH))


@triton.jit
def _load_words(starts: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return load_once(starts.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, 4)[None, :], inside[:, None])


@triton.jit
def _load_codes(matrix: MatrixOperand, starts: tl.tensor, chunks: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Load each chunk's four words, [chunks, 4]. Bits above a word's codes are arbitrary."""
    codes = (starts + matrix.HEADER + chunks * (matrix.CHUNK * matrix.BITS // 8)).to(tl.pointer_type(tl.uint32))
    if matrix.BITS >= 4 and matrix.GROUPED:
        words = _load_words(codes, inside)
    else:  # These chunks are aligned only to four bytes.
        first, second = load_once(codes, inside), load_once(codes + 1, inside)
        if matrix.BITS == 2:
            four = side_by_side(first, first >> 16, second, second >> 16)
        elif matrix.BITS == 3:
            third = load_once(codes + 2, inside)
            four = side_by_side(first, first >> 24 | second << 8, second >> 16 | third << 16, third >> 8)
        else:
            four = side_by_side(first, second, load_once(codes + 2, inside), load_once(codes + 3, inside))
        words = tl.reshape(four, [codes.shape[0], 4])
    return words


@triton.jit
def _look_up(words: tl.tensor, codebook: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """Return the levels of each word's eight codes as two words of bytes, along a new last axis."""
    if BITS == 4:
        # The lowest three bits of a code pick a level from each half of the codebook, and the highest picks the half.
        within, halves = _selectors(words & 0x77777777), _selectors(words >> 1 & 0x44444444 | 0x32103210)
        lower, upper = permute_bytes(codebook[0], codebook[1], within), permute_bytes(codebook[2], codebook[3], within)
        levels = permute_bytes(lower, upper, halves)
    else:
        FOUR: tl.constexpr = 2 ** (4 * BITS) - 1
        TWO: tl.constexpr = (2 ** (2 * BITS) - 1) * 0x00010001
        ONE: tl.constexpr = (2**BITS - 1) * 0x01010101
        # Spread the codes out to one in each nibble.
        words = words & FOUR | words << 16 - 4 * BITS & FOUR << 16
        words = words & TWO | words << 8 - 2 * BITS & TWO << 8
        words = words & ONE | words << 4 - BITS & ONE << 4
        levels = permute_bytes(codebook[0], codebook[BITS - 2], _selectors(words))
    return levels


@triton.jit
def _selectors(nibbles: tl.tensor) -> tl.tensor:
    return tl.join(nibbles, nibbles >> 16)


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    return side_by_side(byte_at(words, 0), byte_at(words, 1), byte_at(words, 2), byte_at(words, 3))


@triton.jit
def side_by_side(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Stack four tensors in order along two new last axes. Unlike broadcasting, this moves nothing between threads."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _biased(words: tl.tensor) -> tl.tensor:
    """Add LEVEL_BIAS to each int8."""
    return words ^ 0x80808080


@triton.jit
def load_once(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # A weight is used once per token, so it should not evict the activations from the caches.
    return tl.load(pointers, mask, 0, eviction_policy="evict_first")
