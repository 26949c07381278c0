"""Running the commands that train and export, and reading what they leave."""

import json
import socket
import subprocess
import sys

import torch

import relufy
from relufy.calibration.pipeline.step_cache import StepCache
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.formats.storage import open_weights
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import open_blocks
from relufy.progress import silent
from relufy.training.trainer import Trainer


def pipeline_for(model, folder):
    return Pipeline(open_blocks(str(model)), Compute.choose("cpu"), StepCache(folder), silent)


def metrics(folder, key):
    return [json.loads(line)[key] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def before_step(monkeypatch, number, action):
    """Call `action(trainer)` ahead of every `number`th step."""
    real, calls = Trainer.step, []

    def step(self, *args):
        calls.append(None)
        if len(calls) % number == 0:
            action(self)
        return real(self, *args)

    monkeypatch.setattr(Trainer, "step", step)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*command, out, program=("-m", "relufy.cli")):
    """In two processes."""
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words += [f"--master-port={free_port()}", *program, *command, "--out", out, "--json"]
    return json.loads(subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, check=True, timeout=300).stdout)


def with_the_weights_of(export, source):
    """transformers' Llama or Gemma, holding an export's weights unpacked."""
    model, weights = relufy.load_model(source), open_weights(export, torch.device("cpu"))

    def put(matrix, *modules):
        whole = matrix.dequantize()
        parts = (whole.T if matrix.in_out else whole).split([len(module.weight) for module in modules])
        for module, part in zip(modules, parts, strict=True):
            module.weight.data = part

    put(weights.embedding, model.model.embed_tokens)
    put(weights.head, model.lm_head)
    for layer, block in zip(weights.layers, model.model.layers, strict=True):
        put(layer.qkv, block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj)
        put(layer.o, block.self_attn.o_proj)
        for name in ("gate", "up", "down"):
            put(getattr(layer, name), getattr(block.mlp, f"{name}_proj"))
        if layer.bypass:
            put(layer.bypass, block.mlp.bypass)
        if layer.rotation:
            put(layer.rotation, block.rotation)
    return model
