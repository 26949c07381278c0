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
