"""The architecture as the runtime sees it: sizes and flags for the model, and a spec for each layer.

A site is the input of one or more projections: `qkv` and `o` are the mixer's input and output, `up` is the MLP's input,
and `down` is the input of its last projection.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

SITES = ("qkv", "o", "up", "down")
NORMED_SITES = ("qkv", "up")
SIDE_MATRICES = "side_gate", "side_up", "side_down"
PER_LAYER_MATRICES = "per_layer_gate", "per_layer_out"
MAMBA2, GATED_DELTA_NET, SHORT_CONV = RECURRENT_KINDS = "mamba2", "gated-delta-net", "short-conv"
CLAMPED_SWISH, SWISH_BETA = "clamped-swish", 1.702  # x sigmoid(beta x), with x at most `MlpSpec.limit`.
L2_NORM_EPS = 1e-6  # For the queries and keys of Gated DeltaNet.
STATE_STRIP = 32  # Kernels update this many value channels of a recurrent state at a time.


def site_of(matrix: str) -> str:
    """Return the site that one of the runtime's matrices reads."""
    return "up" if matrix in ("gate", "bypass") else matrix


@dataclass(frozen=True)
class AttentionSpec:
    """Attention as a layer's mixer. Layers with the same window share a pool of the KV cache."""

    window: int = 0  # How many tokens a token attends to, itself included. 0 is full attention.
    rope: bool = True  # False in NoPE layers.
    gated: bool = False  # `qkv` ends with a gate for each output channel, whose sigmoid scales it.
    sinks: bool = False  # Each head has a learned score that counts only in the softmax's denominator.
    values_from_keys: bool = False  # `qkv` has no values. They are the keys before their norm and RoPE.
    kv_source: int | None = None  # `qkv` has only queries, which attend to the keys and values of this earlier layer.


@dataclass(frozen=True)
class RecurrentSpec:
    """A recurrent mixer. `qkv` gives the queries, keys and values, then an output gate, and then the rest.

    The first three pass a causal depthwise convolution and SiLU. Each head has a memory S, [key size, value size], that
    decays by exp(time step x decay rate) at every token, is updated, and is read by the query. RMSNorm follows.

    mamba2           S += key (time step x value). The values also skip the memory. SiLU of the gate precedes the norm.
                     The rest are the time steps' logits. (Dao and Gu, arXiv 2405.21060, where B is the key, and C the
                     query.)
    gated-delta-net  S += key beta (value - key S), with L2-normalized queries and keys. SiLU of the gate follows the
                     norm. The rest are the logits of the time steps, then of beta. (Yang et al., arXiv 2412.06464)
    short-conv       Only gate x convolution(rest x values), as in LFM2. It has one head and no groups.
    """

    kind: str
    conv_size: int
    heads: int
    value_size: int
    groups: int = 0  # The heads of a group share their query and key.
    key_size: int = 0
    norm_eps: float = 0.0

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def key_width(self) -> int:
        return self.groups * self.key_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_width + self.width

    @property
    def projected_width(self) -> int:
        rest = {MAMBA2: self.heads, GATED_DELTA_NET: 2 * self.heads, SHORT_CONV: self.width}[self.kind]
        return self.conv_channels + self.width + rest

    @property
    def norm_size(self) -> int:
        return self.width // self.groups if self.kind == MAMBA2 else self.value_size

    @property
    def padded_value_size(self) -> int:
        return self.value_size + -self.value_size % STATE_STRIP

    @property
    def history_size(self) -> int:
        """A state starts with the convolution's latest inputs. The memory follows, in the backend's own order."""
        return (self.conv_size - 1) * self.conv_channels

    @property
    def memory_offset(self) -> int:
        return self.history_size + -self.history_size % STATE_STRIP

    @property
    def state_size(self) -> int:
        return self.memory_offset + self.heads * self.key_size * self.padded_value_size


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP or a mixture of experts. The properties treat a dense MLP as a mixture of one expert."""

    intermediate_size: int  # In a mixture, the neurons of all the experts that one token is routed to.
    gated: bool = True
    experts: int = 0  # Routed experts.
    active_experts: int = 0  # The router's top k.
    normalized_routing: bool = False  # The weights of the top k sum to one.
    shared_experts: int = 0  # A shared expert that is wider than the routed ones counts as several.
    shared_gate: bool = False  # The sigmoid of the router's last output scales the shared experts.
    bypass: bool = False  # A gated, dense MLP adds a linear map of its input to its output. See bypass.py.
    # The router's scores are sigmoids, and a correction bias is added to them to choose experts, as in DeepSeek-V3.
    sigmoid_routing: bool = False
    routing_scale: float = 1.0  # Multiplies the weights of the top k.
    # gpt-oss's experts have this, and biases. The output of `up` is clamped to this magnitude, and then 1 is added.
    limit: float = 0.0
    # The neurons of a dense MLP beside the experts, as in Gemma 4. Each branch has its own norms, and this one no site.
    # The router then has its own gains, and a scale for each expert's weight.
    side_size: int = 0

    @property
    def matrices(self) -> tuple[str, ...]:
        """The runtime's names of its matrices."""
        if not self.intermediate_size:
            return ()
        return ("gate", *["up"] * self.gated, "down", *["bypass"] * self.bypass, *SIDE_MATRICES * bool(self.side_size))

    @property
    def all_experts(self) -> int:
        return self.experts + self.shared_experts or 1

    @property
    def experts_per_token(self) -> int:
        return self.active_experts + self.shared_experts or 1

    @property
    def expert_size(self) -> int:
        return self.intermediate_size // self.experts_per_token

    @property
    def all_neurons(self) -> int:
        return self.all_experts * self.expert_size

    def experts_in(self, matrix: str) -> int:
        """Return how many experts are stacked in the runtime's matrix of that name."""
        return self.all_experts if matrix in ("gate", "up", "down", "neurons.last") else 1

    def active_share(self, matrix: str) -> float:
        """Return the share of that matrix which a token reads without activation sparsity."""
        return self.experts_per_token / self.all_experts if self.experts_in(matrix) > 1 else 1.0


