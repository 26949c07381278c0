"""The linear bypass of a gated MLP: a [hidden size, hidden size] matrix from the MLP's input to its output.

In memory it is a projection beside the gate and `up`. Files hold it as the MLP's last `hidden size` neurons, so that
transformers computes it too: their gates are the constant 1, their rows of `up` are the matrix, and their columns of
`down` are the identity.

A family without MLP biases cannot have a constant gate. It has a *carrier* instead: a direction in which the MLP's
input is nearly 1 for every token. The ReLU of that value scales the bypass.
"""

from typing import Any

import torch
from torch import nn

from relufy.errors import UserError
from relufy.models.block import Block
from relufy.models.experts import linear_of
from relufy.models.families.family import Family


def add_bypass(block: Block) -> None:
    """Give the block's MLP a bypass of zeros."""
    mlp, up, size = block.module.get_submodule(block.family.mlp), block.get("up"), block.config.hidden_size
    mlp.bypass = bypass = linear_of(up.weight.new_zeros(size, size))
    if up.bias is not None:
        bypass.bias = nn.Parameter(up.bias.new_zeros(size))
    carrier = nn.Parameter(up.weight.new_zeros(size)) if block.get("down").bias is None else None
    mlp.register_parameter("carrier", carrier)
    mlp.register_forward_hook(_add_to_output)


def bypass_scale(carrier: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | float:
    """Return each token's factor for the bypass, from the MLP's input."""
    return 1.0 if carrier is None else (x @ carrier[:, None]).relu()


def _add_to_output(mlp: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output + bypass_scale(mlp.carrier, inputs[0]) * mlp.bypass(inputs[0])


def to_neurons(family: Family, weights: dict[str, torch.Tensor], prefix: str) -> None:
    """Turn the bypass in a block's state dict into neurons, in place."""
    if (matrix := weights.pop(f"{prefix}{family.mlp}.bypass.weight", None)) is None:  # LoRA's wrappers rename it.
        return
    bias, carrier = (weights.pop(f"{prefix}{family.mlp}.{name}", None) for name in ("bypass.bias", "carrier"))
    for name, (extra, dimension) in _neurons(family, matrix, bias, carrier).items():
        weights[prefix + name] = torch.cat([weights[prefix + name], extra], dimension)


def from_neurons(family: Family, weights: dict[str, torch.Tensor], prefix: str) -> None:
    """The inverse of `to_neurons`. It refuses neurons that are no bypass, as after training in plain transformers."""
    if (up := weights.get(f"{prefix}{family.up}.weight")) is None:
        return
    size, up_bias = family.config.hidden_size, weights.get(f"{prefix}{family.up}.bias")
    matrix, bias = up[-size:], None if up_bias is None else up_bias[-size:]
    carrier = None if f"{prefix}{family.down}.bias" in weights else weights[f"{prefix}{family.gate}.weight"][-1].clone()
    for name, (expected, dimension) in _neurons(family, matrix, bias, carrier).items():
        own, extra = weights[prefix + name].tensor_split([-size], dimension)
        if not extra.equal(expected):
            raise UserError(
                f"The last {size} neurons of {name} are no longer a linear bypass, so the model was changed outside "
                'relufy. To run them as ordinary neurons, set "bypass" to false in the relufy block of config.json.'
            )
        weights[prefix + name] = own.contiguous()
    parts = {"bypass.weight": matrix, "bypass.bias": bias, "carrier": carrier}
    weights |= {f"{prefix}{family.mlp}.{name}": part for name, part in parts.items() if part is not None}


def _neurons(
    family: Family, matrix: torch.Tensor, bias: torch.Tensor | None, carrier: torch.Tensor | None
) -> dict[str, tuple[torch.Tensor, int]]:
    """Return what the bypass appends to each of the MLP's tensors, and along which dimension."""
    neurons = {
        f"{family.gate}.weight": (torch.zeros_like(matrix) if carrier is None else carrier.expand_as(matrix), 0),
        f"{family.up}.weight": (matrix, 0),
        f"{family.down}.weight": (torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device), 1),
    }
    if bias is not None:
        neurons |= {f"{family.gate}.bias": (torch.full_like(bias, carrier is None), 0), f"{family.up}.bias": (bias, 0)}
    return neurons
