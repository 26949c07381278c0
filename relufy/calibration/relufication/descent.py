"""Training one block's MLP, alone, to give the outputs that it should."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.sweeps import BATCH_TOKENS
from relufy.calibration.relufication.penalty import Steering, density
from relufy.errors import JobStopped
from relufy.models.experts import Routing, routed
from relufy.models.families.family import Family

STEP_TOKENS = 256
# Adam's rate, over a weight's size and times the root of the width: 0.022 of a weight on SmolLM2-135M, whose layers
# do best between 0.015 and 0.03. It is that large because gates have to move by a good part of their spread.
RATE = 0.53
FULL_RATE_STEPS = 128
WARMUP = 0.05
DOWN_RATE = 2
BIAS_RATE = 2  # A reader's bias moves by this many times the rate, over the size of its outputs.
# The share of a token's inputs that is taken from another token, afresh in each step. Without it, passes after the
# second mostly learn the text by heart.
MIXED = 0.1


@dataclass(frozen=True)
class Examples:
    """A row for each token."""

    inputs: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor


def mlp_hidden(
    family: Family, block: nn.Module, inputs: torch.Tensor, **options: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the activation's output, and the input of `down`. The last two arguments are those of `routed`."""
    gate, *up = family.readers(block, "up")
    fired = block.get_submodule(family.activation)(gate(inputs, **options))
    hidden = fired * up[0](inputs, **options) if up else fired
    return fired, options["routing"].weighted(hidden) if options else hidden


def mlp_output(family: Family, block: nn.Module, x: torch.Tensor, **options: Routing) -> torch.Tensor:
    """A mixture takes its router's `routing`, unless it is given one."""
    inputs, its_own = routed(family, block, x)
    options = options or its_own
    return block.get_submodule(family.down)(mlp_hidden(family, block, inputs, **options)[1], **options)


@torch.no_grad()
def mixed_batches(
    examples: Examples,
    guide: Callable[[torch.Tensor], torch.Tensor],
    passes: int,
    device: torch.device,
    generator: torch.Generator,
) -> Iterator[Examples]:
    """Tokens drawn singly from all over the text, and mixed. A target moves as far as the mixing moves `guide`."""
    beyond_guide = examples.targets.clone()
    for inputs, targets in zip(examples.inputs.split(BATCH_TOKENS), beyond_guide.split(BATCH_TOKENS), strict=True):
        targets -= guide(inputs.to(device)).cpu()
    for _ in range(passes):
        for rows in torch.randperm(len(beyond_guide), generator=generator).split(STEP_TOKENS):
            inputs = examples.inputs[rows]
            inputs = inputs.where(torch.rand(inputs.shape, generator=generator) >= MIXED, inputs.roll(1, 0)).to(device)
            yield Examples(inputs, beyond_guide[rows].to(device) + guide(inputs), examples.weights[rows].to(device))


@torch.enable_grad()
def train_mlp(family: Family, block: nn.Module, batches: Iterator[Examples], steps: int, floor: float | None) -> None:
    """The share of zeros at `down` is kept at `floor` or more."""
    readers: list[Any] = family.readers(block, "up")
    (down,), first = family.readers(block, "down"), next(batches)
    rate = RATE * math.sqrt(min(1, steps / FULL_RATE_STEPS) / family.config.hidden_size)
    groups: list[dict[str, Any]] = [
        {"params": list(projection.parameters()), "lr": rate * _size(family.matrix(projection))}
        for projection in (*readers, down)
    ]
    groups[-1]["lr"] *= DOWN_RATE
    # Biased readers learn about their inputs' mean. A large one would make every step mostly a step of the bias.
    biased = readers if readers[0].bias is not None else []
    with torch.no_grad():
        inputs, options = routed(family, block, first.inputs)
    mean = inputs.mean(0) * bool(biased)
    for reader, group in zip(biased, groups, strict=False):
        reader.bias.data += (family.matrix(reader) * mean).sum(1)
        group["params"] = [reader.weight]
        groups.append({"params": [reader.bias], "lr": BIAS_RATE * rate * _size(reader(inputs - mean, **options))})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (WARMUP * steps), (steps - step) / ((1 - WARMUP) * steps))
    )
    gains = family.output_gains(block, "down")
    for step, batch in enumerate(chain([first], batches)):
        with torch.no_grad():
            inputs, options = routed(family, block, batch.inputs)
        fired, hidden = mlp_hidden(family, block, inputs - mean, **options)
        weights = batch.weights if gains is None else batch.weights * gains
        error = ((down(hidden, **options) - batch.targets) * weights).square().mean()
        if not error.isfinite():
            raise JobStopped("Repair met an error that is not finite. Use --passes 0, which only refits.")
        live = hidden.count_nonzero().item() / hidden.numel()
        if not step:
            steering = Steering(floor or _default_floor(live))
        steering.observe(1 - live, step / steps)
        # Scaled by the error, so that one strength means the same in every layer.
        penalty = steering.strength * error.detach() * density(fired).mean() if steering.strength else 0
        (error + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    for reader in biased:
        reader.bias.data -= (family.matrix(reader) * mean).sum(1)


def _size(values: torch.Tensor) -> float:
    return values.float().square().mean().sqrt().item()


def _default_floor(live: float) -> float:
    """Left alone, descent buys quality with zeros. It may wake half as many neurons again, up to 35% of all."""
    return 1 - max(live, min(1.5 * live, 0.35))
