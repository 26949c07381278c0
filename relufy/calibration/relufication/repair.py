"""Repair: swap a block's activations, fit it to do what it did before, and move to the next.

The swapped model (the student) is fed its own hidden states, so each block also mends the errors of those before it.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.ridge import Ridge
from relufy.calibration.pipeline.sweeps import (
    BATCH_TOKENS,
    Batch,
    enter,
    first_tokens,
    multiplying_in,
    spread,
    visiting,
)
from relufy.calibration.relufication.clipping import SINK_WEIGHT, Clip, choose_clips, clip_norm
from relufy.calibration.relufication.descent import (
    STEP_TOKENS,
    Examples,
    mixed_batches,
    mlp_hidden,
    mlp_output,
    train_mlp,
)
from relufy.calibration.relufication.fisher import weigh_channels
from relufy.hardware import Compute
from relufy.models.biases import add_biases
from relufy.models.experts import Routing, mixture_of, routed
from relufy.models.families.family import Family
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import BIASED_RELU, FAT, WITH_THRESHOLD, Plan, Rule
from relufy.models.surgery import apply_rules
from relufy.progress import Progress

# Where descent follows, least squares only has to give it a start.
START_TOKENS_PER_NEURON = 8
READER_TOKENS_PER_INPUT = 32  # With more, the fit of a norm's readers or of `o` hardly changes.
THRESHOLD_TOKENS = 4096


@dataclass(frozen=True)
class Effort:
    sparsity: float | None  # at `down`: sets a rule's threshold, and is the floor for descent
    norm_sparsity: float | None  # at `qkv` and at `up`
    refit: bool
    passes: int
    seed: int


@torch.no_grad()
def repair(
    model: Any,
    rules: dict[str, Rule],
    windows: Sequence[torch.Tensor],
    effort: Effort,
    compute: Compute,
    progress: Progress,
) -> tuple[Plan, float | None]:
    """Add `rules` to every block, and refit its weights in place. Return the plan, and any `norm_sparsity`."""
    family, task = family_of(model.config), "Repairing" if effort.refit else "Finding thresholds"
    blocks, layers = family.blocks_of(model), list[dict[str, Rule]]()
    clips, norm_sparsity = list[dict[str, Clip]](), None
    if BIASED_RELU in rules.values():
        clips, norm_sparsity = choose_clips(weigh_channels(model, windows, compute, progress), effort.norm_sparsity)
    hidden, by_layer = enter(model, windows, compute.device)
    emphasis = torch.where(first_tokens(by_layer[0]), SINK_WEIGHT**0.5 if clips else 1.0, 1.0)[:, None]
    repairing = _Repair(family, hidden, emphasis, effort, model.dtype)
    for block, old, batches in zip(blocks, history_of(model.config).plan.layers, by_layer, strict=True):
        progress(task, len(layers), len(blocks))
        with visiting(block, compute.device), multiplying_in(compute):
            layers.append(old | repairing.repair(block, rules, clips.pop(0) if clips else {}, batches))
    progress(task, len(blocks), len(blocks))
    return Plan(tuple(layers)), norm_sparsity


class _Repair:
    """Holds both models' hidden states between two blocks."""

    def __init__(
        self, family: Family, hidden: torch.Tensor, emphasis: torch.Tensor, effort: Effort, stored: torch.dtype
    ) -> None:
        self.family, self.effort, self.stored = family, effort, stored
        self.student, self.teacher, self.mlp_inputs = hidden, hidden.clone(), torch.empty_like(hidden)
        self.emphasis = emphasis  # It multiplies each token's error.
        self.generator = torch.Generator().manual_seed(effort.seed)

    def repair(
        self, block: nn.Module, rules: dict[str, Rule], clips: dict[str, Clip], batches: list[Batch]
    ) -> dict[str, Rule]:
        family, effort, original, self.batches = self.family, self.effort, copy.deepcopy(block), batches
        if clips:
            self.clip_norms(block, clips, original)
            unswapped = copy.deepcopy(block)
        else:
            apply_rules(family, block, {site: rule for site, rule in rules.items() if site != "down"})
            unswapped = original

        examples = self.advance_to_mlp(block, original)
        if rule := rules.get("down"):
            rules = rules | {"down": self.swap_activation(block, rule)}
        if effort.refit and family.mixture:
            self.refit_experts(block, unswapped, examples)
        elif effort.refit:
            start = spread(batches, START_TOKENS_PER_NEURON * family.config.intermediate_size)
            self.refit_down(block, examples, start if effort.passes else batches)
        if effort.refit and effort.passes:
            self.descend(block, unswapped, examples)
            block.to(self.stored).float()  # so that the next block makes up for the rounding too
            if rule and rule.kind in WITH_THRESHOLD:  # descent has moved the gates
                rules = rules | {"down": self.swap_activation(block, rule)}
                if not family.mixture:  # A refit of its experts would undo the descent.
                    self.refit_down(block, examples, batches)
        norm = block.get_submodule(family.after_mlp_norm) if family.after_mlp_norm else nn.Identity()
        for batch in self.batches:
            added = norm(mlp_output(family, block, self.mlp_inputs[batch.rows].to(batch.device)))
            self.student[batch.rows] += family.residual_scale * added.cpu()
        return rules

    def clip_norms(self, block: nn.Module, clips: dict[str, Clip], original: nn.Module) -> None:
        """Put a ReLU after the norms, and refit the sites in turn."""
        add_biases(family := self.family, block)
        for site in ("qkv", "o", "up"):
            if site in clips:
                reader, sample = family.readers(block, site)[0], spread(self.batches, THRESHOLD_TOKENS)
                values = torch.cat([batch.input_of(reader, block, self.student[batch.rows]) for batch in sample])
                slopes = clip_norm(family, block, site, clips[site], values)
                apply_rules(family, block, {site: BIASED_RELU})
            if site == "up" and family.mixture:
                self.refit_experts_inputs(block, original, slopes)
            else:
                self.refit_readers(block, original, site)

    def refit_readers(self, block: nn.Module, original: nn.Module, site: str) -> None:
        """Make the site's projections give the teacher's outputs from the student's inputs."""
        readers, originals = self.family.readers(block, site), self.family.readers(original, site)
        with self.refitting(readers) as add:
            for batch in spread(self.batches, READER_TOKENS_PER_INPUT * self.family.config.hidden_size):
                clean = batch.input_of(originals[0], original, self.teacher[batch.rows])
                targets = torch.cat([projection(clean) for projection in originals], dim=-1)
                weights = _relative_to(targets) * self.emphasis[batch.rows].to(batch.device)
                add(batch.input_of(readers[0], block, self.student[batch.rows]), targets, weights)

    def refit_experts_inputs(self, block: nn.Module, original: nn.Module, slopes: torch.Tensor) -> None:
        """Fit one map from the student's inputs to the teacher's, and multiply it into every expert's gate and `up`.

        So an expert that the text seldom reaches is fitted on all of it, like the others.
        """
        readers, originals = self.family.readers(block, "up"), self.family.readers(original, "up")
        ridge = Ridge(len(slopes), len(slopes), slopes.device, biased=True)
        for batch in spread(self.batches, READER_TOKENS_PER_INPUT * len(slopes)):
            clean = batch.input_of(originals[0], original, self.teacher[batch.rows])
            weights = _relative_to(clean) * self.emphasis[batch.rows].to(batch.device)
            ridge.add(batch.input_of(readers[0], block, self.student[batch.rows]), clean, weights)
        fit = ridge.solve(slopes.diag())
        for reader, old in zip(readers, map(self.family.matrix, originals), strict=True):
            new = self.family.matrix(reader).addmm_(old, fit, beta=0)  # In place, autocast leaves it in fp32.
            new.copy_(new.to(self.stored))
            reader.get_parameter("bias").copy_((old * ridge.target_mean - new * ridge.input_mean).sum(1))

    def advance_to_mlp(self, block: nn.Module, original: nn.Module) -> Examples:
        """Take the teacher through the block, and the student through all but its MLP, which should supply the rest.

        An MLP whose output is normed cannot set its size, so it is asked for what the teacher's gave before that norm.
        """
        unnormed: list[torch.Tensor] = []
        with _without_mlp(self.family, block) as call, ExitStack() as hooks:
            if self.family.config.output_norms:
                (down,) = self.family.readers(original, "down")
                hook = down.register_forward_hook(lambda _, __, out: unnormed.append(out.flatten(0, -2).float().cpu()))
                hooks.enter_context(hook)
            for batch in self.batches:
                self.teacher[batch.rows] = batch.through(original, self.teacher[batch.rows])
                self.student[batch.rows] = batch.through(block, self.student[batch.rows])
                self.mlp_inputs[batch.rows] = call["input"]
        if unnormed:
            return Examples(self.mlp_inputs, targets := torch.cat(unnormed), _relative_to(targets) * self.emphasis)
        targets = (self.teacher - self.student).div_(self.family.residual_scale)
        return Examples(self.mlp_inputs, targets, _relative_to(self.teacher) * self.emphasis)

    def swap_activation(self, block: nn.Module, rule: Rule) -> Rule:
        """A rule with a threshold gets the one under which the wanted share of the pre-activations lie."""
        if rule.kind in WITH_THRESHOLD and self.effort.sparsity:
            inputs = self.mlp_inputs[torch.randperm(len(self.mlp_inputs), generator=self.generator)[:THRESHOLD_TOKENS]]
            inputs, options = routed(self.family, block, inputs.to(self.batches[0].device))
            values = block.get_submodule(self.family.gate)(inputs, **options).flatten()
            threshold = values.kthvalue(max(1, round(self.effort.sparsity * len(values)))).values.item()
            rule = replace(rule, threshold=max(threshold, 0.0) if rule.kind == FAT else threshold)
        apply_rules(self.family, block, {"down": rule})
        return rule

    def descend(self, block: nn.Module, unswapped: nn.Module, examples: Examples) -> None:
        passes, guide = self.effort.passes, partial(mlp_output, self.family, unswapped)
        batches = mixed_batches(examples, guide, passes, self.batches[0].device, self.generator)
        steps = passes * math.ceil(len(examples.inputs) / STEP_TOKENS)
        train_mlp(self.family, block, batches, steps, self.effort.sparsity)

    def refit_down(self, block: nn.Module, examples: Examples, batches: list[Batch]) -> None:
        with self.refitting(self.family.readers(block, "down")) as add:
            for batch in batches:
                inputs, targets, weights = (each[batch.rows].to(batch.device) for each in vars(examples).values())
                add(mlp_hidden(self.family, block, inputs)[1], targets, weights)

    def refit_experts(self, block: nn.Module, unswapped: nn.Module, examples: Examples) -> None:
        """Make each expert's `down` give what it gave before the swap. One with few tokens keeps near its weights.

        The experts share each token's target, but a fit of all at once would be too large.
        """
        family, device, experts = self.family, self.batches[0].device, self.family.config.all_experts
        routings = map(mixture_of(family, block).routing, (x.to(device) for x in examples.inputs.split(BATCH_TOKENS)))
        chosen = torch.cat([routing.chosen.cpu() for routing in routings])
        for expert, weight in enumerate(family.matrix(block.get_submodule(family.down)).chunk(experts)):
            ridge, tokens = Ridge(weight.shape[1], len(weight), device), (chosen == expert).any(1).nonzero()[:, 0]
            for rows in tokens.split(BATCH_TOKENS) if len(tokens) else ():
                x, ones = examples.inputs[rows].to(device), torch.ones(len(rows), 1, device=device)
                alone = Routing(expert * ones.long(), ones, experts)
                hidden = mlp_hidden(family, block, family.norm(block, "up")(x), routing=alone)[1]
                ridge.add(hidden, mlp_output(family, unswapped, x, routing=alone), examples.weights[rows].to(device))
            weight.copy_(ridge.solve(weight).to(self.stored))

    @contextmanager
    def refitting(self, projections: list[Any]) -> Iterator[Any]:
        """Yield `add(inputs, targets, weights)`, then set the projections, which share an input, to the best fit."""
        weight, bias = self.family.stacked(projections)
        ridge = Ridge(weight.shape[1], len(weight), weight.device, biased=bias is not None)
        yield ridge.add
        fit = ridge.solve(weight).to(self.stored).float()
        sizes = [len(self.family.matrix(projection)) for projection in projections]
        for projection, part in zip(projections, fit.split(sizes), strict=True):
            self.family.matrix(projection).copy_(part)
        for projection, part in zip(projections, ridge.bias(fit).split(sizes), strict=True) if ridge.biased else ():
            projection.bias.copy_(part)


def _relative_to(wanted: torch.Tensor) -> torch.Tensor:
    """Each token's weight. Errors count relative to what is wanted, or the huge values of first tokens would rule."""
    return wanted.shape[-1] ** 0.5 / wanted.float().norm(dim=-1, keepdim=True).clamp(min=1e-6)


@contextmanager
def _without_mlp(family: Family, block: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Inside, the MLP's projections give zeros at no cost, and its latest input is kept."""
    call: dict[str, torch.Tensor] = {}
    gate, other = nn.Identity(), nn.Identity()
    gate.register_forward_pre_hook(lambda _, inputs: call.update(input=inputs[0].flatten(0, -2)))
    other.register_forward_hook(lambda _, inputs, output: torch.zeros_like(output))
    stand_ins: dict[Any, nn.Module] = {family.gate: gate} | dict.fromkeys(
        (family.activation, family.up, family.down), other
    )
    if family.mixture:
        stand_ins = {family.mixture.module: nn.Sequential(gate, other)}
    with ExitStack() as undo:
        for path, stand_in in stand_ins.items():
            if path:
                undo.callback(block.set_submodule, path, block.get_submodule(path))
                block.set_submodule(path, stand_in)
        yield call
