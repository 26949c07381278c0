"""Prints the largest error of checkpoints that load with their own code, as JSON. It must not need relufy.

Usage: remote_logits.py EXPECTED.pt, which maps each folder to its token ids and logits.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

sys.modules["relufy"] = None  # Importing it now fails, wherever it is installed.


def error(path, ids, expected):
    if json.loads(Path(path, "config.json").read_text())["model_type"] not in CONFIG_MAPPING:
        return "This family needs transformers 5."
    try:
        AutoModelForCausalLM.from_pretrained(path)
        return "It loads without the flag."
    except KeyError as refusal:
        assert "needs_relufy" in str(refusal)
    try:
        model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)
    except ImportError as refusal:
        return str(refusal)
    options = {"max_new_tokens": 3, "eos_token_id": [], "output_logits": True, "return_dict_in_generate": True}
    cached = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    whole = model(cached.sequences[:, :-1]).logits[0]
    errors = torch.cat([whole[:-2] - expected, whole[-3:] - torch.cat(cached.logits)])
    return (errors.abs().max() / expected.abs().max()).item()


with torch.no_grad():
    print(json.dumps({path: error(path, *case) for path, case in torch.load(sys.argv[1]).items()}))
