"""The text model inside a checkpoint that also takes images."""

import logging
from functools import cache
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING


def text_config(whole: Any, name: str) -> Any:
    _say_images_are_left_out(name)
    whole.text_config.dtype = whole.dtype
    return whole.text_config


def text_model(whole: Any) -> Any:
    """Return a plain language model that shares the weights of `whole`, and is saved under a text model's names."""
    config = whole.model.language_model.config
    config.tie_word_embeddings = whole.lm_head.weight is whole.get_input_embeddings().weight
    with torch.device("meta"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    model.model, model.lm_head = whole.model.language_model, whole.lm_head
    model.generation_config = whole.generation_config
    return model.eval()


@cache
def _say_images_are_left_out(name: str) -> None:
    logging.getLogger(__name__).warning(f"{name} also takes images. They are left out, and its text model is used.")
