"""Split-K reduction within a single launch.

Each program stores its partial sum and increments a counter. The last to arrive adds the partial sums in a fixed order.
Atomic adds would need a zeroed output, and would round differently on every run.
"""

import triton
import triton.language as tl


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
