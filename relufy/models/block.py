"""`Block`: one transformers decoder layer, with its modules found by role and not by the family's names."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from relufy.models.experts import Routing
from relufy.models.families.family import Family, RecurrentPaths
from relufy.models.families.table import family_of
from relufy.models.spec import SITES, MlpSpec, ModelConfig, RecurrentSpec, site_of

_IN_MIXTURE = {
    "gate": "gate_proj",
    "up": "up_proj",
    "activation": "act_fn",
    "down": "down_proj",
    "mlp_input": "input_gains",
}


@dataclass(frozen=True)
class Block:
    module: nn.Module
    family: Family
    layer: int

    @property
    def config(self) -> ModelConfig:
        return self.family.config

    @property
    def mlp(self) -> MlpSpec:
        return self.config.specs[self.layer].mlp

    @property
    def sites(self) -> tuple[str, ...]:
        return self.config.specs[self.layer].sites

    @property
    def recurrent(self) -> RecurrentSpec | None:
        return mixer if isinstance(mixer := self.config.specs[self.layer].mixer, RecurrentSpec) else None

    @property
    def _mixer_paths(self) -> Family | RecurrentPaths:
        return self.family.recurrent if self.recurrent and self.family.recurrent else self.family

    @property
    def _qkv_parts(self) -> int | None:
        """How many of the family's projections it has, or None for all."""
        if not (mixer := self.config.attentions.get(self.layer)):
            return None
        return 1 if mixer.kv_source is not None else 2 if mixer.values_from_keys else None

    @property
    def mixture(self) -> Any:
        """The `Mixture` module, or None in a dense layer."""
        paths = self.family.mixture
        return self.module.get_submodule(paths.module) if paths and self.mlp.experts else None

    @property
    def carrier(self) -> Any:
        """The vector that scales the bypass, or None. See bypass.py."""
        return getattr(self._gated_mlp, "carrier", None)

    @property
    def _gated_mlp(self) -> nn.Module | None:
        return None if self.family.mixture or not self.family.up else self.module.get_submodule(self.family.mlp)

    def path(self, role: str) -> str | None:
        """Return the path of the module that has a role, which is a field of `Family`, or one of those below."""
        if role == "bypass":  # Repair adds this and the next, which the block's spec does not know of.
            return f"{self.family.mlp}.bypass" if hasattr(self._gated_mlp, "bypass") else None
        if role == "rotation":
            return role if hasattr(self.module, role) else None
        if role == "o":
            return self._mixer_paths.o
        if role in _IN_MIXTURE and ("down" not in self.sites or (role == "up" and not self.mlp.gated)):
            return None
        if self.family.mixture and self.mlp.experts and role in _IN_MIXTURE:
            return f"{self.family.mixture.module}.{_IN_MIXTURE[role]}"
        return getattr(self.family, "mlp_norm" if role == "mlp_input" else role)

    def get(self, role: str) -> Any:
        """Return the module that has a role, or the identity if the block has none."""
        return self.module.get_submodule(path) if (path := self.path(role)) else nn.Identity()

    def projections(self, matrix: str) -> list[Any]:
        """Return the projections that are stacked in the runtime's matrix of that name."""
        if site_of(matrix) in SITES and site_of(matrix) not in self.sites:
            return []
        paths = self._mixer_paths.qkv[: self._qkv_parts] if matrix == "qkv" else (self.path(matrix),)
        return [self.module.get_submodule(path) for path in paths if path]

    def readers(self, site: str) -> list[Any]:
        """Return the projections whose input is `site`."""
        matrices = ("gate", "up", "bypass") if site == "up" else (site,)
        return [projection for matrix in matrices for projection in self.projections(matrix)]

    def clipped_readers(self, site: str) -> list[Any]:
        """Return the site's readers without a bypass, which comes before stage 2's ReLU."""
        return [reader for reader in self.readers(site) if reader is not self.get("bypass")]

    def norm(self, site: str) -> Any:
        """Return the module whose output is `site`, for `qkv` or `up`."""
        return self.get({"qkv": "attention_norm", "up": "mlp_input"}[site])

    def output_norm(self, site: str) -> Any:
        """Return the module that takes the output of `o` or `down`."""
        after_mlp = "after_experts_norm" if self.mlp.side_size else "after_mlp_norm"
        return self.get({"o": "after_attention_norm", "down": after_mlp}[site])

    def output_gains(self, site: str) -> torch.Tensor | None:
        """Return the gains of the norm between `o` or `down` and the residual stream, if there is one."""
        return self.family.gains(self.output_norm(site)) if self.config.output_norms else None

    def weight(self, projection: Any) -> torch.Tensor:
        """Return a view of a projection's weights as [out, in], or in a mixture as [experts x out, in]."""
        transposed = self.family.transposed and not isinstance(projection, nn.Linear)  # A rotation is a Linear.
        return projection.weight.data.T if transposed else projection.weight.data

    def stacked(self, projections: list[Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return projections that share an input as one [out, in] matrix and its bias."""
        weight = torch.cat([self.weight(projection) for projection in projections])
        return weight, None if projections[0].bias is None else torch.cat([each.bias.data for each in projections])

    def routed(self, x: torch.Tensor) -> tuple[torch.Tensor, dict[str, Routing]]:
        """From the MLP's input, return the input of the gate and `up`, and the projections' keyword arguments."""
        mixture = self.mixture
        return (mixture.input_gains(x), {"routing": mixture.routing(x)}) if mixture else (x, {})

    def copy(self) -> "Block":
        return replace(self, module=deepcopy(self.module))


def blocks_of(model: Any) -> list[Block]:
    family = family_of(model.config)
    return [Block(module, family, layer) for layer, module in enumerate(family.block_modules(model))]
