"""For gpu_bench.py: a random model's weights in the runtime's layout, with a chosen activation sparsity."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from relufy.formats.assembly import assemble_groups
from relufy.formats.groups import OUTER, Group, group_name, matrices_of, to_int8
from relufy.formats.translate import block_group, describe, outer_group
from relufy.formats.weight_formats import Codebook, Floats, in_groups
from relufy.formats.weights import Matrix, Weights
from relufy.models.block import blocks_of
from relufy.models.history import History
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.predictors import LayerPredictors
from relufy.models.spec import SITES
from relufy.models.surgery import apply_plan


@torch.no_grad()
def calibrate_thresholds(model: Any, ids: list[int], start: int, sparsity: float) -> History:
    """Return thresholds that zero that share of every site's inputs, from position `start` on."""
    layers: list[dict[str, Rule]] = [{} for _ in model.model.layers]

    def threshold(rules: dict[str, Rule], site: str, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        magnitudes = inputs[0].abs().float()
        rules.setdefault(site, Rule(THRESHOLD, magnitudes[0, start:].quantile(sparsity).item()))
        return inputs[0] * (magnitudes >= rules[site].threshold)

    hooks = [
        reader.register_forward_pre_hook(partial(threshold, rules, site))
        for rules, block in zip(layers, blocks_of(model), strict=True)
        for site in SITES
        for reader in block.readers(site)
    ]
    try:
        model(torch.tensor([ids], device=model.device))
    finally:
        for hook in hooks:
            hook.remove()
    return History(Plan(tuple(layers)), "random", model.config.hidden_act)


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
    manifest = describe(model, None, predictors, history)

    def copied(group: Group, bits: int | None) -> Group:
        copies = {name: each.clone() for name, each in group.items() if isinstance(each, torch.Tensor)}
        matrices = matrices_of(group)
        for name, matrix in matrices.items():
            weight = matrix.weight.to(model.device, copy=True)
            quantize = {4: to_int4, 8: to_int8}[bits] if bits and isinstance(matrix.format, Floats) else None
            matrices[name] = quantize(weight) if quantize else replace(matrix, weight=weight)
        return {**copies, **matrices}

    groups = {OUTER: copied(outer_group(model, manifest, model.dtype), bits and 8)}
    for block in blocks_of(model):
        group = block_group(block, manifest, model.dtype, predictors[block.layer] if predictors else None)
        groups[group_name(block.layer)] = copied(group, bits)
    return assemble_groups(manifest, groups, model.device)


def to_int4(weights: torch.Tensor) -> Matrix:
    """Quantize by rounding to the nearest of evenly spaced levels. The kernels do the same work for any codebook."""
    groups, int4 = in_groups(weights.float()), Codebook(weights.shape[1], torch.arange(-8, 8, dtype=torch.int8))
    scales = groups.abs().amax(2, keepdim=True) / 7
    return Matrix(int4.pack((groups / scales).round().to(torch.int8) + 8, scales[..., 0]), int4)
