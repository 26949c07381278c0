"""The text model inside a checkpoint that also takes images."""

import logging
from functools import cache
from itertools import chain
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from relufy.models.families.table import MULTIMODAL


def text_config(whole: Any, name: str) -> Any:
    _say_images_are_left_out(name)
    config = whole.text_config
    if changes := MULTIMODAL[whole.model_type]:
        values = config.to_dict() | changes
        # Multimodal RoPE gives an image's rows and columns positions of their own. In text, all are the same.
        rope = values["rope_parameters"]
        values["rope_parameters"] = {key: rope[key] for key in rope if key != "type" and not key.startswith("mrope")}
        config = AutoConfig.for_model(**values)
    config.dtype, config.tie_word_embeddings = whole.dtype, whole.tie_word_embeddings
    return config


def text_model(whole: Any, config: Any) -> Any:
    """Return a plain language model that shares the weights of `whole`, and is saved under a text model's names."""
    config.dtype, config.tie_word_embeddings = whole.dtype, whole.lm_head.weight is whole.get_input_embeddings().weight
    with torch.device("meta"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    decoder = whole.model.language_model
    for name, tensor in chain(decoder.named_parameters(), decoder.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(model.model.get_submodule(owner), attribute, tensor)
    model.lm_head, model.generation_config = whole.lm_head, whole.generation_config
    return model.eval()


@cache
def _say_images_are_left_out(name: str) -> None:
    logging.getLogger(__name__).warning(f"{name} also takes images. They are left out, and its text model is used.")
