"""The placeholders with which llama.cpp's converter fills a vocabulary up to the model's number of embeddings."""

from typing import Any


def unpadded_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Return the tokens of the original tokenizer, for a model that may have come from a GGUF file."""
    return {token: index for token, index in tokenizer.get_vocab().items() if token != f"[PAD{index}]"}
