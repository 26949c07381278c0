"""Unpacks a GGUF file into a Hugging Face checkpoint, without reading any other file."""

import logging
from pathlib import Path

import yaml
from gguf import GGUFReader
from transformers import GenerationConfig

from relufy.errors import UserError, first_line
from relufy.models.checkpoint.gguf.config import check_supported, model_config
from relufy.models.checkpoint.gguf.contents import Contents
from relufy.models.checkpoint.gguf.hybrids import split_joined
from relufy.models.checkpoint.gguf.ollama import correct_ollama_metadata
from relufy.models.checkpoint.gguf.parts import parts_of
from relufy.models.checkpoint.gguf.tokenizer import Vocabulary
from relufy.models.checkpoint.gguf.weights import match_tensors, write_weights
from relufy.output import CARD

VISION_TENSORS = "v.", "mm."  # Ollama stores the vision encoder and its projector in the text model's file.
_CARD_KEYS = {"general.license": "license", "general.license.name": "license_name"}
_CARD_KEYS |= {"general.license.link": "license_link", "general.languages": "language"}
log = logging.getLogger(__name__)


def unpack(file: Path, folder: Path) -> list[str]:
    """Write the checkpoint to `folder`. Return the warnings to show on each use, worded to follow the file name."""
    try:
        return _unpack(_read(file), folder)
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:  # A corrupt file can cause any kind of exception in NumPy or transformers.
        raise UserError(f"Cannot read {file}, which may be cut off or no GGUF file: {first_line(error)}") from error


def _read(file: Path) -> Contents:
    readers = list(map(GGUFReader, parts_of(file)))
    if any(reader.byte_order != "I" for reader in readers):
        raise UserError(f"{file} was written for a machine of the other byte order. Give a file for this one.")
    tensors = [each for reader in readers for each in reader.tensors]
    text = {each.name: each for each in tensors if not each.name.startswith(VISION_TENSORS)}
    metadata = {key: field.contents() for key, field in readers[0].fields.items()}
    if (count := metadata.get("split.count") or 1) != len(readers):  # A merged file has a count of 0.
        raise UserError(f"{file} is one of {count} parts. Give them the names that llama-gguf-split gave them.")
    return Contents(file, metadata, text, has_vision=len(text) < len(tensors))


def _unpack(contents: Contents, folder: Path) -> list[str]:
    check_supported(contents)
    correct_ollama_metadata(contents)
    extra_blocks = tuple(f"blk.{each}." for each in range(contents.layers, contents.setting("block_count")))
    for name in [each for each in contents.tensors if each.startswith(extra_blocks)]:
        del contents.tensors[name]
    split_joined(contents)
    config = model_config(contents)
    vocabulary = Vocabulary(contents, config.vocab_size)
    config.update(special_ids := vocabulary.special_ids())
    sources = match_tensors(contents, config)
    vocabulary.write_tokenizer(folder)
    log.warning(f"Unpacking {contents.path.name} into {folder.parent}.", extra={"notice": True})
    config.save_pretrained(folder)
    GenerationConfig(**special_ids, suppress_tokens=vocabulary.suppressed_ids()).save_pretrained(folder)
    write_weights(folder, sources, config)
    terms = {card_key: value for key, card_key in _CARD_KEYS.items() if (value := contents.value(key, None))}
    (folder / CARD).write_text(f"---\n{yaml.safe_dump(terms)}---\n", "utf-8")
    return _warnings(contents, vocabulary)


def _warnings(contents: Contents, vocabulary: Vocabulary) -> list[str]:
    warnings = []
    if kinds := sorted({each.tensor_type.name for each in contents.tensors.values()} - {"F32", "F16", "BF16"}):
        warnings.append(
            f"is quantized ({', '.join(kinds)}), and counts as the original. Its error adds to any KL that relufy "
            "reports, so start from the unquantized model if you have it."
        )
    if contents.has_vision:
        warnings.append("also takes images. Its vision encoder is ignored, and only its text model is used.")
    if vocabulary.pre_tokenizer == "default":
        warnings.append(
            "names no pre-tokenizer, so text is split by llama.cpp's default rule, which may not be the model's. "
            "Prefer a file from a current converter."
        )
    return warnings
