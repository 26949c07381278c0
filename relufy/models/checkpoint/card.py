"""A result's model card: its base model and license, how it was made, its measured quality, and how to run it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from relufy.models.checkpoint.license import inherit_license
from relufy.models.checkpoint.originals import without_paths
from relufy.models.history import PREDICTORS_STEP, History
from relufy.models.plan import THRESHOLD
from relufy.output import CARD
from relufy.text_options import SELF

_SETTINGS = "sparsity", "norm_sparsity", "max_kl", "max_size", "bits", "lr", "steps", "distill", "seed"
_LOADING = """\
## Use it in transformers

{note}

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("MODEL"{flag})
```
"""
_REMOTE_CODE = (
    "Its sparsity rules are in `modeling_relufy.py`, which needs only torch and transformers. Without the flag, "
    'loading fails on purpose. `relufy.load_model("MODEL")` gives the same model, and runs no code from this folder.'
)


def write_checkpoint_card(folder: Path, source: str, history: History, needs_code: bool, chat: bool) -> None:
    """`source` is the model that the command read."""
    note, flag = (_REMOTE_CODE, ", trust_remote_code=True") if needs_code else ("It is an ordinary model there.", "")
    metadata = inherit_license(source, history, folder) | {"library_name": "transformers"}
    commands = ["relufy export MODEL --out fast", _run_command("fast", chat)]
    _write(folder, history, metadata, "finetune", [], commands, _LOADING.format(note=note, flag=flag))


def write_export_card(folder: Path, source: str, history: History, details: Sequence[str], chat: bool) -> None:
    """`details` are lines of Markdown about the export's weights and their quality."""
    metadata = inherit_license(source, history, folder) | {"library_name": "relufy"}
    _write(folder, history, metadata, "quantized", details, [_run_command("MODEL", chat), "relufy serve MODEL"], "")


def describe_levels(result: dict[str, Any]) -> list[str]:
    """Describe the result of `optimize`."""
    domains = ", ".join(f"{kl:.3f} on {domain}" for domain, kl in result["kl_by_domain"].items())
    lines = [f"On {result['held_out_tokens']:,} held-out tokens, the default level has a KL of {domains}.", ""]
    lines += ["| KL in the worst domain | MB read per token | Option |", "|---|---|---|"]
    for level in result["levels"]:
        # Rounding up makes the option select this level.
        option = "the default" if level["kl"] == result["kl"] else f"`--max-kl {level['kl'] + 5e-5:.4f}`"
        lines.append(f"| {level['kl']:.3f} | {level['bytes_per_token'] / 1e6:,.1f} | {option} |")
    return lines


def describe_held_out(found: dict[str, Any]) -> str:
    """Return a sentence that summarizes the held-out metrics before and after a training run."""
    before = found["before"]
    after = found["after"]
    kl = "" if after["kl"] is None else f" the KL from the original from {before['kl']:.4f} to {after['kl']:.4f},"
    return (
        f"On {found['tokens']:,} held-out tokens, the loss went from {before['loss']:.3f} to {after['loss']:.3f},{kl} "
        f"and the blocks' weights skipped from {before['blocks_skipped']:.1%} to {after['blocks_skipped']:.1%}."
    )


def describe_data(sources: Sequence[str]) -> str:
    return ", ".join("text sampled from the original" if each == SELF else _code_span(str(each)) for each in sources)


def _run_command(model: str, chat: bool) -> str:
    return f"relufy run {model} " + ("--chat" if chat else '--prompt "Once upon a time"')


def _write(
    folder: Path,
    history: History,
    metadata: dict[str, Any],
    relation: str,
    details: Sequence[str],
    commands: list[str],
    ending: str,
) -> None:
    history = without_paths(history)
    metadata |= {"pipeline_tag": "text-generation", "tags": ["relufy"]}
    if not history.original_fingerprint:
        metadata |= {"base_model": history.original, "base_model_relation": relation}
    revision = f" It is based on the revision {_code_span(history.original_revision or '')}."
    lines = ["---", yaml.safe_dump(metadata).rstrip(), "---", ""]
    lines += [f"# {_code_span(history.original)}, processed by relufy", ""]
    lines += [f"The original's license and limits still apply.{revision * bool(history.original_revision)}", ""]
    lines += [
        "## Run it",
        "",
        "The speed comes from relufy's runtime. `MODEL` is this model's Hub id or its folder.",
        "",
    ]
    lines += ["```sh", *commands, "```", "", "## What was done, and what it cost", ""]
    lines += [f"1. {_describe_step(step)}{_describe_settings(step)}" for step in history.steps]
    lines += [] if history.steps else ["The activations are the original's."]
    if history.unrecovered:
        lines += ["", "**Its activations were swapped but never repaired or tuned, so its text is poor.**"]
    lines += ["", *details] if details else []
    lines += ["", "To measure it on your own text, where `ORIGINAL` is the original:", ""]
    lines += ["```sh", "relufy evaluate MODEL --baseline ORIGINAL --data held-out.txt", "```", "", ending]
    (folder / CARD).write_text("\n".join(lines), "utf-8", errors="replace")


def _describe_settings(step: dict[str, Any]) -> str:
    data = f" Data: {describe_data(step['sources'])}." if step.get("sources") else ""
    settings = ", ".join(f"{key} {step[key]:.10g}" for key in _SETTINGS if isinstance(step.get(key), int | float))
    return data + (f" Settings: {settings}." if settings else "")


def _describe_step(step: dict[str, Any]) -> str:
    """Describe one step of the history. Earlier releases recorded fewer fields, so some are optional."""
    tokens = f"{step['tokens']:,} tokens"
    if step["step"] == PREDICTORS_STEP:
        return f"Fitted predictors on {tokens}, to keep {step['recall']:.1%} of each layer's squared output."
    if step["step"] == "optimize":
        return (
            f"Quantized the weights to bit planes, and calibrated on {tokens} how many of them each activation reads."
        )
    if step["step"] != "convert":
        how = (" with LoRA" if step.get("lora") else "") + (" against a teacher" if step.get("teacher") else "")
        what = "Trained clustered weights" if step["step"] == "compress" else "Fine-tuned"
        description = f"{what}{how} on {tokens}. The last training loss was {step['loss']:.3f}."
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
