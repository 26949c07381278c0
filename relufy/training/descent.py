"""Training one block's MLP, alone, to give the outputs that it should."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from relufy.errors import JobStopped
from relufy.models.families import Family
from relufy.training.penalty import Steering, density

STEP_TOKENS = 256
# Adam's rate, over a weight's size and times the root of the width: 0.022 of a weight on SmolLM2-135M, whose layers
# do best between 0.015 and 0.03. It is that large because gates have to move by a good part of their spread.
RATE = 0.53
FULL_RATE_STEPS = 128
WARMUP = 0.05


@dataclass(frozen=True)
class Examples:
    """A row for each token, on the CPU."""

    inputs: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor


def mlp_hidden(family: Family, block: nn.Module, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The activation's output, and the input of `down`."""
    gate, *up = family.readers(block, "up")
    fired = block.get_submodule(family.activation)(gate(inputs))
    return fired, fired * up[0](inputs) if up else fired


@torch.enable_grad()
def train_mlp(
    family: Family, block: nn.Module, examples: Examples, passes: int, floor: float | None, generator: torch.Generator
) -> None:
    """Tokens are drawn singly, from all over the text. The share of zeros at `down` is kept at `floor` or more."""
    *readers, down = *family.readers(block, "up"), *family.readers(block, "down")
    device, tokens = next(down.parameters()).device, len(examples.inputs)
    steps = passes * math.ceil(tokens / STEP_TOKENS)
    rate = RATE * math.sqrt(min(1, steps / FULL_RATE_STEPS) / family.shape.width)
    groups = [
        {"params": list(projection.parameters()), "lr": rate * family.matrix(projection).square().mean().sqrt().item()}
        for projection in (*readers, down)
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (WARMUP * steps), (steps - step) / ((1 - WARMUP) * steps))
    )
    draws = (rows for _ in range(passes) for rows in torch.randperm(tokens, generator=generator).split(STEP_TOKENS))
    for step, rows in enumerate(draws):
        inputs, targets, weights = (each[rows].to(device) for each in vars(examples).values())
        fired, hidden = mlp_hidden(family, block, inputs)
        error = ((down(hidden) - targets) * weights).square().mean()
        if not error.isfinite():
            raise JobStopped("Repair met an error that is not finite. Use --passes 0, which only refits.")
        live = hidden.count_nonzero().item() / hidden.numel()
        if not step:
            steering = Steering(floor or _default_floor(live))
        steering.observe(1 - live, step / steps)
        # Scaled by the error, so that one strength means the same in every layer.
        penalty = steering.strength * error.detach() * (density(fired).mean() + 1e-6).log() if steering.strength else 0
        (error + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _default_floor(live: float) -> float:
    """Left alone, descent buys quality with zeros. It may wake half as many neurons again, up to 35% of all."""
    return 1 - max(live, min(1.5 * live, 0.35))
