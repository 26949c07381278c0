"""From a transformers model to the runtime's manifest and tensors, one layer at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from relufy.errors import UserError
from relufy.formats.assembly import OUTER, ROUTER, ROUTER_NORM, Tensors, layer_group, layer_norms
from relufy.formats.generation_config import settings_of
from relufy.formats.manifest import IN_OUT, Manifest, layouts_for
from relufy.models.checkpoint.gguf.padding import unpadded_vocabulary
from relufy.models.experts import mixture_of
from relufy.models.families.family import Family
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.predictors import FIRING, NEURONS, LayerPredictors
from relufy.models.tokenizer.chat_template import ChatTemplate
from relufy.models.tokenizer.loading import vocabulary_hash

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# The others' tables change with every length of the text. LongRoPE has just two.
_FIXED_ROPE = {"default", "linear", "llama3", "yarn", "longrope"}


def check_runnable(config: Any) -> None:
    """Refuse, by name, any setting that the runtime would otherwise ignore."""
    family = family_of(config)
    settings = [name for name, present in family.unsupported.items() if present]
    if (activation := history_of(config).activation) not in _ACTIVATIONS:
        settings.append(f"{family.activation_key}={activation}")
    settings += [f"rope_type={rope}" for rope in sorted(family.rope_types(config) - _FIXED_ROPE)]
    if family.rope_by_window and "longrope" in family.rope_types(config):
        settings.append("rope_type=longrope for one kind of layer")
    if settings:
        raise UserError(
            f"The runtime does not implement {', '.join(settings)}, which {config.name_or_path} uses. "
            "relufy.load_model can still run it through transformers."
        )


def describe(model: Any, tokenizer: Any, predictors: Sequence[LayerPredictors] = ()) -> Manifest:
    family, history = family_of(model.config), history_of(model.config)
    windowed = [bool(family.config.window(layer)) for layer in range(family.config.layers)]
    frequencies, scale = _rope(model, family, all(windowed))
    window_frequencies, window_scale = (
        _rope(model, family, True) if family.rope_by_window and any(windowed) else ([], 1.0)
    )
    forms = [layer.forms for layer in predictors]
    kinds = zip(history.plan.layers, forms or [{}] * family.config.layers, strict=True)
    usable_ids = family.config.vocab
    if tokenizer is not None:
        usable_ids = min(max(unpadded_vocabulary(tokenizer).values()) + 1, usable_ids)
    return Manifest(
        config=family.config,
        history=history,
        activation=str(history.plan.kind) if history.plan.stage else _ACTIVATIONS[str(history.activation)],
        layouts=[layouts_for(rules, bool(family.up), predicted) for rules, predicted in kinds],
        rope_frequencies=_long_rope(model, short) if (short := family.config.short_context) else frequencies,
        long_rope_frequencies=_long_rope(model, short + 1) if short else [],
        rope_scale=scale,
        window_rope_frequencies=window_frequencies,
        window_rope_scale=window_scale,
        tied_head=model.get_output_embeddings().weight is model.get_input_embeddings().weight and not family.project_in,
        stop_ids=_stop_ids(model, tokenizer),
        usable_ids=usable_ids,
        vocabulary_hash=None if tokenizer is None else vocabulary_hash(tokenizer, usable_ids),
        generation=settings_of(model.generation_config),
        predictors=forms,
    )


def group_tensors(
    model: Any, manifest: Manifest, group: str, dtype: torch.dtype, predictors: Sequence[LayerPredictors] = ()
) -> Tensors:
    """One group's tensors: matrices in `dtype`, and vectors in fp32. Predictors and routers stay as they are."""
    family, extras = family_of(model.config), Tensors()
    if group == OUTER:
        tensors = _outer_tensors(model, family, manifest.tied_head)
    else:
        index = [layer_group(index) for index in range(family.config.layers)].index(group)
        order = predictors[index].order(family.config) if predictors else None
        tensors = _layer_tensors(family.blocks_of(model)[index], family, manifest.layouts[index], order)
        if family.mixture:
            extras[ROUTER] = mixture_of(family, family.blocks_of(model)[index]).router.weight.data
        for name, tensor in predictors[index].tensors.items() if predictors else ():
            by_neuron = name in (FIRING, f"{NEURONS}.last", f"{NEURONS}.last.bias")
            extras[name] = tensor[order] if by_neuron and order is not None else tensor
    return extras | {
        name: tensor.detach().to(dtype if tensor.ndim == 2 else torch.float32).contiguous()
        for name, tensor in tensors.items()
        if tensor is not None
    }


