"""A GGUF file as a model. transformers' loader unpacks it once, into a checkpoint in the cache."""

import copy
import json
import logging
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

from relufy.cache import cache_folder
from relufy.errors import UserError, first_line
from relufy.models.fingerprint import digest
from relufy.output import sync

CACHE_VERSION = 2
ARCHITECTURES = "llama", "qwen2", "qwen3", "qwen3moe", "gemma3"
ROPE_FACTORS, QUANTISED = "rope_freqs.weight", "quantised.json"
# All of Llama 3's scalings have these. A file holds only the factors that come of them.
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA3_27B_LAYERS = 62  # llama.cpp knows that model, whose scores have a scale of their own, by this.
# With these pre-tokenizers, a word in the vocabulary stays whole, and BOS leads a text unless the file says otherwise.
LIKE_LLAMA3 = "llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral"
log = logging.getLogger(__name__)


def unpacked(name: str) -> str:
    """Return the folder of the file's checkpoint."""
    file = Path(name).resolve()
    return _unpacked(file, digest(CACHE_VERSION, (found := file.stat()).st_ino, found.st_size, found.st_ctime_ns))


@cache
def _unpacked(file: Path, stamp: str) -> str:
    root = cache_folder() / "gguf" / digest(str(file))
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        if not (root / stamp).exists():
            shutil.rmtree(root, ignore_errors=True)  # It is of a file that was there before.
            (draft := root / "partial").mkdir(parents=True, exist_ok=True)
            try:
                _unpack(file, draft)
                sync(draft.iterdir())
                draft.rename(root / stamp)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    if kinds := json.loads((root / stamp / QUANTISED).read_bytes()):
        log.warning(
            f"{file.name} is quantised ({', '.join(kinds)}), and counts as the original. Its error adds to any KL that "
            "relufy reports, so start from the unquantised model if you have it."
        )
    return str(root / stamp)


def _unpack(file: Path, folder: Path) -> None:
    from gguf import GGUFReader
    from transformers import AutoConfig, AutoModelForCausalLM, GgufConfig, PreTrainedConfig

    where, options = str(file.parent), {"gguf_file": str(file)}
    try:
        reader = GGUFReader(file)
        corrections = _corrections(file, reader)
        log.warning(f"Unpacking {file.name} into {folder.parent}. Later runs reuse it.", extra={"notice": True})
        config = AutoConfig.for_model(**PreTrainedConfig.get_config_dict(where, **options)[0] | corrections)
        model, report = AutoModelForCausalLM.from_pretrained(
            where,
            config=copy.deepcopy(config),
            dtype=torch.bfloat16,
            quantization_config=GgufConfig(dequantize=True),
            output_loading_info=True,
            **options,
        )
        tokenizer = _tokenizer(file, reader)
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged file raises whatever NumPy or transformers meets first.
        raise UserError(f"Cannot read {file}, which may be cut off or no GGUF file: {first_line(error)}") from error
    _check_whole(file, reader, model, report)
    config.dtype, config.name_or_path = torch.bfloat16, ""
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file({name: each.data.contiguous() for name, each in model.named_parameters()}, folder / "model.safetensors")
    kinds = {each.tensor_type.name for each in reader.tensors} - {"F32", "F16", "BF16"}
    (folder / QUANTISED).write_text(json.dumps(sorted(kinds)))


def _corrections(file: Path, reader: Any) -> dict[str, Any]:
    """Return the settings that transformers' loader passes over, which would leave it with another model."""
    stated = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("tokenizer.")}
    if stated.get("split.count", 1) > 1:
        raise UserError(f"{file} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")
    kind = stated["general.architecture"]
    own = {key.removeprefix(f"{kind}."): value for key, value in stated.items()}
    if kind not in ARCHITECTURES or (kind == "llama" and own.get("expert_count")):
        kind += " with experts" * (kind == "llama")
        raise UserError(
            f"{file} has the architecture '{kind}'. Known in GGUF files: {', '.join(ARCHITECTURES)}. "
            "Give the model's Hugging Face folder or id."
        )
    per_head = own["embedding_length"] // own["attention.head_count"]
    vocab = next(int(each.shape[1]) for each in reader.tensors if each.name == "token_embd.weight")
    found = {"head_dim": own.get("attention.key_length", per_head), "vocab_size": vocab}
    if kind == "qwen3moe":
        found["moe_intermediate_size"] = own["expert_feed_forward_length"]
    if kind == "gemma3":
        found["query_pre_attn_scalar"] = per_head if own["block_count"] == GEMMA3_27B_LAYERS else found["head_dim"]
        found["rope_local_base_freq"] = own.get("rope.freq_base_swa", 10_000.0)
        found["final_logit_softcapping"] = own.get("final_logit_softcapping")
    if (scaling := own.get("rope.scaling.type", "none")) != "none":
        found["rope_scaling"] = {"rope_type": scaling, "factor": own["rope.scaling.factor"]}
        if scaling == "yarn":
            found["rope_scaling"]["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    if (factors := _rope_factors(reader)) is not None:
        found["rope_scaling"] = {"rope_type": "llama3", "factor": factors.max().item()} | LLAMA3_ROPE
    return found


def _tokenizer(file: Path, reader: Any) -> Any:
    """llama.cpp infers some settings from the pre-tokenizer's name, and transformers' loader leaves those out."""
    from transformers import PreTrainedTokenizerFast

    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=str(file))
    core, kind = tokenizer.backend_tokenizer, (field := reader.get_field("tokenizer.ggml.pre")) and field.contents()
    if kind in LIKE_LLAMA3:
        core.model.ignore_merges = True
        if tokenizer.bos_token and not reader.get_field("tokenizer.ggml.add_bos_token"):
            tokenizer.add_bos_token = True
    if kind == "smollm":
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), core.pre_tokenizer])
    return tokenizer


def _rope_factors(reader: Any) -> torch.Tensor | None:
    return next((torch.tensor(each.data) for each in reader.tensors if each.name == ROPE_FACTORS), None)


def _check_whole(file: Path, reader: Any, model: Any, report: dict[str, Any]) -> None:
    """transformers drops the tensors that it has no place for, and fills those that it lacks with random numbers."""
    stored = sum(int(each.n_elements) for each in reader.tensors if each.name != ROPE_FACTORS)
    if report["missing_keys"] or stored != model.num_parameters():
        raise UserError(f"{file} has {stored:,} weights, which do not fit the {model.num_parameters():,} of its model.")
    if (factors := _rope_factors(reader)) is not None:
        plain = model.config.rope_parameters["rope_theta"] ** -(torch.arange(len(factors)) / len(factors))
        if not torch.allclose(plain / factors, model.base_model.rotary_emb.inv_freq.float(), rtol=1e-3, atol=0):
            raise UserError(f"{file} scales RoPE in another way than Llama 3. Give the model's Hugging Face folder.")
