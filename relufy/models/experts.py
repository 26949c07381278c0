"""A mixture of experts that hooks see as one gated MLP, whose neurons are those of the experts that a token passes.

So rules, counts and calibration find the same sites in it as in a dense MLP. The router is no site, and stays exact.
"""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relufy.models.families.family import Family, ModelConfig


class Routing:
    """The experts that each token passes and their weights, both [tokens, experts passed], of `experts` in all."""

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

    def of_passed(self, by_neuron: torch.Tensor) -> torch.Tensor:
        """From [experts x expert size] to each token's [tokens, experts passed x expert size]."""
        return _rows(by_neuron.view(self.experts, -1), self.chosen).flatten(1)

    def summed(self, neurons: torch.Tensor) -> torch.Tensor:
        """The way back: each neuron's sum over the tokens that pass its expert."""
        return torch.cat([part.sum(0) for part in self.by_expert(neurons)])

    def product(self, x: torch.Tensor, weight: torch.Tensor, is_down: bool = False) -> torch.Tensor:
        """Multiply by [experts x out, in]. `down` sums its experts' outputs, and the other projections join them."""
        passed = self.chosen.shape[1]
        inputs = self.by_expert(x) if is_down else _rows(x.flatten(0, -2), self.order // passed).split(self.counts)
        outputs = torch.cat(list(map(functional.linear, inputs, weight.chunk(self.experts))))
        outputs = outputs[self.order.argsort()].view(*x.shape[:-1], passed, -1)
        return outputs.sum(-2) if is_down else outputs.flatten(-2)


def _rows(matrix: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `matrix[indices]`, with a gradient that is the same in every run on the CPU.

    Indexing adds up a repeated row's gradients in the order that threads reach them, so a seed would not repeat a run.
    """
    return functional.embedding(indices, matrix)


def route(logits: torch.Tensor, config: ModelConfig) -> Routing:
    weights, chosen = logits[:, : config.experts].float().softmax(1).topk(config.active_experts)
    if config.normalised_routing:
        weights = weights / weights.sum(1, keepdim=True)
    if config.shared_experts:
        shared = torch.arange(config.experts, config.all_experts, device=logits.device).expand(len(logits), -1)
        gate = logits[:, -1:].float().sigmoid() if config.shared_gate else weights.new_ones(())
        chosen, weights = torch.cat([chosen, shared], 1), torch.cat([weights, gate.expand(shared.shape)], 1)
    return Routing(chosen, weights, config.all_experts)


class ExpertsLinear(nn.Module):
    """One projection of all the experts, [experts x out, in]. Only the repair of stage 2 gives one a bias."""

    bias: nn.Parameter | None

    def __init__(self, weight: torch.Tensor, is_down: bool) -> None:
        super().__init__()
        self.weight, self.is_down = nn.Parameter(weight), is_down
        self.register_parameter("bias", None)

    def forward(self, x: torch.Tensor, *, routing: Routing) -> torch.Tensor:
        y = routing.product(x, self.weight, self.is_down)
        return y if self.bias is None else y + routing.of_passed(self.bias).view_as(y).to(y.dtype)


class InputGains(nn.Module):
    """What stage 2 takes for the norm of the experts, so that it changes nothing that the router reads.

    It follows the real norm, and does nothing until repair gives it a weight and a bias.
    """

    weight: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("weight", None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x) if self.weight is None else x * self.weight  # A view has a gradient of its own.


class Mixture(nn.Module):
    def __init__(self, config: ModelConfig, weights: dict[str, torch.Tensor], activation: nn.Module) -> None:
        super().__init__()
        self.sizes, self.act_fn = config, activation
        self.router, self.input_gains = linear_of(weights["router"]), InputGains()
        self.gate_proj, self.up_proj = (ExpertsLinear(weights[name], False) for name in ("gate_proj", "up_proj"))
        self.down_proj = ExpertsLinear(weights["down_proj"], True)

    def routing(self, x: torch.Tensor) -> Routing:
        return route(self.router(x.flatten(0, -2)), self.sizes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The router's weights come before `down`, so that a threshold there takes more from the lesser experts."""
        routing, x = self.routing(x), self.input_gains(x)
        hidden = self.act_fn(self.gate_proj(x, routing=routing)) * self.up_proj(x, routing=routing)
        return self.down_proj(routing.weighted(hidden), routing=routing)


def linear_of(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


def mixture_of(family: Family, block: nn.Module) -> Any:
    return family.mixture and block.get_submodule(family.mixture.module)


def routed(family: Family, block: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, dict[str, Routing]]:
    """Return what the gate and `up` read where `x` is the MLP's input, and the keyword arguments of its projections."""
    mixture = mixture_of(family, block)
    return (mixture.input_gains(x), {"routing": mixture.routing(x)}) if mixture else (x, {})


def among_all_neurons(values: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Return the inputs of `down` with a column for each neuron of the layer. `options` are those of its call."""
    return options["routing"].among_all(values) if "routing" in options else values
