"""Benchmark the Triton backend at Llama-2-7B's shapes, interleaved with dense baselines. Run it through gpu_check.sh.

The weights are random and the activation sparsity is forced, so this says nothing about quality.
"""

import argparse
import gc
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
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
from kernel_times import attention_times, copy_gb_per_s, cublas_times, matmul_times
from transformers import AutoModelForCausalLM, LlamaConfig

from relufy import Engine
from relufy.engine.extras.partitions import bytes_in, moved
from relufy.engine.loading import CPU
from relufy.errors import first_line
from relufy.evaluation.bytes_read import bytes_per_token
from relufy.evaluation.sparsity import mean_by_site
from relufy.evaluation.speed import time_batch
from relufy.evaluation.survey import survey
from relufy.formats.assembly import assemble_groups
from relufy.formats.groups import OUTER, Group, group_name, matrices_of, to_int8
from relufy.formats.translate import block_group, describe, outer_group
from relufy.formats.weight_formats import Codebook, Floats, in_groups
from relufy.formats.weights import Matrix, Weights
from relufy.hardware import Compute
from relufy.models.block import blocks_of
from relufy.models.cost import dense_multiply_adds, multiply_adds
from relufy.models.families.table import family_of
from relufy.models.history import History, history_of
from relufy.models.plan import Plan
from relufy.models.predictors import LayerPredictors
from relufy.models.surgery import apply_plan
from relufy.progress import silent
from relufy.recipes.run import TimedTokens

LLAMA_2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
TOY = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 2, "vocab_size": 100}
LEVELS = {
    "0%": {},
    "50%": {"down": 0.5},
    "62% (stage 1)": {"down": 0.62},
    "90%": {"down": 0.9},
    "51/67/65% (stage 2)": {"qkv": 0.51, "up": 0.67, "down": 0.65},
}
PEERS = ("cublas_graph", "torch_compile")
BATCHES = 2, 4, 8, 16
PACKED_LEVEL = "62% (stage 1)"
MAX_ERROR = 0.2  # transformers rounds every activation to bf16. A faulty kernel gives an error of about 1.


def force_sparsity(model: Any, sparsity: dict[str, float]) -> Plan:
    """Force that activation sparsity. ReLU gives 50% on random weights, and disabling random channels adds the rest."""
    plan = Plan.for_stage(min(len(sparsity), 2), model.config.num_hidden_layers)
    apply_plan(model, plan)
    History(plan, "random", "relu" if plan.stage else model.config.hidden_act).write_to(model.config)
    for block in model.model.layers:
        gate, norms = block.mlp.gate_proj, {"qkv": block.input_layernorm, "up": block.post_attention_layernorm}
        for site, share in sparsity.items():
            size = gate.out_features if site == "down" else gate.in_features
            silenced = torch.randperm(size, device=model.device) < (2 * share - 1) * size
            if site == "down":
                gate.bias = torch.nn.Parameter(-1e3 * silenced.to(model.dtype))
            else:
                norms[site].weight.data[silenced] = 0
    return plan


def to_runtime_weights(model: Any, bits: int | None = None, predictors: Sequence[LayerPredictors] = ()) -> Weights:
    """Return a full copy, so that its memory is counted. With `bits`, quantize the blocks, and the rest to int8."""
    manifest = describe(model, None, predictors)

    def copied(group: Group, bits: int | None) -> Group:
        copies = {name: each.clone() for name, each in group.items() if isinstance(each, torch.Tensor)}
        matrices = matrices_of(group)
        for name, matrix in matrices.items():
            weight = matrix.weight.to(model.device, copy=True)
            quantize = {4: to_int4, 8: to_int8}[bits] if bits and isinstance(matrix.format, Floats) else None
            matrices[name] = quantize(weight) if quantize else replace(matrix, weight=weight)
        return {**copies, **matrices}

    groups = {OUTER: copied(outer_group(model, manifest, model.dtype), bits and 8)}
    for block in blocks_of(model):
        group = block_group(block, manifest, model.dtype, predictors[block.layer] if predictors else None)
        groups[group_name(block.layer)] = copied(group, bits)
    return assemble_groups(manifest, groups, model.device)


