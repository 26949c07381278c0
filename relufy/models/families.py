"""The family table: for each architecture, where its sites are and which flags its block needs.

No other file branches on a model type.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

SITES = ("qkv", "o", "up", "down")


@dataclass(frozen=True)
class Shape:
    """The sizes and flags of the runtime's one block."""

    layers: int
    width: int
    neurons: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    rms_norm: bool = False
    parallel_residual: bool = False  # attention and the MLP both read the block's input


@dataclass(frozen=True, kw_only=True)
class Family:
    """One model's entry. Modules are named by their path in transformers."""

    shape: Shape
    activation_key: str
    # From the base model.
    blocks: str
    final_norm: str
    rotary: str | None = None
    positions: str | None = None
    # From a block.
    attention_norm: str
    qkv: tuple[str, ...]
    o: str
    mlp_norm: str
    gate: str  # whatever feeds the activation
    up: str | None = None  # the second factor of a gated MLP
    activation: str
    down: str

    position_offset: int = 0
    qkv_by_group: bool = False  # fused as (queries, key, value) for each KV head, not as all queries first
    transposed: bool = False  # matrices are stored [in, out]
    post_norm: bool = False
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
        return block.get_submodule({"qkv": self.attention_norm, "up": self.mlp_norm}[site])

    def matrix(self, projection: Any) -> torch.Tensor:
        """A projection's weights as an [out, in] view."""
        return projection.weight.data.T if self.transposed else projection.weight.data

    def stacked(self, projections: list[Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Projections that share an input, as one [out, in] matrix and its bias."""
        weight = torch.cat([self.matrix(projection) for projection in projections])
        return weight, None if projections[0].bias is None else torch.cat([each.bias.data for each in projections])


def _shape(config: Any, **particular: Any) -> Shape:
    common = {
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_size": config.hidden_size // config.num_attention_heads,
        "vocab": config.vocab_size,
        "context": config.max_position_embeddings,
    }
    return Shape(**(common | particular))


def _llama(config: Any) -> Family:
    return Family(
        shape=_shape(
            config,
            neurons=config.intermediate_size,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            norm_eps=config.rms_norm_eps,
            rms_norm=True,
        ),
        activation_key="hidden_act",
        blocks="layers",
        final_norm="norm",
        rotary="rotary_emb",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        o="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        activation="mlp.act_fn",
        down="mlp.down_proj",
        powerinfer="llama",
    )


def _falcon(config: Any) -> Family:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        norms = "input_layernorm", "post_attention_layernorm"
    elif new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    else:
        norms = "input_layernorm", "input_layernorm"
    return Family(
        shape=_shape(
            config,
            neurons=config.ffn_hidden_size,
            kv_heads=config.num_kv_heads if new or not config.multi_query else 1,
            norm_eps=config.layer_norm_epsilon,
            parallel_residual=config.parallel_attn,
        ),
        activation_key="activation",
        blocks="h",
        final_norm="ln_f",
        rotary="rotary_emb",
        attention_norm=norms[0],
        qkv=("self_attention.query_key_value",),
        o="self_attention.dense",
        mlp_norm=norms[1],
        gate="mlp.dense_h_to_4h",
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        qkv_by_group=True,
        powerinfer="falcon",
        unsupported={"alibi": config.alibi},
    )


def _opt(config: Any) -> Family:
    return Family(
        shape=_shape(config, neurons=config.ffn_dim, norm_eps=1e-5),
        activation_key="activation_function",
        blocks="decoder.layers",
        final_norm="decoder.final_layer_norm",
        positions="decoder.embed_positions",
        attention_norm="self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        o="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        gate="fc1",
        activation="activation_fn",
        down="fc2",
        position_offset=2,
        powerinfer="opt",
        post_norm=not config.do_layer_norm_before,
        unsupported={
            "do_layer_norm_before=false": not config.do_layer_norm_before,
            "word_embed_proj_dim": config.word_embed_proj_dim != config.hidden_size,
            "_remove_final_layer_norm": config._remove_final_layer_norm,
            "layer_norm_elementwise_affine=false": not config.layer_norm_elementwise_affine,
        },
    )


def _gpt_neox(config: Any) -> Family:
    return Family(
        shape=_shape(
            config,
            neurons=config.intermediate_size,
            norm_eps=config.layer_norm_eps,
            parallel_residual=config.use_parallel_residual,
        ),
        activation_key="hidden_act",
        blocks="layers",
        final_norm="final_layer_norm",
        rotary="rotary_emb",
        attention_norm="input_layernorm",
        qkv=("attention.query_key_value",),
        o="attention.dense",
        mlp_norm="post_attention_layernorm",
        gate="mlp.dense_h_to_4h",
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        qkv_by_group=True,
    )


def _gpt2(config: Any) -> Family:
    return Family(
        shape=_shape(config, neurons=config.n_inner or 4 * config.n_embd, norm_eps=config.layer_norm_epsilon),
        activation_key="activation_function",
        blocks="h",
        final_norm="ln_f",
        positions="wpe",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        o="attn.c_proj",
        mlp_norm="ln_2",
        gate="mlp.c_fc",
        activation="mlp.act",
        down="mlp.c_proj",
        transposed=True,
        unsupported={
            "scale_attn_weights=false": not config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
            "add_cross_attention": config.add_cross_attention,
        },
    )


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "falcon": _falcon,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "opt": _opt,
}


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type](config)
