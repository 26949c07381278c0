"""Time a decode step without the model: scheduling, building the batch and sampling from fixed logits.

On a CPU this is process time. On a GPU it is wall time, and `--model-ms` keeps the GPU busy for as long as a model
would, so that only the time that the step adds is left.
"""

import argparse
import tempfile
from statistics import median
from time import perf_counter, process_time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from relufy import Engine
from relufy.engine.sampling.params import SamplingParams

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.2}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 1.0},
    "top-p": {"temperature": 1.0, "top_p": 0.9},
    "top-k, top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "top-k, top-p, penalties": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, **PENALTIES},
    "greedy, penalties": PENALTIES,
}
STEPS = 40


def load(folder: str, vocab: int, context: int, device: str) -> Engine:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=vocab, max_position_embeddings=context, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return Engine.load(folder, device, backend="triton" if device == "cuda" else "reference")


def zipf_logits(rows: int, vocab: int) -> torch.Tensor:
    """Return logits that fall with rank, so that 90% of the probability is in about 50 tokens."""
    return torch.stack([-1.5 * (torch.randperm(vocab) + 1.0).log() for _ in range(rows)])


def spin_cycles(milliseconds: float) -> int:
    torch.cuda._sleep(10**8)  # This raises the clock.
    torch.cuda.synchronize()
    started = perf_counter()
    torch.cuda._sleep(10**8)
    torch.cuda.synchronize()
    return int(10**5 * milliseconds / (perf_counter() - started))


def step_seconds(engine: Engine, logits: torch.Tensor, options: dict[str, Any], prompt: int, cycles: int) -> float:
    def forward(batch: Any, cache: Any) -> torch.Tensor:
        if cycles:
            torch.cuda._sleep(cycles)
        return logits[: len(batch.logit_rows)]

    runner: Any = engine.runner
    getattr(runner, "eager", runner).forward = forward
    getattr(runner, "_graphs", {}).clear()
    params = SamplingParams(engine.max_context, ignore_eos=True, speculate="off", seed=0, **options)
    sequences = [engine.add_request(torch.randint(logits.shape[1], (prompt,)).tolist(), params) for _ in logits]
    engine.run_until(lambda: all(each.output_ids for each in sequences))
    clock, seconds = perf_counter if logits.is_cuda else process_time, []
    for _ in range(STEPS):
        started = clock()
        engine.step()
        seconds.append(clock() - started)
    for sequence in sequences:
        engine.abort(sequence)
    return median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--vocab", type=int, nargs="+", default=[49_152, 151_665])
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=500)
    parser.add_argument("--model-ms", type=float, default=3.0)
    args = parser.parse_args()
    torch.manual_seed(0)
    model_ms = args.model_ms if args.device == "cuda" else 0.0
    cycles = spin_cycles(model_ms) if model_ms else 0
    print(f"| Vocabulary | Sequences | {' | '.join(SETTINGS)} |\n|{'---|' * (2 + len(SETTINGS))}")
    for vocab in args.vocab:
        with tempfile.TemporaryDirectory() as folder:
            engine = load(folder, vocab, 2 * args.prompt + 1024, args.device)
            for count in args.sequences:
                logits = zipf_logits(count, vocab).to(args.device)
                seconds = [step_seconds(engine, logits, each, args.prompt, cycles) for each in SETTINGS.values()]
                cells = " | ".join(f"{1e3 * each - model_ms:.3f} ms" for each in seconds)
                print(f"| {vocab:,} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
