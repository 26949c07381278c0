"""Launch configurations. Each function returns the default for a shape, and then the alternatives for autotuning."""

from collections.abc import Iterable
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from relufy.formats.weights import Matrix
from relufy.kernels.triton.operands import chunk_size

Tile = dict[str, int]

# Every SM from compute capability 7.5 on has this many registers.
CORE_REGISTERS = 65536
MAX_SPLITS = 32  # A single program reduces all the partial sums.
FEW_TOKENS = 32  # Larger batches are compute-bound, and use cuBLAS.
RUN = 8
INTERPRETED_TILE = 1 << 15
UNPACK: Tile = {"ROWS": 32, "COLUMNS": 256, "num_warps": 4}


class Gpu(NamedTuple):
    cores: int  # Streaming multiprocessors (SMs).
    shared_memory: int  # The most bytes that a program can have.
    overlaps: bool  # Whether it has programmatic dependent launch.
    interpreted: bool = False

    def share(self, tokens: int) -> "Gpu":
        """Return one token's part. The count is rounded up, because each distinct share compiles another kernel."""
        return self._replace(cores=max(1, self.cores // next_power_of_2(tokens)))


def by_gemv(tokens: int, matrix: Matrix) -> bool:
    """Return whether a GEMV for each token is faster than a GEMM, which decodes packed weights more slowly."""
    return tokens <= (2 if matrix.format.encoding.packed else 1)


def rows_tile(matrix: Matrix, cores: int, chunks: int, unroll: int, threads: int) -> Tile:
    """`chunks` is for each thread, and `threads` for each SM."""
    warps = min(16, cdiv(next_power_of_2(cdiv(matrix.inputs, chunk_size(matrix))), 32 * chunks))
    per_core = max(1, threads // (32 * warps))
    waves = cdiv(matrix.outputs, 32 * cores * per_core)
    rows = cdiv(matrix.outputs, waves * cores * per_core)
    return {"ROWS": rows, "UNROLL": unroll, "THREADS": 32 * warps, **_resources(warps, per_core)}


def for_rows(matrix: Matrix, gpu: Gpu) -> list[Tile]:
    cores = gpu.cores
    if gpu.interpreted:
        rows = min(next_power_of_2(matrix.outputs), max(1, INTERPRETED_TILE // next_power_of_2(matrix.inputs)), 256)
        return [{"ROWS": rows, "UNROLL": rows, "THREADS": 1}]
    settings = (
        [(1, 2, 512)] if chunk_size(matrix) == 32 else [(2, 2, 512)] if chunk_size(matrix) == 16 else [(2, 4, 512)]
    )
    return _distinct(rows_tile(matrix, cores, *each) for each in settings)


def strips_tile(matrix: Matrix, copies: int, cores: int, columns: int, warps: int, unroll: int, per_core: int) -> Tile:
    columns = min(columns, 32 * warps * chunk_size(matrix), max(32, next_power_of_2(matrix.outputs)))
    rows = 32 * warps * chunk_size(matrix) // columns
    splits = cores * per_core // (copies * cdiv(matrix.outputs, columns))
    splits = max(1, min(splits, cdiv(matrix.inputs, rows * unroll), MAX_SPLITS))
    sizes = {"COLUMNS": columns, "SPLITS": splits, "SHARE": _share(matrix.inputs, splits)}
    return sizes | {
        "UNROLL": min(unroll, cdiv(matrix.inputs, rows)),
        "THREADS": 32 * warps,
        **_resources(warps, per_core),
    }


def for_strips(matrix: Matrix, copies: int, gpu: Gpu) -> list[Tile]:
    cores = gpu.cores
    if gpu.interpreted:
        return [strips_tile(matrix, copies, 1, 256, 64, 1, 1)]
    settings = [(256, 8, 2, 2)] if chunk_size(matrix) == 32 else [(256, 8, 4, 2)]
    return _distinct(strips_tile(matrix, copies, cores, *each) for each in settings)


def gemm_tile(matrix: Matrix, cores: int, columns: int, depth: int, warps: int, per_core: int) -> Tile:
    splits = max(1, min(cores * per_core // cdiv(matrix.outputs, columns), cdiv(matrix.inputs, depth), MAX_SPLITS // 2))
    splits = max(splits, cdiv(matrix.inputs, 4096)) if matrix.in_out else splits
    sizes = {"DEPTH": depth, "COLUMNS": columns, "SPLITS": splits, "SHARE": _share(matrix.inputs, splits)}
    return sizes | _resources(warps, per_core)


def for_gemm(matrix: Matrix, gpu: Gpu, tensor_cores: bool) -> list[Tile]:
    """Without tensor cores, a thread holds whole slices of both operands, so the tiles are smaller."""
    cores = gpu.cores
    if gpu.interpreted:
        return [gemm_tile(matrix, 1, 128, 128, 4, 1)]
    settings = [(128, 64, 4, 3)] if tensor_cores else [(32, 32, 4, 2)]
    return _distinct(gemm_tile(matrix, cores, *each) for each in settings)


def for_inputs(size: int, tokens: int) -> Tile:
    return {"COLUMNS": min(next_power_of_2(size), 1024 if tokens <= FEW_TOKENS else 4096), "num_warps": 8}


def for_store_kv(tokens: int) -> Tile:
    return {"TOKENS": 1, "num_warps": 1} if tokens == 1 else {"TOKENS": 16, "num_warps": 4, "maxnreg": 248}


def for_decode_attention(group: int, channels: int, gpu: Gpu, tensor_cores: bool) -> Tile:
    tile = {"ROWS": max(16, next_power_of_2(group)), "SPLITS": 16, "MIN_STEPS": 1, "num_warps": 4}
    return tile | ({"KEYS": 64, "num_stages": 2} if tensor_cores else {"KEYS": 32, "num_stages": 1})


def attention_splits(groups: int, gpu: Gpu, tile: Tile) -> int:
    """Return how many programs share a group of heads. A batch has more groups, so it fills the GPU with fewer."""
    return max(1, min(4 * gpu.cores // groups, tile["SPLITS"]))


def for_prefill_attention(group: int, channels: int, gpu: Gpu, tensor_cores: bool) -> Tile:
    if not tensor_cores:
        return {"ROWS": max(32, next_power_of_2(group)), "KEYS": 32, "num_warps": 8, "num_stages": 1}
    return {"ROWS": max(64, next_power_of_2(group)), "KEYS": 64, "num_warps": 4, "num_stages": 3}


def _share(inputs: int, splits: int) -> int:
    return next_power_of_2(cdiv(inputs, RUN * splits) * RUN)


def _distinct(tiles: Iterable[Tile]) -> list[Tile]:
    return list({repr(tile): tile for tile in tiles}.values())


def _resources(warps: int, per_core: int) -> Tile:
    """Return a program's warps and register limit. By default, ptxas saves registers by keeping few loads in flight."""
    return {"num_warps": warps, "maxnreg": min(CORE_REGISTERS // (per_core * warps * 32), 255) // 8 * 8}