@dataclass(frozen=True)
class LayerSpec:
    """A layer of Nemotron-H has one sublayer: its mixer is None, or its MLP has no neurons."""

    mixer: AttentionSpec | RecurrentSpec | None
    mlp: MlpSpec
    rotation: bool = False  # A matrix changes the basis of the residual stream after the layer. See rotation.py.
    per_layer_input: bool = False  # See `ModelConfig.per_layer_size`.

    @property
    def matrices(self) -> tuple[str, ...]:
        """The runtime's names of its matrices."""
        others = *["rotation"] * self.rotation, *PER_LAYER_MATRICES * self.per_layer_input
        return (*("qkv", "o") * bool(self.mixer), *self.mlp.matrices, *others)

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(site for site in SITES if site in map(site_of, self.matrices))


@dataclass(frozen=True)
class ModelConfig:
    specs: tuple[LayerSpec, ...]
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    rms_norm: bool = False
    parallel_residual: bool = False  # Attention and the MLP both read the block's input.
    post_norm: bool = False  # The residual stream is normalized after each sublayer, not before it.
    input_norms: bool = True  # Without them, sublayers read the residual stream itself.
    output_norms: bool = False  # A sublayer's output is normalized before it is added to the residual stream.
    final_norm: bool = True
    head_norms: bool = False  # QK-norm for each head, before RoPE.
    projection_norms: bool = False  # QK-norm over all of a token's heads as one vector.
    score_divisor: float = 0.0  # Attention scores are divided by its square root. 0 means the head size.
    score_cap: float = 0.0
    logit_cap: float = 0.0
    embedding_scale: float = 1.0
    short_context: int = 0  # With LongRoPE, a longer sequence uses the long table at all its positions.
    # Queries are multiplied by 1 + beta * log(1 + position // span).
    query_beta: float = 0.0
    query_span: int = 0
    # If these are set, they replace `kv_heads` and `head_size` in the layers without a sliding window.
    full_kv_heads: int = 0
    full_head_size: int = 0
    value_norms: bool = False  # RMSNorm without gains for each head's values.
    # After its MLP, each layer gates an embedding of this size, projects it, and adds it to the residual stream.
    per_layer_size: int = 0
    layer_scales: bool = False  # Each layer ends by multiplying the residual stream by a scalar.

    @property
    def layers(self) -> int:
        return len(self.specs)

    @property
    def mlps(self) -> list[MlpSpec]:
        return [spec.mlp for spec in self.specs]

    @property
    def has_experts(self) -> bool:
        return any(mlp.experts for mlp in self.mlps)

    @property
    def score_scale(self) -> float:
        return (self.score_divisor or self.head_size) ** -0.5

    @cached_property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By layer."""
        return {layer: spec.mixer for layer, spec in enumerate(self.specs) if isinstance(spec.mixer, AttentionSpec)}

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer for layer, spec in enumerate(self.specs) if isinstance(spec.mixer, RecurrentSpec)]

    @cached_property
    def recurrent(self) -> RecurrentSpec | None:
        """The mixer of all the recurrent layers."""
        return next((spec.mixer for spec in self.specs if isinstance(spec.mixer, RecurrentSpec)), None)

    def window(self, layer: int) -> int:
        return getattr(self.specs[layer].mixer, "window", 0)

    def for_window(self, window: int) -> "ModelConfig":
        """Return the config with the heads of the layers that have this sliding window."""
        return self if window or not self.full_head_size else self._with_full_heads

    def for_layer(self, layer: int) -> "ModelConfig":
        return self.for_window(self.window(layer))

    @cached_property
    def _with_full_heads(self) -> "ModelConfig":
        return replace(self, kv_heads=self.full_kv_heads, head_size=self.full_head_size)

    @cached_property
    def kv_sources(self) -> list[int]:
        """The layers whose keys and values later layers attend to."""
        return sorted({each.kv_source for each in self.attentions.values() if each.kv_source is not None})

    @property
    def has_plain_attention(self) -> bool:
        """Whether all layers have attention with the same heads, and depend on nothing but the residual stream."""
        return len(self.attentions) == self.layers and not (
            self.full_head_size or self.kv_sources or self.per_layer_size
        )

    @property
    def has_all_sites(self) -> bool:
        return all(spec.sites == SITES for spec in self.specs)

    def mixer_widths(self, layer: int) -> tuple[int, int]:
        """Return the number of outputs of a layer's `qkv`, and the number of inputs of its `o`."""
        if not (mixer := self.specs[layer].mixer):
            return 0, 0
        if isinstance(mixer, RecurrentSpec):
            return mixer.projected_width, mixer.width
        own = self.for_layer(layer)
        width, kv_parts = own.heads * own.head_size, 0 if mixer.kv_source is not None else 2 - mixer.values_from_keys
        return width * (1 + mixer.gated) + kv_parts * own.kv_heads * own.head_size, width

    @property
    def widest_qkv(self) -> int:
        return max(self.mixer_widths(layer)[0] for layer in range(self.layers))


def soft_cap(values: torch.Tensor, cap: float) -> torch.Tensor:
    """Apply tanh soft-capping. A cap of 0 means none."""
    return (values / cap).tanh() * cap if cap else values
