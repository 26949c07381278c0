"""Split-K within a single launch: several programs share a matmul's inputs.

Each program stores its partial sum and increments a counter. The last to arrive adds the partial sums in a fixed order.
Atomic adds would need a zeroed output, and would round differently on every run.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(8)  # Inputs are dealt out in runs of this many, which is one sector of the cache in fp32.


@triton.jit
def split_inputs(split: tl.tensor, SPLITS: tl.constexpr, SHARE: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Return a program's SHARE of the input indices, with a column for each thread.

    The programs' shares interleave, because neurons may be sorted by activity.
    """
    WIDE: tl.constexpr = min(SHARE, THREADS)
    slots = tl.arange(0, WIDE)[None, :] * (SHARE // WIDE) + tl.arange(0, SHARE // WIDE)[:, None]
    return (slots // RUN * SPLITS + split) * RUN + slots % RUN


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Call this after storing a partial sum. The counter starts at zero, and is reset for the next launch."""
    tl.debug_barrier()  # One thread increments the counter, so all threads must have stored first.
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def load_parts(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Load partial sums, bypassing the L1 cache, which is not coherent with writes from other SMs."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")


@triton.jit
def sum_parts(first: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    total = load_parts(first, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += load_parts(first + split * STRIDE, mask, 0.0)
    return total
