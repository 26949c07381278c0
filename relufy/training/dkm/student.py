"""A model under training whose blocks' matrices are clustered, and the export that it becomes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.quantization.gptq import SiteGptq, has_massive_input
from relufy.calibration.quantization.hessians import layer_hessians
from relufy.formats.assembly import Tensors, layer_group
from relufy.formats.manifest import IN_OUT
from relufy.formats.translate import describe, group_tensors, projections_of, weights_of
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.progress import Progress
from relufy.training.dkm.matrix import ClusteredMatrix
from relufy.training.settings import Settings
from relufy.training.sharding import whole
from relufy.training.student import Student

RATE = 0.01  # of a typical weight


def starting_clusters(
    model: Any, bits: int, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress
) -> list[dict[str, ClusteredMatrix]]:
    """For each layer, by the runtime's names. A matrix with one massive input is left out, and gets 8 bits."""
    manifest, found = describe(model, None), list[dict[str, ClusteredMatrix]]()
    for layouts, hessians in zip(manifest.layouts, layer_hessians(model, windows, compute), strict=True):
        progress("Rounding", len(found), len(manifest.layouts))
        tensors, layer = group_tensors(model, manifest, layer_group(len(found)), torch.float32), {}
        for site, hessian in hessians.items():
            if has_massive_input(hessian.sums):
                continue
            gptq = SiteGptq(hessian)
            for name in (name for name in layouts if name in (("gate", "up") if site == "up" else (site,))):
                matrix, in_out = tensors[name].to(hessian.sums.device), layouts[name] == IN_OUT
                layer[name] = ClusteredMatrix(matrix, in_out, bits, hessian.sums[0].diagonal(), gptq)
        found.append(layer)
    progress("Rounding", len(found), len(found))
    return found


class ClusteredStudent(Student):
    """Takes a model with its plan. A projection has a weight only while its block runs."""

    def __init__(
        self, model: Any, clusters: list[dict[str, ClusteredMatrix]], settings: Settings, compute_dtype: torch.dtype
    ) -> None:
        self._clusters, self._share_done = clusters, 0.0
        super().__init__(model, settings, compute_dtype)

    def begin_step(self, share_done: float) -> None:
        self._share_done = share_done

    def packed_layers(self, keep: bool) -> Iterator[Tensors]:
        """Every process must run through this, and one that does not `keep` them gets nothing."""
        for layer in self._clusters:
            tensors: dict[str, Any] = {}
            for name, matrix in layer.items():
                parameters = [whole(each) for each in matrix.parameters()]
                if keep:
                    tensors[name], packing = matrix.packed(parameters)
                    tensors |= {f"{name}.levels": packing.codebook, f"{name}.column_scales": packing.column_scales}
            yield tensors

    def _make_trainable(self, settings: Settings) -> float:
        family, layouts = family_of(self.model.config), describe(self.model.requires_grad_(False), None).layouts
        for block, layer, layout in zip(family.blocks_of(self.model), self._clusters, layouts, strict=True):
            block.clustered = nn.ModuleDict(layer)
            block.forward = partial(self._run, block, layout, block.forward)
            for projection in (each for name in layer for each in projections_of(block, family, name)):
                projection.outputs = len(family.matrix(projection))
                del projection.weight
        return RATE

    def _run(self, block: Any, layouts: dict[str, str], forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        projections = []
        for name, matrix in block.clustered.items():
            parts = projections_of(block, self._family, name)
            weights = weights_of(matrix(self._share_done), self._family, name, layouts[name])
            for projection, weight in zip(parts, weights.split([each.outputs for each in parts]), strict=True):
                projection.weight = weight.T if self._family.transposed else weight
            projections += parts
        try:
            return forward(*args, **options)
        finally:  # gradient checkpointing ends a repeated pass by an exception
            for projection in projections:
                del projection.weight
