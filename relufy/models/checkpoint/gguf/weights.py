"""Dequantizes GGUF tensors and writes them with the names and layouts of transformers, one block at a time."""

import copy
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf import ReaderTensor, dequantize
from transformers import AutoModelForCausalLM

from relufy.errors import UserError
from relufy.models.checkpoint.gguf.config import ROPE_FACTORS
from relufy.models.checkpoint.gguf.contents import Contents
from relufy.models.checkpoint.gguf.hybrids import grouped_value_heads
from relufy.models.checkpoint.gguf.names import stored_names
from relufy.tensor_file import save_tensors

CHUNK_WEIGHTS = 1 << 24  # The number of weights held in fp32 at a time.
_INTERLEAVED_ROPE = "llama", "arcee", "granitemoehybrid"
_NORMS_PLUS_ONE = "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"


class Source(NamedTuple):
    tensors: list[ReaderTensor]
    shape: torch.Size  # The parameter's.


Sources = dict[str, dict[str, Source]]  # By shard, then by parameter.


def match_tensors(contents: Contents, config: Any) -> Sources:
    """Map each model parameter to its GGUF tensors. Raise if a tensor is missing, unused or has the wrong shape."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    mismatch = f"The tensors of {contents.path} do not fit its model"
    sources: Sources = defaultdict(dict)
    unused = contents.tensors.keys() - {ROPE_FACTORS}
    for name, parameter in model.named_parameters():
        stored, expected = stored_names(contents, name), parameter.mT if _is_transposed(name, config) else parameter
        if len(stored) == 2:
            expected = expected.chunk(2, _joining_dimension(name))[0]
        for each in stored:
            found = torch.empty(contents.shape(each), device="meta")
            if (found.flatten() if expected.ndim == 1 else found).squeeze().shape != expected.squeeze().shape:
                shape = tuple(expected.shape)
                raise UserError(f"{mismatch}: {each} has the shape {contents.shape(each)}, and not {shape}.")
        shard = ".".join(stored[0].split(".")[:2])
        sources[f"{shard}.safetensors"][name] = Source([contents.tensors[each] for each in stored], parameter.shape)
        unused -= set(stored)
    if unused:
        raise UserError(f"{mismatch}, which does not use {len(unused)} of them, such as {min(unused)}.")
    return sources


def write_weights(folder: Path, sources: Sources, config: Any) -> None:
    for shard, parameters in sources.items():
        weights = {name: _parameter(name, source, config) for name, source in parameters.items()}
        save_tensors(weights, folder / shard, {"format": "pt"})
    weight_map = {name: shard for shard, parameters in sources.items() for name in parameters}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _is_transposed(parameter: str, config: Any) -> bool:
    return config.model_type == "gpt_oss" and parameter.endswith("_proj")


def _joining_dimension(parameter: str) -> int:
    return int(".experts." in parameter)


def _parameter(name: str, source: Source, config: Any) -> torch.Tensor:
    tensors, kind = source.tensors, config.model_type
    if name.endswith("A_log"):  # GGUF stores the decay rates themselves.
        weight = _dequantized(tensors[0], torch.float32).neg().log()
    elif kind in _NORMS_PLUS_ONE and name.endswith("norm.weight") and ".linear_attn." not in name:
        weight = _dequantized(tensors[0], torch.float32) - 1
    elif len(tensors) == 1:
        weight = _dequantized(tensors[0], torch.bfloat16)
    else:
        parts = [_dequantized(each, torch.bfloat16) for each in tensors]
        weight = (
            torch.stack(parts, 2).flatten(1, 2) if kind == "gpt_oss" else torch.cat(parts, _joining_dimension(name))
        )
    weight = (weight.mT if _is_transposed(name, config) else weight).bfloat16().reshape(source.shape)
    if kind in _INTERLEAVED_ROPE and re.search(r"\.[qk]_proj\.", name):
        # For RoPE, llama.cpp pairs adjacent channels of a head, while transformers pairs the two halves of the head.
        return weight.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    return grouped_value_heads(weight, name, config).contiguous()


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
