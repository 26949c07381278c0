"""Putting a `Mixture` in the place of transformers' experts, whose names state dicts and files keep."""

from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.models.experts import Mixture, mixture_of
from relufy.models.families.family import Family, MixturePaths

Weights = dict[str, torch.Tensor]
_OURS = "router", "gate_proj", "up_proj", "down_proj"


class _Absorbed(nn.Module):
    """Stands in for a shared MLP that the mixture now computes, since the block still adds its output."""

    def forward(self, _: torch.Tensor) -> float:
        return 0.0


def replace_mixture(family: Family, paths: MixturePaths, block: nn.Module) -> None:
    weights = _stacked(family, paths, block.state_dict(), "")
    activation = block.get_submodule(f"{paths.module}.experts.act_fn")
    if paths.shared and (holder := paths.shared[0].partition(".")[0]) != paths.module:
        setattr(block, holder, _Absorbed())
    block.set_submodule(paths.module, Mixture(family.config, weights, activation))
    block.register_state_dict_post_hook(partial(on_saving, family, paths))
    block.register_load_state_dict_pre_hook(partial(_on_loading, family, paths))


def freeze_routers(family: Family, model: Any) -> None:
    """Nothing in training balances the experts' load, so a router that learned could collapse onto a few."""
    for block in family.blocks_of(model) if family.mixture else ():
        mixture_of(family, block).router.requires_grad_(False)


def on_saving(family: Family, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any) -> None:
    """Give a block's weights transformers' names and shapes."""
    names, config = [f"{prefix}{paths.module}.{name}.weight" for name in _OURS], family.config
    if not all(name in weights for name in names):  # not under LoRA's wrappers
        return
    router, *stacks = map(weights.pop, names)
    by_expert = (each.unflatten(0, (config.all_experts, -1)) for each in stacks)
    gate, up, down = (each.split([config.experts, config.shared_experts]) for each in by_expert)
    weights[f"{prefix}{paths.module}.experts.gate_up_proj"] = torch.cat([gate[0], up[0]], 1)
    weights[f"{prefix}{paths.module}.experts.down_proj"] = down[0]
    # These are copies, since safetensors refuses tensors that share memory.
    small = {paths.router: router[: config.experts].clone()}
    if paths.shared_gate:
        small[paths.shared_gate] = router[config.experts :].clone()
    if paths.shared:
        *inward, outward = paths.shared
        parts = torch.cat([gate[1], up[1]]).flatten(0, 1).chunk(len(inward))
        small |= {path: part.clone() for path, part in zip(inward, parts, strict=True)}
        small[outward] = torch.cat(down[1].unbind(), 1)
    weights |= {f"{prefix}{path}.weight": weight for path, weight in small.items()}


def _on_loading(family: Family, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any) -> None:
    if f"{prefix}{paths.module}.experts.down_proj" in weights:
        for name, weight in _stacked(family, paths, weights, prefix).items():
            weights[f"{prefix}{paths.module}.{name}.weight"] = weight


def _stacked(family: Family, paths: MixturePaths, weights: Weights, prefix: str) -> Weights:
    """Take a block's mixture out of `weights`, and return it as `Mixture` has it. Shared experts come last."""
    size, experts = family.config.expert_size, f"{prefix}{paths.module}.experts"
    router = torch.cat([weights.pop(f"{prefix}{path}.weight") for path in (paths.router, paths.shared_gate) if path])
    stacks = [*weights.pop(f"{experts}.gate_up_proj").chunk(2, 1), weights.pop(f"{experts}.down_proj")]
    if paths.shared:
        *inward, outward = (weights.pop(f"{prefix}{path}.weight") for path in paths.shared)
        shared = [*torch.cat(inward).unflatten(0, (2, -1, size)), outward.unflatten(1, (-1, size)).transpose(0, 1)]
        stacks = [torch.cat(pair) for pair in zip(stacks, shared, strict=True)]
    return dict(zip(_OURS, [router, *(each.flatten(0, 1) for each in stacks)], strict=True))
