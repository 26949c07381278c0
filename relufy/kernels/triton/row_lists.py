"""Listing the rows that a program must read, so that its loop runs over those alone."""

import triton
import triton.language as tl

NO_ENTRY = tl.constexpr(0xFFFFFFFF)  # Its row is -1, and its factor is zero.


@triton.jit
def list_places(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where the entries of each of `split_inputs` start, if it has that many, and the length of the list."""
    by_thread = tl.sum(counts, 0)
    return (tl.cumsum(by_thread, 0) - by_thread)[None, :] + tl.cumsum(counts, 0) - counts, tl.sum(by_thread)


@triton.jit
def compact(target: tl.tensor, entries: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Store the `live` entries in order for the program's own threads to read, and return their number."""
    places, count = list_places(live.to(tl.int32))
    tl.store(target + places, entries, live)
    tl.debug_barrier()
    return count


@triton.jit
def entries_of(factors: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """An entry has its factor's bits in the upper half, and its row in the lower."""
    return factors.to(tl.int32, bitcast=True).to(tl.int64) << 32 | rows.to(tl.int64)


@triton.jit
def load_entries(
    entries: tl.tensor, slots: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    listed: tl.tuple = ()
    for index in tl.static_range(UNROLL):
        listed += (tl.load(entries + slots + index * ROWS, slots + index * ROWS < count, NO_ENTRY),)
    return listed


@triton.jit
def sum_over_rows(sums: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Add up the sums of the threads that took the same columns of different rows."""
    ROWS: tl.constexpr = sums.numel // COLUMNS
    sums = tl.trans(tl.reshape(sums, [ROWS, COLUMNS]))
    # Splitting makes Triton transpose once through shared memory. `tl.sum` would shuffle every value in each round.
    for _ in tl.static_range(_log2(ROWS)):
        even, odd = tl.split(tl.reshape(sums, [COLUMNS, sums.shape[1] // 2, 2]))
        sums = even + odd
    return tl.reshape(sums, [COLUMNS])


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1
