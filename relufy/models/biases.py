"""The biases on both sides of a ReLU that follows a norm, for families whose norms or projections have none."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from relufy.models.block import Block
from relufy.models.spec import NORMED_SITES


def add_biases(block: Block) -> None:
    """Give the block's norms and their readers the parameters that they lack, with values that change nothing."""
    like = next(block.module.parameters())
    for module, name, size in _missing_parameters(block):
        setattr(module, name, nn.Parameter(like.new_full((size,), name == "weight")))
    if block.config.rms_norm:  # transformers' RMSNorm ignores a bias.
        for norm in set(map(block.norm, NORMED_SITES)):
            norm.register_forward_hook(_add_bias)


def fold_affine(block: Block, readers: Iterable[Any], slopes: torch.Tensor, offsets: torch.Tensor) -> None:
    """Make the readers, which have biases, compute from `x` what they computed from `slopes * x + offsets`."""
    for reader in readers:
        reader.bias.add_((block.weight(reader) * offsets).sum(1))
        block.weight(reader).mul_(slopes)


def _missing_parameters(block: Block) -> Iterator[tuple[nn.Module, str, int]]:
    for site in NORMED_SITES:
        norm = block.norm(site)
        for name in ("weight", "bias"):
            if getattr(norm, name, None) is None:
                yield norm, name, block.config.hidden_size
        for reader in block.readers(site):
            if reader.bias is None:
                yield reader, "bias", len(block.weight(reader))


def _add_bias(norm: Any, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output + norm.bias
