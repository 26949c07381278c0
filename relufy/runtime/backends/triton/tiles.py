"""Launch settings: a table by shape, and the rivals that autotuning tries beside it.

The table comes from the compiler's register counts, not from timings. Each thread has 128 or 256 bytes of weights in
flight, and the programs fill the GPU's cores (its multiprocessors) in one wave, so that none starts late.
"""

import math

from triton import cdiv

Tile = dict[str, int]

# The kernels that take whole rows, by the most inputs that an entry serves: rows at a time, warps, programs a core.
_FOR_ROWS = {128: (64, 4, 4), 1024: (8, 4, 6), 2048: (4, 4, 6), 4096: (4, 8, 3), 8192: (2, 8, 2), math.inf: (1, 16, 1)}
# skip_inputs, by the most outputs: rows at a time, columns in a strip, warps, programs a core.
_FOR_STRIPS = {2048: (128, 64, 4, 4), math.inf: (128, 128, 4, 4)}
CORE_REGISTERS = 65536
MOST_SPLITS = 32  # one program adds up the parts of all
ATTENTION: Tile = {"ROWS": 32, "SPLITS": 16, "num_warps": 4}
UNPACKING: Tile = {"ROWS": 32, "COLUMNS": 128, "num_warps": 4}


def for_rows(inputs: int, outputs: int, cores: int) -> list[Tile]:
    """The table's choice, then its rivals."""
    rows, warps, per_core = _rows_entry(inputs)

    def tile(rows: int, warps: int, per_core: int) -> Tile:
        return {"ROWS": rows, "PROGRAMS": min(cores * per_core, cdiv(outputs, rows)), **_resources(warps, per_core)}

    return [
        tile(rows, warps, per_core),
        tile(rows, warps, per_core + 1),
        tile(2 * rows, warps, cdiv(per_core, 2)),
        tile(cdiv(rows, 2), warps, 2 * per_core),
        tile(cdiv(rows, 2), warps // 2, 2 * per_core),
    ]


def for_gaps(inputs: int) -> Tile:
    rows, warps, _ = _rows_entry(inputs)
    return {"ROWS": rows, "num_warps": warps}


def for_strips(inputs: int, outputs: int, cores: int) -> list[Tile]:
    """The table's choice, then its rivals."""
    rows, columns, warps, per_core = next(entry for most, entry in _FOR_STRIPS.items() if outputs <= most)

    def tile(rows: int, columns: int, warps: int, per_core: int) -> Tile:
        splits = min(cores * per_core // cdiv(outputs, columns), cdiv(inputs, rows), MOST_SPLITS)
        return {"ROWS": rows, "COLUMNS": columns, "SPLITS": max(splits, 1), **_resources(warps, per_core)}

    return [
        tile(rows, columns, warps, per_core),
        tile(rows, columns, warps, per_core // 2),
        tile(rows // 2, columns, warps, 2 * per_core - 1),
        tile(rows, columns, 2 * warps, per_core - 1),
        tile(2 * rows, columns // 2, warps, per_core),
        tile(rows // 2, 2 * columns, warps, per_core),
    ]


def _rows_entry(inputs: int) -> tuple[int, int, int]:
    return next(entry for most, entry in _FOR_ROWS.items() if inputs <= most)


def _resources(warps: int, per_core: int) -> Tile:
    """A program's share of a core's registers. Unless told, the assembler saves some by keeping few loads in flight."""
    return {"num_warps": warps, "maxnreg": min(CORE_REGISTERS // (per_core * warps * 32), 255) // 8 * 8}
