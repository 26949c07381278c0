"""A mixture of experts that hooks see as one gated MLP, whose neurons are those of the experts that a token passes.

So rules, counts and calibration find the same sites in it as in a dense MLP. The router is no site, and stays exact.
"""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relufy.models.family import Family, ModelConfig


def route(logits: torch.Tensor, config: ModelConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the experts that each token passes and their weights, both [tokens, experts passed]."""
    weights, chosen = logits[:, : config.experts].float().softmax(1).topk(config.active_experts)
    if config.normalised_routing:
        weights = weights / weights.sum(1, keepdim=True)
    shared = torch.arange(config.experts, config.all_experts, device=logits.device).expand(len(logits), -1)
    gate = logits[:, -1:].float().sigmoid() if config.shared_gate else weights.new_ones(())
    return torch.cat([chosen, shared], 1), torch.cat([weights, gate.expand(shared.shape)], 1)


class Routing:
    """The result of `route`, for a mixture with that many `experts` in all."""

    def __init__(self, chosen: torch.Tensor, weights: torch.Tensor, experts: int) -> None:
        self.chosen, self.weights, self.experts = chosen, weights, experts

    @cached_property
    def order(self) -> torch.Tensor:
        """The indices of the flattened choices, sorted by expert."""
        return self.chosen.flatten().argsort(stable=True)

    @cached_property
    def counts(self) -> list[int]:
        return self.chosen.flatten().bincount(minlength=self.experts).tolist()

    def by_expert(self, neurons: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """From [..., experts passed x expert size] to each expert's [its tokens, expert size]."""
        return neurons.reshape(len(self.order), -1)[self.order].split(self.counts)

    def among_all(self, neurons: torch.Tensor) -> torch.Tensor:
        """From [..., experts passed x expert size] to [..., experts x expert size], with zeros for other experts."""
        passed = neurons.reshape(*self.chosen.shape, -1)
        every = passed.new_zeros(len(passed), self.experts, passed.shape[2])
        return every.scatter_(1, self.chosen[..., None].expand_as(passed), passed).view(*neurons.shape[:-1], -1)

    def weighted(self, neurons: torch.Tensor) -> torch.Tensor:
        return (neurons.reshape(*self.chosen.shape, -1) * self.weights[..., None].to(neurons.dtype)).view_as(neurons)


class ExpertsLinear(nn.Module):
    """One projection of all the experts, [experts x out, in]. `down` sums their outputs, and the others join them."""

    bias = None

    def __init__(self, weight: torch.Tensor, is_down: bool) -> None:
        super().__init__()
        self.weight, self.is_down = nn.Parameter(weight), is_down

    def forward(self, x: torch.Tensor, *, routing: Routing) -> torch.Tensor:
        return self.multiply(x, self.weight, routing)

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, routing: Routing) -> torch.Tensor:
        if self.is_down:
            inputs = routing.by_expert(x)
        else:
            inputs = x.flatten(0, -2)[routing.order // routing.chosen.shape[1]].split(routing.counts)
        outputs = torch.cat(list(map(functional.linear, inputs, weight.chunk(routing.experts))))
        outputs = outputs[routing.order.argsort()].view(*x.shape[:-1], routing.chosen.shape[1], -1)
        return outputs.sum(-2) if self.is_down else outputs.flatten(-2)


class Mixture(nn.Module):
    def __init__(self, config: ModelConfig, weights: dict[str, torch.Tensor], activation: nn.Module) -> None:
        super().__init__()
        self.sizes, self.act_fn = config, activation
        self.router = nn.Linear(1, 1, bias=False, device="meta")
        self.router.weight = nn.Parameter(weights["router"])
        self.gate_proj, self.up_proj = (ExpertsLinear(weights[name], False) for name in ("gate_proj", "up_proj"))
        self.down_proj = ExpertsLinear(weights["down_proj"], True)

    def routing(self, x: torch.Tensor) -> Routing:
        return Routing(*route(self.router(x.flatten(0, -2)), self.sizes), self.sizes.all_experts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The router's weights come before `down`, so that a threshold there takes more from the lesser experts."""
        routing = self.routing(x)
        hidden = self.act_fn(self.gate_proj(x, routing=routing)) * self.up_proj(x, routing=routing)
        return self.down_proj(routing.weighted(hidden), routing=routing)


def mixture_of(family: Family, block: nn.Module) -> Any:
    return family.mixture and block.get_submodule(family.mixture.module)


def routed(family: Family, block: nn.Module, x: torch.Tensor) -> dict[str, Routing]:
    """Return the keyword arguments that the MLP's projections need where `x` is its input."""
    return {"routing": mixture_of(family, block).routing(x)} if family.mixture else {}


def among_all_neurons(values: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Return the inputs of `down` with a column for each neuron of the layer. `options` are those of its call."""
    return options["routing"].among_all(values) if "routing" in options else values
