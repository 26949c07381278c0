"""Rotations of the residual stream, which let a run of layers work in a basis of its own.

A norm with one gain commutes with an orthogonal matrix. A block therefore computes the same in any basis, once its
projections are rotated, and only a change of basis between two blocks costs a matmul. LayerNorm also subtracts the
mean, so its rotations must keep the vector of ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from relufy.models.biases import fold_affine
from relufy.models.block import Block
from relufy.models.experts import linear_of
from relufy.models.families.family import Family
from relufy.models.spec import NORMED_SITES


def can_rotate(family: Family) -> bool:
    """The gains of a norm after a sublayer cannot be folded away, and a router must keep its exact inputs."""
    return not (family.config.output_norms or family.mixture) and family.config.layers > 1


def add_rotation(block: Block, matrix: torch.Tensor) -> None:
    """Multiply the block's output by `matrix`, which is [out, in]."""
    block.module.rotation = linear_of(matrix)
    block.module.register_forward_hook(_rotate_output)


def add_empty_rotation(block: Block) -> None:
    """Add the rotation that the block's spec names, if any, for its stored weights to be loaded into."""
    if block.config.specs[block.layer].rotation:
        add_rotation(block, next(block.module.parameters()).new_empty(2 * [block.config.hidden_size]))


def _rotate_output(module: Any, inputs: object, output: Any) -> Any:
    if isinstance(output, tuple):
        return _rotate_output(module, inputs, output[0]), *output[1:]
    return module.rotation(output).to(output.dtype)  # Autocast leaves the residual stream in fp32.


def fold_norms(block: Block) -> None:
    """Move the biases and gains of the block's norms into their readers. The block has had `add_biases`.

    One gain for all channels stays, so that the readers keep the magnitude that fine-tuning's learning rate suits.
    It is a power of two, which adds no rounding error.
    """
    norms = {site: block.norm(site) for site in NORMED_SITES}
    gains = {norm: block.family.gains(norm) for norm in norms.values()}
    kept = {norm: each.square().mean().sqrt().clamp(min=1e-3).log2().round().exp2() for norm, each in gains.items()}
    for site, norm in norms.items():
        fold_affine(block, block.readers(site), gains[norm] / kept[norm], norm.bias)
    if block.carrier is not None:  # Its families have no norm biases.
        block.carrier.mul_(gains[norms["up"]] / kept[norms["up"]])
    for norm, gain in kept.items():
        norm.weight.copy_(gain - block.family.norm_offset)
        norm.bias.zero_()


def change_basis(block: Block, basis: torch.Tensor) -> None:
    """After `fold_norms`, make the block read and write `x @ basis` in place of `x`."""
    for reader in (each for site in NORMED_SITES for each in block.readers(site)):
        block.weight(reader).copy_(block.weight(reader) @ basis)
    if block.carrier is not None:
        block.carrier.copy_(block.carrier @ basis)
    for writer in (each for matrix in ("o", "down", "bypass") for each in block.projections(matrix)):
        block.weight(writer).copy_(basis.T @ block.weight(writer))
        if writer.bias is not None:
            writer.bias.copy_(writer.bias @ basis)


def output_bases(blocks: Sequence[Block], device: torch.device) -> list[torch.Tensor | None]:
    """Return the basis of each block's output, or None where it is the original's."""
    bases, basis = list[torch.Tensor | None](), None
    for block in blocks:
        if isinstance(rotation := block.get("rotation"), nn.Linear):
            change = rotation.weight.data.to(device, torch.float32).T
            basis = change if basis is None else basis @ change
        bases.append(basis)
    return bases
