"""Handles the placeholder tokens that llama.cpp's converter adds to pad a vocabulary to the embedding size."""

from typing import Any


def unpadded_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Return the vocabulary without the placeholder tokens that it has if the model came from a GGUF file."""
    return {token: index for token, index in tokenizer.get_vocab().items() if token != f"[PAD{index}]"}