def to_int4(weights: torch.Tensor) -> Matrix:
    """Quantize by rounding to the nearest of evenly spaced levels. The kernels do the same work for any codebook."""
    groups, int4 = in_groups(weights.float()), Codebook(weights.shape[1], torch.arange(-8, 8, dtype=torch.int8))
    scales = groups.abs().amax(2, keepdim=True) / 7
    return Matrix(int4.pack((groups / scales).round().to(torch.int8) + 8, scales[..., 0]), int4)


class Bench:
    def __init__(self, model: Any, prompt_tokens: int, new_tokens: int, rounds: int, failures: list[str]) -> None:
        self.model, self.new_tokens, self.rounds, self.on_gpu = model, new_tokens, rounds, model.device.type == "cuda"
        self.prompt = torch.randint(model.config.vocab_size, (prompt_tokens,)).tolist()
        self.dense_bytes = dense_multiply_adds(family_of(model.config).config) * model.dtype.itemsize
        self.peers: dict[str, Callable[[], Iterator[int]]] = {}
        self.failures, self.autotune, self.layers = failures, self.on_gpu, fuse_layers(model)

    def transformers(self) -> dict[str, Any]:
        """Time `generate`. Its peak memory, like a baseline's, includes the model's weights, which they share."""
        others = self._start_counting() - self.model.get_memory_footprint()
        speeds = [self._generate_speed() for _ in range(self.rounds + 1)][1:]
        return self._figures(speeds) | {"peak_gb": self._peak_gb(others)}

    def peer(self, name: str) -> dict[str, Any]:
        """Build a dense baseline for the later comparisons, and measure it alone."""
        peer = DenseDecoder(self.model, self.layers, len(self.prompt) + self.new_tokens, name == "torch_compile")
        others = self._start_counting() - self.model.get_memory_footprint()
        next(peer.stream(self.prompt, 1))
        found = {"peak_gb": self._peak_gb(others), "error": self._error(name, peer.logits)}
        start = partial(peer.stream, self.prompt, self.new_tokens + 1)
        found |= self._figures(self._time_interleaved({name: start})[name])
        self.peers[name] = start
        return found

    def level(self, sparsity: dict[str, float]) -> dict[str, Any]:
        plan, before = force_sparsity(self.model, sparsity), self._start_counting()
        weights = to_runtime_weights(self.model)
        engines = {"relufy": engine_for(weights, autotune=False)}
        ids = self.prompt + engines["relufy"].generate(self.prompt, self.new_tokens, ignore_eos=True)
        peak = self._peak_gb(before)
        if self.autotune:
            try:
                engines["autotuned"] = engine_for(weights, autotune=True)
            except Exception as error:  # The default configurations can still be timed, here and in later parts.
                self.autotune = False
                self.note_failure("Autotuning", error)
        measured = survey(self.model, [torch.tensor(ids)], Compute(self.model.device, self.model.dtype), silent).zeros
        size = multiply_adds(family_of(self.model.config).config, plan, measured.layers()) * self.model.dtype.itemsize
        ours = {
            name: partial(engines[name].stream, self.prompt, self.new_tokens + 1, ignore_eos=True) for name in engines
        }
        speeds = self._time_interleaved(ours | self.peers)
        strongest = max((median(speeds[name]) for name in self.peers), default=None)
        found: dict[str, Any] = {
            "zeros": mean_by_site(measured.layers()),
            "peak_gb": peak,
            "dense_tokens_per_s": strongest,
        }
        for name, engine in engines.items():
            kernels, chosen = matmul_times(weights, autotune=name == "autotuned")
            off = self._error(f"{name} at {sparsity}", self._decoded(engine))
            found[name] = self._figures(speeds[name], size)
            found[name]["over_dense"] = strongest and median(speeds[name]) / strongest
            found[name] |= {"error": off, "kernel_us": kernels, "settings": chosen}
        return found if sparsity else found | {"attention_us": attention_times(weights)}

    def packed(self, bits: int) -> dict[str, Any]:
        """Time quantized weights. The error is relative to the reference backend on the same weights."""
        force_sparsity(self.model, LEVELS[PACKED_LEVEL])
        engine = engine_for(weights := to_runtime_weights(self.model, bits), autotune=self.autotune)
        found = self._against(f"int{bits}", engine, self.peers, *self._expected(weights))
        kernels, chosen = matmul_times(weights, self.autotune)
        return found | {"kernel_us": kernels, "settings": chosen}

    def predicted(self, name: str) -> dict[str, Any]:
        weights, expected, size = self._with_predictors(ahead=name == "look-ahead")
        return self._against(name, engine_for(weights, autotune=self.autotune), self.peers, expected, size)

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

    def batched(self) -> dict[str, float]:
        """Return the total tokens/s of a batch, by batch size."""
        engine, vocab, found = engine_for(to_runtime_weights(self.model)), self.model.config.vocab_size, {}
        for size in BATCHES if self.on_gpu else BATCHES[:1]:
            prompts = torch.randint(vocab, (size, len(self.prompt))).tolist()
            timings = [time_batch(engine, prompts, self.new_tokens + 1) for _ in range(self.rounds + self.on_gpu)]
            found[str(size)] = median(each.tokens_per_s for each in timings[-self.rounds :])
        last = [engine.add_scoring(each, len(each) - 2, prompt=True) for each in (self.prompt, *prompts[1:])]
        engine.wait(last)
        self._error("a batch", last[0].logits[-1])
        return found

    def _against(self, name: str, engine: Engine, peers: Any, expected: torch.Tensor, size: float) -> dict[str, Any]:
        speeds = self._time_interleaved(
            {"relufy": partial(engine.stream, self.prompt, self.new_tokens + 1, ignore_eos=True)} | peers
        )
        strongest = max((median(speeds[peer]) for peer in peers), default=None)
        found = {"over_dense": strongest and median(speeds["relufy"]) / strongest, "dense_tokens_per_s": strongest}
        found["error"] = self._error(name, self._decoded(engine), expected)
        return self._figures(speeds["relufy"], size) | found

    def _time_interleaved(self, streams: dict[str, Callable[[], Iterator[int]]]) -> dict[str, list[float]]:
        """Return the tokens/s of each stream in interleaved rounds, after a warm-up round."""
        speeds: dict[str, Any] = {name: [] for name in streams}
        for _ in range(self.rounds + self.on_gpu):
            for name, start in streams.items():
                tokens = TimedTokens(start())
                list(tokens)
                speeds[name].append(tokens.decode_tokens_per_s)
        return {name: found[-self.rounds :] for name, found in speeds.items()}

    def _generate_speed(self) -> float:
        times: list[float] = []

        def note_time(*_: Any, **__: Any) -> bool:
            times.append(perf_counter())  # `generate` synchronizes with the device once per token.
            return False

        ids, count = torch.tensor([self.prompt], device=self.model.device), self.new_tokens + 1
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

    def _start_counting(self) -> int:
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() if self.on_gpu else 0

    def _peak_gb(self, others: int) -> float | None:
        return (torch.cuda.max_memory_allocated() - others) / 1e9 if self.on_gpu else None


