"""The GGUF file: sizes, vocabulary and tensors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import torch

from relufy.errors import UserError
from relufy.models.families.table import family_of

MAGIC = b"PWRI"  # llama.cpp refuses it, where it would run a plain GGUF with SiLU and not say so


def describe_model(path: Path, architecture: str, config: Any, tokenizer: Any) -> Any:
    writer, family = gguf.GGUFWriter(path, architecture, use_temp_file=True), family_of(config)
    sizes = family.config
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(sizes.context)
    writer.add_embedding_length(sizes.hidden_size)
    writer.add_feed_forward_length(sizes.mlps[0].intermediate_size)
    writer.add_block_count(sizes.layers)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    (writer.add_layer_norm_rms_eps if sizes.rms_norm else writer.add_layer_norm_eps)(sizes.norm_eps)
    if family.rotary:
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_float32("powerinfer.sparse_threshold", 0.0)
    _add_vocabulary(writer, tokenizer, sizes.vocab)
    return writer


def write_tensors(writer: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        stored = tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32).contiguous()
        if not stored.isfinite().all():
            raise UserError(f"'{name}' is not finite in fp16, which PowerInfer needs. Use --format relufy.")
        writer.add_tensor(name, stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with writer.path.open("r+b") as file:
        file.write(MAGIC)


def _add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    """PowerInfer knows GPT-2's byte-level merges, and Llama 2's pieces with scores."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    by_pieces = spec["model"].get("byte_fallback")
    if spec["model"]["type"] != "BPE" or not (by_pieces or "ByteLevel" in json.dumps(spec["pre_tokenizer"])):
        raise UserError("PowerInfer reads only tokenizers like GPT-2's or Llama 2's. Use --format relufy.")
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    kinds = {index: gguf.TokenType.UNUSED for index in range(size) if index not in by_id}
    for added in spec["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    if by_pieces:
        bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
        kinds |= {index: gguf.TokenType.BYTE for index, token in enumerate(tokens) if token in bytes_}
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(spec["model"]["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(spec["model"]["merges"]))) for token in tokens])
    else:
        writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_tokenizer_model("llama" if by_pieces else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(index, gguf.TokenType.NORMAL) for index in range(size)])
    for name in ("bos", "eos", "unk"):
        if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(index)
