"""Saving a checkpoint: an ordinary Hugging Face folder with a `relufy` block in config.json."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers.core_model_loading import revert_weight_conversion

from relufy.models.block import Block
from relufy.models.checkpoint.card import write_checkpoint_card
from relufy.models.checkpoint.originals import without_paths
from relufy.models.checkpoint.portable import save_config, save_tokenizer
from relufy.models.checkpoint.source import BlockSource, check_finite, name_in
from relufy.models.checkpoint.weight_files import Tensors
from relufy.models.families.table import family_of
from relufy.models.history import History
from relufy.models.remote.generate import write_remote_code
from relufy.models.tokenizer.loading import has_chat_template
from relufy.tensor_file import save_tensors

SHARD_SIZE = "5GB"  # Linux refuses a copy-on-write mapping of a file that is larger than RAM.


def file_tensors(model: Any, state: Tensors) -> Tensors:
    """Convert part of a state dict to the default layout of transformers' files, which version 4 also reads."""
    check_finite(state.items(), "the result")
    if model.config.tie_word_embeddings:
        head = name_in(model, model.get_output_embeddings()) + ".weight"
        state = {name: tensor for name, tensor in state.items() if name != head}
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, state).items()}


def block_file_tensors(source: BlockSource, block: Block) -> Tensors:
    """Return the tensors that a checkpoint stores for one of `source`'s blocks, which may have been changed."""
    state = block.module.state_dict(prefix=source.block_prefix(block.layer))
    return file_tensors(source.model, {name: source.cast(name, tensor).cpu() for name, tensor in state.items()})


def outer_file_tensors(source: BlockSource) -> Tensors:
    state = source.outer().state_dict()
    return file_tensors(source.model, {name: tensor for name, tensor in state.items() if not tensor.is_meta})


def save_checkpoint(folder: Path, model: Any, history: History, tokenizer: Any, tensors: Tensors) -> None:
    """`tensors` come from `file_tensors`. They are not copied, so they may be memory-mapped and larger than RAM."""
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=SHARD_SIZE)
    save_description(folder, model, history, max(tensors.values(), key=torch.Tensor.numel).dtype, tokenizer)
    for file, names in split.filename_to_tensors.items():
        save_tensors({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    # `save_pretrained` refuses many published generation configs, which set a temperature without do_sample.
    model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)


def save_description(folder: Path, model: Any, history: History, dtype: torch.dtype, tokenizer: Any) -> None:
    """Write config.json, the code that it names, the model card and the license."""
    config = deepcopy(model.config)
    without_paths(history).write_to(config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
    if needs_code := history.needs_relufy(family_of(config)):
        write_remote_code(folder, model, config, history)
    save_config(config, folder)
    write_checkpoint_card(folder, model.config.name_or_path, history, needs_code, has_chat_template(tokenizer))
