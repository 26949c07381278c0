"""Writes a checkpoint's model card: how the model was changed, the effect on quality, and how to load it."""

import json
import re
from typing import Any

from relufy.models.families.family import Family
from relufy.models.history import PREDICTORS_STEP, History
from relufy.models.plan import THRESHOLD


def model_card(history: History, family: Family) -> str:
    on_hub = not history.original_fingerprint
    original = history.original
    lines = ["---", "tags: [relufy]", *([f"base_model: {json.dumps(original)}"] if on_hub else []), "---", ""]
    lines += [
        f"# {_code_span(original)}, made sparse by relufy",
        "",
        "The original's license and limits still apply.",
        "",
    ]
    lines += ["## What was done, and what it cost", ""]
    lines += [f"1. {_describe_step(step)}" for step in history.steps] or ["Nothing: the model had ReLU already."]
    if history.unrecovered:
        lines += ["", "**Its activations were swapped but never repaired or tuned, so its text is poor.**"]
    lines += ["", "To measure it on your own text, where `MODEL` is this folder and `ORIGINAL` is the original:", ""]
    lines += ["```sh", "relufy evaluate MODEL --baseline ORIGINAL --data held-out.txt", "```", ""]
    lines += ["## How to load it", "", "The speed comes from relufy's runtime:", ""]
    lines += ["```sh", "relufy export MODEL --out fast", 'relufy run fast --prompt "Once upon a time"', "```", ""]
    if history.needs_relufy(family):
        lines += ["Plain transformers would give wrong results, so loading it there fails on purpose. In Python:", ""]
        loading = ["import relufy", "", 'model = relufy.load_model("MODEL")']
    else:
        lines += ["It is an ordinary transformers model too:", ""]
        loading = ["from transformers import AutoModelForCausalLM", ""]
        loading += ['model = AutoModelForCausalLM.from_pretrained("MODEL")']
    return "\n".join([*lines, "```python", *loading, "```", ""])


def describe_held_out(found: dict[str, Any]) -> str:
    """Return a sentence that summarizes the held-out metrics before and after a training run."""
    before = found["before"]
    after = found["after"]
    kl = "" if after["kl"] is None else f" the KL from the original from {before['kl']:.4f} to {after['kl']:.4f},"
    return (
        f"On {found['tokens']:,} held-out tokens, the loss went from {before['loss']:.3f} to {after['loss']:.3f},{kl} "
        f"and the blocks' weights skipped from {before['blocks_skipped']:.1%} to {after['blocks_skipped']:.1%}."
    )


def _describe_step(step: dict[str, Any]) -> str:
    """Describe one step of the history. Earlier releases recorded fewer fields, so some are optional."""
    tokens = f"{step['tokens']:,} tokens"
    if step["step"] == PREDICTORS_STEP:
        return f"Fitted predictors on {tokens}, to keep {step['recall']:.1%} of each layer's squared output."
    if step["step"] != "convert":
        how = (" with LoRA" if step.get("lora") else "") + (" against a teacher" if step.get("teacher") else "")
        description = f"Fine-tuned{how} on {tokens}. The last training loss was {step['loss']:.3f}."
        if found := step.get("held_out"):
            description += f" {describe_held_out(found)}"
            if found["worse"]:
                description += " **That is worse than before.**"
        return description
    if step.get("activation") == THRESHOLD:
        description = f"Set thresholds on {tokens}, below which projection inputs are zeroed. No weight changed."
    else:
        description = f"Replaced the MLP's activation with {_code_span(step.get('activation', 'relu'))}"
        description += ", and added ReLU after the norms." if step["stage"] == 2 else "."
        description += " Shifted each neuron, and added a linear bypass." if step.get("bypass") else ""
        description += " Rotated the residual stream." if step.get("rotations") else ""
        description += f" Repaired on {tokens}." if step.get("repaired", step["tokens"]) else ""
    if found := step.get("held_out"):
        description += (
            f" On {found['tokens']:,} held-out tokens, {found['blocks_skipped']:.1%} of the blocks' weights were"
        )
        description += (
            f" skipped, and perplexity went from {found['perplexity_before']:,.2f} to {found['perplexity_after']:,.2f}."
        )
    return description


def _code_span(text: str) -> str:
    """Return `text` as a Markdown code span."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"
