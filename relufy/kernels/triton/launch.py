"""Launching the kernels on the runtime's tensors. Nothing here syncs with the host, so a CUDA graph can capture it."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from relufy.formats.manifest import Manifest
from relufy.formats.weight_formats import count_groups
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.batch import Batch, LayerCache, Rotary
from relufy.kernels.triton import attention, gemm, gemv, loads, tiles
from relufy.kernels.triton.tiles import Tile

AUTOTUNE_KEYS = ("INPUTS", "OUTPUTS", "FORMAT", "GATE_FORMAT", "UP_FORMAT", "ACTIVATION", "DENSE")


class Launcher:
    """`input_sparse_gemv` and `attend` share scratch memory, so they must run on one stream. Other kernels need not."""

    def __init__(
        self, manifest: Manifest, device: torch.device, dtype: torch.dtype, dense: bool, autotune: bool
    ) -> None:
        self._config = config = manifest.config
        self._activation, self._dense, self._autotune = manifest.activation, dense, autotune
        self.tuners: dict[Any, Any] = {}
        on_gpu = device.type == "cuda"
        self._cores = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 4
        # TF32 has as many mantissa bits as fp16. Triton uses tensor cores from compute capability 8.0 on.
        self._tf32 = on_gpu and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
        widest = max(
            config.hidden_size, config.heads * 3 * config.head_size, *(mlp.intermediate_size for mlp in config.mlps)
        )
        widest = max(widest, config.vocab if manifest.screening else 0)
        self._parts = torch.empty(tiles.MAX_SPLITS * widest, device=device)
        # No strip is narrower than a quantization group.
        strips = max((mlp.experts_per_token for mlp in config.mlps), default=1) * count_groups(widest)
        self._arrivals = torch.zeros(tiles.FEW_TOKENS * max(strips, config.heads), dtype=torch.int32, device=device)

    def gemv(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        y: torch.Tensor,
        add: bool = False,
        dense: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        experts: torch.Tensor | None = None,
    ) -> None:
        """Store one token's matmul in `y`, or `add` it. An [out, in] matrix leaves outputs outside `mask` unchanged.

        With `experts`, each row of `x` is multiplied by its own expert's matrix.
        """
        arguments = _normed(x, norm) | _stored(matrix) | {"bias": matrix.bias, "y": y, "ADD": add, "experts": experts}
        inputs, outputs, rows = matrix.inputs, matrix.outputs, 1 if experts is None else len(experts)
        arguments |= {"INPUTS": inputs, "OUTPUTS": outputs, "EXPERT_SIZE": matrix.height * matrix.weight.shape[1]}
        # The rows share the SMs. Their count is rounded up, because each distinct share compiles another kernel.
        cores = max(1, self._cores // triton.next_power_of_2(rows))
        if not matrix.in_out:
            choices, arguments["mask"] = tiles.for_rows(inputs, outputs, cores, _wide(matrix)), mask
            return self._launch(gemv.output_sparse_gemv, lambda tile: (tile["PROGRAMS"], rows), choices, arguments)
        choices = tiles.for_strips(inputs, outputs, cores, _wide(matrix))
        parts = self._parts if rows == 1 else x.new_empty(rows, max(tile["SPLITS"] for tile in choices), outputs)
        self._launch(
            gemv.input_sparse_gemv,
            lambda tile: (triton.cdiv(outputs, tile["COLUMNS"]), tile["SPLITS"], rows),
            choices,
            arguments
            | _thresholded(matrix, dense)
            | {"parts": parts, "arrivals": self._arrivals, "DENSE": self._dense},
        )

    def gemm(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        y: torch.Tensor,
        add: bool = False,
        dense: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
    ) -> None:
        """Like `gemv`, for a few tokens. Outputs that are in no token's `mask` get only their bias."""
        tokens, inputs, outputs = len(x), matrix.inputs, matrix.outputs
        if norm or matrix.threshold:
            arguments = _normed(x, norm) | _thresholded(matrix, dense) | {"y": (x := torch.empty_like(x))}
            strips = triton.cdiv(inputs, tiles.PREPARE_INPUTS["COLUMNS"])
            self._launch(
                gemm.prepare_inputs, lambda _: (tokens, strips), [tiles.PREPARE_INPUTS], arguments | {"INPUTS": inputs}
            )
        tile = tiles.for_gemm(inputs, outputs, self._cores, self._tf32)
        grid = triton.cdiv(tokens, tile["TOKENS"]), triton.cdiv(outputs, tile["COLUMNS"]), tile["SPLITS"]
        arguments = _stored(matrix) | {"x": x, "bias": matrix.bias, "y": y, "tokens": tokens}
        arguments |= {
            "mask": None if matrix.in_out else mask,
            "parts": x.new_empty(*grid, tile["TOKENS"], tile["COLUMNS"]),
        }
        arguments |= {"arrivals": x.new_zeros(grid[:2], dtype=torch.int32), "INPUTS": inputs, "OUTPUTS": outputs}
        arguments |= {"IN_OUT": matrix.in_out, "ADD": add, "DENSE": self._dense}
        self._launch(
            gemm.sparse_gemm, lambda _: grid, [tile], arguments | {"PRECISION": "tf32" if self._tf32 else "ieee"}
        )

    def gate_up(
        self, x: torch.Tensor, layer: Layer, dense: torch.Tensor | None, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the input of `down` for one token. Only the neurons in `mask` may be active."""
        arguments, neurons = _normed(x, layer.mlp_norm), layer.gate.outputs
        for name, matrix in ("gate", layer.gate), ("up", layer.up):
            arguments |= dict.fromkeys(
                (name, *(f"{name}_{part}" for part in ("codebook", "scales", "bias", "outputs")))
            )
            arguments[f"{name.upper()}_FORMAT"] = loads.format_code(matrix.format) if matrix else 0
            if matrix and matrix.in_out:
                arguments[f"{name}_outputs"] = outputs = x.new_empty(neurons)
                self.gemv(x, layer.mlp_norm, matrix, outputs, dense=dense)
            elif matrix:
                arguments |= {name: matrix.weight, f"{name}_bias": matrix.bias}
                stored = _stored(matrix)
                arguments |= {f"{name}_codebook": stored["codebook"], f"{name}_scales": stored["column_scales"]}
        arguments |= {
            "threshold": float(layer.threshold),
            "mask": mask,
            "y": x.new_empty(1, neurons),
            "neurons": neurons,
        }
        arguments |= {"INPUTS": layer.gate.inputs, "ACTIVATION": self._activation, "DENSE": self._dense}
        choices = tiles.for_rows(layer.gate.inputs, neurons, self._cores, _wide(layer.gate))
        self._launch(gemv.fused_gate_up, lambda tile: (tile["PROGRAMS"],), choices, arguments)
        return arguments["y"]

    def store_kv(
        self, layer: Layer, window: int, qkv: torch.Tensor, batch: Batch, rotary: Rotary, cache: LayerCache
    ) -> torch.Tensor:
        """Cache the keys and values, and return the queries, [tokens, heads, head size], after QK-norm and RoPE."""
        config, pairs = self._config, rotary.cos.shape[1]
        queries = qkv.new_empty(len(qkv), config.heads, config.head_size)
        arguments = self._paged(batch, window, cache, slice(None)) | {"qkv": qkv, "queries": queries}
        arguments |= {name: (norm := getattr(layer, name)) and norm.weight for name in ("query_norm", "key_norm")}
        arguments |= {"cos": rotary.cos if pairs else None, "sin": rotary.sin if pairs else None, "PAIRS": pairs}
        arguments["tokens"] = len(qkv)
        grid = triton.cdiv(len(qkv), tiles.STORE_KV["TOKENS"]), config.heads + config.kv_heads
        self._launch(attention.store_kv, lambda _: grid, [tiles.STORE_KV], arguments | {"EPS": float(config.norm_eps)})
        return queries

    def attend(
        self,
        window: int,
        queries: torch.Tensor,
        batch: Batch,
        cache: LayerCache,
        heads: torch.Tensor | None,
        y: torch.Tensor,
        rows: slice,
    ) -> None:
        """Compute attention for those rows of `y`, at most FEW_TOKENS of them."""
        config, tokens = self._config, rows.stop - rows.start
        grid = config.heads, tiles.attention_splits(tokens * config.heads, self._cores), tokens
        parts = y.new_empty(tokens, config.heads, tiles.ATTENTION["SPLITS"], config.head_size + 2)
        arguments = self._paged(batch, window, cache, rows) | {"queries": queries[rows], "y": y[rows]}
        arguments |= {"chosen": None if heads is None else heads[rows], "allowed": batch.attention_mask}
        arguments |= {"parts": parts, "arrivals": self._arrivals}
        arguments |= {"WINDOW": window, "SCALE": config.score_scale, "CAP": float(config.score_cap)}
        # It is never autotuned, because tuning would run at the first positions, where attention has no work.
        self._launch(attention.attend, lambda _: grid, [tiles.ATTENTION], arguments)

    def unpack(self, matrix: Matrix, first: int, slab: torch.Tensor) -> None:
        arguments = _stored(matrix) | {"y": slab, "WIDTH": matrix.format.columns}
        arguments |= {"first": first, "height": len(slab), "count": slab.shape[1]}
        grid = triton.cdiv(len(slab), tiles.UNPACK["ROWS"]), triton.cdiv(slab.shape[1], tiles.UNPACK["COLUMNS"])
        self._launch(loads.unpack, lambda _: grid, [tiles.UNPACK], arguments)

    def _paged(self, batch: Batch, window: int, cache: LayerCache, rows: slice) -> dict[str, Any]:
        config, tables = self._config, batch.block_tables[window]
        arguments = {"positions": batch.positions[rows], "sequences": batch.sequences[rows], "tables": tables}
        sizes = {"blocks": cache.keys.shape[1], "table_width": tables.shape[1], "SIZE": config.head_size}
        return {**arguments, **cache._asdict(), **sizes, "HEADS": config.heads, "KV_HEADS": config.kv_heads}

    def _launch(
        self, kernel: Any, grid: Callable[[Tile], tuple[int, ...]], choices: list[Tile], arguments: dict[str, Any]
    ) -> None:
        # From version 3.10 on, Triton emits fused multiply-adds only on request.
        arguments = arguments | {"enable_fp_fusion": True}
        with torch.cuda.device_of(self._parts):  # Triton launches on the current device, not the tensors' device.
            if self._autotune and len(choices) > 1:
                self._tuner(kernel, choices)[grid](**arguments)
            else:
                kernel[grid(choices[0])](**arguments, **choices[0])

    def _tuner(self, kernel: Any, choices: list[Tile]) -> Any:
        key = kernel, repr(choices)
        if key not in self.tuners:
            configs = [
                triton.Config(
                    {name: tile[name] for name in tile if name.isupper()}, tile["num_warps"], maxnreg=tile["maxnreg"]
                )
                for tile in choices
            ]
            cases = [name for name in AUTOTUNE_KEYS if name in kernel.arg_names]
            # A tuning run adds to `y` like any launch, so `y` is restored after each.
            self.tuners[key] = triton.autotune(configs, cases, restore_value=["y"], cache_results=True)(kernel)
        return self.tuners[key]


def _normed(x: torch.Tensor, norm: Norm | None) -> dict[str, Any]:
    weight, bias, eps, centred, relu = norm or Norm(None, None, 0.0, False)
    return {"x": x, "norm_weight": weight, "norm_bias": bias, "EPS": eps, "CENTERED": centred, "RELU": relu}


def _thresholded(matrix: Matrix, dense: torch.Tensor | None) -> dict[str, Any]:
    return {"threshold": float(matrix.threshold), "dense": dense if matrix.threshold else None}


def _stored(matrix: Matrix) -> dict[str, Any]:
    extras = matrix.format.extras()
    tensors = {"weight": matrix.weight, "codebook": extras.get("levels"), "column_scales": extras.get("column_scales")}
    return tensors | {"FORMAT": loads.format_code(matrix.format)}


def _wide(matrix: Matrix) -> bool:
    return matrix.format.bits != 16
