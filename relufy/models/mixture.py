"""Replacing transformers' experts with a `Mixture`. State dicts and files keep transformers' names and shapes."""

from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.models.block import Block
from relufy.models.experts import Mixture
from relufy.models.families.family import MixturePaths
from relufy.models.spec import MlpSpec

Weights = dict[str, torch.Tensor]
_MODULES = "router", "gate_proj", "up_proj", "down_proj"


class _Absorbed(nn.Module):
    """Replaces a shared MLP that the mixture now computes, since the block still adds its output."""

    def forward(self, _: torch.Tensor) -> float:
        return 0.0


def replace_mixture(block: Block, paths: MixturePaths) -> None:
    module = block.module
    weights = _stacked(block.mlp, paths, module.state_dict(), "")
    activation = module.get_submodule(f"{paths.module}.experts.act_fn")
    if paths.shared and (holder := paths.shared[0].partition(".")[0]) != paths.module:
        setattr(module, holder, _Absorbed())
    module.set_submodule(paths.module, Mixture(block.mlp, weights, activation))
    module.register_state_dict_post_hook(partial(on_saving, block.mlp, paths))
    module.register_load_state_dict_pre_hook(partial(_on_loading, block.mlp, paths))


def on_saving(mlp: MlpSpec, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any) -> None:
    """Give a block's weights transformers' names and shapes."""
    names = [f"{prefix}{paths.module}.{name}.weight" for name in _MODULES]
    if not all(name in weights for name in names):  # LoRA's wrappers have other names.
        return
    router, *stacks = map(weights.pop, names)
    by_expert = (each.unflatten(0, (mlp.all_experts, -1)) for each in stacks)
    gate, up, down = (each.split([mlp.experts, mlp.shared_experts]) for each in by_expert)
    weights[f"{prefix}{paths.module}.experts.gate_up_proj"] = torch.cat([gate[0], up[0]], 1)
    weights[f"{prefix}{paths.module}.experts.down_proj"] = down[0]
    # These are copies, since safetensors refuses tensors that share memory.
    small = {paths.router: router[: mlp.experts].clone()}
    if paths.shared_gate:
        small[paths.shared_gate] = router[mlp.experts :].clone()
    if paths.shared:
        *inward, outward = paths.shared
        parts = torch.cat([gate[1], up[1]]).flatten(0, 1).chunk(len(inward))
        small |= {path: part.clone() for path, part in zip(inward, parts, strict=True)}
        small[outward] = torch.cat(down[1].unbind(), 1)
    weights |= {f"{prefix}{path}.weight": weight for path, weight in small.items()}


def _on_loading(mlp: MlpSpec, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any) -> None:
    if f"{prefix}{paths.module}.experts.down_proj" in weights:
        for name, weight in _stacked(mlp, paths, weights, prefix).items():
            weights[f"{prefix}{paths.module}.{name}.weight"] = weight


def _stacked(mlp: MlpSpec, paths: MixturePaths, weights: Weights, prefix: str) -> Weights:
    """Remove a block's mixture from `weights`, and return it in the layout of `Mixture`. Shared experts come last."""
    size, experts = mlp.expert_size, f"{prefix}{paths.module}.experts"
    router = torch.cat([weights.pop(f"{prefix}{path}.weight") for path in (paths.router, paths.shared_gate) if path])
    stacks = [*weights.pop(f"{experts}.gate_up_proj").chunk(2, 1), weights.pop(f"{experts}.down_proj")]
    if paths.shared:
        *inward, outward = (weights.pop(f"{prefix}{path}.weight") for path in paths.shared)
        shared = [*torch.cat(inward).unflatten(0, (2, -1, size)), outward.unflatten(1, (-1, size)).transpose(0, 1)]
        stacks = [torch.cat(pair) for pair in zip(stacks, shared, strict=True)]
    return dict(zip(_MODULES, [router, *(each.flatten(0, 1) for each in stacks)], strict=True))
