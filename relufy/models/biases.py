"""The biases on both sides of a ReLU that follows a norm, for the families whose norms or projections have none."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from relufy.errors import UserError
from relufy.models.checkpoint.location import open_tensors
from relufy.models.families.family import NORMED_SITES, Family
from relufy.models.families.table import family_of


def add_biases(family: Family, block: nn.Module) -> list[nn.Parameter]:
    """Give the block's norms and their readers the parameters that they lack, so that nothing changes. Return those."""
    like, added = next(block.parameters()), []
    for module, name, size in _lacking(family, block):
        setattr(module, name, nn.Parameter(like.new_full((size,), name == "weight")))
        added.append(getattr(module, name))
    if family.config.rms_norm:  # transformers' RMSNorm does not look for a bias.
        for norm in {family.norm(block, site) for site in NORMED_SITES}:
            norm.register_forward_hook(_add_bias)
    return added


def load_biases(model: Any, files: list[Path]) -> set[str]:
    """Add the parameters to every block, with their values in the files. Return their names."""
    family = family_of(model.config)
    added = {parameter for block in family.blocks_of(model) for parameter in add_biases(family, block)}
    wanted = {name: parameter for name, parameter in model.named_parameters() if parameter in added}
    opened = [open_tensors(file) for file in files if file.suffix == ".safetensors"]
    holders = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
    # Some families' files name a mixture otherwise than their modules do.
    for name, parameter in revert_weight_conversion(model, wanted).items():
        if name not in holders or (stored := holders[name].get_tensor(name)).shape != parameter.shape:
            raise UserError(f"The weight {name} of {model.config.name_or_path} is missing or does not fit its config.")
        parameter.data.copy_(stored)
    return set(wanted)


def _lacking(family: Family, block: nn.Module) -> Iterator[tuple[nn.Module, str, int]]:
    for site in NORMED_SITES:
        norm = family.norm(block, site)
        for name in ("weight", "bias"):
            if getattr(norm, name, None) is None:
                yield norm, name, family.config.hidden_size
        for reader in family.readers(block, site):
            if reader.bias is None:
                yield reader, "bias", len(family.matrix(reader))


def _add_bias(norm: Any, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output + norm.bias
