"""A model under training whose blocks' matrices are clustered, and the export that it becomes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.step_cache import StepCache
from relufy.calibration.pipeline.sweeps import Pipeline, Visit
from relufy.calibration.quantization.blocks import site_hessians
from relufy.calibration.quantization.gptq import SiteGptq, has_massive_input
from relufy.formats.groups import matrices_of
from relufy.formats.manifest import IN_OUT
from relufy.formats.translate import block_group, describe, projection_weights
from relufy.formats.weights import Matrix
from relufy.hardware import Compute
from relufy.models.block import Block, blocks_of
from relufy.models.checkpoint.loading import open_blocks
from relufy.models.spec import site_of
from relufy.progress import Progress
from relufy.training.dkm.matrix import ClusteredMatrix
from relufy.training.settings import Settings
from relufy.training.sharding import whole
from relufy.training.student import Student

LEARNING_RATE = 0.01  # Relative to a typical weight.


def starting_clusters(
    name: str, bits: int, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress
) -> list[dict[str, ClusteredMatrix]]:
    """Return each layer's matrices after GPTQ. One that reads a massive activation is left out, and gets int8."""
    source, layers = open_blocks(name), list[dict[str, ClusteredMatrix]]()
    manifest = describe(source.model, None)

    def observe(visit: Visit) -> None:
        matrices, clusters = matrices_of(block_group(visit.block, manifest, torch.float32)), {}
        for site, hessian in site_hessians(visit).items():
            if has_massive_input(hessian.sums):
                continue
            gptq, energy = SiteGptq(hessian), hessian.sums[0].diagonal()
            for matrix, layout in manifest.site_layouts(visit.block.layer).items():
                if site_of(matrix) == site:
                    clusters[matrix] = ClusteredMatrix(matrices[matrix].weight, layout == IN_OUT, bits, energy, gptq)
        layers.append(clusters)

    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Pipeline(source, compute, StepCache(Path(folder)), progress).forward("clusters", windows, observe, "Quantizing")
    return layers


class ClusteredStudent(Student):
    """Takes a model with its plan. A projection has a weight only while its block runs."""

    def __init__(
        self, model: Any, clusters: list[dict[str, ClusteredMatrix]], settings: Settings, compute_dtype: torch.dtype
    ) -> None:
        self._clusters, self._share_done = clusters, 0.0
        super().__init__(model, settings, compute_dtype)

    def begin_step(self, share_done: float) -> None:
        self._share_done = share_done

    def packed_layers(self, keep: bool) -> Iterator[dict[str, Matrix]]:
        """Every process must iterate to the end. One that does not `keep` the matrices gets empty dicts."""
        for layer in self._clusters:
            gathered = {name: [whole(each) for each in matrix.parameters()] for name, matrix in layer.items()}
            yield {name: layer[name].packed(parameters) for name, parameters in gathered.items() if keep}

    def _make_trainable(self, settings: Settings) -> float:
        layouts = describe(self.model.requires_grad_(False), None).layouts
        for block, layer, layout in zip(blocks_of(self.model), self._clusters, layouts, strict=True):
            block.module.add_module("clustered", nn.ModuleDict(layer))
            block.module.forward = partial(self._run, block, layout, block.module.forward)
            for projection in (each for name in layer for each in block.projections(name)):
                projection.outputs = len(block.weight(projection))
                del projection.weight
        return LEARNING_RATE

    def _run(
        self, block: Block, layouts: dict[str, str], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        projections = []
        for name, matrix in block.module.get_submodule("clustered").named_children():
            parts = block.projections(name)
            weights = projection_weights(matrix(self._share_done), block, name, layouts[name])
            for projection, weight in zip(parts, weights.split([each.outputs for each in parts]), strict=True):
                projection.weight = weight.T if block.family.transposed else weight
            projections += parts
        try:
            return forward(*args, **kwargs)
        finally:  # Gradient checkpointing ends its recomputation with an exception.
            for projection in projections:
                del projection.weight
