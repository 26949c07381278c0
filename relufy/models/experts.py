"""A mixture of experts that hooks see as one gated MLP, whose neurons are those of a token's active experts.

Rules, sparsity counts and calibration therefore find the same sites in it as in a dense MLP. The router is not a site,
and stays exact.
"""

from functools import cached_property

import torch
from torch import nn
from torch.nn import functional

from relufy.models.spec import MlpSpec


class Routing:
    """Each token's experts and their weights, both [tokens, experts per token], out of `experts` in all."""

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
        """Split [..., experts per token x expert size] into each expert's [its tokens, expert size]."""
        return neurons.reshape(len(self.order), -1)[self.order].split(self.counts)

    def scatter(self, neurons: torch.Tensor) -> torch.Tensor:
        """Expand [..., experts per token x expert size] to [..., experts x expert size], with zeros elsewhere."""
        active = neurons.reshape(*self.chosen.shape, -1)
        every = active.new_zeros(len(active), self.experts, active.shape[2])
        return every.scatter_(1, self.chosen[..., None].expand_as(active), active).view(*neurons.shape[:-1], -1)

    def gather(self, by_neuron: torch.Tensor) -> torch.Tensor:
        """From [experts x expert size], select each token's [tokens, experts per token x expert size]."""
        return _rows(by_neuron.view(self.experts, -1), self.chosen).flatten(1)

    def weighted(self, neurons: torch.Tensor) -> torch.Tensor:
        return (neurons.reshape(*self.chosen.shape, -1) * self.weights[..., None].to(neurons.dtype)).view_as(neurons)

    def summed(self, neurons: torch.Tensor) -> torch.Tensor:
        """Return each neuron's sum over the tokens that were routed to its expert, [experts x expert size]."""
        return torch.cat([part.sum(0) for part in self.by_expert(neurons)])

    def matmul(self, x: torch.Tensor, weight: torch.Tensor, is_down: bool = False) -> torch.Tensor:
        """Multiply by [experts x out, in]. `down` sums its experts' outputs, and other projections concatenate them."""
        active = self.chosen.shape[1]
        inputs = self.by_expert(x) if is_down else _rows(x.flatten(0, -2), self.order // active).split(self.counts)
        outputs = torch.cat(list(map(functional.linear, inputs, weight.chunk(self.experts))))
        outputs = outputs[self.order.argsort()].view(*x.shape[:-1], active, -1)
        return outputs.sum(-2) if is_down else outputs.flatten(-2)


def _rows(matrix: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `matrix[indices]`, with a deterministic gradient on the CPU.

    Indexing sums a repeated row's gradients in the order that threads reach them, so a seed would not repeat a run.
    """
    return functional.embedding(indices, matrix)


def route(logits: torch.Tensor, mlp: MlpSpec) -> Routing:
    weights, chosen = logits[:, : mlp.experts].float().softmax(1).topk(mlp.active_experts)
    if mlp.normalized_routing:
        weights = weights / weights.sum(1, keepdim=True)
    if mlp.shared_experts:
        shared = torch.arange(mlp.experts, mlp.all_experts, device=logits.device).expand(len(logits), -1)
        gate = logits[:, -1:].float().sigmoid() if mlp.shared_gate else weights.new_ones(())
        chosen, weights = torch.cat([chosen, shared], 1), torch.cat([weights, gate.expand(shared.shape)], 1)
    return Routing(chosen, weights, mlp.all_experts)


class ExpertsLinear(nn.Module):
    """One projection of all the experts, [experts x out, in]. It has a bias only after stage 2's repair."""

    bias: nn.Parameter | None

    def __init__(self, weight: torch.Tensor, is_down: bool) -> None:
        super().__init__()
        self.weight, self.is_down = nn.Parameter(weight), is_down
        self.register_parameter("bias", None)

    def forward(self, x: torch.Tensor, *, routing: Routing) -> torch.Tensor:
        y = routing.matmul(x, self.weight, self.is_down)
        return y if self.bias is None else y + routing.gather(self.bias).view_as(y).to(y.dtype)


class InputGains(nn.Module):
    """The module that stage 2 treats as the experts' norm, so that the router's input does not change.

    It follows the real norm, and is the identity until repair gives it a weight and a bias.
    """

    weight: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("weight", None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x) if self.weight is None else x * self.weight  # A view has a gradient of its own.


class Mixture(nn.Module):
    def __init__(self, spec: MlpSpec, weights: dict[str, torch.Tensor], activation: nn.Module) -> None:
        super().__init__()
        self.spec, self.act_fn = spec, activation
        self.router, self.input_gains = linear_of(weights["router"]), InputGains()
        self.gate_proj, self.up_proj = (ExpertsLinear(weights[name], False) for name in ("gate_proj", "up_proj"))
        self.down_proj = ExpertsLinear(weights["down_proj"], True)

    def routing(self, x: torch.Tensor) -> Routing:
        return route(self.router(x.flatten(0, -2)), self.spec)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Routing weights are applied before `down`, so a threshold there zeroes more in the lower-ranked experts."""
        routing, x = self.routing(x), self.input_gains(x)
        hidden = self.act_fn(self.gate_proj(x, routing=routing)) * self.up_proj(x, routing=routing)
        return self.down_proj(routing.weighted(hidden), routing=routing)


def linear_of(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
