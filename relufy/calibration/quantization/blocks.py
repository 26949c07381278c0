"""Quantizing a model's blocks with GPTQ: each site's Hessian, and the sweep that makes each layer's int4 group."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.gram import add_gram, symmetrize
from relufy.calibration.pipeline.batches import matmul_dtype
from relufy.calibration.pipeline.sweeps import Pipeline, Sweep, Visit
from relufy.calibration.quantization.gptq import Hessian, SiteGptq, has_massive_input
from relufy.formats.groups import Group, matrices_of, rest_in_int8
from relufy.formats.manifest import IN_OUT, Manifest
from relufy.formats.translate import float_group
from relufy.models.predictors import LayerPredictors
from relufy.models.spec import SITES, site_of


def site_hessians(visit: Visit, sites: Sequence[str] = SITES) -> dict[str, Hessian]:
    """Advance the visit, and return the Hessian of each site's inputs, with the plan's sparsity applied."""
    found, dtype = dict[str, Hessian](), matmul_dtype(visit.compute)

    def accumulate(site: str, _: nn.Module, inputs: tuple[torch.Tensor], options: dict[str, Any]) -> None:
        x = inputs[0].flatten(0, -2)
        parts = options["routing"].by_expert(x) if site == "down" and "routing" in options else [x]
        if site not in found:
            size = parts[0].shape[1]
            found[site] = Hessian(torch.zeros(len(parts), size, size, device=x.device), [0] * len(parts))
        for expert, part in enumerate(parts):
            add_gram(found[site].sums[expert], part.to(dtype))
            found[site].tokens[expert] += len(part)

    for site in (each for each in sites if each in visit.block.sites):  # These hooks run after the plan's.
        visit.block.readers(site)[0].register_forward_pre_hook(partial(accumulate, site), with_kwargs=True)
    visit.advance()
    for hessian in found.values():
        for sums in hessian.sums:
            symmetrize(sums)
    return found


def quantize_blocks(
    pipeline: Pipeline,
    manifest: Manifest,
    windows: Sequence[torch.Tensor],
    predictors: Sequence[LayerPredictors] = (),
) -> Sweep:
    """Each result is a layer's group in int4. The matrices that read a massive activation are in int8."""
    source = pipeline.source

    def observe(visit: Visit) -> Group:
        layer, hessians = visit.block.layer, site_hessians(visit)
        visit.block.module.to("meta")  # This frees its memory for GPTQ.
        group = dict(float_group(source, manifest, layer, predictors=predictors))
        if predictors and (order := predictors[layer].order(visit.block.mlp)) is not None:
            order = order.to(visit.compute.device)
            hessians["down"] = hessians["down"]._replace(sums=hessians["down"].sums[:, order[:, None], order])
        for site in visit.block.sites:
            if not has_massive_input(hessians[site].sums):
                gptq = SiteGptq(hessians.pop(site))
                for name, layout in manifest.site_layouts(layer).items():
                    if site_of(name) == site:
                        group[name] = gptq.to_int4(matrices_of(group)[name].weight, layout == IN_OUT)
        return rest_in_int8(group)

    return pipeline.forward("int4", windows, observe, "Quantizing")
