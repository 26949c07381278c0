"""Launch configurations: a default by shape and format, and the alternatives that autotuning tries.

The defaults come from the compiler's register counts, not from timings. A thread holds as many weights as it can
without spilling, and the programs fill the GPU's streaming multiprocessors (SMs, or `cores`) in one wave, so that none
starts late.

Two 16-bit weights share a register. A `wide` weight, which is fp32 or is dequantized to it, needs a whole one.
"""

import math
from collections.abc import Iterable

from triton import cdiv

Tile = dict[str, int]

# For kernels that load whole rows, by the maximum number of inputs: rows per tile, warps, programs per SM.
_ROWS = {128: (64, 4, 4), 1024: (8, 4, 6), 2048: (4, 4, 6), 4096: (4, 8, 3), 8192: (2, 8, 2), math.inf: (1, 16, 1)}
_WIDE_ROWS = {128: (32, 4, 4), 1024: (8, 4, 3), 2048: (4, 4, 3), 4096: (2, 4, 3), 8192: (1, 8, 2), math.inf: (1, 16, 1)}
# For input_sparse_gemv, by the maximum number of outputs: rows per tile, columns per strip, warps, programs per SM.
_STRIPS = {2048: (128, 64, 4, 4), math.inf: (128, 128, 4, 4)}
_WIDE_STRIPS = {2048: (128, 64, 4, 2), math.inf: (64, 128, 4, 2)}
# Every SM from compute capability 7.5 on has this many registers. Those of 7.5 hold the fewest threads.
CORE_REGISTERS, CORE_THREADS = 65536, 1024
MAX_SPLITS = 32  # A single program reduces all the partial sums.
GEMM_TOKENS = 16  # The tokens in a tile of sparse_gemm.
FEW_TOKENS = 32  # Larger batches are compute-bound, and use cuBLAS and torch's fused attention.
STORE_KV: Tile = {"TOKENS": 16, "num_warps": 4, "maxnreg": 248}
PREPARE_INPUTS: Tile = {"COLUMNS": 1024, "num_warps": 8}
ATTENTION: Tile = {"ROWS": 32, "SPLITS": 16, "num_warps": 4}
UNPACK: Tile = {"ROWS": 32, "COLUMNS": 128, "num_warps": 4}


def for_rows(inputs: int, outputs: int, cores: int, wide: bool) -> list[Tile]:
    """Return the default configuration, followed by the alternatives for autotuning."""
    rows, warps, per_core = _rows_entry(inputs, wide)
    settings = [
        (rows, warps, per_core),
        (rows, warps, per_core - 1),
        (rows // 2, warps, per_core + 1),
        (2 * rows, warps, per_core // 2),
        (2 * rows, 2 * warps, per_core // 2),
    ]
    return _distinct(
        {"ROWS": rows, "PROGRAMS": min(cores * per_core, cdiv(outputs, rows)), **_resources(warps, per_core)}
        for rows, warps, per_core in settings
        if rows and _fits(warps, per_core)
    )


def attention_splits(heads: int, cores: int) -> int:
    """Return how many programs share each head. A batch has more heads, so it fills the GPU with fewer splits."""
    return min(cdiv(4 * cores, heads), ATTENTION["SPLITS"])


def for_gemm(inputs: int, outputs: int, cores: int, tensor_cores: bool) -> Tile:
    """Without tensor cores, a thread holds whole slices of both operands, so the tiles are smaller."""
    depth, columns, per_core = (64, 64, 3) if tensor_cores else (32, 32, 2)
    splits = max(1, min(cores * per_core // cdiv(outputs, columns), cdiv(inputs, depth), MAX_SPLITS // 4))
    return {"TOKENS": GEMM_TOKENS, "DEPTH": depth, "COLUMNS": columns, "SPLITS": splits, **_resources(4, per_core)}


def for_strips(inputs: int, outputs: int, cores: int, wide: bool) -> list[Tile]:
    """Return the default configuration, followed by the alternatives for autotuning."""
    table = _WIDE_STRIPS if wide else _STRIPS
    rows, columns, warps, per_core = next(entry for most, entry in table.items() if outputs <= most)

    def tile(rows: int, columns: int, warps: int, per_core: int) -> Tile:
        splits = min(cores * per_core // cdiv(outputs, columns), cdiv(inputs, rows), MAX_SPLITS)
        return {"ROWS": rows, "COLUMNS": columns, "SPLITS": max(splits, 1), **_resources(warps, per_core)}

    settings = [
        (rows, columns, warps, per_core),
        (rows, columns, warps, 2),
        (rows // 2, columns, warps, per_core + 1),
        (rows, columns, 2 * warps, 2),
        (2 * rows, columns // 2, warps, per_core),
        (rows // 2, 2 * columns, warps, per_core),
    ]
    return _distinct(tile(*each) for each in settings if _fits(*each[2:]))


def _rows_entry(inputs: int, wide: bool) -> tuple[int, int, int]:
    return next(entry for most, entry in (_WIDE_ROWS if wide else _ROWS).items() if inputs <= most)


def _fits(warps: int, per_core: int) -> bool:
    """Return whether that many programs fit on an SM of every GPU. If so, each thread has at least 64 registers."""
    return 0 < per_core * warps * 32 <= CORE_THREADS


def _distinct(tiles: Iterable[Tile]) -> list[Tile]:
    return list({repr(tile): tile for tile in tiles}.values())


def _resources(warps: int, per_core: int) -> Tile:
    """Return a program's warps and register limit. By default, ptxas saves registers by keeping few loads in flight."""
    return {"num_warps": warps, "maxnreg": min(CORE_REGISTERS // (per_core * warps * 32), 255) // 8 * 8}
