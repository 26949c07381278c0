"""For gpu_bench.py: a random model's weights in the runtime's layout, with a chosen activation sparsity."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from relufy.calibration.quantization.planes import LEVEL_UNIT, OUTLIER_RATIO, WEIGHTS_PER_OUTLIER
from relufy.formats.assembly import assemble_groups
from relufy.formats.bit_planes import HADAMARD, MAX_LEVEL, PLANES, BitPlanes, pack_planes
from relufy.formats.groups import OUTER, Group, group_name, matrices_of, to_int8
from relufy.formats.manifest import Level, Manifest
from relufy.formats.translate import block_group, describe, outer_group
from relufy.formats.weight_formats import Codebook, Floats, in_groups
from relufy.formats.weights import Matrix, Weights
from relufy.models.block import blocks_of
from relufy.models.history import History
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.predictors import LayerPredictors
from relufy.models.spec import SITES, site_of
from relufy.models.surgery import apply_plan

# The shares of the inputs that skip each plane, as in the default export of SmolLM2-1.7B. That reads 3.7 bits.
PLANES_SKIPPED = 0.117, 0.235, 0.81
EXACT_ROWS = 4
Quantize = Callable[[torch.Tensor], Matrix] | None


def calibrate_thresholds(model: Any, ids: list[int], start: int, sparsity: float) -> History:
    """Return thresholds that zero that share of every site's inputs, from position `start` on."""
    layers = _site_quantiles(model, ids, start, [sparsity])
    return _thresholds(model, [{site: found[0] for site, found in each.items()} for each in layers])


def to_planes(model: Any, ids: list[int], start: int) -> Weights:
    """Return the blocks in bit planes, of which those ids skip PLANES_SKIPPED, and the rest in int8."""
    layers = _site_quantiles(model, ids, start, PLANES_SKIPPED)
    manifest = describe(model, None, (), _thresholds(model, len(layers) * [dict.fromkeys(SITES, 0.0)]))
    cutoffs = [{name: each[site_of(name)] for name in manifest.layouts[at]} for at, each in enumerate(layers)]
    return _assembled(
        model, replace(manifest, levels=[Level(0.0, cutoffs)], dense_prompt=True), _quantize_planes, to_int8
    )


def _thresholds(model: Any, layers: list[dict[str, float]]) -> History:
    plan = Plan(tuple({site: Rule(THRESHOLD, value) for site, value in each.items()} for each in layers))
    return History(plan, "random", model.config.hidden_act)


