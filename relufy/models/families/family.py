"""An entry of the family table: a model's `ModelConfig`, and where transformers keeps each of its modules."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from relufy.models.spec import ModelConfig

# transformers would ignore any plan but plain stage 1. This unknown name stops it on every route.
NEEDS_RELUFY = "relu_needs_relufy_load_model"
_ROPE_GUARD = f":{NEEDS_RELUFY}"


@dataclass(frozen=True)
class RecurrentPaths:
    """Where transformers keeps a block's recurrent mixer."""

    module: str
    qkv: tuple[str, ...]
    o: str
    conv: str

    @staticmethod
    def within(module: str, *inputs: str, conv: str = "conv1d") -> "RecurrentPaths":
        qkv = tuple(f"{module}.{name}" for name in inputs)
        return RecurrentPaths(module, qkv, f"{module}.out_proj", f"{module}.{conv}")


@dataclass(frozen=True)
class PerLayerPaths:
    """Where the base model keeps what makes the layers' own inputs."""

    table: str
    projection: str
    norm: str


@dataclass(frozen=True)
class MixturePaths:
    """Where transformers keeps a block's mixture of experts, which mixture.py replaces with its own module."""

    module: str
    router: str
    shared: tuple[str, ...] = ()  # The shared expert's gate and `up`, which may be fused, and then its `down`.
    shared_gate: str | None = None
    interleaved: bool = False  # Experts are [in, out], with the gate and `up` in alternate columns. All have biases.
    returns_scores: bool = False
    # Gemma 4's block calls this module itself, and passes its result to `module`, which holds only the experts.
    separate_router: str | None = None
    # The path of each further vector of the block that `Mixture` holds, by its name there.
    vectors: dict[str, str] = field(default_factory=dict)

    @property
    def experts(self) -> str:
        return self.module if self.separate_router else f"{self.module}.experts"


@dataclass(frozen=True, kw_only=True)
class Family:
    """Modules are named by their path in transformers."""

    config: ModelConfig
    activation_key: str | None  # The key of config.json that names the MLP's activation function.
    # If there is no such key, or other modules read it too, transformers always builds the model with this one.
    fixed_activation: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # They replace config.json's, and build the same model.
    # Relative to the base model.
    blocks: str
    final_norm: str | None
    rotary: str | None = None
    positions: str | None = None
    project_in: str | None = None  # From narrower embeddings to the hidden size.
    project_out: str | None = None
    per_layer: PerLayerPaths | None = None
    # Relative to a block.
    attention_norm: str | None
    qkv: tuple[str, ...]
    o: str
    mlp_norm: str | None
    query_norm: str | None = None  # See `ModelConfig.head_norms`.
    key_norm: str | None = None
    q_proj_norm: str | None = None  # See `ModelConfig.projection_norms`.
    k_proj_norm: str | None = None
    sinks: str | None = None
    after_attention_norm: str | None = None  # See `ModelConfig.post_norm` and `ModelConfig.output_norms`.
    after_mlp_norm: str | None = None
    per_layer_gate: str | None = None  # See `ModelConfig.per_layer_size`.
    per_layer_out: str | None = None
    per_layer_norm: str | None = None
    layer_scale: str | None = None
    side_norm: str | None = None  # See `MlpSpec.side_size`.
    side_gate: str | None = None
    side_up: str | None = None
    side_down: str | None = None
    after_side_norm: str | None = None
    after_experts_norm: str | None = None
    # In the layers with a dense MLP.
    gate: str  # The projection that feeds the activation function, whether or not the MLP is gated.
    up: str | None = None  # The second factor of a gated MLP.
    activation: str
    down: str
    fused_gate_up: str | None = None  # One projection in transformers, which fused.py splits into `gate` and `up`.
    size_key: str = "intermediate_size"  # The key of config.json that counts a gated MLP's neurons.
    bias_key: str | None = None  # The key of config.json that gives the readers of `bias_sites` biases.
    bias_sites: tuple[str, ...] = ()
    # In the layers with experts.
    mixture: MixturePaths | None = None
    # In the recurrent layers.
    recurrent: RecurrentPaths | None = None

    position_offset: int = 0
    blocks_take_positions: bool = True
    qkv_by_group: bool = False  # Fused as (queries, key, value) for each KV head, not with all queries first.
    interleaved_rope: int = 0  # This many of a head's first channels are rotated in adjacent pairs, not by halves.
    transposed: bool = False  # Weights are stored as [in, out].
    norm_offset: float = 0.0  # A norm multiplies by its weight plus this.
    # The runtime has neither of these scales. Its residual stream is the model's divided by the first, and the second
    # is folded into its final norm.
    residual_scale: float = 1.0  # Multiplies each sublayer's output.
    logit_scale: float = 1.0
    rope_by_window: bool = False  # Sliding-window layers have their own RoPE table.
    powerinfer: str | None = None  # PowerInfer's name for the architecture.
    # Settings that the runtime does not implement, and whether this model uses them.
    unsupported: dict[str, bool] = field(default_factory=dict)

    @property
    def mlp(self) -> str:
        """The path of a gated MLP's module."""
        return self.down.rpartition(".")[0]

    def activation_in(self, config: Any) -> str:
        return self.fixed_activation or getattr(config, str(self.activation_key))

    def set_activation(self, config: Any, name: str | None) -> None:
        """Name the MLP's activation function in the config as far as the family can, or else `NEEDS_RELUFY`."""
        if self.activation_key:
            setattr(config, self.activation_key, name if name == NEEDS_RELUFY else self.fixed_activation or name)
        else:
            rope = config.rope_parameters
            rope["rope_type"] = rope["rope_type"].removesuffix(_ROPE_GUARD) + _ROPE_GUARD * (name == NEEDS_RELUFY)

    def block_modules(self, model: Any) -> nn.ModuleList:
        return model.base_model.get_submodule(self.blocks)

    def gains(self, norm: Any) -> torch.Tensor:
        """Return the factors by which a norm multiplies its channels."""
        return norm.weight.data.float() + self.norm_offset

    def head_inputs(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        """Return the input of the LM head, [batch, tokens, width], with the logit scale applied."""
        return model.base_model(input_ids=ids, use_cache=False)[0] * self.logit_scale

    def rope_types(self, config: Any) -> set[str]:
        if not self.rotary:
            return set()
        tables = config.rope_parameters.values() if self.rope_by_window else [config.rope_parameters]
        return {table["rope_type"].removesuffix(_ROPE_GUARD) for table in tables}
