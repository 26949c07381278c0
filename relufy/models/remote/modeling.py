"""The part of modeling_relufy.py that relufy itself has no need of. It must work in transformers 4.57 too."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from threading import get_ident
from typing import Any

import torch
import transformers
from torch import nn

from relufy.models.block import Block
from relufy.models.families.family import NEEDS_RELUFY, Family
from relufy.models.plan import Plan, Rule, has_relu
from relufy.models.surgery import Thresholds, hook_sites, input_positions, positions_from_mask


class WithRules:
    """A mixin for a transformers model, which applies the plan in its config.

    `from_pretrained` assigns tensors by their stored names, so the blocks keep that layout until it has finished.
    """

    relufy_family: Family
    relufy_steps: tuple[Callable[[Block], None], ...]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # transformers 5 renames some stored tensors, and does so for custom code only on request.
        if (stock := cls.__bases__[-1]) is not WithRules and not transformers.__version__.startswith("4."):
            conversions = import_module("transformers.conversion_mapping")
            mapping = conversions.get_checkpoint_conversion_mapping(stock.__name__)
            conversions.register_checkpoint_conversion_mapping(cls.__name__, mapping, overwrite=True)

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        family = self.relufy_family
        if family.config.score_cap and config._attn_implementation is None:
            config._attn_implementation = "eager"  # torch's fused attention has no soft-capping.
        family.set_activation(config, config.relufy["activation"])
        try:
            super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        finally:
            family.set_activation(config, NEEDS_RELUFY)  # A saved copy must not load without this file either.
        plan = Plan.from_json(config.relufy["plan"], family.config.layers)
        base = self.model if hasattr(self, "model") else self.base_model  # In 4.57, Gemma 3's `base_model` is itself.
        blocks = base.get_submodule(family.blocks)
        self._relufy_layers = [
            _Layer(Block(module, family, layer), rules, self.relufy_steps)
            for layer, (module, rules) in enumerate(zip(blocks, plan.layers, strict=True))
        ]
        if plan.dense_sink:
            base.register_forward_pre_hook(positions_from_mask, with_kwargs=True)
            base.register_forward_pre_hook(partial(_share_positions, self._relufy_layers), with_kwargs=True)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)  # type: ignore[misc]
        if info["missing_keys"]:
            raise RuntimeError(f"transformers found no stored tensor for {min(info['missing_keys'])}.")
        for layer in model._relufy_layers:
            layer.restructure()
        return (model, info) if output_loading_info else model


class _Layer:
    """PEFT and inference engines replace modules after loading, so each pass checks where the rules are attached.

    The block's own hooks do that, since an engine may call the model's `forward` without running the model's hooks.
    """

    def __init__(self, block: Block, rules: dict[str, Rule], steps: tuple[Callable[[Block], None], ...]) -> None:
        self.block, self.rules, self.steps = block, rules, steps
        self.thresholds = Thresholds({})
        self.hooked = list[nn.Module]()
        self.uncalled = dict[nn.Module, Any]()
        self.handles = list[Any]()
        self.original_types = {name: type(each) for name, each in block.module.named_modules()}
        self.placeholders = list(self._add_placeholders()) if steps else []
        self.dense_sink = any(rule.dense_sink for rule in rules.values())
        self.positions = dict[int | None, torch.Tensor]()  # By thread, and the latest. Not all blocks are given them.
        block.module.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        block.module.register_forward_hook(self._after_forward)

    def restructure(self) -> None:
        module = self.block.module
        if not self.steps:
            return
        state, modules = module.state_dict(), dict(module.named_modules())
        replaced = any(type(modules.get(name)) is not kind for name, kind in self.original_types.items())
        if replaced or any(each.is_meta for each in state.values()):
            raise RuntimeError(
                "This checkpoint's layers are restructured after loading, so they must be transformers' own and in "
                "memory. Load it with from_pretrained, and without quantization or offloading."
            )
        for owner, name in reversed(self.placeholders):
            delattr(owner, name)
        for step in self.steps:
            step(self.block)
        module.load_state_dict(state, assign=True)
        module.to(next(iter(state.values())).device).train(module.training)
        self.steps, self.placeholders = (), []

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.restructure()
        if self.hooked != list(module.modules()):
            self._attach_rules()
        if self.dense_sink:
            if (positions := kwargs.get("position_ids")) is None:
                positions = self.positions.get(get_ident()) if get_ident() in self.positions else self.positions[None]
            self.thresholds.record_positions(module, args, {"position_ids": positions})

    def _after_forward(self, *_: Any) -> None:
        if self.uncalled:
            raise RuntimeError(
                "A fused kernel has bypassed the modules that apply this checkpoint's sparsity rules, so the output "
                "would be another model's. Turn off kernel fusion."
            )

    def _attach_rules(self) -> None:
        for handle in (*self.handles, *self.uncalled.values()):
            handle.remove()
        block, self.handles = self._with_merged_projections(), []
        self.thresholds = hook_sites(block, self.rules, self.handles)
        self.hooked = list(block.module.modules())
        needed = {each for site in self.rules.keys() & block.sites for each in block.readers(site)}
        if has_relu(self.rules) and "down" in block.sites:
            needed.add(block.get("activation"))
        self.uncalled = {each: each.register_forward_hook(self._called) for each in needed}

    def _with_merged_projections(self) -> Block:
        """vLLM merges the projections that read one site. A threshold applies to the merged one just the same."""
        family, modules = self.block.family, dict(self.block.module.named_modules())
        if (merged := f"{family.o.rpartition('.')[0]}.qkv_proj") in modules:
            family = replace(family, qkv=(merged,))
        if (
            family.gate not in modules
            and (merged := f"{family.mlp}.gate_up_proj") in modules
            and not has_relu(self.rules)
        ):
            family = replace(family, gate=merged, up=merged)
        return replace(self.block, family=family)

    def _called(self, module: nn.Module, *_: Any) -> None:
        if handle := self.uncalled.pop(module, None):
            handle.remove()

    def _add_placeholders(self) -> Iterator[tuple[nn.Module, str]]:
        """Add the stored parameters that transformers' block lacks. Yield the owner and the name of all that is new."""
        module, changed = self.block.module, deepcopy(self.block)
        own = module.state_dict()
        for step in self.steps:
            step(changed)
        for key, tensor in changed.module.state_dict().items():
            if key not in own:
                owner, (*path, name) = module, key.split(".")
                for part in path:
                    if not hasattr(owner, part):
                        owner.add_module(part, nn.Module())
                        yield owner, part
                    owner = owner.get_submodule(part)
                setattr(owner, name, nn.Parameter(torch.zeros_like(tensor)))
                if not isinstance(owner, nn.Linear | nn.LayerNorm):
                    yield owner, name


def _share_positions(layers: list[_Layer], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    positions = input_positions(model, args, kwargs)
    for layer in layers:
        layer.positions[get_ident()] = layer.positions[None] = positions
