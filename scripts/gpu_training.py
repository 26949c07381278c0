"""Time fine-tuning steps on a GPU, through the loop that `relufy finetune` runs.

The model is a random ReLU Llama at Llama-3.2-1B's shapes, distilled from a second one on random tokens.
"""

import argparse
import gc
import json
from copy import deepcopy
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, LlamaConfig

from relufy.data.shards import SampledShard
from relufy.data.stream import Encoder, TokenStream
from relufy.data.windows import Windows
from relufy.errors import first_line
from relufy.hardware import Compute
from relufy.progress import silent
from relufy.training.config import load_settings
from relufy.training.duration import step_seconds
from relufy.training.estimate import Footprint
from relufy.training.loop import Loop
from relufy.training.processes import Processes
from relufy.training.student import Student
from relufy.training.trainer import Trainer

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TOY = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 2, "vocab_size": 100, "num_attention_heads": 2}
# Each is `--config quick` with these values of `--set`.
VARIANTS = {
    "full": ["train=all"],
    "lora": ["lora=true"],
    "full, micro-batch 1024": ["train=all", "micro_batch_tokens=1024"],
}
WARMUP_STEPS, TIMED_STEPS = 1, 3


def time_finetuning(device: torch.device | str, toy: bool) -> dict[str, Any]:
    """Return each variant's median speed and its memory, or the `error` that ended it."""
    compute = Compute(torch.device(device), torch.float32 if toy else torch.bfloat16)
    config = LlamaConfig(**TOY if toy else LLAMA_1B, hidden_act="relu", tie_word_embeddings=True, dtype=torch.bfloat16)
    seq_len, batch_tokens = (16, 64) if toy else (1024, 32_768)
    variants = {}
    for name, assignments in VARIANTS.items():
        try:
            variants[name] = _time_variant(config, assignments, seq_len, batch_tokens, compute)
        except torch.OutOfMemoryError as error:
            variants[name] = {"error": first_line(error)}
        AcceleratorState._reset_state(reset_partial_state=True)  # accelerate allows one precision in a process.
        gc.collect()
    return {"seq_len": seq_len, "batch_tokens": batch_tokens, "timed_steps": TIMED_STEPS, "variants": variants}


def _time_variant(
    config: Any, assignments: list[str], seq_len: int, batch_tokens: int, compute: Compute
) -> dict[str, Any]:
    started, on_gpu = perf_counter(), compute.device.type == "cuda"
    tokens = (WARMUP_STEPS + TIMED_STEPS) * batch_tokens
    settings = load_settings("quick", assignments, {"tokens": tokens, "batch_tokens": batch_tokens})
    processes, footprint = Processes(compute, fsdp=False), Footprint(config, settings, seq_len, compute)
    micro_batch_tokens = footprint.choose_micro_batch()
    estimated_speed = batch_tokens / step_seconds(footprint, micro_batch_tokens)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(compute.device)
    held_before = torch.cuda.memory_allocated(compute.device) if on_gpu else 0

    torch.manual_seed(0)
    with compute.device:
        model, teacher = (AutoModelForCausalLM.from_config(deepcopy(config), dtype=config.dtype) for _ in range(2))
        student = Student(model, settings, compute.dtype)
    teacher = teacher.to(compute.dtype).eval().requires_grad_(False)
    trainer = Trainer(student, teacher, settings, processes, micro_batch_tokens)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(tokens // seq_len, seq_len))
    stream = TokenStream([SampledShard("random", ids)], Encoder(None, config.vocab_size), None)
    steps: list[dict[str, Any]] = []
    loop = Loop(trainer, Windows([stream], seq_len), None, settings, processes)
    loop.run("Fine-tuning", steps.append, lambda final: None, silent)

    timed = steps[WARMUP_STEPS:]
    speeds = [step["tokens_per_s"] for step in timed]
    return {
        "parameters": footprint.parameters,
        "tokens_per_s": median(speeds),
        "range": [min(speeds), max(speeds)],
        "estimated_tokens_per_s": estimated_speed,
        "tflops": median(step["tflops"] for step in timed),
        "mfu": timed[0]["mfu"] and median(step["mfu"] for step in timed),
        "micro_batch_tokens": micro_batch_tokens,
        "peak_memory_bytes": torch.cuda.max_memory_allocated(compute.device) - held_before if on_gpu else None,
        "estimated_memory_bytes": footprint.memory_bytes(micro_batch_tokens),
        "kl": [step["kl"] for step in steps],
        "seconds": perf_counter() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to check this script")
    parser.add_argument("--out", type=Path, help="a JSON file for the result")
    args = parser.parse_args()
    result = json.dumps(time_finetuning("cpu" if args.toy else "cuda:0", args.toy), indent=1)
    print(result)
    if args.out:
        args.out.write_text(result)


if __name__ == "__main__":
    main()
