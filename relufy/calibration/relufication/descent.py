"""Training one block's MLP by gradient descent, in isolation, to match its targets."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch

from relufy.calibration.pipeline.batches import BATCH_TOKENS
from relufy.calibration.relufication.penalty import Steering, density
from relufy.errors import JobStopped
from relufy.models.block import Block
from relufy.models.bypass import bypass_scale
from relufy.models.experts import Routing

STEP_TOKENS = 256
# Adam's learning rate is this times a weight's RMS, over the square root of the hidden size. That is 0.022 of a weight
# on SmolLM2-135M, whose layers do best between 0.015 and 0.03. It is so large because gates have to move by a good part
# of their standard deviation.
LEARNING_RATE = 0.53
FULL_RATE_STEPS = 128  # A shorter run has a lower rate.
WARMUP = 0.05
DOWN_RATE = 2  # Multiplies the rate for `down`.
BIAS_RATE = 2  # Multiplies the rate for the readers' biases, which is relative to the RMS of their outputs.
# Data augmentation: the share of a token's inputs that is swapped in from another token at each step. Without it,
# passes after the second mostly memorize the text.
MIXED = 0.1


class Examples(NamedTuple):
    """Each has a row for each token."""

    inputs: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor


def mlp_hidden(block: Block, inputs: torch.Tensor, **options: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the activation function's output and the input of `down`, from what `Block.routed` returns."""
    activated = block.get("activation")(block.get("gate")(inputs, **options))
    hidden = activated * block.get("up")(inputs, **options) if block.mlp.gated else activated
    return activated, options["routing"].weighted(hidden) if options else hidden


def mlp_output(block: Block, x: torch.Tensor, **options: Routing) -> torch.Tensor:
    """A mixture uses its router, unless it is given a `routing`."""
    inputs, routed = block.routed(x)
    options = options or routed
    output = block.get("down")(mlp_hidden(block, inputs, **options)[1], **options)
    return output + bypass_scale(block.carrier, x) * block.get("bypass")(x) if block.path("bypass") else output


def shuffled_batches(examples: Examples, device: torch.device, generator: torch.Generator) -> Iterator[Examples]:
    """Yield one pass over the examples, which cannot memorize them and so needs no augmentation."""
    for rows in torch.randperm(len(examples.inputs), generator=generator).split(STEP_TOKENS):
        yield Examples(*(each[rows].to(device) for each in examples))


@torch.no_grad()
def mixed_batches(
    examples: Examples,
    guide: Callable[[torch.Tensor], torch.Tensor],
    passes: int,
    device: torch.device,
    generator: torch.Generator,
    residuals: torch.Tensor,
) -> Iterator[Examples]:
    """Yield shuffled, augmented batches. A target shifts by as much as the augmentation shifts the output of `guide`.

    `residuals` is a buffer of the targets' shape.
    """
    for start in range(0, len(residuals), BATCH_TOKENS):
        span = slice(start, start + BATCH_TOKENS)
        residuals[span] = examples.targets[span] - guide(examples.inputs[span].to(device)).cpu()
    for _ in range(passes):
        for rows in torch.randperm(len(residuals), generator=generator).split(STEP_TOKENS):
            inputs = examples.inputs[rows]
            inputs = inputs.where(torch.rand(inputs.shape, generator=generator) >= MIXED, inputs.roll(1, 0)).to(device)
            yield Examples(inputs, residuals[rows].to(device) + guide(inputs), examples.weights[rows].to(device))


def rate_after_shifts(sparsity: float | None) -> float:
    """Return the learning rate for shifted neurons, which start closer to their optimum the fewer zeros they have.

    On SmolLM2-135M with 60% zeros, 0.08 and 0.18 did equally well, and LEARNING_RATE did worse than no descent. With
    80% zeros, 0.25 gave about a tenth less KL than 0.08.
    """
    return min(LEARNING_RATE, 0.08 * max(1, 0.4 / (1 - (sparsity or 0))) ** 1.5)


@torch.enable_grad()
def train_mlp(block: Block, batches: Iterator[Examples], steps: int, min_sparsity: float | None, rate: float) -> None:
    readers, down, first = block.readers("up"), block.get("down"), next(batches)
    rate *= math.sqrt(min(1, steps / FULL_RATE_STEPS) / block.config.hidden_size)
    groups: list[dict[str, Any]] = [
        {"params": list(each.parameters()), "lr": rate * _rms(block.weight(each))} for each in (*readers, down)
    ]
    groups[-1]["lr"] *= DOWN_RATE
    # Readers with a bias train on centered inputs. A large mean would make every step mostly a step of the bias.
    biased = readers if readers[0].bias is not None else []
    with torch.no_grad():
        inputs, options = block.routed(first.inputs)
    mean = inputs.mean(0) * bool(biased)
    for reader, group in zip(biased, groups, strict=False):
        reader.bias.data += (block.weight(reader) * mean).sum(1)
        group["params"] = [reader.weight]
        groups.append({"params": [reader.bias], "lr": BIAS_RATE * rate * _rms(reader(inputs - mean, **options))})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (WARMUP * steps), (steps - step) / ((1 - WARMUP) * steps))
    )
    gains = block.output_gains("down")
    for step, batch in enumerate(chain([first], batches)):
        with torch.no_grad():
            inputs, options = block.routed(batch.inputs)
        activated, hidden = mlp_hidden(block, inputs - mean, **options)
        output = down(hidden, **options)
        if block.path("bypass"):
            with torch.no_grad():  # The carrier is not trained.
                scale = bypass_scale(block.carrier, inputs)
            output = output + scale * block.get("bypass")(inputs - mean)
        weights = batch.weights if gains is None else batch.weights * gains
        error = ((output - batch.targets) * weights).square().mean()
        if not error.isfinite():
            raise JobStopped("Repair met an error that is not finite. Use --passes 0, which only refits.")
        active = hidden.count_nonzero().item() / hidden.numel()
        if not step:
            steering = Steering(min_sparsity or _default_sparsity(active))
        steering.observe(1 - active, step / steps)
        # The penalty is scaled by the error, so that one strength means the same in every layer.
        penalty = steering.strength * error.detach() * density(activated).mean() if steering.strength else 0
        (error + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    optimizer.state.clear()  # An optimizer is part of a reference cycle, so its moments would outlive the block.
    for reader in biased:
        reader.bias.data -= (block.weight(reader) * mean).sum(1)


def _rms(values: torch.Tensor) -> float:
    return values.float().square().mean().sqrt().item()


def _default_sparsity(active: float) -> float:
    """Unconstrained, descent trades sparsity for quality. It may activate 1.5 times as many neurons, up to 35%."""
    return 1 - max(active, min(1.5 * active, 0.35))
