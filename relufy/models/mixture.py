"""Replacing transformers' experts with a `Mixture`. State dicts and files keep transformers' names and shapes."""

from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.models.block import Block
from relufy.models.experts import ClampedSwish, Mixture
from relufy.models.families.family import MixturePaths
from relufy.models.spec import MlpSpec

Weights = dict[str, torch.Tensor]
_BIASES = "gate_proj.bias", "up_proj.bias", "down_proj.expert_bias"


class _Absorbed(nn.Module):
    """Replaces a shared MLP or a router that the mixture now computes, since the block still calls it."""

    def __init__(self, result: object) -> None:
        super().__init__()
        self._result = result

    def forward(self, _: torch.Tensor) -> object:
        return self._result


def replace_mixture(block: Block) -> None:
    module, mlp, paths = block.module, block.mlp, block.family.mixture
    if not (paths and mlp.experts):
        return
    tensors = _stacked(mlp, paths, module.state_dict(), "")
    activation = ClampedSwish(mlp.limit) if mlp.limit else module.get_submodule(f"{paths.experts}.act_fn")
    if paths.shared and (holder := paths.shared[0].partition(".")[0]) != paths.module:
        setattr(module, holder, _Absorbed(0.0))
    if paths.separate_router:
        # The gains of the experts' norm are now in `input_gains`, so that the router can read the norm's output too.
        norm = block.get("mlp_norm")
        del norm.weight
        norm.register_buffer("weight", torch.ones(block.config.hidden_size), persistent=False)
        module.set_submodule(paths.separate_router, _Absorbed((None, None, None)))
    module.set_submodule(paths.module, as_mixture(Mixture(mlp, tensors, activation), paths))
    module.register_state_dict_post_hook(partial(on_saving, mlp, paths))
    module.register_load_state_dict_pre_hook(partial(_on_loading_mixture, mlp, paths))


def as_mixture(module: nn.Module, paths: MixturePaths) -> nn.Module:
    """Make a module take and return what the block expects of its mixture."""
    if paths.separate_router:
        module.register_forward_pre_hook(lambda _, inputs: inputs[:1])
    if paths.returns_scores:
        module.register_forward_hook(lambda _, inputs, output: (output, None))
    return module


def on_saving(mlp: MlpSpec, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any) -> None:
    """Give a block's weights transformers' names and shapes."""
    own, experts = f"{prefix}{paths.module}", f"{prefix}{paths.experts}"
    if not all(f"{own}.{name}" in weights for name in _matrices(mlp)):  # LoRA's wrappers have other names.
        return
    router, *stacks = (weights.pop(f"{own}.{name}") for name in _matrices(mlp))
    by_expert = (each.unflatten(0, (mlp.all_experts, -1)) for each in stacks)
    *inward, down = (each.split([mlp.experts, mlp.shared_experts]) for each in by_expert)
    routed, shared = zip(*inward, strict=True)
    if paths.interleaved:
        gate_bias, up_bias, down_bias = (weights.pop(f"{own}.{name}").view(mlp.experts, -1) for name in _BIASES)
        weights[f"{experts}.gate_up_proj"] = torch.stack([each.mT for each in routed], 3).flatten(2)
        weights[f"{experts}.gate_up_proj_bias"] = torch.stack([gate_bias, up_bias], 2).flatten(1)
        weights |= {f"{experts}.down_proj": down[0].mT.contiguous(), f"{experts}.down_proj_bias": down_bias}
    else:
        weights |= {f"{experts}.{_inward(mlp)}": torch.cat(routed, 1), f"{experts}.down_proj": down[0]}
    weights |= {prefix + path: weights.pop(f"{own}.{name}") for name, path in paths.vectors.items()}
    # These are copies, since safetensors refuses tensors that share memory.
    small = {paths.router: router[: mlp.experts].clone()}
    if paths.shared_gate:
        small[paths.shared_gate] = router[mlp.experts :].clone()
    if paths.shared:
        *readers, outward = paths.shared
        parts = torch.cat(shared).flatten(0, 1).chunk(len(readers))
        small |= {path: part.clone() for path, part in zip(readers, parts, strict=True)}
        small[outward] = torch.cat(down[1].unbind(), 1)
    weights |= {f"{prefix}{path}.weight": weight for path, weight in small.items()}


def _matrices(mlp: MlpSpec) -> list[str]:
    return [f"{name}.weight" for name in ("router", "gate_proj", *["up_proj"] * mlp.gated, "down_proj")]


def _inward(mlp: MlpSpec) -> str:
    """Return transformers' name for the experts' matrices that read the MLP's input."""
    return "gate_up_proj" if mlp.gated else "up_proj"


def _on_loading_mixture(
    mlp: MlpSpec, paths: MixturePaths, _: nn.Module, weights: Weights, prefix: str, *__: Any
) -> None:
    if f"{prefix}{paths.experts}.down_proj" in weights:
        for name, tensor in _stacked(mlp, paths, weights, prefix).items():
            weights[f"{prefix}{paths.module}.{name}"] = tensor


def _stacked(mlp: MlpSpec, paths: MixturePaths, weights: Weights, prefix: str) -> Weights:
    """Remove a block's mixture from `weights`, and return the state dict of a `Mixture`. Shared experts come last."""
    size, experts, vectors = mlp.expert_size, f"{prefix}{paths.experts}", Weights()
    router = torch.cat([weights.pop(f"{prefix}{path}.weight") for path in (paths.router, paths.shared_gate) if path])
    gate_up, down = weights.pop(f"{experts}.{_inward(mlp)}"), weights.pop(f"{experts}.down_proj")
    stacks = [*gate_up.chunk(1 + mlp.gated, 1), down]
    if paths.interleaved:
        stacks = [each.mT for each in (*gate_up.unflatten(2, (-1, 2)).unbind(3), down)]
        biases = *weights.pop(f"{experts}.gate_up_proj_bias").view(-1, 2).T, weights.pop(f"{experts}.down_proj_bias")
        vectors = {name: bias.contiguous().flatten() for name, bias in zip(_BIASES, biases, strict=True)}
    vectors |= {name: weights.pop(prefix + path) for name, path in paths.vectors.items()}
    if paths.shared:
        *inward, outward = (weights.pop(f"{prefix}{path}.weight") for path in paths.shared)
        shared = [
            *torch.cat(inward).unflatten(0, (1 + mlp.gated, -1, size)),
            outward.unflatten(1, (-1, size)).transpose(0, 1),
        ]
        stacks = [torch.cat(pair) for pair in zip(stacks, shared, strict=True)]
    matrices = router.to(down.dtype), *(each.flatten(0, 1).contiguous() for each in stacks)
    return dict(zip(_matrices(mlp), matrices, strict=True)) | vectors