def projections_of(block: Any, family: Family, name: str) -> list[Any]:
    """Those that the runtime's matrix of that name stacks."""
    return family.readers(block, "qkv") if name == "qkv" else [block.get_submodule(getattr(family, name))]


def weights_of(matrix: torch.Tensor, family: Family, name: str, layout: str) -> torch.Tensor:
    """The way back: from one of the runtime's matrices to its projections' stacked [out, in] weights."""
    weights = _transposed(matrix, family.config.stacked(name)) if layout == IN_OUT else matrix
    return weights[order.argsort()] if name == "qkv" and (order := _qkv_order(family)) is not None else weights


def _stop_ids(model: Any, tokenizer: Any) -> list[int]:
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
    """Return the frequencies for a text of that length. The model holds only those of the last text that it saw."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS["longrope"](model.config, seq_len=length)[0].tolist()


def _outer_tensors(model: Any, family: Family, tied_head: bool) -> dict[str, Any]:
    norm = _norm_tensors(model.base_model, family, ["final_norm"])
    tensors = {name: vector * family.logit_scale for name, vector in norm.items() if vector is not None}
    tensors["embedding"] = model.get_input_embeddings().weight
    if not tied_head:
        tensors["head"] = model.get_output_embeddings().weight
    if family.project_in and family.project_out:  # multiplied in, so that the runtime has no such step
        inward, outward = (
            model.base_model.get_submodule(path).weight for path in (family.project_in, family.project_out)
        )
        tensors["embedding"] = tensors["embedding"].float() @ inward.float().T
        tensors["head"] = tensors["head"].float() @ outward.float()
    if family.positions:
        tensors["positions"] = model.base_model.get_submodule(family.positions).weight[family.position_offset :]
    return tensors


def _layer_tensors(block: Any, family: Family, layouts: dict[str, str], neurons: torch.Tensor | None) -> dict[str, Any]:
    tensors = _norm_tensors(block, family, layer_norms(family.config))
    if family.mixture and (gains := mixture_of(family, block).input_gains).weight is not None:
        norm = tensors["mlp_norm"]
        tensors |= {ROUTER_NORM: norm, "mlp_norm": norm * family.gains(gains), "mlp_norm.bias": gains.bias}
    for name, layout in layouts.items():
        weight, bias = family.stacked(projections_of(block, family, name))
        order = {"qkv": _qkv_order(family), "o": None}.get(name, neurons)
        if order is not None and name == "down":
            weight = weight[:, order]
        elif order is not None:
            weight, bias = weight[order], None if bias is None else bias[order]
        weight = _transposed(weight, family.config.stacked(name)) if layout == IN_OUT else weight
        tensors |= {name: weight, f"{name}.bias": bias}
    return tensors


def _transposed(matrix: torch.Tensor, experts: int) -> torch.Tensor:
    """Each expert's part is transposed by itself, so that its weights stay together."""
    return matrix.unflatten(0, (experts, -1)).mT.flatten(0, 1)


def _norm_tensors(owner: Any, family: Family, names: Iterable[str]) -> dict[str, Any]:
    """Copies, because two sites may share a norm, and safetensors refuses shared memory."""
    tensors: dict[str, Any] = {}
    for name in names:
        if path := getattr(family, name):
            norm = owner.get_submodule(path)
            tensors |= {name: family.gains(norm), f"{name}.bias": norm.bias.clone() if hasattr(norm, "bias") else None}
    return tensors


def _qkv_order(family: Family) -> torch.Tensor | None:
    """Return the model's row for each of the runtime's, if they differ.

    The runtime has all queries first, and rotates by halves. Scores are the same in any order of the channels.
    """
    config = family.config
    heads = torch.arange((config.heads + 2 * config.kv_heads) * config.head_size).view(-1, config.head_size)
    if family.qkv_by_group:
        groups = heads.unflatten(0, (config.kv_heads, -1))
        return torch.cat([groups[:, :-2].flatten(), groups[:, -2].flatten(), groups[:, -1].flatten()])
    if not family.interleaved_rope:
        return None
    rotated = heads[: -config.kv_heads, : family.interleaved_rope]
    rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1))
    return heads.flatten()
