"""Launch configurations. A function that returns a list gives the default, and then the alternatives for autotuning.

The defaults were timed on an H100, at the shapes of Llama-2-7B and, except for bit planes, of SmolLM2-1.7B. The
programs fill the GPU's streaming multiprocessors (SMs, or `cores`) in one wave, so that none starts late. The
interpreter's time goes by the number of operations and not by their size, so it gets large tiles.
"""

from collections.abc import Iterable
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from relufy.formats.weight_formats import GROUP
from relufy.formats.weights import Matrix
from relufy.kernels.triton.operands import chunk_size
from relufy.kernels.triton.split_k import RUN

Tile = dict[str, int]

CORE_REGISTERS = 65536  # Every SM from compute capability 7.5 on has this many.
WARP = 32
MAX_SPLITS = 32  # A single program reduces all the partial sums.
MAX_SHARE = 4096  # A program holds its share of the inputs in registers while it lists them.
MAX_DEPTH = 128  # The most rows in a step of the bit-plane GEMM.
FEW_TOKENS = 32  # Larger batches are compute-bound, and use cuBLAS.
UNPACK: Tile = {"ROWS": 32, "COLUMNS": 256, "num_warps": 4}


class Gpu(NamedTuple):
    cores: int
    capability: int  # The major version, or 0 for the interpreter.

    @property
    def overlaps_kernels(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 9

    def share(self, tokens: int) -> "Gpu":
        """Return one token's part. The count is rounded up, because each distinct share compiles another kernel."""
        return self._replace(cores=max(1, self.cores // next_power_of_2(tokens)))


def by_gemv(tokens: int, matrix: Matrix) -> bool:
    """Return whether a GEMV for each token is faster than a GEMM, which decodes packed weights more slowly."""
    return tokens <= (2 if matrix.format.encoding.packed else 1)


def for_rows(matrix: Matrix, outputs: int, gpu: Gpu) -> list[Tile]:
    """For a GEMV over that many rows like those of an [out, in] matrix."""
    if not gpu.capability:
        rows = min(next_power_of_2(outputs), max(1, (1 << 15) // next_power_of_2(matrix.inputs)), 256)
        return [{"ROWS": rows, "UNROLL": rows, "THREADS": 1}]
    chunk = chunk_size(matrix)
    chunks, unroll = 1 if chunk == GROUP else 2, 2 if matrix.format.encoding.packed else 4
    # Rows with one scale are not aligned, and their narrow loads take more registers.
    counts = (256, 512) if matrix.format.encoding.packed and not matrix.format.encoding.grouped else (512, 256)
    settings = [*((chunks, unroll, threads) for threads in counts), (chunks, unroll // 2, 512)]
    return _distinct(rows_tile(matrix, outputs, gpu.cores, *each) for each in settings)


def rows_tile(matrix: Matrix, outputs: int, cores: int, chunks: int, unroll: int, threads: int) -> Tile:
    """Each thread takes `chunks` of each of `unroll` rows at a time, and each SM has `threads`."""
    row_chunks = next_power_of_2(cdiv(matrix.inputs, chunk_size(matrix)))
    warps = min(16, cdiv(row_chunks, WARP * chunks))
    unroll = cdiv(unroll, cdiv(row_chunks, WARP * warps * chunks))  # Longer rows take more registers.
    per_core = max(1, threads // (WARP * warps))
    waves = cdiv(outputs, WARP * cores * per_core)  # A program has a lane for each of its rows.
    rows = cdiv(outputs, waves * cores * per_core)
    return {"ROWS": rows, "UNROLL": unroll, "THREADS": WARP * warps, **_resources(warps, per_core)}


def for_strips(matrix: Matrix, widths: list[int], gpu: Gpu) -> list[Tile]:
    """For a GEMV over [in, out] matrices like this one, with those numbers of outputs."""
    if not gpu.capability:
        return [strips_tile(matrix, widths, 1, 256, 64, 1, 1)]
    columns, unroll = 512 if sum(widths) > 8192 else 256, 2 if chunk_size(matrix) == GROUP else 4
    settings = [(columns, 8, unroll, 2), (columns // 2, 8, unroll, 2), (256, 4, unroll, 4), (columns, 8, 2 * unroll, 1)]
    return _distinct(strips_tile(matrix, widths, gpu.cores, *each) for each in settings)


def strips_tile(
    matrix: Matrix, widths: list[int], cores: int, columns: int, warps: int, unroll: int, per_core: int
) -> Tile:
    weights = WARP * warps * chunk_size(matrix)  # In one load by all threads.
    columns = min(columns, weights, max(GROUP, next_power_of_2(matrix.outputs)))
    unroll = min(unroll, next_power_of_2(cdiv(matrix.inputs, weights // columns)))
    split = _split(
        matrix.inputs, cores * per_core // sum(cdiv(width, columns) for width in widths), weights // columns * unroll
    )
    return {"COLUMNS": columns, "UNROLL": unroll, "THREADS": WARP * warps, **split, **_resources(warps, per_core)}


def for_gemm(matrix: Matrix, tokens: int, gpu: Gpu, tensor_cores: bool) -> list[Tile]:
    """Without tensor cores, a thread holds whole slices of both operands, so the tiles are smaller."""
    if not gpu.capability:
        return [gemm_tile(matrix, 1, 128, 128, 4, 1)]
    depth = 64 if tokens <= 16 else 32  # More tokens take more registers.
    settings = [(128, depth, 4, 3), (64, 64, 4, 3), (128, 2 * depth, 8, 1)] if tensor_cores else [(32, 32, 8, 1)]
    return _distinct(gemm_tile(matrix, gpu.cores, *each) for each in settings)


def gemm_tile(matrix: Matrix, cores: int, columns: int, depth: int, warps: int, per_core: int) -> Tile:
    split = _split(matrix.inputs, min(cores * per_core // cdiv(matrix.outputs, columns), MAX_SPLITS // 2), depth)
    return {"DEPTH": depth, "COLUMNS": columns, **split, **_resources(warps, per_core)}


def for_plane_strips(matrix: Matrix, widths: list[int], gpu: Gpu) -> list[Tile]:
    """Like `for_strips`, for bit planes."""
    if not gpu.capability:
        return [plane_strips_tile(matrix, widths, 1, 256, 16, 4, 2, 1)]
    wide, tall, small = (1024, 8, 2, 6, 2), (1024, 16, 2, 6, 1), (512, 8, 2, 4, 2)
    # With few strips, larger programs or narrower strips leave the last program fewer partial sums to add.
    default = wide if sum(widths) > 8192 else tall if matrix.inputs > 8192 else small
    settings = default, wide, tall, small
    return _distinct(plane_strips_tile(matrix, widths, gpu.cores, *each) for each in settings)


def plane_strips_tile(
    matrix: Matrix, widths: list[int], cores: int, columns: int, warps: int, words: int, unroll: int, per_core: int
) -> Tile:
    columns = min(columns, next_power_of_2(matrix.format.stored_columns))
    rows = WARP * warps * words * 16 // columns  # In one load by all threads.
    programs = cores * per_core // sum(cdiv(width, columns) for width in widths) - 1  # One more adds the side sums.
    sizes = {"COLUMNS": columns, "WORDS": words, "UNROLL": unroll, "THREADS": WARP * warps}
    sizes["PADDING"] = next_power_of_2(3 * rows * unroll)  # The loop reads that far past the end of its list.
    return sizes | _split(matrix.inputs, programs, rows * unroll) | _resources(warps, per_core)


def padded_rows(matrix: Matrix) -> int:
    """Return the height of a plane, rounded up to whole steps of any GEMM."""
    return cdiv(matrix.inputs, MAX_DEPTH) * MAX_DEPTH


def for_plane_inputs(rows: int) -> Tile:
    return {"ROWS": min(next_power_of_2(rows), 1024), "num_warps": 8}


def for_planes_gemm(matrix: Matrix, tokens: int, gpu: Gpu, tensor_cores: bool) -> Tile:
    if not gpu.capability:
        return planes_gemm_tile(matrix, tokens, gpu.cores, 256, MAX_DEPTH, 4, 1, 1)
    depth = 64 if tokens <= 16 else 32  # More tokens take more registers.
    settings = (512, depth, 4, 4, 2) if tensor_cores else (128, 16, 8, 1, 1)
    return planes_gemm_tile(matrix, tokens, gpu.cores, *settings)


def planes_gemm_tile(
    matrix: Matrix, tokens: int, cores: int, columns: int, depth: int, warps: int, stages: int, per_core: int
) -> Tile:
    programs = cores * per_core // cdiv(matrix.outputs, columns) if tokens <= FEW_TOKENS else 1
    splits = max(1, min(programs, MAX_SPLITS, matrix.planes * padded_rows(matrix) // depth))
    sizes = {
        "TOKENS": min(max(8, next_power_of_2(tokens)), FEW_TOKENS),
        "DEPTH": depth,
        "COLUMNS": columns,
        "SPLITS": splits,
    }
    return sizes | {"num_stages": stages, **_resources(warps, per_core)}


def for_plane_outputs(splits: int) -> Tile:
    return {"COLUMNS": 512, "SPLITS": splits, **_resources(4, 4)}


def for_unpacking_planes(tensor_cores: bool) -> Tile:
    return {"ROWS": 128, **_resources(4, 2)} if tensor_cores else {"ROWS": 16, **_resources(8, 1)}


def for_inputs(size: int, tokens: int) -> Tile:
    return {"COLUMNS": min(next_power_of_2(size), 1024 if tokens <= FEW_TOKENS else 4096), "num_warps": 8}


def for_store_kv(tokens: int) -> Tile:
    return {"TOKENS": 1, "num_warps": 1} if tokens == 1 else {"TOKENS": 16, "num_warps": 4, "maxnreg": 255}


def for_decode_attention(group: int, channels: int, tensor_cores: bool) -> Tile:
    keys, stages = (min(64, 8192 // channels), 2) if tensor_cores else (16, 1)
    sizes = {"ROWS": max(16, next_power_of_2(group)), "KEYS": max(16, keys), "SPLITS": 16}
    return sizes | {"num_stages": stages, **_resources(4 if tensor_cores else 8, 1)}


def attention_splits(groups: int, gpu: Gpu, tile: Tile) -> int:
    """Return how many programs share a group of heads. A batch has more groups, so it fills the GPU with fewer."""
    return max(1, min(4 * gpu.cores // groups, tile["SPLITS"]))


def for_prefill_attention(group: int, channels: int, tensor_cores: bool, gpu: Gpu, int8: bool, masked: bool) -> Tile:
    """Large steps fit the registers only if there are no scales and no mask, and `wgmma` reads the cache."""
    step = 8192 if gpu.capability == 9 and not (int8 or masked) else 4096
    rows, keys, stages = (64, min(128, step // channels), 3) if tensor_cores else (16, 16, 1)
    if channels > 256:  # Larger tiles would not fit the shared memory of a consumer card.
        rows, stages = 16, min(stages, 2)
    if int8 and gpu.capability != 9:  # There, Triton 3.9 fails to compile pipelined loads of int8 keys.
        stages = 1
    sizes = {"ROWS": max(rows, next_power_of_2(group)), "KEYS": max(16, keys)}
    return sizes | {"num_stages": stages, **_resources(4 if tensor_cores and channels <= 128 else 8, 1)}


def _split(inputs: int, programs: int, step: int) -> Tile:
    """Split the inputs among about that many programs, each with at least one `step` of them."""
    splits = max(cdiv(inputs, MAX_SHARE), min(programs, cdiv(inputs, step), MAX_SPLITS))
    return {"SPLITS": splits, "SHARE": next_power_of_2(cdiv(inputs, RUN.value * splits) * RUN.value)}


def _distinct(tiles: Iterable[Tile]) -> list[Tile]:
    return list({repr(tile): tile for tile in tiles}.values())


def _resources(warps: int, per_core: int) -> Tile:
    """Return a program's warps and register limit. By default, ptxas saves registers by keeping few loads in flight."""
    return {"num_warps": warps, "maxnreg": min(CORE_REGISTERS // (per_core * warps * WARP) // 8 * 8, 255)}
