"""Dequantizes GGUF tensors and writes them with the names and layouts of transformers, one block at a time."""

import copy
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from gguf import ReaderTensor, dequantize
from transformers import AutoModelForCausalLM

from relufy.errors import UserError
from relufy.models.checkpoint.gguf.config import ROPE_FACTORS
from relufy.models.checkpoint.gguf.contents import Contents
from relufy.tensor_file import save_tensors

CHUNK_WEIGHTS = 1 << 24  # The number of weights held in fp32 at a time.
# Maps transformers module names to GGUF names. Where two are listed, their rows are concatenated.
MODULES = {
    "model.embed_tokens": ["token_embd"],
    "model.norm": ["output_norm"],
    "lm_head": ["output"],
    "input_layernorm": ["attn_norm"],
    **{f"self_attn.{name}_proj": [f"attn_{name}"] for name in "qkv"},
    **{f"self_attn.{name}_norm": [f"attn_{name}_norm"] for name in "qk"},
    "self_attn.o_proj": ["attn_output"],
    "post_attention_layernorm": ["ffn_norm"],
    **{f"mlp.{name}_proj": [f"ffn_{name}"] for name in ("gate", "up", "down")},
    "mlp.gate": ["ffn_gate_inp"],
    "mlp.experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "mlp.experts.down_proj": ["ffn_down_exps"],
}
GEMMA_MODULES = MODULES | {
    "post_attention_layernorm": ["post_attention_norm"],
    "pre_feedforward_layernorm": ["ffn_norm"],
    "post_feedforward_layernorm": ["post_ffw_norm"],
}
_PARAMETER = re.compile(r"(?:model\.layers\.(?P<block>\d+)\.)?(?P<module>.+?)(?P<kind>\.weight|\.bias)?")

# Maps a shard name, then a parameter name, to the GGUF tensors that make up the parameter.
Sources = dict[str, dict[str, list[ReaderTensor]]]


def match_tensors(contents: Contents, config: Any) -> Sources:
    """Map each model parameter to its GGUF tensors. Raise if a tensor is missing, unused or has the wrong shape."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    modules = GEMMA_MODULES if contents.architecture == "gemma3" else MODULES
    mismatch = f"The tensors of {contents.path} do not fit its model"
    sources: Sources = defaultdict(dict)
    unused = contents.tensors.keys() - {ROPE_FACTORS}
    for name, parameter in model.named_parameters():
        parts = _PARAMETER.fullmatch(name)
        assert parts
        prefix = f"blk.{parts['block']}." if parts["block"] else ""
        stored = [f"{prefix}{each}{parts['kind'] or '.weight'}" for each in modules[parts["module"]]]
        expected_shape = tuple(parameter.chunk(2, dim=1)[0].shape if len(stored) == 2 else parameter.shape)
        for each in stored:
            if contents.shape(each) != expected_shape:
                raise UserError(f"{mismatch}: {each} has the shape {contents.shape(each)}, and not {expected_shape}.")
        sources[f"{prefix or stored[0] + '.'}safetensors"][name] = [contents.tensors[each] for each in stored]
        unused -= set(stored)
    if unused:
        raise UserError(f"{mismatch}, which does not use {len(unused)} of them, such as {min(unused)}.")
    return sources


def write_weights(folder: Path, sources: Sources, config: Any) -> None:
    for shard, parameters in sources.items():
        weights = {name: _parameter(tensors, config) for name, tensors in parameters.items()}
        save_tensors(weights, folder / shard, {"format": "pt"})
    weight_map = {name: shard for shard, parameters in sources.items() for name in parameters}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _parameter(tensors: list[ReaderTensor], config: Any) -> torch.Tensor:
    if len(tensors) > 1:
        return torch.cat([_dequantized(each, torch.bfloat16) for each in tensors], dim=1)
    (tensor,) = tensors
    if config.model_type == "gemma3_text" and tensor.name.endswith("norm.weight"):
        return (_dequantized(tensor, torch.float32) - 1).bfloat16()  # GGUF stores Gemma's norm weights as 1 + w.
    weight = _dequantized(tensor, torch.bfloat16)
    if config.model_type == "llama" and re.search(r"\.attn_[qk]\.", tensor.name):
        # For RoPE, llama.cpp pairs adjacent channels of a head, while transformers pairs the two halves of the head.
        return weight.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    return weight


def _dequantized(tensor: ReaderTensor, dtype: torch.dtype) -> torch.Tensor:
    weight = torch.empty(tuple(map(int, reversed(tensor.shape))), dtype=dtype)
    rows = weight.view(-1, weight.shape[-1])
    stored = tensor.data.reshape(-1, tensor.data.shape[-1])
    step = max(1, CHUNK_WEIGHTS // rows.shape[1])
    for start in range(0, len(rows), step):
        try:
            rows[start : start + step] = torch.tensor(dequantize(stored[start : start + step], tensor.tensor_type))
        except NotImplementedError as error:
            raise UserError(
                f"The GGUF tensor {tensor.name} has the type {tensor.tensor_type.name}, which the gguf package cannot "
                "dequantize. Give a file with another quantization."
            ) from error
    return weight
