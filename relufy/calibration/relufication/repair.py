"""Repair: replace a block's activation function, then fit the block to the original's outputs.

The converted model (the student) is fed its own hidden states, so each block also corrects the errors of earlier ones.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.batches import BATCH_TOKENS, Batch, autocast, first_tokens, sample_batches
from relufy.calibration.pipeline.method import Options
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline, Visit
from relufy.calibration.relufication.clipping import SINK_WEIGHT, Clip, Clipped, clip_norm
from relufy.calibration.relufication.descent import (
    LEARNING_RATE,
    STEP_TOKENS,
    Examples,
    mixed_batches,
    mlp_hidden,
    mlp_output,
    rate_after_shifts,
    shuffled_batches,
    train_mlp,
)
from relufy.calibration.relufication.rotations import rotated_layers
from relufy.calibration.relufication.shifts import NeuronFit, add_constants, apply_shifts
from relufy.calibration.ridge import Ridge
from relufy.models.biases import add_biases
from relufy.models.block import Block
from relufy.models.bypass import bypass_scale
from relufy.models.checkpoint.writer import block_file_tensors
from relufy.models.experts import Routing
from relufy.models.mixture import as_mixture
from relufy.models.plan import BIASED_RELU, DRELU, FAT, WITH_THRESHOLD, Rule
from relufy.models.rotation import add_rotation, change_basis, fold_norms
from relufy.models.surgery import apply_rules

START_TOKENS_PER_NEURON = 8  # When gradient descent follows, least squares only has to initialize it.
READER_TOKENS_PER_INPUT = 32  # With more, the fit of a norm's readers or of `o` hardly changes.
THRESHOLD_TOKENS = 4096
DEFAULT_PASSES, DEFAULT_BYPASS_PASSES = 4, 1


def starts_close(options: Options) -> bool:
    """Return whether shifts and a bypass would leave so little error that descent needs only one gentle pass.

    Least squares before it would then gain nothing, and overfit.
    """
    return options.stage == 1 and options.activation != DRELU


class Repair:
    """The observer. Its result is the block's tensors, and under "rules" those that the block has gained."""

    def __init__(
        self,
        pipeline: Pipeline,
        rules: dict[str, Rule],
        clips: list[dict[str, Clip]],
        fits: list[NeuronFit],
        bases: list[torch.Tensor],
        options: Options,
        tokens: int,
    ) -> None:
        self.fits, self.starts_close = fits, bool(fits) and starts_close(options)
        self.bases = bases
        default_passes = DEFAULT_BYPASS_PASSES if self.starts_close else DEFAULT_PASSES
        self.passes = default_passes if options.passes is None else options.passes
        self.source, self.rules, self.clips, self.options = pipeline.source, rules, clips, options
        self.device, self.generator = pipeline.compute.device, torch.Generator().manual_seed(options.seed)
        self.new_buffer = partial(pipeline.cache.scratch, tokens)
        self.mlp_inputs, self.targets, self.residuals = map(self.new_buffer, 3 * [self.source.config.hidden_size])

    def __call__(self, visit: Visit) -> Result:
        states = visit.states
        if not visit.block.layer:
            states |= {
                "teacher": self.new_buffer(visit.hidden.shape[1]).copy_(visit.hidden),
                "random": self.generator.get_state(),
            }
        self.student, self.teacher, self.batches = visit.hidden, states["teacher"], visit.batches
        self.generator.set_state(states["random"].clone())
        block = visit.block
        if self.clips:
            add_biases(block)
        if self.bases:
            fold_norms(block)
            change_basis(block, self.bases[block.layer].to(self.device))
        with autocast(visit.compute):
            rules = self.repair(block)
        if self.bases and block.layer in rotated_layers(block.config.layers):
            self.rotate_outputs(block)
        states["random"] = self.generator.get_state()
        return block_file_tensors(self.source, block) | {"rules": {s: r.to_json() for s, r in rules.items()}}

    def rotate_outputs(self, block: Block) -> None:
        """Give the block the matrix from its basis to the next, and apply that to both models' hidden states."""
        old, new = (basis.to(self.device) for basis in self.bases[block.layer : block.layer + 2])
        exact = old.T @ new
        add_rotation(block, (rounded := exact.to(self.source.dtype).float()).T.contiguous())
        for hidden, matrix in (self.student, rounded), (self.teacher, exact):
            for batch in self.batches:
                hidden[batch.rows] = hidden[batch.rows].to(self.device) @ matrix

    def repair(self, block: Block) -> dict[str, Rule]:
        options, rules, original = self.options, dict(self.rules), block.copy()
        if self.fits:
            add_constants(block, self.fits[block.layer])
        if self.clips:
            clipped = self.clip_norms(block, original)
        else:
            apply_rules(block, {site: rule for site, rule in rules.items() if site != "down"})
        examples = self.advance_to_mlp(block, original)
        if self.clips and block.path("bypass"):
            guide = partial(_on_old_inputs, original, clipped)
        else:  # The reference is the block with its new inputs and its old activation function.
            original = block.copy() if self.clips else original
            guide = partial(mlp_output, original)
        if block.carrier is not None and options.repair and (self.fits or self.clips):
            self.fit_carrier(block)
        if self.fits:
            apply_shifts(block, self.fits[block.layer])
        if rule := rules.get("down"):
            rules["down"] = self.replace_activation(block, rule)
        if options.repair and block.mixture:
            self.refit_experts(block, original, examples)
        elif options.repair and not (self.starts_close and self.passes):
            start = sample_batches(self.batches, START_TOKENS_PER_NEURON * block.mlp.intermediate_size)
            self.refit_down(block, examples, start if self.passes else self.batches)
        if options.repair and self.passes:
            self.descend(block, guide, examples)
            for parameter in block.module.parameters():  # The next block then corrects the rounding too.
                parameter.copy_(parameter.to(self.source.dtype))
            if rule and rule.kind in WITH_THRESHOLD:  # Descent has moved the gates.
                rules["down"] = self.replace_activation(block, rule)
                if not block.mixture:  # Refitting the experts would undo the descent.
                    self.refit_down(block, examples, self.batches)
        for batch in self.batches:
            if block.config.output_norms:
                self.student[batch.rows] = batch.forward(block, self.student[batch.rows])
            else:
                added = mlp_output(block, self.mlp_inputs[batch.rows].to(self.device))
                self.student[batch.rows] += block.family.residual_scale * added.cpu()
        return rules

    def token_weights(self, wanted: torch.Tensor, batches: list[Batch]) -> torch.Tensor:
        """Weight each token's error relative to its target, or first tokens' massive activations would dominate."""
        weights = wanted.shape[-1] ** 0.5 / wanted.float().norm(dim=-1, keepdim=True).clamp(min=1e-6)
        if self.clips:
            weights[first_tokens(batches)] *= SINK_WEIGHT**0.5
        return weights

    def clip_norms(self, block: Block, original: Block) -> Clipped:
        """Put a ReLU after the norms, refit the sites in order, and return what was done to the MLP's norm."""
        for site in ("qkv", "o", "up"):
            if clip := self.clips[block.layer].get(site):
                sample = sample_batches(self.batches, THRESHOLD_TOKENS)
                values = torch.cat([batch.site_input(block, site, self.student) for batch in sample])
                clipped = clip_norm(block, site, clip, values)
                apply_rules(block, {site: BIASED_RELU})
            if site == "up" and block.mixture:
                self.refit_expert_inputs(block, original, clipped.slopes)
            else:
                self.refit_readers(block, original, site)
        return clipped

    def paired_inputs(self, block: Block, original: Block, site: str) -> Iterator[tuple[Batch, Any, Any]]:
        """Yield batches with the student's and the teacher's activations at `site`."""
        for batch in sample_batches(self.batches, READER_TOKENS_PER_INPUT * block.config.hidden_size):
            yield batch, batch.site_input(block, site, self.student), batch.site_input(original, site, self.teacher)

    def refit_readers(self, block: Block, original: Block, site: str) -> None:
        """Fit the site's projections to give the teacher's outputs from the student's inputs."""
        with self.refitting(block, site) as add:
            for batch, inputs, clean in self.paired_inputs(block, original, site):
                targets = torch.cat([projection(clean) for projection in original.clipped_readers(site)], dim=-1)
                add(inputs, targets, self.token_weights(targets, [batch]))

    def refit_expert_inputs(self, block: Block, original: Block, slopes: torch.Tensor) -> None:
        """Fit one linear map from the student's inputs to the teacher's, and fold it into every expert's gate and `up`.

        An expert that few tokens are routed to is then fitted on the whole text, like the others.
        """
        ridge = Ridge(len(slopes), len(slopes), self.device, biased=True)
        for batch, inputs, clean in self.paired_inputs(block, original, "up"):
            ridge.add(inputs, clean, self.token_weights(clean, [batch]))
        fit = ridge.solve(slopes.diag())
        for reader, old in zip(block.readers("up"), map(block.weight, original.readers("up")), strict=True):
            new = block.weight(reader).addmm_(old, fit, beta=0)  # Autocast leaves in-place matmuls in fp32.
            new.copy_(new.to(self.source.dtype))
            reader.bias.copy_((old * ridge.target_mean - new * ridge.input_mean).sum(1))

    def advance_to_mlp(self, block: Block, original: Block) -> Examples:
        """Run the teacher through the block, and the student through all but its MLP, whose target is the difference.

        An MLP whose output is normalized cannot set its scale, so its target is the teacher's output before that norm.
        The student then stays at the block's input, since more than an addition may follow the MLP.
        """
        normalized, seen = block.config.output_norms, dict[str, torch.Tensor]()
        watching = original.output_norm("down").register_forward_pre_hook(lambda _, x: seen.update(output=x[0]))
        with watching, _without_mlp(block, lambda x: seen.update(input=x)):
            for batch in self.batches:
                rows = batch.rows
                self.teacher[rows] = batch.forward(original, self.teacher[rows])
                without_mlp = batch.forward(block, self.student[rows])
                self.mlp_inputs[rows] = seen["input"].flatten(0, -2)
                if normalized:
                    self.targets[rows] = seen["output"].flatten(0, -2)
                else:
                    self.student[rows] = without_mlp
                    self.targets[rows] = (self.teacher[rows] - self.student[rows]) / block.family.residual_scale
        weights = self.token_weights(self.targets if normalized else self.teacher, self.batches)
        return Examples(self.mlp_inputs, self.targets, weights)

    def fit_carrier(self, block: Block) -> None:
        """Find the direction in which the MLP's input is nearest to 1. See bypass.py."""
        ridge = Ridge(len(block.carrier), 1, self.device)
        for batch in sample_batches(self.batches, READER_TOKENS_PER_INPUT * len(block.carrier)):
            inputs = self.mlp_inputs[batch.rows].to(self.device)
            ridge.add(inputs, ones := inputs.new_ones(len(inputs), 1), ones)
        block.carrier.copy_(ridge.solve(torch.zeros_like(block.carrier)[None])[0].to(self.source.dtype))

    def sparsity(self, block: Block) -> float | None:
        """Return the layer's target at `down`. The shifts have divided the model's among the layers."""
        return self.fits[block.layer].zeros.mean().item() if self.fits else self.options.sparsity

    def replace_activation(self, block: Block, rule: Rule) -> Rule:
        """Apply the rule. If it has a threshold, that is set to the wanted quantile of the pre-activations."""
        if rule.kind in WITH_THRESHOLD and (sparsity := self.sparsity(block)):
            rows = torch.randperm(len(self.mlp_inputs), generator=self.generator)[:THRESHOLD_TOKENS]
            inputs, routing = block.routed(self.mlp_inputs[rows].to(self.device))
            values = block.get("gate")(inputs, **routing).flatten()
            threshold = values.kthvalue(max(1, round(sparsity * len(values)))).values.item()
            rule = replace(rule, threshold=max(threshold, 0.0) if rule.kind == FAT else threshold)
        apply_rules(block, {"down": rule})
        return rule

    def descend(self, block: Block, guide: Callable[[torch.Tensor], torch.Tensor], examples: Examples) -> None:
        passes = self.passes
        if self.starts_close and passes == 1:
            batches = shuffled_batches(examples, self.device, self.generator)
        else:
            batches = mixed_batches(examples, guide, passes, self.device, self.generator, self.residuals)
        steps = passes * math.ceil(len(examples.inputs) / STEP_TOKENS)
        rate = rate_after_shifts(self.options.sparsity) if self.starts_close else LEARNING_RATE
        train_mlp(block, batches, steps, self.sparsity(block), rate)

    def refit_down(self, block: Block, examples: Examples, batches: list[Batch]) -> None:
        """Fit `down`, jointly with any bypass."""
        down, bypass = block.get("down"), block.projections("bypass")
        matrices = [block.weight(each) for each in (down, *bypass)]
        sizes = [matrix.shape[1] for matrix in matrices]
        ridge = Ridge(sum(sizes), block.config.hidden_size, self.device, down.bias is not None)
        for batch in batches:
            inputs, targets, weights = (each[batch.rows].to(self.device) for each in examples)
            features = mlp_hidden(block, inputs)[1]
            if bypass:
                scale = bypass_scale(block.carrier, inputs)
                features = torch.cat([features, scale * inputs], 1)
                targets = targets if bypass[0].bias is None else targets - scale * bypass[0].bias
            ridge.add(features, targets, weights)
        fit = ridge.solve(torch.cat(matrices, 1)).to(self.source.dtype).float()
        for matrix, part in zip(matrices, fit.split(sizes, 1), strict=True):
            matrix.copy_(part)
        if ridge.biased:
            down.bias.copy_(ridge.bias(fit))

    def refit_experts(self, block: Block, original: Block, examples: Examples) -> None:
        """Fit each expert's `down` to its own old outputs. An expert with few tokens stays near its weights.

        The experts share each token's target, but a joint fit would be too large.
        """
        device, experts = self.device, block.mlp.all_experts
        chosen = torch.cat([block.mixture.routing(x.to(device)).chosen for x in examples.inputs.split(BATCH_TOKENS)])
        for expert, weight in enumerate(block.weight(block.get("down")).chunk(experts)):
            ridge, tokens = Ridge(weight.shape[1], len(weight), device), (chosen == expert).any(1).nonzero()[:, 0].cpu()
            for rows in tokens.split(BATCH_TOKENS) if len(tokens) else ():
                x, ones = examples.inputs[rows].to(device), torch.ones(len(rows), 1, device=device)
                alone = Routing(expert * ones.long(), ones, experts)
                hidden = mlp_hidden(block, block.norm("up")(x), routing=alone)[1]
                bias = 0 if (biases := block.get("down").expert_bias) is None else alone.mixed(biases)
                ridge.add(hidden, mlp_output(original, x, routing=alone) - bias, examples.weights[rows].to(device))
            weight.copy_(ridge.solve(weight).to(self.source.dtype))

    @contextmanager
    def refitting(self, block: Block, site: str) -> Iterator[Callable[..., None]]:
        """Yield `add(inputs, targets, weights)`, and then set the site's projections to the ridge solution."""
        projections = block.clipped_readers(site)
        weights, biased = list(map(block.weight, projections)), projections[0].bias is not None
        sizes = list(map(len, weights))
        ridge = Ridge(weights[0].shape[1], sum(sizes), self.device, biased)
        yield ridge.add
        fit = ridge.solve(torch.cat(weights)).to(self.source.dtype).float()
        for weight, part in zip(weights, fit.split(sizes), strict=True):
            weight.copy_(part)
        for projection, part in zip(projections, ridge.bias(fit).split(sizes), strict=True) if biased else ():
            projection.bias.copy_(part)


def _on_old_inputs(original: Block, clipped: Clipped, x: torch.Tensor) -> torch.Tensor:
    """Return the original MLP's output for `x`, which is the output of the new norm before its ReLU."""
    return mlp_output(original, clipped.gains * x + clipped.offsets)


@contextmanager
def _without_mlp(block: Block, on_input: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Temporarily replace the MLP's modules with stubs that output zeros at no cost."""
    gate, other = nn.Identity(), nn.Identity()
    gate.register_forward_pre_hook(lambda _, inputs: on_input(inputs[0]))
    other.register_forward_hook(lambda _, inputs, output: torch.zeros_like(output))
    stubs: dict[Any, nn.Module] = {block.path(role): other for role in ("activation", "up", "down", "bypass")}
    stubs[block.path("gate")] = gate
    if block.mixture and block.family.mixture:
        stubs = {block.family.mixture.module: as_mixture(nn.Sequential(gate, other), block.family.mixture)}
    with ExitStack() as undo:
        for path in filter(None, stubs):
            undo.callback(block.module.set_submodule, path, block.module.get_submodule(path))
            block.module.set_submodule(path, stubs[path])
        yield
