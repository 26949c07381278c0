"""Compile, without a GPU, the kernels that the Triton backend would launch, and print their resource usage.

    python tests/compile_kernels.py 86 7B:int4 70B:bf16

Triton fixes its mode on import, so the tests, which use the interpreter, run this in a separate process.
"""

import argparse
import json
import re
import subprocess
from dataclasses import replace
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from relufy.formats.weight_formats import Codebook, Int8
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.batch import LayerCache, Rotary
from relufy.kernels.triton.launch import Launcher
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig


def one_layer(neurons, window=0):
    return (LayerSpec(AttentionSpec(window), MlpSpec(neurons)),)


SHAPES = {
    "7B": ModelConfig(one_layer(11008), 4096, 32, 32, 128, 32000, 4096, 1e-5, rms_norm=True),
    "70B": ModelConfig(one_layer(28672), 8192, 64, 8, 128, 32000, 4096, 1e-5, rms_norm=True),
    "1B": ModelConfig(one_layer(8192), 2048, 32, 8, 64, 128256, 4096, 1e-5, rms_norm=True),
    "odd": ModelConfig(one_layer(171, window=20), 60, 6, 2, 18, 331, 96, 1e-5, score_cap=3.0),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BITS = {"int8": 8, "int4": 4, "4-bit": 4, "3-bit": 3, "2-bit": 2}
# By compute capability: the multiprocessors of a T4, an A100, an RTX 3090, an RTX 4090 and an H100.
CORES = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132}


