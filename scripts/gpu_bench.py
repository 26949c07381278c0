"""Benchmark the Triton backend at Llama-2-7B's shapes, interleaved with dense baselines. Run it through gpu_check.sh.

The weights are random and the activation sparsity is forced, so this says nothing about quality.
"""

import argparse
import gc
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
import triton
from dense_baseline import DenseDecoder, fuse_layers
from gpu_predicted import SPARSITY, engine_for, force_firing, hybrid, offloaded
from gpu_report import table
from gpu_training import time_finetuning
from gpu_weights import calibrate_thresholds, force_sparsity, to_int4, to_planes, to_runtime_weights
from kernel_times import attention_times, copy_gb_per_s, cublas_times, matmul_error, matmul_times
from transformers import AutoModelForCausalLM, LlamaConfig

from relufy import Engine
from relufy.engine.extras.partitions import bytes_in, moved
from relufy.engine.loading import CPU
from relufy.engine.sampling.params import OFF
from relufy.errors import first_line
from relufy.evaluation.bytes_read import bytes_per_token, decode_reads
from relufy.evaluation.speed import time_batch
from relufy.formats.weights import Weights
from relufy.models.cost import dense_multiply_adds
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.recipes.run import TimedTokens

LLAMA_2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
TOY = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 2, "vocab_size": 96}
STAGE_1, STAGE_2 = {"down": 0.62}, {"qkv": 0.51, "up": 0.67, "down": 0.65}  # The paper's figures for Llama 7B.
# The dense baselines: whether each is compiled, and whether it has 4-bit weights.
PEERS = {
    "bf16, graphed": (False, False),
    "int4, graphed": (False, True),
    "bf16, compiled": (True, False),
    "int4, compiled": (True, True),
}
BATCHES, PROMPTS = (1, 2, 8, 32), (512, 8192, 32768)
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5}
MAX_MATMUL_ERROR = 0.01
MAX_PLANES_ERROR = 0.02  # For bit planes the reference rounds its inputs to int8, which alone gives 0.007.
MAX_ERROR = 0.2  # transformers rounds every activation to bf16. A faulty kernel gives an error of about 1.


