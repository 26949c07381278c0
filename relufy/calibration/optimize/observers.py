"""The two sweeps of `optimize` over its calibration text."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.optimize.plane_costs import Samples, estimate_planes
from relufy.calibration.pipeline.batches import first_tokens
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import BackwardVisit, Sweep, Visit
from relufy.calibration.quantization.blocks import site_hessians
from relufy.calibration.quantization.gptq import SiteGptq
from relufy.formats.groups import matrices_of
from relufy.formats.manifest import IN_OUT, OUT_IN, Manifest
from relufy.formats.translate import float_group, qkv_order
from relufy.formats.weights import Matrix
from relufy.models.block import Block
from relufy.models.checkpoint.source import BlockSource
from relufy.models.experts import Routing


def observe_forward(source: BlockSource, manifest: Manifest, visit: Visit) -> Result:
    """Return each site's summed squared inputs. After a ReLU, also return `up` in int4 and its share that is read.

    That matrix skips outputs and not inputs, so it cannot be in planes.
    """
    block, sums, active = visit.block, dict[str, Any](), list[torch.Tensor]()

    def accumulate(site: str, reader: Any, inputs: tuple[torch.Tensor]) -> None:
        x = inputs[0].reshape(-1, block.weight(reader).shape[1]).float()
        sums[site] = sums.get(site, 0) + x.square().sum(0).cpu()
        if site == "down":
            active.append(x.count_nonzero(1) / x.shape[1])

    for site in block.sites:
        block.readers(site)[0].register_forward_pre_hook(partial(accumulate, site))
    if manifest.layouts[block.layer].get("up") != OUT_IN:
        visit.advance()
        return sums
    gptq = SiteGptq(site_hessians(visit, ["up"])["up"])
    up = matrices_of(float_group(source, manifest, block.layer))["up"]
    return sums | {"int4": gptq.to_int4(up.weight, in_out=False), "active": torch.cat(active).mean().item()}


def observe_backward(source: BlockSource, manifest: Manifest, forward: Sweep, visit: BackwardVisit) -> Result:
    """Return each [in, out] matrix in planes with its `PlaneCosts`, and the KL of any `up` in int4."""
    block, layouts = visit.block, manifest.site_layouts(visit.block.layer)
    inputs, gradients, routing = _record(visit, list(layouts))
    block.module.to("meta")  # This frees its memory.
    floats, result = matrices_of(float_group(source, manifest, block.layer)), dict[str, Any]()
    sinks = first_tokens(visit.batches).to(visit.compute.device)
    for name, layout in layouts.items():
        whole = Samples(torch.cat(inputs.pop(name)), torch.cat(gradients.pop(name), 0), sinks)
        if name == "qkv" and (order := qkv_order(block)) is not None:
            whole = whole._replace(gradients=whole.gradients[:, order])
        samples = _by_expert(whole, routing, name) if routing and block.mlp.experts_in(name) > 1 else [whole]
        if layout == IN_OUT:
            result[name], costs = estimate_planes(floats[name].weight, samples, len(sinks))
            result |= {f"{name}-{field}": each for field, each in costs._asdict().items()}
        else:
            int4 = forward.result(block.layer)["int4"]
            result["int4-kl"] = _quantization_kl(floats[name], int4, samples) / len(sinks)
    return result


def _record(
    visit: BackwardVisit, names: list[str]
) -> tuple[dict[str, list[Any]], dict[str, list[Any]], Routing | None]:
    """Backpropagate, and return each matrix's inputs and its outputs' gradients by batch, and any routing."""
    block: Block = visit.block
    inputs, gradients = defaultdict[str, list[torch.Tensor]](list), defaultdict[str, list[torch.Tensor]](list)
    watched, routings = dict[Any, torch.Tensor](), list[Routing]()

    def watch(name: str, projection: nn.Module, args: Any, options: dict[str, Any], output: torch.Tensor) -> Any:
        watched[projection] = output
        if projection is block.projections(name)[0]:
            inputs[name].append(args[0].detach().flatten(0, -2).bfloat16())
        if name == "down" and "routing" in options:
            routings.append(options["routing"])
        return output.clone()  # The block may change it in place.

    for name in names:
        for projection in block.projections(name):  # This hook must precede that of dReLU.
            projection.register_forward_hook(partial(watch, name), with_kwargs=True, prepend=True)
    for _, found in visit.backpropagate(watched):
        for name in names:
            gradients[name].append(
                torch.cat([found[each].flatten(0, -2) for each in block.projections(name)], 1).bfloat16()
            )
    if not routings:
        return inputs, gradients, None
    chosen = torch.cat([each.chosen for each in routings])
    return inputs, gradients, Routing(chosen, torch.ones_like(chosen), routings[0].experts)


def _by_expert(whole: Samples, routing: Routing, name: str) -> list[Samples]:
    tokens = (routing.order // routing.chosen.shape[1]).split(routing.counts)
    inputs = routing.by_expert(whole.inputs) if name == "down" else [whole.inputs[each] for each in tokens]
    gradients = [whole.gradients[each] for each in tokens] if name == "down" else routing.by_expert(whole.gradients)
    return list(map(Samples, inputs, gradients, [whole.sinks[each] for each in tokens]))


def _quantization_kl(exact: Matrix, quantized: Matrix, samples: list[Samples]) -> float:
    """Return the KL of an [out, in] matrix's errors, summed over the tokens."""
    total = 0.0
    for weights, rows, (x, gradients, _) in zip(
        *(each.weight.chunk(len(samples)) for each in (exact, quantized)), samples, strict=True
    ):
        error = (quantized.format.unpack(rows) - weights).to(x.device)
        total += (x.float() @ error.T * gradients).sum(1).square().sum().item() / 2
    return total
