"""Prints the largest error of checkpoints that load with their own code, as JSON. It must not need relufy.

Usage: remote_logits.py EXPECTED.pt, which maps each folder to its token ids and logits.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

sys.modules["relufy"] = None  # Importing it now fails, wherever it is installed.


def error(path, ids, expected):
    try:
        AutoModelForCausalLM.from_pretrained(path)
        return "It loads without the flag."
    except KeyError as refusal:
        assert "needs_relufy" in str(refusal)
    try:
        model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)
    except ImportError as refusal:
        return str(refusal)
    whole = model(ids).logits
    steps = [model(ids[:, :-2], use_cache=True)]
    for at in -2, -1:
        steps.append(model(ids[:, at:][:, :1], past_key_values=steps[-1].past_key_values, use_cache=True))
    decoded = torch.cat([each.logits for each in steps], 1)
    return ((torch.cat([whole, decoded]) - expected).abs().max() / expected.abs().max()).item()


with torch.no_grad():
    print(json.dumps({path: error(path, *case) for path, case in torch.load(sys.argv[1]).items()}))
