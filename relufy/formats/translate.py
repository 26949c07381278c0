"""Translating a transformers model to the runtime's manifest and tensors, one layer at a time."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import torch

from relufy.errors import UserError
from relufy.formats import assembly
from relufy.formats.generation_config import settings_of
from relufy.formats.groups import ROUTER, Group, rest_in_int8
from relufy.formats.manifest import IN_OUT, Manifest, layouts_for
from relufy.formats.recurrent import mixer_vectors, projection_order
from relufy.formats.weight_formats import Codebook, Int8
from relufy.formats.weights import Matrix
from relufy.models.block import Block
from relufy.models.checkpoint.gguf.padding import unpadded_vocabulary
from relufy.models.families.family import Family
from relufy.models.families.table import family_of
from relufy.models.history import History, history_of
from relufy.models.plan import SQUARED
from relufy.models.predictors import FIRING, NEURONS, LayerPredictors
from relufy.models.spec import CLAMPED_SWISH
from relufy.models.tokenizer.chat_template import ChatTemplate
from relufy.models.tokenizer.loading import vocabulary_hash

if TYPE_CHECKING:
    from relufy.models.checkpoint.source import BlockSource

_ACTIVATIONS = {
    "relu": "relu",
    SQUARED: SQUARED,
    CLAMPED_SWISH: CLAMPED_SWISH,
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# The other types' tables change with every sequence length. LongRoPE has just two.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn", "longrope", "proportional"}


def unsupported_settings(config: Any) -> list[str]:
    """Return the model's settings that the runtime does not implement."""
    family = family_of(config)
    settings = [name for name, present in family.unsupported.items() if present]
    if (activation := history_of(config).activation) not in _ACTIVATIONS:
        settings.append(f"{family.activation_key}={activation}")
    settings += [f"rope_type={rope}" for rope in sorted(family.rope_types(config) - _FIXED_ROPE)]
    if family.rope_by_window and "longrope" in family.rope_types(config):
        settings.append("rope_type=longrope for one kind of layer")
    return settings


def check_runnable(config: Any) -> None:
    if settings := unsupported_settings(config):
        raise UserError(
            f"The runtime does not implement {', '.join(settings)}, which {config.name_or_path} uses. "
            "relufy.load_model can still run it through transformers."
        )


def describe(
    model: Any, tokenizer: Any, predictors: Sequence[LayerPredictors] = (), history: History | None = None
) -> Manifest:
    """Return a model's manifest, by default with its own history. Its parameters may be on the meta device."""
    family, history = family_of(model.config), history or history_of(model.config)
    windowed = [bool(mixer.window) for mixer in family.config.attentions.values()]
    frequencies, scale = _rope(model, family, all(windowed))
    window_frequencies, window_scale = (
        _rope(model, family, True) if family.rope_by_window and any(windowed) else ([], 1.0)
    )
    forms = [layer.forms for layer in predictors]
    layers = zip(history.plan.layers, family.config.specs, forms or [{}] * family.config.layers, strict=True)
    usable_ids = family.config.vocab
    if tokenizer is not None:
        usable_ids = min(max(unpadded_vocabulary(tokenizer).values()) + 1, usable_ids)
    return Manifest(
        config=family.config,
        history=history,
        activation=str(history.plan.kind) if history.plan.stage else _ACTIVATIONS[str(history.activation)],
        layouts=[layouts_for(rules, spec, predicted) for rules, spec, predicted in layers],
        rope_frequencies=_long_rope(model, short) if (short := family.config.short_context) else frequencies,
        long_rope_frequencies=_long_rope(model, short + 1) if short else [],
        rope_scale=scale,
        window_rope_frequencies=window_frequencies,
        window_rope_scale=window_scale,
        tied_head=bool(model.config.tie_word_embeddings) and not family.project_in,
        stop_ids=stop_ids_of(model, tokenizer),
        usable_ids=usable_ids,
        vocabulary_hash=None if tokenizer is None else vocabulary_hash(tokenizer, usable_ids),
        generation=settings_of(model.generation_config),
        predictors=forms,
    )


def float_group(
    source: "BlockSource",
    manifest: Manifest,
    layer: int | None,
    dtype: torch.dtype | None = None,
    predictors: Sequence[LayerPredictors] = (),
) -> Group:
    """Read a layer's group, or the outer one. Matrices are in `dtype`, by default their own, and vectors in fp32."""
    if layer is None:
        return outer_group(source.outer(), manifest, dtype or source.dtype)
    own_predictors = predictors[layer] if predictors else None
    return block_group(source.stored_block(layer), manifest, dtype or source.dtype, own_predictors)


