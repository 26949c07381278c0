"""The model under training: which weights are trainable, their precision, and how they are merged for saving."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from relufy.models.block import Block, blocks_of
from relufy.models.experts import ExpertsLinear
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import Plan
from relufy.models.surgery import apply_plan
from relufy.training.settings import Settings
from relufy.training.sharding import whole
from relufy.training.threshold_steering import ThresholdSteering

# Adam moves a weight by about the learning rate whatever its magnitude, and magnitudes differ tenfold between models.
RATE_PER_WEIGHT_SIZE = 1e-3
LORA_RATE = 1e-3
LORA_SCALE = 2


class Student:
    """Takes a model that does not have its plan yet, because the rules must apply outside LoRA's wrappers."""

    def __init__(self, model: Any, settings: Settings, compute_dtype: torch.dtype) -> None:
        self.model, self._stored_dtype, self._family = model, model.dtype, family_of(model.config)
        self.thresholds: ThresholdSteering | None = None
        self.default_rate = self._make_trainable(settings) * settings.lr_scale
        # Only frozen weights may stay in low precision, since bf16 would round the updates away.
        for parameter in model.parameters():
            if parameter.requires_grad or self._stored_dtype != compute_dtype:
                parameter.data = parameter.data.float()
        # Dropout stays off: on a small budget it only adds noise, and without it a run needs no random state.
        model.eval()
        if settings.gradient_checkpointing:
            for block in self._family.block_modules(model):  # transformers' own switch needs training mode.
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def _make_trainable(self, settings: Settings) -> float:
        """Select the trainable weights, and return a suitable learning rate for them."""
        model, blocks = self.model, blocks_of(self.model)
        projections = [each for block in blocks for site in settings.sites for each in block.readers(site)]
        if settings.lora:
            model.requires_grad_(False)
            # peft sees only the blocks. It would refuse a Mamba's `o`, whose adapter recurrent.py keeps in effect.
            _add_lora(
                nn.ModuleDict({"blocks": self._family.block_modules(model)}),
                projections,
                settings.lora_rank,
                self._family.transposed,
            )
        elif settings.train != "all":
            model.requires_grad_(False)
            for module in [block.module for block in blocks] if settings.train == "blocks" else projections:
                module.requires_grad_(True)
        for module in (each for block in blocks for each in always_frozen(block)):
            module.requires_grad_(False)
        hooks = apply_plan(model, plan := history_of(model.config).plan)
        for hook in hooks:
            hook.straight_through = settings.straight_through
        if plan.has_thresholds and settings.move_thresholds:
            self.thresholds = ThresholdSteering(self._family.config, plan, hooks, settings.blocks_skipped)
        return LORA_RATE if settings.lora else RATE_PER_WEIGHT_SIZE * _typical_size(projections)

    def begin_step(self, share_done: float) -> None:
        """A hook for a student that changes during the run."""

    def plan(self) -> Plan:
        plan = history_of(self.model.config).plan
        return self.thresholds.moved(plan) if self.thresholds else plan

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def merged_weights(self, keep: Callable[[torch.Tensor], Any] = lambda weight: weight) -> dict[str, torch.Tensor]:
        """Return the weights in the checkpoint's dtype. LoRA is merged in fp32, so that they are rounded once."""
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        merged, rounded = {}, {}  # `rounded` is keyed by parameter, so that tied weights stay tied.
        for name, weight in weights.items():
            if ".lora_" in name:
                continue
            if weight not in rounded:
                exact = whole(weight).float()
                if name.endswith(".base_layer.weight"):
                    down, up = (whole(weights[name.replace("base_layer", f"lora_{half}.default")]) for half in "AB")
                    exact = exact + LORA_SCALE * (down.T @ up.T if self._family.transposed else up @ down)
                rounded[weight] = keep(exact.to(self._stored_dtype))
            merged[name.replace(".base_layer.", ".")] = rounded[weight]
        stored = "correction_bias", self._family.layer_scale  # The model computes its other buffers from its config.
        buffers = self.model.named_buffers()
        return merged | {name: keep(buffer) for name, buffer in buffers if name.rpartition(".")[2] in stored}


def always_frozen(block: Block) -> list[nn.Module]:
    """A rotation must stay orthogonal, and without a load-balancing loss a router could collapse onto a few experts."""
    return [block.mixture.router] if block.mixture else block.projections("rotation")


def _typical_size(projections: list[Any]) -> float:
    return torch.stack([each.weight.data.float().square().mean().sqrt() for each in projections]).median().item()


def _add_lora(model: Any, projections: list[nn.Module], rank: int, transposed: bool) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    named = {name: module for name, module in model.named_modules() if module in set(projections)}
    # All experts share one adapter's first factor, since peft treats their stacked weights as one matrix.
    stacks = [f"{name}.weight" for name, module in named.items() if isinstance(module, ExpertsLinear)]
    targets = {
        "target_modules": [name for name in named if f"{name}.weight" not in stacks],
        "target_parameters": stacks,
    }
    inject_adapter_in_model(
        LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, fan_in_fan_out=transposed, **targets), model
    )
