"""Split-K reduction: how the programs that share a sum finish it within one launch.

Each stores its part and counts itself in. The last to arrive adds the parts, in a fixed order. Atomic adds would need
a zeroed output, and would round differently on every run.
"""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Call this after storing a part. The counter starts at zero, and is left there for the next launch."""
    tl.debug_barrier()  # one thread does the counting, so all must have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def load_parts(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Past the L1 cache, which does not see what other multiprocessors wrote."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")