class Bench:
    def __init__(self, model: Any, prompt_tokens: int, new_tokens: int, rounds: int, failures: list[str]) -> None:
        self.model, self.new_tokens, self.rounds, self.on_gpu = model, new_tokens, rounds, model.device.type == "cuda"
        self.prompt = torch.randint(model.config.vocab_size, (prompt_tokens,)).tolist()
        self.dense_bytes = dense_multiply_adds(family_of(model.config).config) * model.dtype.itemsize
        self.peers: dict[str, Callable[[], Iterator[int]]] = {}
        self.failures, self.layers = failures, fuse_layers(model)

    def transformers(self) -> dict[str, Any]:
        self._generate_speed(2)
        return self._figures([self._generate_speed(self.new_tokens // 4 + 2) for _ in range(self.rounds)])

    def peer(self, name: str) -> dict[str, Any]:
        """Build a dense baseline for the later comparisons, and measure it alone."""
        compiled, int4 = PEERS[name]
        peer = DenseDecoder(self.model, self.layers, len(self.prompt) + self.new_tokens, compiled, int4)
        next(peer.stream(self.prompt, 1))
        # Quantizing random weights changes the logits entirely, so that baseline checks its matmuls instead.
        found = {} if int4 else {"error": self._error(name, peer.logits)}
        self.peers[name] = start = partial(peer.stream, self.prompt, self.new_tokens + 1)
        return found | self._figures(self._time_interleaved({name: start})[name], peer.weight_bytes)

    def thresholds(self, sparsity: float, bits: int | None = None, autotune: bool = False) -> dict[str, Any]:
        """Time a model with thresholds at every site."""
        weights = self.thresholded(sparsity, bits)
        return self._checked(f"at {sparsity:.0%} with {bits or 16} bits", weights, bits, autotune)

    def planes(self) -> dict[str, Any]:
        """Time a model in bit planes, which is what `optimize` writes, beside the 4-bit baselines."""
        return self._checked("in bit planes", self.in_planes(), 4, False)

    def in_planes(self) -> Weights:
        return self._calibrated(lambda ids: to_planes(self.model, ids, len(self.prompt)))

    def thresholded(self, sparsity: float, bits: int | None = None) -> Weights:
        def calibrate(ids: list[int]) -> Weights:
            history = calibrate_thresholds(self.model, ids, len(self.prompt), sparsity)
            return to_runtime_weights(self.model, bits, history=history)

        return self._calibrated(calibrate)

    def relu(self, sparsity: dict[str, float], bits: int | None = None) -> dict[str, Any]:
        """Time a ReLU model, or the original. Quantized weights are checked against the reference backend."""
        force_sparsity(self.model, sparsity)
        engine = engine_for(weights := to_runtime_weights(self.model, bits))
        expected = self._decoded(engine_for(weights, "reference")) if bits else None
        error = self._error(f"{bits or 16} bits at {sparsity}", self._decoded(engine), expected)
        return self._decoding(engine, bits) | {"error": error}

    def attention(self) -> dict[int, float]:
        return attention_times(to_runtime_weights(self.model, 4))

    def batches(self, make_weights: Callable[[], Weights]) -> dict[str, dict[int, float]]:
        """Return the total tokens/s of greedy and of sampled batches, by batch size."""
        engine, found = engine_for(make_weights()), dict[str, dict[int, float]]()
        for size in BATCHES if self.on_gpu else BATCHES[1:2]:
            prompts = torch.randint(self.model.config.vocab_size, (size, len(self.prompt))).tolist()
            for name, sampling in ("greedy", {}), ("sampled", SAMPLING):
                run = partial(time_batch, engine, prompts, self.new_tokens // 2 + 2, **sampling)
                speeds = [run().tokens_per_s for _ in range(self.rounds + self.on_gpu)]
                found.setdefault(name, {})[size] = median(speeds[-self.rounds :])
        return found

    def prefill(self, make_weights: Callable[[], Weights] | None) -> dict[int, float]:
        """Return the seconds to the first token, by the prompt's length. Without weights, time transformers."""
        lengths, found = PROMPTS if self.on_gpu else (40,), {}
        engine = make_weights and engine_for(make_weights(), context=lengths[-1] + 1)

        @torch.no_grad()
        def seconds(ids: torch.Tensor) -> float:
            if engine:
                return time_batch(engine, ids.tolist(), 1).ttft_s
            started = perf_counter()
            int(self.model(ids.to(self.model.device), logits_to_keep=1).logits.argmax())
            return perf_counter() - started

        for length in lengths:
            # Each round has another length, as a server's prompts do.
            prompts = [torch.randint(self.model.config.vocab_size, (1, length - at)) for at in range(self.rounds + 1)]
            found[length] = median([seconds(ids) for ids in prompts][1:])
        return found

    def predicted(self, name: str) -> dict[str, Any]:
        weights, expected, size = self._with_predictors(ahead=name == "look-ahead")
        return self._against(name, engine_for(weights), self._peers_for(None), expected, size)

    def split(self) -> dict[str, Any]:
        """Time the model with predictors when half of it is on the CPU."""
        weights, expected, size = self._with_predictors(ahead=False)
        weights, device = moved(weights, CPU), self.model.device
        gc.collect()
        # At toy sizes, attention and the embeddings alone are half of the model.
        budget = int(bytes_in(weights.without_predictors()) * (0.5 if self.on_gpu else 0.9))
        (ours, placement), peer = hybrid(weights, device, budget), offloaded(weights, device, budget)
        peers = {"offloaded": partial(peer.stream, self.prompt, self.new_tokens // 4 + 2, ignore_eos=True)}
        self._error(
            "offloading",
            self._decoded(peer),
            self._decoded(engine_for(weights.without_predictors(), "cpu")),
        )
        return self._against("the hybrid", ours, peers, expected, size) | {"placement": asdict(placement)}

    def note_failure(self, name: str, error: Exception) -> None:
        traceback.print_exception(error)
        self.failures.append(f"{name} raised {type(error).__name__}: {first_line(error)}")

    def _with_predictors(self, ahead: bool) -> tuple[Weights, torch.Tensor, float]:
        """Return weights with predictors, the reference backend's logits after the prompt, and the bytes per token."""
        if not history_of(self.model.config).plan.stage:
            force_sparsity(self.model, {"down": SPARSITY})
        weights = to_runtime_weights(self.model, None, force_firing(self.model, to_int4, ahead))
        return weights, *self._expected(weights)

    def _expected(self, weights: Weights) -> tuple[torch.Tensor, float]:
        reference = engine_for(weights, "reference")
        size = bytes_per_token(
            replace(reference.model, backend="triton"), reference.options, [self.prompt], len(self.prompt) - 1
        )
        return self._decoded(reference), size

    def _decoded(self, engine: Engine) -> torch.Tensor:
        """Return the logits after the prompt, whose last token is decoded by itself."""
        return engine.logits(self.prompt, len(self.prompt) - 2, prompt=True)[-1]

    def _calibrated(self, calibrate: Callable[[list[int]], Weights]) -> Weights:
        """Calibrate on the model's own continuation, because attention's output depends on how much a text repeats."""
        draft = engine_for(
            calibrate(self.prompt + torch.randint(self.model.config.vocab_size, (self.new_tokens,)).tolist())
        )
        ids = self.prompt + list(self._stream(draft))
        del draft
        gc.collect()
        return calibrate(ids)

    def _checked(self, name: str, weights: Weights, bits: int | None, autotune: bool) -> dict[str, Any]:
        """Rounding moves inputs across thresholds, and a random model amplifies that, so the error is the matmuls'."""
        found = self._decoding(engine_for(weights, autotune=autotune and self.on_gpu), bits)
        limit = MAX_PLANES_ERROR if weights.manifest.levels else MAX_MATMUL_ERROR
        if not (error := matmul_error(weights)) < limit:
            self.failures.append(f"The matmuls {name} are off by {error:.2g}.")
        return found | {"error": error}

    def _stream(self, engine: Engine) -> Iterator[int]:
        return engine.stream(self.prompt, self.new_tokens + 1, ignore_eos=True, speculate=OFF)

    def _peers_for(self, bits: int | None) -> dict[str, Callable[[], Iterator[int]]]:
        return {name: start for name, start in self.peers.items() if PEERS[name][1] == (bits == 4)}

    def _decoding(self, engine: Engine, bits: int | None) -> dict[str, Any]:
        """Time decoding beside the baselines of that precision, and count what it read for the text that it wrote."""
        reads = decode_reads(engine, [ids := self.prompt + list(self._stream(engine))])
        found = self._speeds(engine, self._peers_for(bits), reads["bytes_per_token"])
        return found | {"skipped": reads["blocks_skipped"], "kernel_us": matmul_times(engine, ids)}

    def _against(self, name: str, engine: Engine, peers: Any, expected: torch.Tensor, size: float) -> dict[str, Any]:
        return self._speeds(engine, peers, size) | {"error": self._error(name, self._decoded(engine), expected)}

    def _speeds(self, engine: Engine, peers: dict[str, Callable[[], Iterator[int]]], size: float) -> dict[str, Any]:
        speeds = self._time_interleaved({"relufy": partial(self._stream, engine)} | peers)
        ratios = {name: median(speeds["relufy"]) / median(speeds[name]) for name in peers}
        return self._figures(speeds["relufy"], size) | {"speedups": ratios}

    def _time_interleaved(self, streams: dict[str, Callable[[], Iterator[int]]]) -> dict[str, list[float]]:
        """Return the tokens/s of each stream in interleaved rounds, after a warm-up round."""
        speeds: dict[str, Any] = {name: [] for name in streams}
        for _ in range(self.rounds + self.on_gpu):
            for name, start in streams.items():
                tokens = TimedTokens(start())
                list(tokens)
                speeds[name].append(tokens.decode_tokens_per_s)
        return {name: found[-self.rounds :] for name, found in speeds.items()}

    def _generate_speed(self, count: int) -> float:
        times: list[float] = []

        def note_time(*_: Any, **__: Any) -> bool:
            times.append(perf_counter())  # `generate` synchronizes with the device once per token.
            return False

        ids = torch.tensor([self.prompt], device=self.model.device)
        self.model.generate(ids, max_new_tokens=count, do_sample=False, stopping_criteria=[note_time])
        return (len(times) - 1) / (times[-1] - times[0])

    def _figures(self, speeds: list[float], size: float | None = None) -> dict[str, Any]:
        gb_per_s = median(speeds) * (size or self.dense_bytes) / 1e9
        return {"tokens_per_s": median(speeds), "range": [min(speeds), max(speeds)], "gb_per_s": gb_per_s}

    @torch.no_grad()
    def _error(self, name: str, logits: torch.Tensor, expected: torch.Tensor | None = None) -> float | None:
        """Return the relative error of the logits after the prompt.

        By default, transformers gives the `expected` ones.
        """
        if expected is None:
            expected = self.model(torch.tensor([self.prompt], device=self.model.device)).logits[0, -1].float()
        error = ((logits.float().cpu() - expected.cpu()).norm() / expected.norm().cpu()).item()
        if not error < MAX_ERROR:
            self.failures.append(f"The logits of {name} are off by {error:.2f}.")
        return error if error < torch.inf else None


def parts(bench: Bench) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yield each part's result section, name and function. The main figures come first.

    ReLU-fication cannot be undone, so its stages come last and in ascending order.
    """
    for name in PEERS:
        yield "dense", name, partial(bench.peer, name)
    yield "decoding", "bit planes", bench.planes
    yield "decoding", "bf16, thresholds at 50%", partial(bench.thresholds, 0.5)
    yield "decoding", "int4, thresholds at 25%", partial(bench.thresholds, 0.25, 4)
    yield "decoding", "int4, thresholds at 50%", partial(bench.thresholds, 0.5, 4)
    yield "decoding", "int8, thresholds at 25%", partial(bench.thresholds, 0.25, 8)
    yield "decoding", "bf16, dense", partial(bench.relu, {})
    yield "decoding", "int4, dense", partial(bench.relu, {}, 4)
    yield "batches", "bit planes", partial(bench.batches, bench.in_planes)
    yield "batches", "bf16, thresholds at 50%", partial(bench.batches, partial(bench.thresholded, 0.5))
    yield "batches", "int4, thresholds at 25%", partial(bench.batches, partial(bench.thresholded, 0.25, 4))
    yield "prefill_s", "bit planes", partial(bench.prefill, bench.in_planes)
    yield "prefill_s", "bf16", partial(bench.prefill, partial(to_runtime_weights, bench.model))
    yield "prefill_s", "int4", partial(bench.prefill, partial(to_runtime_weights, bench.model, 4))
    yield "prefill_s", "transformers, bf16", partial(bench.prefill, None)
    yield "training", "finetune", partial(time_finetuning, bench.model.device, not bench.on_gpu)
    yield "dense", "transformers", bench.transformers
    yield "kernel_us", "cuBLAS", partial(cublas_times, bench.layers)
    yield "attention_us", "bf16", bench.attention
    yield "decoding", "int4, thresholds at 25%, autotuned", partial(bench.thresholds, 0.25, 4, True)
    yield "decoding", "bf16, stage 1", partial(bench.relu, STAGE_1)
    yield "decoding", "int4, stage 1", partial(bench.relu, STAGE_1, 4)
    yield "decoding", "bf16, stage 2", partial(bench.relu, STAGE_2)
    for name in ("look-ahead", "predictors"):
        yield "decoding", f"bf16, {name} at {SPARSITY:.0%}", partial(bench.predicted, name)
    yield "decoding", f"bf16, hybrid at {SPARSITY:.0%}", bench.split


def measure(bench: Bench, result: dict[str, Any], out: Path, chosen: str) -> None:
    """Run each chosen part that has not been tried. Results are written after each part, so they survive a crash."""

    started = perf_counter()

    def save(running: str | None) -> None:
        result["running"] = running
        (out / "gpu.json").write_text(json.dumps(result, indent=1))
        (out / "gpu.md").write_text(table(result) + "\n")

    for section, name, work in parts(bench):
        if not re.search(chosen, label := f"{section}: {name}"):
            continue
        if label not in result["tried"]:
            result["tried"].append(label)
        elif name not in PEERS or name not in result[section]:  # A new process must rebuild its baselines.
            continue
        print(f"At {perf_counter() - started:.0f} s, timing {label}", file=sys.stderr)
        save(running=label)
        gc.collect()  # The GPU should hold one copy of the weights at a time.
        try:
            result.setdefault(section, {})[name] = work()
        except Exception as error:
            bench.note_failure(label, error)
        save(running=None)
        # This raises if a kernel has corrupted the CUDA context.
        torch.get_device_module(bench.model.device).synchronize()
    result["finished"] = True
    save(running=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=32, help="the default is for a GPU with 80 GB")
    parser.add_argument("--toy", action="store_true", help="tiny sizes in Triton's interpreter, to check this script")
    parser.add_argument("--parts", default="", help="a regular expression for the parts to run, such as 'dense:|int4'")
    parser.add_argument("--resume", action="store_true", help="go on with the parts that --out has not tried")
    args = parser.parse_args()

    torch.manual_seed(0)
    device, layers = (torch.device("cpu"), 1) if args.toy else (torch.device("cuda", 0), args.layers)
    sizes = TOY | {"max_position_embeddings": 64} if args.toy else LLAMA_2_7B | {"max_position_embeddings": 65536}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, eos_token_id=None)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    shapes = "toy sizes, whose times mean nothing" if args.toy else f"Llama-2-7B's shapes with {layers} layers"
    result: dict[str, Any] = {
        "device": "Triton's interpreter" if args.toy else torch.cuda.get_device_name(),
        "model": f"random bf16 weights with forced zeros, at {shapes}",
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "copy_gb_per_s": copy_gb_per_s(1 << (20 if args.toy else 30), device),
        "dense": {},
        "tried": [],
        "failures": [],
        "finished": False,
    }
    if args.resume:
        result = json.loads((args.out / "gpu.json").read_text())
        if result["running"]:
            result["failures"].append(f"{result['running']} ended its process.")
            result["dense"].pop(result["running"].removeprefix("dense: "), None)
    measure(Bench(model, *((2, 1, 1) if args.toy else (32, 128, 5)), result["failures"]), result, args.out, args.parts)
    print(table(result))
    sys.exit(bool(result["failures"]))


if __name__ == "__main__":
    main()