def table(result: dict[str, Any]) -> str:
    def row(*cells: object) -> str:
        return " | ".join(["", *(f"{cell:.4g}" if isinstance(cell, float) else str(cell or "") for cell in cells), ""])[
            1:-1
        ]

    def decoding(name: str, found: dict[str, Any], peak: float | None) -> str:
        share = f"{found['gb_per_s'] / result['copy_gb_per_s']:.0%}"
        return row(
            name, found["tokens_per_s"], found.get("over_dense"), found["gb_per_s"], share, peak, found.get("error")
        )

    ours = [
        (f"{name}, {label}", level[name], level["peak_gb"] if name == "relufy" else None)
        for label, level in result["levels"].items()
        for name in ("relufy", "autotuned")
        if name in level
    ]
    ours += [(f"{name}, {PACKED_LEVEL}", found, None) for name, found in result["packed"].items()]
    lines = [f"{result['device']}: {result['model']}. A copy moves {result['copy_gb_per_s']:.0f} GB/s.", ""]
    lines += [row("", "tokens/s", "over dense", "GB/s", "of the copy", "peak GB", "error"), row(*7 * ["---"])]
    lines += [decoding(name, found, found["peak_gb"]) for name, found in result["dense"].items()]
    lines += [decoding(*each) for each in ours]
    lines += [decoding(f"{name}, {SPARSITY:.0%}", found, None) for name, found in result["predicted"].items()]
    lines += ["", "The hybrid's ratio is to whole layers offloaded to the CPU, within the same memory."]
    lines += ["", row("Microseconds", "qkv", "o", "gate_up", "down"), row(*5 * ["---"])]
    lines += [row(name, *times.values()) for name, times in result["kernel_us"].items()]
    lines += [row(name, *found["kernel_us"].values()) for name, found, _ in ours]
    if attention := result["levels"].get("0%", {}).get("attention_us"):
        lines += ["", "Attention: " + ", ".join(f"{us:.1f} us at {tokens} tokens" for tokens, us in attention.items())]
    if batches := result["batched"].get("batches"):
        speeds = ", ".join(f"{speed:.4g} for {size}" for size, speed in batches.items())
        lines += ["", f"Batches at {PACKED_LEVEL}, in tokens/s: {speeds}"]
    return "\n".join([*lines, *(f"FAILED: {failure}" for failure in result["failures"])])


