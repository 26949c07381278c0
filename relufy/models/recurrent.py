"""The changes that the blocks of hybrid models need before hooks can apply a plan to them."""

from typing import Any

import torch
from torch import nn

from relufy.models.block import Block


class _GatedMlp(nn.Module):
    """Replaces an MLP that calls its activation as a function. The projections keep their names."""

    def __init__(self, original: nn.Module, names: list[str]) -> None:
        super().__init__()
        self._gate, self._up, self._down = names
        self.act_fn = nn.SiLU()
        for name, projection in original.named_children():
            self.add_module(name, projection)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = map(self.get_submodule, (self._gate, self._up, self._down))
        return down(self.act_fn(gate(x)) * up(x))


def expose_activation(block: Block) -> None:
    family, module = block.family, block.module
    names = [str(path).rpartition(".")[2] for path in (family.gate, family.up, family.down)]
    module.set_submodule(family.mlp, _GatedMlp(module.get_submodule(family.mlp), names))


def keep_mixer_unfused(block: Block) -> None:
    if block.recurrent and (paths := block.family.recurrent):
        block.module.get_submodule(paths.module).register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(mixer: nn.Module, _: Any) -> None:
    """In training mode, Mamba's fused kernel reads the weights of `o` directly, past its threshold and its adapter."""
    mixer.training = False
