"""Launching the kernels on the runtime's tensors. Nothing here syncs with the host, so a CUDA graph can capture it."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from relufy.formats.bit_planes import HADAMARD, PLANES
from relufy.formats.manifest import Manifest
from relufy.formats.weight_formats import count_groups
from relufy.formats.weights import Layer, Matrix, Recurrence
from relufy.kernels.batch import Batch, LayerCache, Rotary
from relufy.kernels.triton import attention, gemm, input_sparse, kv_cache, loads, output_sparse, tiles
from relufy.kernels.triton.autotune import Tuner
from relufy.kernels.triton.inputs import prepare_inputs
from relufy.kernels.triton.operands import AttentionOperand, Inputs, input_operand, matrix_operand
from relufy.kernels.triton.planes.gemm import finish_planes_gemm, planes_gemm
from relufy.kernels.triton.planes.gemv import planes_gemv
from relufy.kernels.triton.planes.inputs import prepare_plane_inputs
from relufy.kernels.triton.planes.operands import planes_operand
from relufy.kernels.triton.planes.unpack import unpack_planes
from relufy.kernels.triton.recurrence import RecurrentShape, causal_conv, gated_norm, recurrent_scan
from relufy.kernels.triton.tiles import Gpu, Tile
from relufy.models.spec import GATED_DELTA_NET, STATE_STRIP, RecurrentSpec

Grid = tuple[int, ...]


class Launcher:
    """`dtype` is that of the operands of a GEMM and of attention. Accumulators, and all of a GEMV, are in fp32."""

    def __init__(
        self, manifest: Manifest, device: torch.device, dtype: torch.dtype, dense: bool, autotune: bool
    ) -> None:
        self._config, self._activation = manifest.config, manifest.activation
        self._device, self._dense = device, dense
        self._gpu, self.dtype = _describe(device, dtype)
        # Triton uses tensor cores from compute capability 8.0 on.
        self._tensor_cores = self.dtype != torch.float32 and self._gpu.capability != 7
        self.tuner = Tuner(manifest.activation) if autotune else None
        self._counters: dict[object, torch.Tensor] = {}

    def gemv(
        self,
        inputs: Inputs,
        matrix: Matrix,
        y: torch.Tensor,
        add: bool = False,
        mask: torch.Tensor | None = None,
        experts: torch.Tensor | None = None,
        second: Matrix | None = None,
    ) -> None:
        """Store each token's matmul in `y`, or `add` it. An [out, in] matrix gives zeros outside `mask`.

        With `experts`, each row of the inputs is multiplied by its own expert's matrix. The outputs of a `second`
        [in, out] matrix, with the same inputs and threshold, follow the first's.
        """
        tokens, widths = len(inputs.x), [each.outputs for each in (matrix, second) if each]
        if second and bool(matrix.planes) != bool(second.planes):
            parts = [y.new_empty(tokens, width) for width in widths]
            for each, part in zip((matrix, second), parts, strict=True):
                self.gemv(inputs, each, part)
            torch.cat(parts, 1, out=y.view(tokens, -1))
            return
        operand = planes_operand if matrix.planes else matrix_operand
        arguments = {"y": y, "ADD": add, "experts": experts, "matrix": operand(matrix)}
        arguments["inputs"] = input_operand(inputs, matrix.threshold)

        def by_rows(tile: Tile) -> None:
            grid = triton.cdiv(matrix.outputs, tile["ROWS"]), tokens
            self._launch(output_sparse.output_sparse_gemv, grid, tile, arguments | {"mask": mask})

        def by_strips(tile: Tile) -> None:
            kernel, side_programs = (planes_gemv, 1) if matrix.planes else (input_sparse.input_sparse_gemv, 0)
            grid = sum(triton.cdiv(width, tile["COLUMNS"]) for width in widths), tile["SPLITS"] + side_programs, tokens
            entries = PLANES * tile["SHARE"] + tile["PADDING"] if matrix.planes else tile["SHARE"]
            scratch = {"lists": y.new_empty(*grid, entries, dtype=torch.int64)}
            scratch |= {"parts": y.new_empty(*grid, tile["COLUMNS"]), "arrivals": self._arrivals()}
            rest = {"second": second and operand(second), "PAIRED": second is not None, "DENSE": self._dense}
            self._launch(kernel, grid, tile, arguments | scratch | rest)

        if matrix.in_out:
            choices = tiles.for_plane_strips if matrix.planes else tiles.for_strips
            self._choose(by_strips, choices(matrix, widths, self._gpu.share(tokens)), matrix, y)
        else:
            self._choose(by_rows, tiles.for_rows(matrix, matrix.outputs, self._gpu.share(tokens)), matrix, y)

    def planes_gemm(self, inputs: Inputs, matrix: Matrix, y: torch.Tensor, add: bool) -> None:
        """Like `gemv`, for a matrix in bit planes and any number of tokens."""
        tokens, padded = len(inputs.x), tiles.padded_rows(matrix)
        operand = planes_operand(matrix)
        arguments = {"inputs": input_operand(inputs, matrix.threshold), "matrix": operand}
        # Scaled inputs can be too small for fp16.
        x = y.new_empty(tokens, matrix.planes, padded, dtype=torch.bfloat16 if self._tensor_cores else torch.float32)
        tile = tiles.for_plane_inputs(padded)
        grid: Grid = tokens, triton.cdiv(padded, tile["ROWS"])
        self._launch(prepare_plane_inputs, grid, tile, arguments | {"y": x, "PADDED": padded})

        tile = tiles.for_planes_gemm(matrix, tokens, self._gpu, self._tensor_cores)
        parts = y.new_empty(tokens, tile["SPLITS"], matrix.format.stored_columns)
        grid = triton.cdiv(matrix.outputs, tile["COLUMNS"]), tile["SPLITS"], triton.cdiv(tokens, tile["TOKENS"])
        self._launch(
            planes_gemm, grid, tile, {"x": x, "matrix": operand, "parts": parts, "tokens": tokens, "PADDED": padded}
        )

        tile = tiles.for_plane_outputs(tile["SPLITS"])
        grid = tokens, triton.cdiv(matrix.outputs, tile["COLUMNS"])
        self._launch(finish_planes_gemm, grid, tile, arguments | {"parts": parts, "y": y, "ADD": add})

    def gate_up(self, inputs: Inputs, layer: Layer, mask: torch.Tensor | None) -> Inputs:
        """Return the inputs of `down` by GEMVs, if `up` is [out, in]. Only the neurons in `mask` may be active."""
        gate, up, bypass, tokens = layer.gate, layer.up, layer.bypass, len(inputs.x)
        neurons, bypassed = gate.outputs, bypass.outputs if bypass else 0
        y = inputs.x.new_empty(tokens, neurons + bypassed)
        computed = torch.empty_like(y) if gate.in_out else None
        if computed is not None:
            self.gemv(inputs, gate, computed, second=bypass)
        by_rows = {
            name: each for name in ("gate", "up", "bypass") if (each := getattr(layer, name)) and not each.in_out
        }
        arguments = dict.fromkeys(("gate", "up", "bypass")) | {name: matrix_operand(by_rows[name]) for name in by_rows}
        arguments |= {"inputs": input_operand(inputs), "carrier": layer.carrier, "computed": computed, "y": y}
        arguments |= {"mask": mask, "threshold": float(layer.threshold), "NEURONS": neurons, "BYPASSED": bypassed}
        arguments |= {"ACTIVATION": self._activation, "GATED": up is not None, "DENSE": self._dense}

        def launch(tile: Tile) -> None:
            grid = triton.cdiv(neurons, tile["ROWS"]) + triton.cdiv(bypassed, tile["ROWS"]), tokens
            self._launch(output_sparse.fused_gate_up, grid, tile, arguments)

        widest = max(by_rows.values(), key=lambda each: each.format.bits, default=gate)
        rows = neurons if gate.in_out else neurons + bypassed
        self._choose(launch, tiles.for_rows(widest, rows, self._gpu.share(tokens)), widest, y)
        return Inputs(y[:, :neurons], addend=y[:, neurons:] if bypass else None)

    def prepare(self, inputs: Inputs, threshold: float) -> torch.Tensor:
        """Return a GEMM's inputs in `dtype`, [tokens, inputs]. A few tokens are stored transposed and padded."""
        tokens, size = inputs.x.shape
        if tokens <= tiles.FEW_TOKENS:
            y = inputs.x.new_empty(size, max(16, triton.next_power_of_2(tokens)), dtype=self.dtype).T
        else:
            y = inputs.x.new_empty(tokens, size, dtype=self.dtype)
        arguments = {"inputs": input_operand(inputs, threshold), "y": y}
        arguments |= {"TOKEN_STRIDE": y.stride(0), "INPUT_STRIDE": y.stride(1)}
        tile = tiles.for_inputs(size, tokens)
        self._launch(prepare_inputs, (tokens, triton.cdiv(size, tile["COLUMNS"])), tile, arguments)
        return y[:tokens]

    def gemm(self, x: torch.Tensor, matrix: Matrix, y: torch.Tensor, add: bool, mask: Inputs | None) -> None:
        """Like `gemv`, for a few tokens from `prepare`. Outputs that are in no token's `mask` get only their bias."""
        padded = x.stride(1)
        arguments = {"x": x, "matrix": matrix_operand(matrix), "y": y, "tokens": len(x), "TOKENS": padded}
        arguments |= {"mask": mask and input_operand(mask), "MASKED": mask is not None}
        arguments |= {"IN_OUT": matrix.in_out, "ADD": add, "DENSE": self._dense, "arrivals": self._arrivals()}

        def launch(tile: Tile) -> None:
            grid = triton.cdiv(matrix.outputs, tile["COLUMNS"]), tile["SPLITS"]
            scratch = {"parts": y.new_empty(*grid, padded, tile["COLUMNS"]) if tile["SPLITS"] > 1 else None}
            scratch["lists"] = y.new_empty(*grid, tile["SHARE" if matrix.in_out else "COLUMNS"], dtype=torch.int32)
            self._launch(gemm.sparse_gemm, grid, tile, arguments | scratch)

        self._choose(launch, tiles.for_gemm(matrix, padded, self._gpu, self._tensor_cores), matrix, y)

    def unpack(self, matrix: Matrix, first: int, slab: torch.Tensor) -> None:
        arguments = {"y": slab, "first": first, "count": slab.shape[1]}
        if matrix.planes:
            tile = tiles.for_unpacking_planes(self._tensor_cores)
            grid = triton.cdiv(slab.shape[1], HADAMARD), triton.cdiv(len(slab), tile["ROWS"])
            return self._launch(unpack_planes, grid, tile, arguments | {"matrix": planes_operand(matrix)})
        grid = triton.cdiv(len(slab), tiles.UNPACK["ROWS"]), triton.cdiv(slab.shape[1], tiles.UNPACK["COLUMNS"])
        self._launch(loads.unpack, grid, tiles.UNPACK, arguments | {"matrix": matrix_operand(matrix)})

    def store_kv(
        self, layer: Layer, window: int, qkv: torch.Tensor, batch: Batch, rotary: Rotary, cache: LayerCache
    ) -> torch.Tensor:
        """Cache the keys and values, and return the queries, [tokens, heads, head size], after QK-norm and RoPE."""
        config, pairs, tables = self._config.for_window(window), rotary.cos.shape[1], batch.block_tables[window]
        queries = qkv.new_empty(len(qkv), config.heads, config.head_size, dtype=self.dtype)
        arguments = {"qkv": qkv, "queries": queries, "tokens": len(qkv), **cache._asdict(), **_extents(tables, cache)}
        arguments |= {"positions": batch.positions, "sequences": batch.sequences, "tables": tables}
        arguments |= {name: (norm := getattr(layer, name)) and norm.weight for name in ("query_norm", "key_norm")}
        arguments |= {"cos": rotary.cos if pairs else None, "sin": rotary.sin if pairs else None, "PAIRS": pairs}
        arguments |= {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "SIZE": config.head_size}
        tile = tiles.for_store_kv(len(qkv))
        grid = triton.cdiv(len(qkv), tile["TOKENS"]), config.heads + config.kv_heads
        self._launch(kv_cache.store_kv, grid, tile, arguments | {"EPS": float(config.norm_eps)})
        return queries

    def attend(
        self,
        window: int,
        queries: torch.Tensor,
        batch: Batch,
        cache: LayerCache,
        heads: torch.Tensor | None,
        decoding: int,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the attention output. Call it right after `store_kv`. The first `decoding` rows run one by one.
        Unless they are the whole batch, each is a sequence.

        It is never autotuned, because tuning would run at the first positions, where attention has no work.
        """
        config, tokens, tables = self._config.for_window(window), len(queries), batch.block_tables[window]
        y = queries.new_empty(tokens, config.heads * config.head_size, dtype=torch.float32)
        group, channels = config.heads // config.kv_heads, max(16, triton.next_power_of_2(config.head_size))
        sizes = config.kv_heads, group, config.head_size, channels, window, config.score_scale, float(config.score_cap)
        rows = batch.positions, batch.sequences, batch.attention_mask, heads, sinks
        operand = AttentionOperand(queries, y, *cache, tables, *rows, *map(tl.constexpr, sizes))
        arguments = {"attention": operand, **_extents(tables, cache)}
        shape = group, channels, self._tensor_cores
        if decoding:
            tile = tiles.for_decode_attention(*shape)
            grid = decoding, config.kv_heads, tiles.attention_splits(decoding * config.kv_heads, self._gpu, tile)
            part_rows = decoding if grid[2] > 1 else 1
            parts = y.new_empty(part_rows, config.heads, tile["SPLITS"], channels + attention.PART_EXTRA.value)
            scratch = {"parts": parts, "arrivals": self._arrivals()}
            self._launch(attention.decode_attention, grid, tile, arguments | scratch)
        if decoding < tokens:
            tile = tiles.for_prefill_attention(
                *shape, self._gpu, cache.scales is not None, batch.attention_mask is not None
            )
            tile_tokens, sequences = tile["ROWS"] // group, len(tables) - decoding
            grid = triton.cdiv(tokens - decoding, tile_tokens), config.kv_heads, min(sequences, tile_tokens)
            self._launch(attention.prefill_attention, grid, tile, arguments | {"start": decoding, "stop": tokens})
        return y

    def recurrence(
        self,
        spec: RecurrentSpec,
        weights: Recurrence,
        projected: torch.Tensor,
        table: torch.Tensor,
        states: torch.Tensor,
    ) -> torch.Tensor:
        tokens, delta_rule = len(projected), {"DELTA_RULE": spec.kind == GATED_DELTA_NET}
        shared = {"projected": projected, "weights": weights, "table": table, "shape": RecurrentShape.of(spec)}
        y = convolved = projected.new_empty(tokens, spec.conv_channels)
        tile = {"CHANNELS": 128, "TAPS": triton.next_power_of_2(spec.conv_size), "num_warps": 1}
        grid: Grid = tokens, triton.cdiv(spec.conv_channels, tile["CHANNELS"])
        self._launch(causal_conv, grid, tile, shared | {"states": states, "y": y})
        if spec.groups:
            y, grid = (
                projected.new_empty(tokens, spec.width),
                (tokens, spec.heads, spec.padded_value_size // STATE_STRIP),
            )
            arguments = shared | delta_rule | {"convolved": convolved, "states": states, "y": y}
            self._launch(recurrent_scan, grid, {"KEYS": triton.next_power_of_2(spec.key_size)}, arguments)
        mixed, tile = torch.empty_like(y), {"CHANNELS": triton.next_power_of_2(spec.norm_size)}
        grid = tokens, spec.width // spec.norm_size
        self._launch(gated_norm, grid, tile, shared | delta_rule | {"scanned": y, "y": mixed})
        return mixed

    def _arrivals(self) -> torch.Tensor:
        """Return zeroed counters for split-K. Kernels on different streams run at once, so each stream has its own."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        if stream not in self._counters:
            config, qkv = self._config, self._config.widest_qkv
            widest = max(config.vocab, config.hidden_size, qkv, *(2 * mlp.intermediate_size for mlp in config.mlps))
            # No strip is narrower than a quantization group.
            rows = tiles.FEW_TOKENS * max(1, *(mlp.experts_per_token for mlp in config.mlps))
            self._counters[stream] = torch.zeros(rows * count_groups(widest), dtype=torch.int32, device=self._device)
        return self._counters[stream]

    def _choose(self, launch: Callable[[Tile], None], choices: list[Tile], matrix: Matrix, y: torch.Tensor) -> None:
        launch(self.tuner.fastest(launch, choices, matrix, y) if self.tuner else choices[0])

    def _launch(self, kernel: Any, grid: Grid, tile: Tile, arguments: dict[str, Any]) -> None:
        # From version 3.10 on, Triton emits fused multiply-adds only on request.
        options = {"enable_fp_fusion": True}
        if "OVERLAP" in kernel.arg_names:
            options |= {"OVERLAP": self._gpu.overlaps_kernels, "launch_pdl": self._gpu.overlaps_kernels}
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            kernel[grid](**arguments, **tile, **options)


def _describe(device: torch.device, dtype: torch.dtype) -> tuple[Gpu, torch.dtype]:
    """Return the GPU's resources, and the dtype of `tl.dot`."""
    if triton.knobs.runtime.interpret:  # It multiplies bf16 as if it were integers.
        return Gpu(1, 0), torch.float32 if dtype == torch.bfloat16 else dtype
    properties = torch.cuda.get_device_properties(device)
    gpu = Gpu(properties.multi_processor_count, properties.major)
    return gpu, dtype if gpu.capability >= 8 or dtype == torch.float16 else torch.float32


def _extents(tables: torch.Tensor, cache: LayerCache) -> dict[str, int]:
    return {"blocks": cache.keys.shape[1], "table_width": tables.shape[1]}
