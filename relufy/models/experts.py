"""A mixture of experts that hooks see as one gated MLP, whose neurons are those of a token's active experts.

Rules, sparsity counts and calibration therefore find the same sites in it as in a dense MLP. The router is not a site,
and stays exact.
"""

from functools import cached_property

import torch
from torch import nn
from torch.nn import functional

from relufy.models.spec import SWISH_BETA, MlpSpec

MIN_ROUTING_SUM = 1e-20  # Sigmoids can all underflow.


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

    def mixed(self, by_expert: torch.Tensor) -> torch.Tensor:
        """From [experts x size], return each token's weighted sum over its experts, [tokens, size]."""
        return self.weighted(self.gather(by_expert)).unflatten(1, (self.chosen.shape[1], -1)).sum(1)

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


def route(
    logits: torch.Tensor, mlp: MlpSpec, correction_bias: torch.Tensor | None = None, scales: torch.Tensor | None = None
) -> Routing:
    if correction_bias is None:
        weights, chosen = logits[:, : mlp.experts].float().softmax(1).topk(mlp.active_experts)
    else:
        scores = logits[:, : mlp.experts].float().sigmoid()
        weights = scores.gather(1, chosen := (scores + correction_bias).topk(mlp.active_experts).indices)
    if mlp.normalized_routing:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=MIN_ROUTING_SUM)
    if mlp.routing_scale != 1:
        weights = weights * mlp.routing_scale
    if scales is not None:
        weights = weights * scales[chosen]
    if mlp.shared_experts:
        shared = torch.arange(mlp.experts, mlp.all_experts, device=logits.device).expand(len(logits), -1)
        gate = logits[:, -1:].float().sigmoid() if mlp.shared_gate else weights.new_ones(())
        chosen, weights = torch.cat([chosen, shared], 1), torch.cat([weights, gate.expand(shared.shape)], 1)
    return Routing(chosen, weights, mlp.all_experts)


def clamped_swish(x: torch.Tensor, limit: float) -> torch.Tensor:
    x = x.clamp(max=limit)
    return x * (SWISH_BETA * x).sigmoid()


def clamped_up(x: torch.Tensor, limit: float) -> torch.Tensor:
    """See `MlpSpec.limit`."""
    return x.clamp(-limit, limit) + 1 if limit else x


class ClampedSwish(nn.Module):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return clamped_swish(x, self.limit)


class ExpertsLinear(nn.Module):
    """One projection of all the experts, [experts x out, in].

    The inputs of `down` already carry the routing weights, so it has an `expert_bias`, which is weighted too.
    """

    bias: nn.Parameter | None
    expert_bias: nn.Parameter | None

    def __init__(self, weight: torch.Tensor, is_down: bool = False, limit: float = 0.0) -> None:
        super().__init__()
        self.weight, self.is_down, self.limit = nn.Parameter(weight), is_down, limit
        self.register_parameter("bias", None)
        self.register_parameter("expert_bias", None)

    def forward(self, x: torch.Tensor, *, routing: Routing) -> torch.Tensor:
        y = routing.matmul(x, self.weight, self.is_down)
        if self.bias is not None:
            y = y + routing.gather(self.bias).view_as(y).to(y.dtype)
        if self.expert_bias is not None:
            y = y + routing.mixed(self.expert_bias).view_as(y).to(y.dtype)
        return clamped_up(y, self.limit)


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
    correction_bias: torch.Tensor | None

    def __init__(self, spec: MlpSpec, tensors: dict[str, torch.Tensor], activation: nn.Module) -> None:
        """`tensors` is its state dict."""
        super().__init__()
        self.spec, self.act_fn = spec, activation
        self.router, self.input_gains = linear_of(tensors["router.weight"]), InputGains()
        self.gate_proj = ExpertsLinear(tensors["gate_proj.weight"])
        self.up_proj = ExpertsLinear(tensors["up_proj.weight"], limit=spec.limit) if spec.gated else None
        self.down_proj = ExpertsLinear(tensors["down_proj.weight"], is_down=True)
        self.register_buffer("correction_bias", tensors.get("correction_bias"))
        for module, _, name in (key.partition(".") for key in tensors):
            if name and getattr(self.get_submodule(module), name, None) is None:
                setattr(self.get_submodule(module), name, nn.Parameter(tensors[f"{module}.{name}"]))

    def router_gains(self) -> torch.Tensor:
        return self.router.get_parameter("gains").float() * self.router.in_features**-0.5

    def routing(self, x: torch.Tensor) -> Routing:
        if self.spec.side_size:
            logits = self.router((x.flatten(0, -2) * self.router_gains()).to(x.dtype))
            return route(logits, self.spec, scales=self.router.get_parameter("expert_scales"))
        if self.correction_bias is None:
            return route(self.router(x.flatten(0, -2)), self.spec)
        with torch.autocast(x.device.type, enabled=False):  # These families route in fp32.
            logits = functional.linear(x.flatten(0, -2).float(), self.router.weight.float())
        return route(logits, self.spec, self.correction_bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Routing weights are applied before `down`, so a threshold there zeroes more in the lower-ranked experts."""
        routing, x = self.routing(x), self.input_gains(x)
        hidden = self.act_fn(self.gate_proj(x, routing=routing))
        if self.up_proj is not None:
            hidden = hidden * self.up_proj(x, routing=routing)
        return self.down_proj(routing.weighted(hidden), routing=routing)


def linear_of(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear
