"""Training one block's MLP by gradient descent, in isolation, to match its targets."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


def run_mlp(block: Block, x: torch.Tensor, **options: Routing) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return `mlp_hidden` and the MLP's output. A mixture uses its router, unless it is given a `routing`."""
    with torch.no_grad():  # Neither a router nor a carrier is trained.
        (inputs, routed), scale = block.routed(x), bypass_scale(block.carrier, x)
    activated, hidden = mlp_hidden(block, inputs, **options or routed)
    output = block.get("down")(hidden, **options or routed)
    return activated, hidden, output + scale * block.get("bypass")(x) if block.path("bypass") else output


def mlp_output(block: Block, x: torch.Tensor, **options: Routing) -> torch.Tensor:
    return run_mlp(block, x, **options)[2]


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


@contextmanager
def _centered(block: Block, x: torch.Tensor) -> Iterator[dict[Any, float]]:
    """Inside, the MLP's readers with a bias compute the same from centered inputs. Yield their outputs' RMS on `x`.

    A large mean would make every step of their weights mostly a step of the bias.
    """
    means, sizes = dict[Any, torch.Tensor](), dict[Any, float]()

    def center(reader: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        if reader not in means:
            means[reader] = inputs[0].mean(0)
            reader.bias.data += (block.weight(reader) * means[reader]).sum(1)
        return inputs[0] - means[reader]

    def measure(reader: Any, inputs: object, output: torch.Tensor) -> None:
        sizes[reader] = _rms(output)

    with ExitStack() as centering:
        with ExitStack() as measuring, torch.no_grad():
            for reader in (each for each in block.readers("up") if each.bias is not None):
                centering.enter_context(reader.register_forward_pre_hook(center))  # This follows any ReLU's hook.
                measuring.enter_context(reader.register_forward_hook(measure))
            mlp_output(block, x)
        yield sizes
    for reader, mean in means.items():
        reader.bias.data -= (block.weight(reader) * mean).sum(1)


def train_mlp(block: Block, batches: Iterator[Examples], steps: int, min_sparsity: float | None, rate: float) -> None:
    first, down = next(batches), block.get("down")
    rate *= math.sqrt(min(1, steps / FULL_RATE_STEPS) / block.config.hidden_size)
    groups = [{"params": [each.weight], "lr": rate * _rms(each.weight)} for each in block.readers("up")]
    groups.append({"params": list(down.parameters()), "lr": DOWN_RATE * rate * _rms(down.weight)})
    with _centered(block, first.inputs) as sizes:
        groups += [{"params": [reader.bias], "lr": BIAS_RATE * rate * size} for reader, size in sizes.items()]
        _descend(block, groups, chain([first], batches), steps, min_sparsity)


@torch.enable_grad()
def _descend(
    block: Block, groups: list[dict[str, Any]], batches: Iterator[Examples], steps: int, min_sparsity: float | None
) -> None:
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (WARMUP * steps), (steps - step) / ((1 - WARMUP) * steps))
    )
    gains = block.output_gains("down")
    for step, batch in enumerate(batches):
        activated, hidden, output = run_mlp(block, batch.inputs)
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


def _rms(values: torch.Tensor) -> float:
    return values.detach().float().square().mean().sqrt().item()


def _default_sparsity(active: float) -> float:
    """Unconstrained, descent trades sparsity for quality. It may activate 1.5 times as many neurons, up to 35%."""
    return 1 - max(active, min(1.5 * active, 0.35))
