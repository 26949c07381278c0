"""Check that another transformers reads folders as the installed one does: the same logits, ids and chat prompts.

pip install --no-deps --target .peer/transformers-4 transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
python scripts/compare_transformers.py .peer/transformers-4 FOLDER...
"""

import os
import subprocess
import sys
import tempfile
from typing import Any

import torch

TEXT = " The café's 12,345 cats  sat.\n\n<s>你好</s> a"


def read_tokenizer(folder: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer([TEXT, TEXT.strip()]))
    found = {"inputs": inputs, "special": sorted(set(tokenizer.all_special_ids))}
    found["text"] = tokenizer.decode(inputs["input_ids"][1])
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": TEXT}]
        found["chat"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return found


@torch.no_grad()
def read_model(folder: str) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", attn_implementation="eager", output_loading_info=True
    )
    found = {"dtype": str(model.dtype), "faulty": sorted(key for keys in report.values() for key in keys)}
    return found | {"eos": model.generation_config.eos_token_id, "logits": model.float()(torch.arange(60)[None]).logits}


def read(folder: str) -> dict[str, Any]:
    found, files = dict[str, Any](), os.listdir(folder)
    for file, reader in ("tokenizer_config.json", read_tokenizer), ("config.json", read_model):
        try:
            found |= reader(folder) if file in files else {}
        except Exception as error:
            found[f"error in {file}"] = f"{type(error).__name__}: {str(error)[:120]}"
    return found


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    found = []
    if (logits := ours.pop("logits", None)) is not None and "logits" in theirs:
        gap = ((logits - theirs.pop("logits")).abs().max() / logits.abs().max()).item()
        found += [f"logits differ by {gap:.1e} of the largest"] * (not gap < 1e-4)
    keys = sorted(ours.keys() | theirs.keys())
    return found + [f"{key}: {ours.get(key)} and {theirs.get(key)}" for key in keys if ours.get(key) != theirs.get(key)]


def main(packages: str, *folders: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, "--save", path := os.path.join(scratch, "found.pt"), *folders]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)
        version, theirs = torch.load(path)
    print(f"Against transformers {version}:")
    differing = 0
    for folder, found in zip(folders, theirs, strict=True):
        refusals = [value for key, value in found.items() if key.startswith("error")]
        faults = differences(read(folder), found)
        print(f"{folder}: {'; '.join(faults) or 'the same'}", *refusals * (not faults))
        differing += bool(faults)
    return int(differing > 0)


if __name__ == "__main__":
    if sys.argv[1] != "--save":
        sys.exit(main(*sys.argv[1:]))
    from transformers import __version__

    torch.save((__version__, [read(folder) for folder in sys.argv[3:]]), sys.argv[2])
