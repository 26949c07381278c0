"""Loads and compares tokenizers. A model that is given token ids does not need one."""

import os
from pathlib import Path
from typing import Any

from relufy.errors import UserError, first_line
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.checkpoint.location import MANIFEST, base_of, is_export, optional_file, read_json_object

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")


def has_tokenizer(name: str | Path) -> bool:
    return any(not os.path.isdir(each) or _has_vocabulary(each) for each in (str(name), base_of(str(name))))


def load_tokenizer(name: str | Path) -> Any:
    """Load a model's tokenizer. An adapter that has no tokenizer uses that of its base model."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    # Without the files, transformers would silently create an empty tokenizer.
    if not has_tokenizer(name):
        raise UserError(f"{name} has no tokenizer. Copy the model's tokenizer.json and tokenizer_config.json there.")
    source = str(name) if (base := base_of(str(name))) == str(name) or _has_vocabulary(str(name)) else base
    try:
        # AutoTokenizer uses Qwen's pipeline for every qwen2 checkpoint, even if the GGUF file specified another.
        loader: Any = PreTrainedTokenizerFast if get_tokenizer_config(source).get("from_gguf") else AutoTokenizer
        tokenizer = loader.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise UserError(
            f"Cannot load the tokenizer of {source}, whose files may be damaged: {first_line(error)}"
        ) from error
    # Some multimodal models store the chat template only for their processor.
    if not tokenizer.chat_template and (file := optional_file(source, "chat_template.json")):
        tokenizer.chat_template = read_json_object(file).get("chat_template")
    if is_export(name) and not _matches_manifest(tokenizer, read_json_object(Path(name) / MANIFEST)):
        raise UserError(f"The tokenizer in {name} is not the one that it was exported with. Export the model again.")
    return tokenizer


def has_chat_template(tokenizer: Any) -> bool:
    return tokenizer is not None and bool(tokenizer.chat_template)


def count_ids(tokenizer: Any) -> int:
    """Return the highest token id plus one. `len(tokenizer)` is smaller if the ids have gaps."""
    return max(tokenizer.get_vocab().values()) + 1


def vocabulary_hash(tokenizer: Any, ids: int) -> str:
    """Return a hash of the vocabulary entries whose token ids are below `ids`."""
    return digest({token: index for token, index in tokenizer.get_vocab().items() if index < ids})


def same_tokens(one: str, other: str) -> bool:
    """Return whether every shared token id means the same token in both models. Either may have extra added tokens."""
    if not (has_tokenizer(one) and has_tokenizer(other)):
        return True
    tokenizers = load_tokenizer(one), load_tokenizer(other)
    ours, theirs = ({index: token for token, index in each.get_vocab().items()} for each in tokenizers)
    # Chat models often rename reserved tokens.
    renamed = set().union(*(each.added_tokens_decoder for each in tokenizers))
    return all(theirs.get(index, token) == token for index, token in ours.items() if index not in renamed)


def leading_token(tokenizer: Any) -> int | None:
    """Return the BOS token id that the tokenizer prepends to every text, or None if it prepends none."""
    marked = tokenizer.encode("a")
    plain = tokenizer.encode("a", add_special_tokens=False)
    return marked[0] if len(marked) > len(plain) > 0 and marked[0] != plain[0] else None


def _has_vocabulary(name: str) -> bool:
    if os.path.exists(name):
        return any(any(Path(name).glob(pattern)) for pattern in _VOCABULARIES)

    from transformers.utils import cached_file

    return bool(cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False))


def _matches_manifest(tokenizer: Any, manifest: dict[str, Any]) -> bool:
    usable = manifest["usable_ids"]
    if manifest.get("vocabulary_hash"):
        return manifest["vocabulary_hash"] == vocabulary_hash(tokenizer, usable)
    # Without a hash, compare the EOS id, and the vocabulary size if the model's vocabulary is padded.
    sized = usable in (manifest["shape"]["vocab"], len(tokenizer))
    return sized and tokenizer.eos_token_id in (None, *manifest["stop_ids"])