def int8_group(source: "BlockSource", manifest: Manifest, layer: int | None) -> Group:
    return rest_in_int8(float_group(source, manifest, layer))


def outer_group(model: Any, manifest: Manifest, dtype: torch.dtype) -> Group:
    family, base = family_of(model.config), model.base_model
    norm = _norm_tensors(family, "final_norm", base.get_submodule(family.final_norm)) if family.final_norm else {}
    tensors = {name: vector * family.logit_scale for name, vector in norm.items() if vector is not None}
    tensors["embedding"] = model.get_input_embeddings().weight
    if not manifest.tied_head:
        tensors["head"] = model.get_output_embeddings().weight
    if family.project_in and family.project_out:  # They are folded in, so that the runtime needs no such step.
        tensors["embedding"] = tensors["embedding"].float() @ base.get_submodule(family.project_in).weight.float().T
        tensors["head"] = tensors["head"].float() @ base.get_submodule(family.project_out).weight.float()
    if family.positions:
        tensors["positions"] = base.get_submodule(family.positions).weight[family.position_offset :]
    if paths := family.per_layer:
        table, projection, per_layer_norm = map(base.get_submodule, astuple(paths))
        tensors |= {assembly.TABLE: table.weight, assembly.PROJECTION: projection.weight}
        tensors[assembly.PROJECTION_NORM] = family.gains(per_layer_norm)
    return _as_group(tensors, dtype)


def block_group(
    block: Block, manifest: Manifest, dtype: torch.dtype, predictors: LayerPredictors | None = None
) -> Group:
    """Return a layer's group. Its router and predictors keep their own formats."""
    tensors: dict[str, Any] = {assembly.CARRIER: block.carrier}
    neurons = predictors.order(block.mlp) if predictors else None
    for name in assembly.layer_norms(block.config, block.layer):
        tensors |= _norm_tensors(block.family, name, block.get(name))
    if block.mixture and (gains := block.norm("up")).weight is not None:
        norm = tensors["mlp_norm"]
        tensors |= {
            assembly.ROUTER_NORM: norm,
            "mlp_norm": norm * block.family.gains(gains),
            "mlp_norm.bias": getattr(gains, "bias", None),
        }
    if (spec := block.recurrent) and (paths := block.family.recurrent):
        vectors = mixer_vectors(spec, *map(block.module.get_submodule, (paths.module, paths.conv)))
        tensors |= {f"{assembly.RECURRENCE}.{name}": vector for name, vector in vectors.items()}
    orders = {"qkv": qkv_order(block), "gate": neurons, "up": neurons, "down": neurons}
    for name, layout in manifest.layouts[block.layer].items():
        weight, bias = block.stacked(block.projections(name))
        if (order := orders.get(name)) is not None and name == "down":
            weight = weight[:, order]
        elif order is not None:
            weight, bias = weight[order], None if bias is None else bias[order]
        weight = _transposed(weight, block.mlp.experts_in(name)) if layout == IN_OUT else weight
        tensors |= {name: weight.to(dtype).contiguous(), f"{name}.bias": bias}
    if block.family.layer_scale:
        tensors[assembly.LAYER_SCALE] = block.module.get_buffer(block.family.layer_scale)
    if block.family.sinks:
        tensors[assembly.SINKS] = block.module.get_parameter(block.family.sinks)
    if mixture := block.mixture:
        tensors |= {f"{ROUTER}.bias": mixture.router.bias, assembly.CORRECTION_BIAS: mixture.correction_bias}
        tensors[assembly.EXPERT_BIAS] = mixture.down_proj.expert_bias
        if block.mlp.side_size:
            tensors[assembly.ROUTER_NORM] = mixture.router_gains()
            tensors[assembly.EXPERT_SCALES] = mixture.router.expert_scales
    router = {ROUTER: Matrix.of_floats(block.mixture.router.weight.data)} if block.mixture else {}
    return {**_as_group(tensors, dtype), **router, **(_predictor_group(block, predictors) if predictors else {})}


