"""Saves configs and tokenizers so that transformers 4 and transformers 5 read them identically.

Version 5 writes only its own keys. Version 4 raises on some of them and silently uses its defaults for the others, such
as a RoPE base of 10,000. Version 5 still reads the keys of version 4, so those keys work in both.
"""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

from relufy.models.checkpoint.location import read_json_object

GENERIC_TOKENIZER = "PreTrainedTokenizerFast"  # This class loads tokenizer.json unchanged.
_GRANITE_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_SLOW_TOKENIZER_FILES = "tokenizer.model", "vocab.json", "merges.txt"


def save_config(config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    stored = read_json_object(path := folder / "config.json")
    stored["torch_dtype"] = stored.get("dtype")
    if stored.get("rope_parameters") and stored["model_type"] != "gemma4_text":  # Version 4 has no Gemma 4.
        stored |= _rope_keys(stored["model_type"], stored["rope_parameters"])
    if stored["model_type"] == "granitemoehybrid":
        stored["layer_types"] = [_GRANITE_LAYER_TYPES.get(each, each) for each in config.layer_types]
        if tuple(getattr(config, "time_step_limit", None) or ()) == (0, math.inf):
            del stored["time_step_limit"]  # Version 4 cannot read version 5's infinity.
    if stored["model_type"] == "qwen3_moe":
        stored["num_experts"] = stored.pop("num_local_experts", config.num_experts)
    _write(path, stored)


def _rope_keys(model_type: str, rope: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings under the keys of version 4.

    They must hold every value, because version 5 prefers `rope_scaling` to `rope_parameters`.
    """
    scaling = dict(rope.get("full_attention", rope))
    keys = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if model_type == "gpt_neox":
        keys = {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys["partial_rotary_factor"]}
    elif model_type == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    scaling.pop("type", None)
    if scaling["rope_type"] == "default":
        return keys | {"rope_scaling": None}
    # These configs check the number of keys, and accept only the legacy key "type".
    if model_type in ("phi3", "olmo2"):
        scaling["type"] = scaling.pop("rope_type")
    if model_type == "phi3":  # Phi-3 has this key at the top level of its config.
        scaling.pop("original_max_position_embeddings", None)
    return keys | {"rope_scaling": scaling}


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():  # A pure Python tokenizer has already saved its own files.
        return
    stored = read_json_object(path := folder / "tokenizer_config.json")
    # In version 4, `extra_special_tokens` maps names to tokens, and the plain list has a different key.
    stored.pop("model_specific_special_tokens", None)
    standard = type(tokenizer).SPECIAL_TOKENS_ATTRIBUTES
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if name not in standard}
    if listed := stored.pop("extra_special_tokens", None):
        stored["additional_special_tokens"] = listed
    elif named:  # Version 5 would drop the list if both were present. The names are also stored as top-level keys.
        stored["extra_special_tokens"] = named
    # By default, version 4 also returns token_type_ids, which `generate` rejects.
    stored["model_input_names"] = tokenizer.model_input_names
    stored |= _class_keys(tokenizer, stored)
    if _copy_slow_files(tokenizer, folder):  # A slow tokenizer does not read tokenizer.json.
        stored["added_tokens_decoder"] = {
            str(index): token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()
        }
    _write(path, stored)


def _class_keys(tokenizer: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return a tokenizer class that both versions have, with arguments that preserve the tokenizer.json pipeline."""
    kind = stored["tokenizer_class"]
    pipeline = tokenizer.backend_tokenizer
    # Version 4 overwrites the pre-tokenizer's `add_prefix_space` with the value in the config.
    prefixes = getattr(pipeline.pre_tokenizer, "add_prefix_space", False)
    keys: dict[str, Any] = {"add_prefix_space": True} if prefixes else {}
    if kind == "TokenizersBackend" or (kind == "LlamaTokenizer" and stored.get("add_prefix_space") is False):
        return keys | {"tokenizer_class": GENERIC_TOKENIZER}
    if kind in ("LlamaTokenizer", "CodeLlamaTokenizer"):  # Any other value makes version 4 look for tokenizer.model.
        keys["add_prefix_space"] = None
    if kind == "LlamaTokenizer":  # `legacy` adds a space after special tokens. Version 5 reads it but does not save it.
        keys["legacy"] = tokenizer.legacy
    # The classes of version 4 rebuild the post-processor from these two keys, and some add a BOS by default.
    added = pipeline.encode("a").special_tokens_mask or [0]
    return keys | {"add_bos_token": bool(added[0]), "add_eos_token": bool(added[-1])}


def _copy_slow_files(tokenizer: Any, folder: Path) -> bool:
    """Copy the original's files for `use_fast=False` and llama.cpp's converter. Return whether there were any."""
    paths = (tokenizer.init_kwargs.get(key) for key in ("vocab_file", "merges_file"))
    files = [Path(each) for each in paths if each and os.path.isfile(each)]
    return any([shutil.copyfile(file, folder / file.name) for file in files if file.name in _SLOW_TOKENIZER_FILES])


def _write(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