class Compiler(Launcher):
    """Compiles a model's kernels through Triton's launch path, which specializes on the arguments, but runs none."""

    def __init__(self, capability, config, form, activation="relu", alternatives=False):
        self.form, self.biased, self.built, self.alternatives = form, not config.rms_norm, {}, alternatives
        self.dtype = DTYPES.get(form, torch.bfloat16)
        super().__init__(
            SimpleNamespace(config=config, activation=activation, screening=None),
            torch.device("cpu"),
            self.dtype,
            False,
            False,
        )
        self._cores, self._tf32 = CORES[capability], capability >= 80 and self.dtype != torch.float32

    def matrix(self, inputs, outputs, in_out):
        height, width = (inputs, outputs) if in_out else (outputs, inputs)
        bias = torch.empty(outputs) if self.biased else None
        if not (bits := BITS.get(self.form)):
            return replace(Matrix.of_floats(torch.empty(height, width, dtype=self.dtype)), bias=bias, in_out=in_out)
        packing = Codebook(width, torch.empty(2**bits, dtype=torch.int8)) if bits < 8 else Int8(width)
        if self.form.endswith("-bit"):  # `compress` writes these, with per-row and per-column scales.
            packing = replace(packing, grouped=False, column_scales=torch.empty(width))
        return Matrix(torch.empty(height, packing.row_bytes, dtype=torch.uint8), packing, bias, in_out)

    def build(self, every_use):
        """Launch each kernel once as at stage 1, or in every variant that a plan or a predictor can need."""
        config, hidden, neurons = self._config, self._config.hidden_size, self._config.mlps[0].intermediate_size
        x, y, few = torch.empty(1, hidden), torch.empty(1, neurons), torch.empty(8, neurons)
        plain, chosen = Norm(x, x if self.biased else None, 1e-5, self.biased), y > 0
        rectified, of_heads = plain._replace(relu=True), plain if self.biased else None
        qkv_size, down = (config.heads + 2 * config.kv_heads) * config.head_size, self.matrix(neurons, hidden, True)
        qkv, sparse_qkv = (self.matrix(hidden, qkv_size, in_out) for in_out in (False, True))
        wide, sparse_wide = (self.matrix(hidden, neurons, in_out) for in_out in (False, True))

        def gate_up(norm, gate, up, mask=None):
            self.gate_up(x, Layer(None, None, None, norm, gate, up, None), chosen, mask)

        def attention(norm, mask, int8=False):
            rows, window = torch.zeros(1, dtype=torch.int64), config.window(0)
            batch = SimpleNamespace(
                positions=rows, sequences=rows, block_tables={window: rows[None].int()}, attention_mask=mask
            )
            cache = LayerCache(*2 * [torch.empty(1, 4, dtype=self.dtype)])
            if int8:
                cache = LayerCache(cache.keys.char(), cache.values.char(), torch.empty(1, 4))
            rotary = Rotary(*2 * [torch.empty(1, config.head_size // (6 if self.biased else 2))])
            self.store_kv(SimpleNamespace(query_norm=norm, key_norm=norm), window, y, batch, rotary, cache)
            self.attend(window, y, batch, cache, mask, x, slice(0, 1))

        self.gemv(x, plain, qkv, y)
        attention(of_heads, None)
        gate_up(plain, wide, wide)
        self.gemv(y, None, down, x, add=True)
        self.gemm(few, plain, wide, few, mask=chosen)
        self.gemm(few, None, down, few, add=True)
        if qkv.format.encoding.packed:
            self.unpack(qkv, 0, torch.empty(qkv_size, 512, dtype=self.dtype))
        if not every_use:
            return self.built.values()
        self.gemv(x, None, self.matrix(hidden, hidden, False), x, add=True)
        self.gemm(few, None, self.matrix(hidden, hidden, False), few, add=True)
        if qkv.format.encoding.packed:  # The LM head is int8 for any block format.
            packing = Int8(hidden, grouped=qkv.format.grouped)
            head = Matrix(torch.empty(config.vocab, packing.row_bytes, dtype=torch.uint8), packing)
            self.gemv(x, plain, head, y)
            self.gemm(few, plain, head, few)
            self.gemv(x, plain, head, y, mask=chosen)
            # The approximate LM head.
            self.gemv(x, plain, replace(self.matrix(hidden, config.vocab, True), threshold=0.1), y)
        # Stage 2, and then thresholds.
        self.gemv(x, rectified, sparse_qkv, y)
        gate_up(rectified, sparse_wide, wide)
        gate_up(plain, replace(sparse_wide, threshold=0.1), wide)
        gate_up(plain, *2 * [replace(sparse_wide, threshold=0.1)])
        self.gemm(few, plain, replace(sparse_wide, threshold=0.1), few, dense=chosen)
        # Predictors, and a pruned prompt.
        gate_up(plain, wide, wide, chosen)
        self.gemv(x, plain, qkv, y, mask=chosen)
        attention(plain, chosen)
        # Experts.
        experts = torch.zeros(8, dtype=torch.int64)
        self.gemv(few, plain, replace(wide, bias=y), few, mask=chosen, experts=experts)
        self.gemv(few, plain, replace(sparse_wide, threshold=0.1), few, dense=chosen, experts=experts)
        self.gemv(few, None, down, few, experts=experts)
        attention(of_heads, None, int8=True)
        return self.built.values()

    def _launch(self, kernel, grid, choices, arguments):
        class Warmup:
            def __getitem__(_, grid):
                return lambda **given: self._keep(kernel.run(grid=grid, warmup=True, **given), given)

        for tile in choices if self.alternatives else choices[:1]:
            super()._launch(Warmup(), grid, [tile], arguments)

    def _keep(self, kernel, arguments):
        self.built[kernel.hash] = kernel, arguments


def set_target(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: capability)
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)


def describe(kernel, arguments):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "tile": {name: arguments[name] for name in ("ROWS", "COLUMNS", "SPLITS", "maxnreg") if name in arguments},
        "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "threads": 32 * kernel.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "fused": kernel.metadata.enable_fp_fusion,
        "weight_loads": sorted(set(re.findall(r"(@%p)?\d* ?ld\.global\.L1::evict_first\S*?\.((?:v\d\.)?b\d+)", ptx))),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CORES)
    parser.add_argument("cases", nargs="+", metavar="SHAPE:FORM[:ACTIVATION]")
    parser.add_argument("--alternatives", action="store_true", help="also the settings that autotuning tries")
    parser.add_argument("--every-use", action="store_true", help="also as stage 2, thresholds and predictors use them")
    args, built = parser.parse_args(), {}
    set_target(args.capability)
    for case in args.cases:
        size, *rest = case.split(":")
        kernels = Compiler(args.capability, SHAPES[size], *rest, alternatives=args.alternatives).build(args.every_use)
        built[case] = [describe(*each) for each in kernels]
    print(json.dumps(built))
