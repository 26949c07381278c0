"""Merging a PEFT adapter into its base model, so that all later steps see plain weights."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from relufy.errors import UserError, first_line


def merge_adapter(model: Any, name: str) -> Any:
    """Return `model` with the adapter of `name` added to its weights, in fp32 and rounded once."""
    try:
        from peft import PeftConfig, PeftModel
        from peft.tuners.tuners_utils import BaseTunerLayer
    except ImportError as error:
        raise UserError(f"{name} has an adapter, which needs peft. Install it with `pip install peft`.") from error
    if os.path.isdir(name) and not any(Path(name).glob("adapter_model.*")):  # peft would look for it on the hub.
        raise UserError(f"{name} has an adapter_config.json, but no adapter_model.safetensors. Copy it again.")
    dtype = model.dtype
    try:
        config = PeftConfig.from_pretrained(name)
        if config.is_prompt_learning:
            raise ValueError("it adds tokens to the prompt, and changes no weights")
        adapted = PeftModel(model, config)
        report = adapted.load_adapter(name, "default", torch_device="cpu")
        if faulty := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"{len(faulty)} of its weights are missing or fit no module, first {faulty[0]}")
        for layer in (module for module in model.modules() if isinstance(module, BaseTunerLayer)):
            base = layer.get_base_layer()
            if model.config.tie_word_embeddings and model.config.get_text_config().vocab_size in base.weight.shape:
                base.weight = nn.Parameter(base.weight.data.clone())  # The matrix tied to it must not change.
            layer.float().merge(safe_merge=True)
            layer.to(dtype)
        with warnings.catch_warnings(action="ignore"):  # It warns of each layer that is merged already.
            merged = adapted.merge_and_unload()
    except Exception as error:  # peft passes on the errors of torch, safetensors and the hub's client.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise UserError(f"Cannot merge the adapter of {name}: {reason}") from error
    return merged