def parts(bench: Bench) -> Iterator[tuple[str, str, Callable[[], dict[str, Any]]]]:
    """Yield each part's result section, name and function. Stages cannot be undone, so they are in ascending order."""
    yield "dense", "transformers", bench.transformers
    for name in PEERS:
        yield "dense", name, partial(bench.peer, name)
    yield "kernel_us", "cublas", partial(cublas_times, bench.layers)
    for label, sparsity in LEVELS.items():
        yield "levels", label, partial(bench.level, sparsity)
        for bits in (8, 4) if label == PACKED_LEVEL else ():
            yield "packed", f"int{bits}", partial(bench.packed, bits)
        if label == PACKED_LEVEL:
            yield "batched", "batches", bench.batched
    for name in ("look-ahead", "predictors"):
        yield "predicted", name, partial(bench.predicted, name)
    yield "predicted", "hybrid", bench.split


def measure(bench: Bench, result: dict[str, Any], out: Path) -> None:
    """Run each part that has not been tried. Results are written after each part, so they survive a crash."""

    def save(running: str | None) -> None:
        result["running"] = running
        (out / "gpu.json").write_text(json.dumps(result, indent=1))
        (out / "gpu.md").write_text(table(result) + "\n")

    for section, name, work in parts(bench):
        if name not in result["tried"]:
            result["tried"].append(name)
        elif name not in PEERS or name not in result[section]:  # A new process must rebuild its baselines.
            continue
        print(f"Timing {name}", file=sys.stderr)
        save(running=name)
        gc.collect()  # The GPU should hold one copy of the weights at a time.
        try:
            result[section][name] = work()
        except Exception as error:
            bench.note_failure(name, error)
        save(running=None)
        # This raises if a kernel has corrupted the CUDA context.
        torch.get_device_module(bench.model.device).synchronize()
    result["finished"] = True
    save(running=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=32, help="32 need about 36 GB on the GPU; 16 fit in 24 GB")
    parser.add_argument("--toy", action="store_true", help="tiny sizes in Triton's interpreter, to check this script")
    parser.add_argument("--resume", action="store_true", help="go on with the parts that --out has not tried")
    args = parser.parse_args()

    torch.manual_seed(0)
    device, layers = (torch.device("cpu"), 1) if args.toy else (torch.device("cuda", 0), args.layers)
    sizes = TOY | {"max_position_embeddings": 64} if args.toy else LLAMA_2_7B | {"max_position_embeddings": 4096}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, eos_token_id=None)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    shapes = "toy sizes, whose times mean nothing" if args.toy else f"Llama-2-7B's shapes with {layers} layers"
    result: dict[str, Any] = {
        "device": "Triton's interpreter" if args.toy else torch.cuda.get_device_name(),
        "model": f"random bf16 weights with forced zeros, at {shapes}",
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "copy_gb_per_s": copy_gb_per_s(1 << (20 if args.toy else 30), device),
        **{section: {} for section in ("dense", "kernel_us", "levels", "packed", "batched", "predicted")},
        "tried": [],
        "failures": [],
        "finished": False,
    }
    if args.resume:
        result = json.loads((args.out / "gpu.json").read_text())
        if result["running"]:
            result["failures"].append(f"{result['running']} ended its process.")
            result["dense"].pop(result["running"], None)
    measure(Bench(model, *((2, 1, 1) if args.toy else (32, 128, 5)), result["failures"]), result, args.out)
    print(table(result))
    sys.exit(bool(result["failures"]))


if __name__ == "__main__":
    main()
