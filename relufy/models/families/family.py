"""What an entry of the family table says: where a model's sites are, and which flags its block needs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

SITES = ("qkv", "o", "up", "down")
NORMED_SITES = ("qkv", "up")


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and flags of the runtime's one block."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    rms_norm: bool = False
    parallel_residual: bool = False  # attention and the MLP both read the block's input
    post_norm: bool = False  # each sublayer is followed by a norm of the stream, and not led by one
    output_norms: bool = False  # what each sublayer adds is normed first
    final_norm: bool = True
    head_norms: bool = False  # each query and key is normed before it is rotated
    windows: tuple[int, ...] = ()  # by layer, how many tokens one attends to, itself among them. 0 is all
    score_divisor: float = 0.0  # scores are divided by its root. 0 is the head's size
    score_cap: float = 0.0
    logit_cap: float = 0.0
    embedding_scale: float = 1.0
    input_norms: bool = True  # without them, sublayers read the stream itself
    projection_norms: bool = False  # all of a token's queries are normed as one vector, and so are its keys
    nope_layers: tuple[int, ...] = ()  # these rotate nothing
    short_context: int = 0  # in LongRoPE, a longer text has the long table at all its positions
    # A query is multiplied by 1 + beta log(1 + position // span).
    query_beta: float = 0.0
    query_span: int = 0
    # In a mixture of experts, `intermediate_size` counts the neurons of all the experts that one token passes.
    experts: int = 0  # that the router chooses from
    active_experts: int = 0
    normalised_routing: bool = False  # the weights of the chosen experts add up to one
    shared_experts: int = 0  # every token passes these. A wider one counts as several
    shared_gate: bool = False  # the router's last output, through a sigmoid, weighs them

    @property
    def all_experts(self) -> int:
        """A dense MLP is the case of one."""
        return self.experts + self.shared_experts or 1

    @property
    def experts_passed(self) -> int:
        return self.active_experts + self.shared_experts or 1

    @property
    def expert_size(self) -> int:
        return self.intermediate_size // self.experts_passed

    @property
    def all_neurons(self) -> int:
        return self.all_experts * self.expert_size

    def stacked(self, matrix: str) -> int:
        """Return how many experts the runtime's matrix of that name holds, one after another."""
        return self.all_experts if matrix in ("gate", "up", "down", "neurons.last") else 1

    def share_passed(self, matrix: str) -> float:
        """Return the share of that matrix which a token reads if it has no zeros."""
        return self.experts_passed / self.all_experts if self.stacked(matrix) > 1 else 1.0

    @property
    def score_scale(self) -> float:
        return (self.score_divisor or self.head_size) ** -0.5

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0


def site_of(matrix: str) -> str:
    """Return the site that one of the runtime's matrices reads."""
    return "up" if matrix == "gate" else matrix


@dataclass(frozen=True)
class MixturePaths:
    """Where transformers keeps a block's mixture of experts, which mixture.py puts its own module in the place of."""

    module: str
    router: str
    shared: tuple[str, ...] = ()  # the shared expert's gate and `up`, which may be fused, and then its `down`
    shared_gate: str | None = None


@dataclass(frozen=True, kw_only=True)
class Family:
    """One model's entry. Modules are named by their path in transformers."""

    config: ModelConfig
    activation_key: str
    # From the base model.
    blocks: str
    final_norm: str | None
    rotary: str | None = None
    positions: str | None = None
    project_in: str | None = None  # from narrower embeddings to the width
    project_out: str | None = None
    # From a block.
    attention_norm: str | None
    qkv: tuple[str, ...]
    o: str
    mlp_norm: str | None
    gate: str  # whatever feeds the activation
    up: str | None = None  # the second factor of a gated MLP
    activation: str
    down: str
    fused_gate_up: str | None = None  # one projection in transformers, which fused.py parts into `gate` and `up`
    mixture: MixturePaths | None = None
    query_norm: str | None = None
    key_norm: str | None = None
    q_proj_norm: str | None = None  # see `ModelConfig.projection_norms`
    k_proj_norm: str | None = None
    after_attention_norm: str | None = None  # see `ModelConfig.post_norm` and `ModelConfig.output_norms`
    after_mlp_norm: str | None = None

    position_offset: int = 0
    qkv_by_group: bool = False  # fused as (queries, key, value) for each KV head, not as all queries first
    interleaved_rope: int = 0  # this many of a head's first channels are rotated in adjacent pairs, not by halves
    transposed: bool = False  # matrices are stored [in, out]
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    # The runtime has neither of these. Its stream is the model's over the first, and its final norm has the second.
    residual_scale: float = 1.0  # of what each sublayer adds
    logit_scale: float = 1.0
    rope_by_window: bool = False  # layers with a window have a rotary table of their own
    powerinfer: str | None = None  # its name for the architecture
    # Settings that the runtime does not implement, and whether this model has them.
    unsupported: dict[str, bool] = field(default_factory=dict)

    def blocks_of(self, model: Any) -> nn.ModuleList:
        return model.base_model.get_submodule(self.blocks)

    def readers(self, block: nn.Module, site: str) -> list[nn.Module]:
        """The projections whose input is `site`."""
        paths = {"qkv": self.qkv, "o": (self.o,), "up": (self.gate, self.up), "down": (self.down,)}[site]
        return [block.get_submodule(path) for path in paths if path]

    def norm(self, block: nn.Module, site: str) -> nn.Module:
        """The module whose output the site's projections read."""
        mlp_norm = f"{self.mixture.module}.input_gains" if self.mixture else self.mlp_norm
        path = {"qkv": self.attention_norm, "up": mlp_norm}[site]
        return block.get_submodule(path) if path else nn.Identity()

    def gains(self, norm: Any) -> torch.Tensor:
        return norm.weight.data.float() + self.norm_offset

    def output_gains(self, block: nn.Module, site: str) -> torch.Tensor | None:
        """Those of the norm that the output of `o` or `down` passes on its way to the stream, if there is one."""
        path = {"o": self.after_attention_norm, "down": self.after_mlp_norm}[site]
        return self.gains(block.get_submodule(path)) if path and self.config.output_norms else None

    def head_of(self, model: Any) -> nn.Module:
        """From the last block's output to the logits, before their cap."""
        before = map(model.base_model.get_submodule, filter(None, (self.final_norm, self.project_out)))
        return nn.Sequential(*before, _Scale(self.logit_scale), model.get_output_embeddings())

    def head_inputs(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        """Return what the output embeddings turn into the logits before their cap, [rows, tokens, their width]."""
        return model.base_model(input_ids=ids, use_cache=False)[0] * self.logit_scale

    def rope_types(self, config: Any) -> set[str]:
        if not self.rotary:
            return set()
        tables = config.rope_parameters.values() if self.rope_by_window else [config.rope_parameters]
        return {table["rope_type"] for table in tables}

    def matrix(self, projection: Any) -> torch.Tensor:
        """A projection's weights as an [out, in] view, or for a mixture, [experts x out, in]."""
        return projection.weight.data.T if self.transposed else projection.weight.data

    def stacked(self, projections: list[Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Projections that share an input, as one [out, in] matrix and its bias."""
        weight = torch.cat([self.matrix(projection) for projection in projections])
        return weight, None if projections[0].bias is None else torch.cat([each.bias.data for each in projections])


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factor


def capped(values: torch.Tensor, cap: float) -> torch.Tensor:
    """A soft cap, unless it is 0."""
    return (values / cap).tanh() * cap if cap else values