@torch.no_grad()
def _site_quantiles(model: Any, ids: list[int], start: int, shares: Sequence[float]) -> list[dict[str, list[float]]]:
    """Return quantiles of the magnitudes of each site's inputs, while those below the first are set to zero."""
    layers: list[dict[str, list[float]]] = [{} for _ in model.model.layers]

    def threshold(found: dict[str, list[float]], site: str, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        magnitudes = inputs[0].abs().float()
        found.setdefault(site, magnitudes[0, start:].quantile(magnitudes.new_tensor(shares)).tolist())
        return inputs[0] * (magnitudes >= found[site][0])

    hooks = [
        reader.register_forward_pre_hook(partial(threshold, found, site))
        for found, block in zip(layers, blocks_of(model), strict=True)
        for site in SITES
        for reader in block.readers(site)
    ]
    try:
        model(torch.tensor([ids], device=model.device))
    finally:
        for hook in hooks:
            hook.remove()
    return layers


def force_sparsity(model: Any, sparsity: dict[str, float]) -> None:
    """Force that activation sparsity. ReLU gives 50% on random weights, and disabling random channels adds the rest."""
    plan = Plan.for_stage(min(len(sparsity), 2), model.config.num_hidden_layers)
    apply_plan(model, plan)
    History(plan, "random", "relu" if plan.stage else model.config.hidden_act).write_to(model.config)
    for block in model.model.layers:
        gate, norms = block.mlp.gate_proj, {"qkv": block.input_layernorm, "up": block.post_attention_layernorm}
        for site, share in sparsity.items():
            size = gate.out_features if site == "down" else gate.in_features
            silenced = torch.randperm(size, device=model.device) < (2 * share - 1) * size
            if site == "down":
                gate.bias = torch.nn.Parameter(-1e3 * silenced.to(model.dtype))
            else:
                norms[site].weight.data[silenced] = 0


def to_runtime_weights(
    model: Any, bits: int | None = None, predictors: Sequence[LayerPredictors] = (), history: History | None = None
) -> Weights:
    """Return a copy that later changes to the model do not reach. With `bits`, all but the blocks is in int8."""
    quantize = {4: to_int4, 8: to_int8}[bits] if bits else None
    return _assembled(model, describe(model, None, predictors, history), quantize, quantize and to_int8, predictors)


def _assembled(
    model: Any, manifest: Manifest, blocks: Quantize, outer: Quantize, predictors: Sequence[LayerPredictors] = ()
) -> Weights:
    def copied(group: Group, quantize: Quantize) -> Group:
        copies = {name: each.clone() for name, each in group.items() if isinstance(each, torch.Tensor)}
        matrices = matrices_of(group)
        for name, matrix in matrices.items():
            weight, floats = matrix.weight.to(model.device, copy=True), isinstance(matrix.format, Floats)
            matrices[name] = quantize(weight) if quantize and floats else replace(matrix, weight=weight)
        return {**copies, **matrices}

    groups = {OUTER: copied(outer_group(model, manifest, model.dtype), outer)}
    for block in blocks_of(model):
        group = block_group(block, manifest, model.dtype, predictors[block.layer] if predictors else None)
        groups[group_name(block.layer)] = copied(group, blocks)
    return assemble_groups(manifest, groups, model.device)


def _quantize_planes(weights: torch.Tensor) -> Matrix:
    """Round to the grid without rotating, which gives other random weights of the same size.

    Gaussian weights have no outliers, so these are added: as many as `optimize` keeps at most, and clustered.
    """
    (height, width), device, size = weights.shape, weights.device, weights.std().item()
    stored, outliers = width + -width % HADAMARD, weights.numel() // WEIGHTS_PER_OUTLIER
    levels = functional.pad(weights.float(), (0, stored - width)) / (LEVEL_UNIT * size)
    codes = pack_planes(((levels + MAX_LEVEL) / 2).round().clamp(0, MAX_LEVEL).to(torch.uint8))
    exact_rows = torch.randperm(height, device=device)[None, :EXACT_ROWS]
    packing = BitPlanes(
        width,
        PLANES,
        row_scales=torch.full((1, height), LEVEL_UNIT * size * HADAMARD**0.5, device=device).scatter(1, exact_rows, 0),
        sensitivities=torch.ones(1, PLANES, height, dtype=torch.bfloat16),
        column_scales=torch.full((1, stored), 1 / HADAMARD),
        outlier_rows=torch.randint(height, (1, outliers), dtype=torch.int32),
        outlier_columns=(torch.rand(1, outliers) ** 2 * width).int().sort().values,
        outlier_values=torch.randn(1, outliers) * OUTLIER_RATIO * size,
        exact_rows=exact_rows.int(),
        exact_weights=weights[exact_rows].float(),
    )
    return Matrix(packing.from_stored(codes), packing)


def to_int4(weights: torch.Tensor) -> Matrix:
    """Quantize by rounding to the nearest of evenly spaced levels. The kernels do the same work for any codebook."""
    groups, int4 = in_groups(weights.float()), Codebook(weights.shape[1], torch.arange(-8, 8, dtype=torch.int8))
    scales = groups.abs().amax(2, keepdim=True) / 7
    return Matrix(int4.pack((groups / scales).round().to(torch.int8) + 8, scales[..., 0]), int4)
