"""The few operations that Triton's language lacks. Each has inline PTX for a GPU, and a twin for the interpreter.

Integers are uint32. The definitions are those of NVIDIA's PTX ISA manual.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """`prmt`: each of the lowest four nibbles of `selectors` must be below 8, and picks a byte of `low` or `high`."""
    selectors = tl.cast(selectors, tl.uint32)
    if INTERPRETED:
        table, places = low.to(tl.uint64) | high.to(tl.uint64) << 32, tl.arange(0, 4).to(tl.uint32)
        picks = tl.expand_dims(selectors, -1) >> 4 * places & 7
        result = tl.sum((tl.expand_dims(table, -1) >> 8 * picks).to(tl.uint8).to(tl.uint32) << 8 * places, -1)
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, is_pure=True, pack=1
        )
    return result


@triton.jit
def byte_at(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """`dp4a` with a unit vector. Unlike a shift and a mask, it runs beside `prmt`, on the multiplier's pipeline."""
    if INTERPRETED:
        result = words >> 8 * INDEX & 255
    else:
        unit = tl.full([], 1 << 8 * INDEX, tl.uint32)
        result = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, $2, 0;", "=r,r,r", [words, unit], tl.uint32, is_pure=True, pack=1
        )
    return result


@triton.jit
def add_two_products(sums: tl.tensor, factors: tl.tensor, words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`dp2a`: to int32 `sums`, add the two int16 in `factors` times the two bytes in that half of `words`."""
    if INTERPRETED:
        for index in tl.static_range(2):
            factor = (factors >> 16 * index).to(tl.uint16).to(tl.int16, bitcast=True).to(tl.int32)
            sums += factor * byte_at(words, 2 * HALF + index).to(tl.int32)
    else:
        PTX: tl.constexpr = "dp2a.hi.s32.u32 $0, $1, $2, $3;" if HALF else "dp2a.lo.s32.u32 $0, $1, $2, $3;"
        sums = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [factors, words, sums], tl.int32, is_pure=True, pack=1)
    return sums


@triton.jit
def centered_field(halves: tl.tensor, INDEX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return `2 * field - 3` for that 2-bit field of each uint16. In bf16, an instruction takes two of them."""
    if tl.bfloat16 == DTYPE and not INTERPRETED:
        result = tl.inline_asm_elementwise(_field_ptx(INDEX), "=r,r", [halves], tl.bfloat16, is_pure=True, pack=2)
    else:
        result = (2 * (halves.to(tl.int32) >> 2 * INDEX & 3) - 3).to(DTYPE)
    return result


@triton.constexpr_function
def _field_ptx(index: int) -> str:
    """The field goes into the mantissa of 128, which has room for three, so that these share a shift."""
    shift = f"shr.b32 bits, $1, {index // 3 * 6 - 1};" if index >= 3 else "shl.b32 bits, $1, 1;"
    # Pairs of bf16: the field's bits, the inverse of its place value, and -(128 * scale + 3).
    mask, scale, offset = ((0x06, 0x3F80, 0xC303), (0x18, 0x3E80, 0xC20C), (0x60, 0x3D80, 0xC130))[index % 3]
    return (
        f"{{ .reg .b32 bits, scale, offset; {shift} lop3.b32 bits, bits, {mask * 0x10001}, 0x43004300, 0xEA; "
        f"mov.b32 scale, {scale * 0x10001}; mov.b32 offset, {offset * 0x10001}; "
        "fma.rn.bf16x2 $0, bits, scale, offset; }"
    )


@triton.jit
def per_thread(word: tl.tensor) -> tl.tensor:
    """Return `word`, times the number of bits in the thread's lane mask, which is 1.

    ptxas keeps a value that all threads share in a uniform register, and copies it out again for every `prmt`.
    """
    if not INTERPRETED:
        PTX: tl.constexpr = "{ .reg .b32 one; mov.u32 one, %lanemask_eq; popc.b32 one, one; mul.lo.u32 $0, $1, one; }"
        word = tl.inline_asm_elementwise(PTX, "=r,r", [word], tl.uint32, is_pure=True, pack=1)
    return word


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next kernel start (programmatic dependent launch).

    With OVERLAP, a kernel starts while the previous one runs. Every program must call this before it writes anything,
    and before it reads anything that the previous kernel may write.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def _as_int(count: tl.tensor) -> int:
    return count.handle.data.item()


@triton.jit
def _as_it_is(count: tl.tensor) -> tl.tensor:
    return count


# The interpreter of Triton 3.6 cannot take a `range` of a tensor under NumPy 2.4.
trip_count = _as_int if INTERPRETED else _as_it_is
