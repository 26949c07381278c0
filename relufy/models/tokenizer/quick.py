"""Encodes and decodes without importing transformers, which takes longer than loading a small export."""

import hashlib
import os
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from relufy.cache import read_entry, write_entry
from relufy.models.checkpoint.location import is_export
from relufy.models.tokenizer.loading import load_tokenizer

_KIND = "tokenizers"
_MAX_FILE_BYTES = 1 << 27  # No tokenizer file is larger than this.
_TEXT_METHODS = {"__call__", "encode", "_encode_plus", "decode", "_decode"}


class QuickTokenizer:
    """A tokenizer that caches the pipeline that transformers builds from an export's files.

    Plain encoding and decoding use the pipeline in the user's cache. Everything else is delegated to the transformers
    tokenizer, which is loaded on first use.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        key = _cache_key(Path(name)) if is_export(name) else None
        self._pipeline = _read(key) if key else None
        if not self._pipeline:
            whole = self.whole
            if key and _is_plain_pipeline(whole):
                write_entry(_KIND, key, whole.backend_tokenizer.to_str().encode())

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        if self._pipeline:
            return encode_without_gil(self._pipeline, text, add_special_tokens)
        return self.whole.encode(text, add_special_tokens=add_special_tokens, verbose=verbose)

    def decode(self, ids: list[int], skip_special_tokens: bool = False, **_: object) -> str:
        if self._pipeline:
            return self._pipeline.decode(ids, skip_special_tokens=skip_special_tokens)
        return self.whole.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    @cached_property
    def whole(self) -> Any:
        return load_tokenizer(self._name)


def encode_without_gil(pipeline: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Encode `text` with the GIL released, which the tokenizers library does only in its batch methods."""
    return pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def _cache_key(folder: Path) -> str:
    """Hash every file that transformers might read, including the manifest that the tokenizer must match."""
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode())
    for file in sorted(folder.iterdir()):
        if file.suffix != ".safetensors" and file.is_file() and file.stat().st_size < _MAX_FILE_BYTES:
            digest.update(os.fsencode(file.name) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _is_plain_pipeline(tokenizer: Any) -> bool:
    """Return whether the tokenizer behaves exactly like its underlying pipeline from the tokenizers library."""
    from transformers import PreTrainedTokenizerFast as Base

    same = isinstance(tokenizer, Base) and all(
        getattr(type(tokenizer), each) is getattr(Base, each) for each in _TEXT_METHODS
    )
    return same and not tokenizer.split_special_tokens


def _read(key: str) -> Tokenizer | None:
    if not (stored := read_entry(_KIND, key)):
        return None
    pipeline = Tokenizer.from_buffer(stored)
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline
