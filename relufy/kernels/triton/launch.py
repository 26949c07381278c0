"""From the runtime's tensors to kernel launches. Nothing here reads a tensor on the host, so a graph can hold it."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from relufy.formats.manifest import Manifest
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.cache import RECENT, Cache
from relufy.kernels.triton import attention, gemv, kv_backfill, loads, tiles
from relufy.kernels.triton.tiles import Tile

TUNED_APART = ("INPUTS", "OUTPUTS", "FORM", "GATE_FORM", "UP_FORM", "ACTIVATION", "DENSE")


class Launcher:
    """Owns the scratch memory of the kernels, so launches must stay on one stream. `output_sparse_gemv` uses none."""

    def __init__(self, manifest: Manifest, device: torch.device, dense: bool, autotune: bool) -> None:
        self._config = config = manifest.config
        self._activation, self._dense, self._autotune = manifest.activation, dense, autotune
        self.tuners: dict[Any, Any] = {}
        self._cores = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
        widest = max(config.hidden_size, config.intermediate_size, config.heads * (3 * config.head_size + 2))
        self._parts = torch.empty(tiles.MOST_SPLITS * widest, device=device)
        self._arrivals = torch.zeros(widest, dtype=torch.int32, device=device)

    def project(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        y: torch.Tensor,
        add: bool = False,
        rows: range | None = None,
        mask: torch.Tensor | None = None,
    ) -> None:
        """Set `y` to the product, or `add` it. A `y` of bools is told which outputs are positive.

        An [in, out] matrix can be held to some `rows`, and an [out, in] one to those of a `mask`.
        """
        arguments = self._normed(x, norm) | _stored(matrix) | {"bias": matrix.bias, "y": y, "ADD": add}
        if not matrix.in_out:
            outputs, inputs = len(matrix.weight), matrix.columns
            arguments |= {"mask": mask, "INPUTS": inputs, "OUTPUTS": outputs}
            choices = tiles.for_rows(inputs, outputs, self._cores, _wide(matrix))
            return self._launch(gemv.output_sparse_gemv, _programs, choices, arguments)
        inputs, outputs = len(matrix.weight), matrix.columns
        rows = range(inputs) if rows is None else rows
        arguments |= {"INPUTS": len(x), "OUTPUTS": outputs, "start": rows.start, "stop": rows.stop}
        arguments |= {"parts": self._parts, "arrivals": self._arrivals, "DENSE": self._dense}
        arguments["threshold"] = float(matrix.threshold)
        self._launch(
            gemv.input_sparse_gemv,
            lambda tile: (triton.cdiv(outputs, tile["COLUMNS"]), tile["SPLITS"]),
            tiles.for_strips(inputs, outputs, self._cores, _wide(matrix)),
            arguments,
        )

    def fire(
        self,
        x: torch.Tensor,
        layer: Layer,
        outputs: torch.Tensor,
        y: torch.Tensor,
        neurons: range,
        mask: torch.Tensor | None,
    ) -> None:
        """Set `y` to the input of `down`, for those `neurons`. `outputs`, [2, neurons], is scratch memory."""
        arguments = self._normed(x, layer.mlp_norm)
        for name, matrix, scratch in (("gate", layer.gate, outputs[0]), ("up", layer.up, outputs[1])):
            arguments |= dict.fromkeys((name, *(f"{name}_{part}" for part in ("levels", "scales", "bias", "outputs"))))
            arguments[f"{name.upper()}_FORM"] = loads.form_of(matrix.packing if matrix else None)
            if matrix and matrix.in_out:
                self.project(x, layer.mlp_norm, matrix, scratch)
                arguments[f"{name}_outputs"] = scratch
            elif matrix:
                arguments |= {name: matrix.weight, f"{name}_bias": matrix.bias}
                arguments |= {f"{name}_levels": matrix.codebook, f"{name}_scales": matrix.column_scales}
        arguments |= {
            "level": float(layer.threshold),
            "mask": mask,
            "y": y,
            "start": neurons.start,
            "stop": neurons.stop,
            "INPUTS": len(x),
            "ACTIVATION": self._activation,
            "DENSE": self._dense,
        }
        choices = tiles.for_rows(len(x), len(y), self._cores, _wide(layer.gate))
        self._launch(gemv.fire_neurons, _programs, choices, arguments)

    def attend(
        self,
        qkv: torch.Tensor,
        positions: torch.Tensor,
        cache: Cache,
        layer: int,
        y: torch.Tensor,
        groups: torch.Tensor | None = None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        config, arguments = self._config, self._cached(positions, cache, layer, groups)
        arguments |= {"qkv": qkv, "filled": cache.filled[layer], "y": y}
        arguments |= {"query_norm": query_norm and query_norm.weight, "key_norm": key_norm and key_norm.weight}
        arguments |= {"WINDOW": config.window(layer), "SCALE": config.score_scale, "CAP": float(config.score_cap)}
        arguments |= {"parts": self._parts, "arrivals": self._arrivals, "EPS": float(config.norm_eps)}
        # Never tuned: that happens at the first position, where attention has nothing to do.
        self._launch(attention.attend, lambda tile: (config.heads, tile["SPLITS"]), [tiles.ATTENTION], arguments)

    def backfill_kv(
        self, weights: Layer, positions: torch.Tensor, cache: Cache, layer: int, groups: torch.Tensor
    ) -> None:
        config, qkv = self._config, weights.qkv
        arguments = self._normed(cache.recent[layer], weights.attention_norm)
        arguments |= self._cached(positions, cache, layer, groups)
        arguments |= _stored(qkv) | {"bias": qkv.bias, "known": cache.known[layer]}
        arguments |= {
            "INPUTS": config.hidden_size,
            "RECENT": RECENT,
            "key_norm": weights.key_norm and weights.key_norm.weight,
        }
        tile = tiles.for_backfill(config.hidden_size, _wide(qkv))
        grid = config.kv_heads, triton.cdiv(config.head_size, tile["ROWS"])
        self._launch(kv_backfill.backfill_kv, lambda _: grid, [tile], arguments)

    def unpack(self, matrix: Matrix, first: int, slab: torch.Tensor) -> None:
        arguments = _stored(matrix) | {"y": slab, "WIDTH": matrix.columns}
        arguments |= {"first": first, "height": len(slab), "count": slab.shape[1]}
        grid = triton.cdiv(len(slab), tiles.UNPACKING["ROWS"]), triton.cdiv(slab.shape[1], tiles.UNPACKING["COLUMNS"])
        self._launch(loads.unpack, lambda _: grid, [tiles.UNPACKING], arguments)

    def _cached(self, positions: torch.Tensor, cache: Cache, layer: int, groups: torch.Tensor | None) -> dict[str, Any]:
        config, (cos, sin) = self._config, cache.rotary[layer]
        pairs = cos.shape[1]
        return {
            "positions": positions,
            "groups": groups,
            "cos": cos if pairs else None,
            "sin": sin if pairs else None,
            "keys": cache.keys[layer],
            "values": cache.values[layer],
            "slots": cache.slots,
            "HEADS": config.heads,
            "KV_HEADS": config.kv_heads,
            "SIZE": config.head_size,
            "PAIRS": pairs,
        }

    def _normed(self, x: torch.Tensor, norm: Norm | None) -> dict[str, Any]:
        return {
            "x": x,
            "norm_weight": norm and norm.weight,
            "norm_bias": norm and norm.bias,
            "EPS": float(self._config.norm_eps),
            "CENTRED": not self._config.rms_norm,
            "RELU": bool(norm and norm.relu),
        }

    def _launch(
        self, kernel: Any, grid: Callable[[Tile], tuple[int, ...]], choices: list[Tile], arguments: dict[str, Any]
    ) -> None:
        # From 3.10 on, Triton fuses a product with its sum only when it is asked to.
        arguments = arguments | {"enable_fp_fusion": True}
        with torch.cuda.device_of(self._parts):  # Triton launches on the current device, wherever the tensors are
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
            cases = [name for name in TUNED_APART if name in kernel.arg_names]
            # A trial adds to `y` like any launch, so `y` is put back after each.
            self.tuners[key] = triton.autotune(configs, cases, restore_value=["y"], cache_results=True)(kernel)
        return self.tuners[key]


def _stored(matrix: Matrix) -> dict[str, Any]:
    tensors = {"weight": matrix.weight, "levels": matrix.codebook, "column_scales": matrix.column_scales}
    return tensors | {"FORM": loads.form_of(matrix.packing)}


def _wide(matrix: Matrix) -> bool:
    return matrix.weight.dtype not in (torch.bfloat16, torch.float16)


def _programs(tile: Tile) -> tuple[int, ...]:
    return (tile["PROGRAMS"],)
