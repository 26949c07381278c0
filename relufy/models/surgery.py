"""Applying a plan to transformers' own modules, without renaming a weight."""

import inspect
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn

from relufy.models.block import Block, blocks_of
from relufy.models.families.table import family_of
from relufy.models.plan import (
    BIASED_RELU,
    DRELU,
    FAT,
    RELU,
    SHIFTED,
    SQUARED,
    Plan,
    Rule,
    has_relu,
    input_site,
    thresholds_of,
)
from relufy.models.spec import NORMED_SITES

_POSITIONS = "relufy_positions"


class ThresholdedRelu(nn.Module):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        threshold = self.rule.threshold
        return (x - threshold).relu() if self.rule.kind == SHIFTED else x.masked_fill(x < threshold, 0)


class SquaredRelu(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.relu().square()


class Thresholds:
    """Pre-hooks that apply one block's thresholds. Projections get no positions, so the block's hook records them."""

    def __init__(self, values: dict[str, float]) -> None:
        self.values = values  # by site
        self.straight_through = False  # Whether zeroed inputs still get their gradient, as in Q-Sparse.
        # By thread, since several may share a model. A backward pass on a GPU has its own, and takes the latest.
        self._later: dict[int | None, torch.Tensor] = {}

    def record_positions(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        positions = kwargs.get("position_ids", kwargs.get(_POSITIONS))
        if positions is None:  # Calibration calls a block directly, on whole windows.
            positions = torch.arange(args[0].shape[1], device=args[0].device)
        # In `generate`, Gemma 4's layers that share a KV cache get only the last tokens, but all positions.
        later = positions[..., -args[0].shape[1] :] > 0
        self._later[get_ident()] = self._later[None] = later.expand(args[0].shape[:2])

    def zero(self, site: str, reader: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        (x,) = inputs
        small = x.abs() < self.values[site]
        if (later := self._later.get(get_ident(), self._later.get(None))) is not None:
            small &= later.reshape(*x.shape[:-1], 1)
        return x - x.detach() * small if self.straight_through else x.masked_fill(small, 0)


def apply_plan(model: Any, plan: Plan) -> list[Thresholds]:
    """Return each block's hooks, whose thresholds may be changed."""
    hooks = [apply_rules(block, rules) for block, rules in zip(blocks_of(model), plan.layers, strict=True)]
    if plan.dense_sink:
        model.base_model.register_forward_pre_hook(positions_from_mask, with_kwargs=True)
        if not family_of(model.config).blocks_take_positions:
            model.base_model.register_forward_pre_hook(_pass_positions, with_kwargs=True)
    return hooks


def apply_rules(block: Block, rules: dict[str, Rule]) -> Thresholds:
    thresholds = hook_sites(block, rules, [])
    if any(rule.dense_sink for site, rule in rules.items() if site in block.sites):
        block.module.register_forward_pre_hook(thresholds.record_positions, with_kwargs=True)
    return thresholds


def hook_sites(block: Block, rules: dict[str, Rule], handles: list[Any]) -> Thresholds:
    """`handles` collects those of the hooks, for a caller that removes them later."""
    rules = {site: rule for site, rule in rules.items() if site in block.sites}
    thresholds, keep = Thresholds(thresholds_of(rules)), handles.append
    for site in thresholds.values:
        for reader in thresholded_readers(block, site, rules):
            keep(reader.register_forward_pre_hook(partial(thresholds.zero, site)))
    if has_relu(rules):
        rule = rules["down"]
        plain = SquaredRelu() if rule.kind == SQUARED else nn.ReLU()
        activation = ThresholdedRelu(rule) if rule.kind in (SHIFTED, FAT) else plain
        block.module.set_submodule(str(block.path("activation")), activation)
        if rule.kind == DRELU:
            keep(block.get("up").register_forward_hook(_relu_after))
    sites = [site for site in NORMED_SITES if rules.get(site) in (RELU, BIASED_RELU)]
    if "up" in sites and block.path("bypass"):
        sites.remove("up")
        for reader in block.clipped_readers("up"):
            keep(reader.register_forward_pre_hook(_relu_before))
    for norm in set(map(block.norm, sites)):  # A set, since Falcon-7B feeds both sites from one norm.
        keep(norm.register_forward_hook(_relu_after))
    return thresholds


def thresholded_readers(block: Block, site: str, rules: dict[str, Rule]) -> list[Any]:
    """Return the projections to which a threshold at `site` applies, in a layer with those rules."""
    if site == "up" and has_relu(rules):
        return block.projections("gate") + (block.projections("bypass") if input_site("bypass", rules) else [])
    return block.readers(site)


def _relu_before(module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0].relu()


def _relu_after(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output.relu()


def _named_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs


def _pass_positions(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Add the positions under a name that the model does not know, and so passes on to its blocks."""
    return (), _named_arguments(model, args, kwargs) | {_POSITIONS: input_positions(model, args, kwargs)}


def input_positions(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Return the positions of the tokens in a call of the base model."""
    given = _named_arguments(model, args, kwargs)
    if (positions := given.get("position_ids")) is None:
        inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        past = next((each.get_seq_length() for each in given.values() if hasattr(each, "get_seq_length")), 0)
        positions = torch.arange(inputs.shape[1], device=inputs.device) + past
    return positions


def positions_from_mask(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Number a padded text from its own first token, as `generate` does. A plain call would count the padding."""
    given = _named_arguments(model, args, kwargs)
    mask, ids = given.get("attention_mask"), given.get("input_ids")
    if given.get("position_ids") is None and isinstance(mask, torch.Tensor) and mask.ndim == 2:
        length = (given["inputs_embeds"] if ids is None else ids).shape[1]
        return (), given | {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)[:, -length:]}
    return None
