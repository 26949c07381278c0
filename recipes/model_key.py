"""The key of a model's sampled text, and of `optimize`'s work files."""

from typing import Any

from relufy import __version__
from relufy.calibration.pipeline.text import METHOD_VERSION
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest, fingerprint


def model_key(name: str, model: Any, tokenizer: Any, compute: Compute) -> str:
    """Return a hash of all that decides what a model computes and writes."""
    tokenizing = None
    if tokenizer is not None:
        pipeline = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        tokenizing = pipeline, tokenizer.chat_template, tokenizer.special_tokens_map
    generation = model.generation_config.to_json_string(use_diff=False)
    return digest(__version__, METHOD_VERSION, fingerprint(name), generation, tokenizing, str(compute))
