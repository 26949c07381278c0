"""The text model inside a checkpoint that also takes images."""

import logging
from functools import cache
from typing import Any

from transformers import AutoConfig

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


def text_name(name: str) -> str:
    """Return a parameter's name in the text model, or "" if it belongs to the vision encoder."""
    if name.startswith("model.language_model."):
        return name.replace("language_model.", "", 1)
    return name if name.startswith("lm_head.") else ""


@cache
def _say_images_are_left_out(name: str) -> None:
    logging.getLogger(__name__).warning(f"{name} also takes images. They are left out, and its text model is used.")