def projection_weights(matrix: torch.Tensor, block: Block, name: str, layout: str) -> torch.Tensor:
    """The inverse of `block_group` for one matrix: return its projections' stacked [out, in] weights."""
    weights = _transposed(matrix, block.mlp.experts_in(name)) if layout == IN_OUT else matrix
    return weights[order.argsort()] if name == "qkv" and (order := qkv_order(block)) is not None else weights


def _as_group(tensors: dict[str, Any], dtype: torch.dtype) -> Group:
    present = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
    matrices = {name: tensor.to(dtype).contiguous() for name, tensor in present.items() if tensor.ndim == 2}
    for name, matrix in matrices.items() if dtype == torch.float16 else ():
        if not torch.stack(matrix.aminmax()).isfinite().all():
            raise UserError(f"'{name}' is not finite in fp16, which it overflows. Use --weights bf16.")
    return {name: Matrix.of_floats(matrices[name]) if name in matrices else present[name].float() for name in present}


def _predictor_group(block: Block, predictors: LayerPredictors) -> Group:
    """In a predictors file, every matrix has group scales, and one that has no levels is int8."""
    tensors, order = dict(predictors.tensors), predictors.order(block.mlp)
    if order is not None:
        by_neuron = tensors.keys() & {FIRING, f"{NEURONS}.last", f"{NEURONS}.last.bias"}
        tensors |= {name: tensors[name][order] for name in by_neuron}
    matrices, width = dict[str, Matrix](), block.config.hidden_size
    for kind, form in predictors.forms.items():
        for part, columns in ({"first": width, "last": form.rank} if form.rank else {"last": width}).items():
            rows, levels = tensors.pop(f"{kind}.{part}"), tensors.pop(f"{kind}.{part}.levels", None)
            matrices[f"{kind}.{part}"] = Matrix(rows, Int8(columns) if levels is None else Codebook(columns, levels))
    return {**tensors, **matrices}


def stop_ids_of(model: Any, tokenizer: Any) -> list[int]:
    named = [model.generation_config.eos_token_id, model.config.eos_token_id]
    named += [] if tokenizer is None else [tokenizer.eos_token_id, ChatTemplate(tokenizer).turn_end()]
    return sorted({token for each in named for token in (each if isinstance(each, list) else [each])} - {None})


def _rope(model: Any, family: Family, windowed: bool) -> tuple[list[float], float]:
    if not family.rotary:
        return [], 1.0
    rotary = model.base_model.get_submodule(family.rotary)
    kind = ("sliding_attention_" if windowed else "full_attention_") if family.rope_by_window else ""
    return getattr(rotary, f"{kind}inv_freq").tolist(), float(getattr(rotary, f"{kind}attention_scaling"))


def _long_rope(model: Any, length: int) -> list[float]:
    """Return the frequencies for that sequence length. The model holds only those of its latest call."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS["longrope"](model.config, seq_len=length)[0].tolist()


def _transposed(matrix: torch.Tensor, experts: int) -> torch.Tensor:
    """Transpose each expert's part separately, so that its weights stay together."""
    return matrix.unflatten(0, (experts, -1)).mT.flatten(0, 1)


def _norm_tensors(family: Family, name: str, norm: Any) -> dict[str, Any]:
    """Return copies, because two sites may share a norm, and safetensors refuses shared memory."""
    return {name: family.gains(norm), f"{name}.bias": norm.bias.clone() if hasattr(norm, "bias") else None}


def qkv_order(block: Block) -> torch.Tensor | None:
    """Return the model's row for each of the runtime's, if they differ.

    The runtime has all queries first, and applies RoPE by halves. Attention scores do not depend on channel order.
    """
    family, config = block.family, block.config
    if block.recurrent:
        return projection_order(block.recurrent)
    if block.layer not in config.attentions:
        return None
    if config.attentions[block.layer].gated:  # transformers has each head's gate after its query.
        rows, width = torch.arange(config.mixer_widths(block.layer)[0]), 2 * config.heads * config.head_size
        queries, gates = rows[:width].view(config.heads, 2, -1).unbind(1)
        return torch.cat([queries.flatten(), rows[width:], gates.flatten()])
    heads = torch.arange((config.heads + 2 * config.kv_heads) * config.head_size).view(-1, config.head_size)
    if family.qkv_by_group:
        groups = heads.unflatten(0, (config.kv_heads, -1))
        return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
    if not family.interleaved_rope:
        return None
    rotated = heads[: -config.kv_heads, : family.interleaved_rope]
    rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1))
    return heads.flatten()
