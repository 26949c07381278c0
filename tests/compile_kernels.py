"""Compile, without a GPU, the kernels that the Triton backend would launch, and print what their machine code costs.

    python tests/compile_kernels.py 90 7B:int4 70B:bf16

A GEMV's counts are from the loops that read weights. Its times are lower bounds for reading a whole matrix, from those
counts and from the memory bandwidth. Triton fixes its mode on import, so the tests, which use the interpreter, run this
in a separate process.
"""

import argparse
import json
import re
import subprocess
from dataclasses import replace
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from planes import random_planes
from triton.backends.compiler import GPUTarget

from relufy.formats.weight_formats import Codebook, Int8
from relufy.formats.weights import Layer, Matrix, Norm, Recurrence
from relufy.kernels.batch import LayerCache, Rotary
from relufy.kernels.triton.launch import Launcher
from relufy.kernels.triton.operands import Inputs
from relufy.kernels.triton.tiles import CORE_REGISTERS
from relufy.models.spec import (
    GATED_DELTA_NET,
    MAMBA2,
    SHORT_CONV,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelConfig,
    RecurrentSpec,
)


def one_layer(neurons, window=0):
    return (LayerSpec(AttentionSpec(window), MlpSpec(neurons)),)


SHAPES = {
    "7B": ModelConfig(one_layer(11008), 4096, 32, 32, 128, 32000, 4096, 1e-5, rms_norm=True),
    "70B": ModelConfig(one_layer(28672), 8192, 64, 8, 128, 32000, 4096, 1e-5, rms_norm=True),
    "1B": ModelConfig(one_layer(8192), 2048, 32, 8, 64, 128256, 4096, 1e-5, rms_norm=True),
    "9B": ModelConfig(one_layer(14336, window=4096), 3584, 16, 8, 256, 256000, 8192, 1e-5, score_cap=50.0),
    "wide-heads": ModelConfig(one_layer(6144), 1536, 8, 1, 512, 262144, 8192, 1e-6, rms_norm=True),
    "odd": ModelConfig(one_layer(171, window=20), 60, 6, 2, 18, 331, 96, 1e-5, score_cap=3.0),
}
MIXERS = [
    RecurrentSpec(GATED_DELTA_NET, 4, heads=32, value_size=128, groups=16, key_size=128, norm_eps=1e-6),
    RecurrentSpec(MAMBA2, 4, heads=48, value_size=64, groups=1, key_size=128, norm_eps=1e-5),
    RecurrentSpec(SHORT_CONV, 3, heads=1, value_size=2048),
]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BITS = {"int8": 8, "int4": 4, "4-bit": 4, "3-bit": 3, "2-bit": 2}
INTEGER_OPERATIONS = {"LOP3", "PRMT", "SHF", "IADD3", "VIADD", "LEA", "ISETP", "SEL", "IMAD", "IDP", "SGXT", "VIMNMX"}


class Card(NamedTuple):
    cores: int
    shared_kb: int  # Of an SM.
    threads: int
    ghz: float
    gb_per_s: int
    fma_lanes: int = 128  # Every card has 64 for integers.


# By compute capability: a T4, an A100, an RTX 3090, an RTX 4090 and an H100, with their data sheets' boost clocks.
CARDS = {
    75: Card(40, 64, 1024, 1.59, 320, 64),
    80: Card(108, 164, 2048, 1.41, 2039, 64),
    86: Card(82, 100, 1536, 1.70, 936),
    89: Card(128, 100, 1536, 2.52, 1008),
    90: Card(132, 228, 2048, 1.98, 3350),
}


class Compiler(Launcher):
    """Compiles a model's kernels through Triton's launch path, which specializes on the arguments, but runs none."""

    def __init__(self, capability, config, form, activation="relu", alternatives=False):
        self.form, self.biased, self.built, self.alternatives = form, not config.rms_norm, {}, alternatives
        self.stored, card = DTYPES.get(form, torch.bfloat16), CARDS[capability]
        properties = SimpleNamespace(multi_processor_count=card.cores, major=capability // 10)
        with patch("torch.cuda.get_device_properties", lambda _: properties):
            manifest = SimpleNamespace(config=config, activation=activation)
            super().__init__(manifest, torch.device("cpu"), self.stored, False, False)

    def matrix(self, inputs, outputs, in_out):
        height, width = (inputs, outputs) if in_out else (outputs, inputs)
        bias = torch.empty(outputs) if self.biased else None
        if not (bits := BITS.get(self.form)):
            return replace(Matrix.of_floats(torch.empty(height, width, dtype=self.stored)), bias=bias, in_out=in_out)
        packing = Codebook(width, torch.empty(2**bits, dtype=torch.int8)) if bits < 8 else Int8(width)
        if self.form.endswith("-bit"):  # `compress` writes these, with per-row and per-column scales.
            packing = replace(packing, grouped=False, column_scales=torch.empty(width))
        return Matrix(torch.empty(height, packing.row_bytes, dtype=torch.uint8), packing, bias, in_out)

    def build(self, every_use):
        """Launch each kernel once as at stage 1, or in every variant that a plan or a predictor can need."""
        config, hidden, neurons = self._config, self._config.hidden_size, self._config.mlps[0].intermediate_size
        x, y = torch.empty(1, hidden), torch.empty(1, neurons)
        plain, chosen = Norm(x, x if self.biased else None, 1e-5, self.biased), y > 0
        if self.form == "planes":
            return self._build_planes(plain, chosen)
        if self.form == "recurrent":
            for mixer in MIXERS:
                self.recurrence(mixer, Recurrence(*6 * [x]), x, torch.empty(1, 4, dtype=torch.int32), x)
            return self.built.values()
        rectified, of_heads = plain._replace(relu=True), plain if self.biased else None
        qkv_size, down = (config.heads + 2 * config.kv_heads) * config.head_size, self.matrix(neurons, hidden, True)
        qkv, sparse_qkv = (self.matrix(hidden, qkv_size, in_out) for in_out in (False, True))
        wide, sparse_wide = (self.matrix(hidden, neurons, in_out) for in_out in (False, True))

        def multiply(tokens, norm, matrix, add=False, mask=None, **options):
            inputs = Inputs(torch.empty(tokens, matrix.inputs), norm, dense=chosen)
            if tokens == 1 or "experts" in options:
                self.gemv(inputs, matrix, y, add, mask, **options)
            else:
                self.gemm(
                    self.prepare(inputs, matrix.threshold), matrix, y, add, None if mask is None else Inputs(mask)
                )

        def gate_up(norm, gate, mask=None, **rest):
            layer = Layer(None, None, None, norm, gate, wide, None, **rest)
            return self.gate_up(Inputs(x, norm, dense=chosen), layer, mask)

        def attention(norm, mask, int8=False):
            rows, window = torch.zeros(1, dtype=torch.int64), config.window(0)
            batch = SimpleNamespace(
                positions=rows, sequences=rows, block_tables={window: rows[None].int()}, attention_mask=mask
            )
            cache = LayerCache(*2 * [torch.empty(1, 4, dtype=self.stored)])
            if int8:
                cache = LayerCache(cache.keys.char(), cache.values.char(), torch.empty(1, 4))
            rotary = Rotary(*2 * [torch.empty(1, config.head_size // (6 if self.biased else 2))])
            layer = SimpleNamespace(query_norm=norm, key_norm=norm)
            for tokens in 1, 64:
                queries = self.store_kv(layer, window, torch.empty(tokens, 1), batch, rotary, cache)
                self.attend(window, queries, batch, cache, mask, 1, x if self.biased else None)

        multiply(1, plain, qkv)
        attention(of_heads, None)
        gate_up(plain, wide)
        multiply(1, None, down, add=True)
        multiply(8, plain, wide, mask=chosen)
        multiply(8, None, down, add=True)
        if qkv.format.encoding.packed:
            self.unpack(qkv, 0, torch.empty(qkv_size, 512, dtype=self.dtype))
        if not every_use:
            return self.built.values()
        for tokens in 1, 32:
            multiply(tokens, None, self.matrix(hidden, hidden, False), add=True)
            multiply(tokens, plain, replace(sparse_wide, threshold=0.1))
            if qkv.format.encoding.packed:  # The LM head is int8 for any block format.
                packing = Int8(hidden, grouped=qkv.format.grouped)
                head = Matrix(torch.empty(config.vocab, packing.row_bytes, dtype=torch.uint8), packing)
                multiply(tokens, plain, head)
                multiply(tokens, plain, head, mask=chosen)
                # The approximate LM head.
                multiply(tokens, plain, replace(self.matrix(hidden, config.vocab, True), threshold=0.1))
        for gate in wide, sparse_wide:
            bypass = self.matrix(hidden, hidden, gate.in_out)
            self.gemv(gate_up(plain, gate, bypass=bypass, carrier=x), down, x, True)
        # Stage 2, and then thresholds.
        multiply(1, rectified, sparse_qkv)
        gate_up(rectified, sparse_wide)
        multiply(1, plain, replace(sparse_wide, threshold=0.1), second=sparse_wide)
        self.gemv(Inputs(y, None, self._activation, up=y, dense=chosen), replace(down, threshold=0.1), x, True)
        # Predictors, and a pruned prompt.
        gate_up(plain, wide, chosen)
        multiply(1, plain, qkv, mask=chosen)
        attention(plain, chosen)
        # Experts.
        experts = torch.zeros(8, dtype=torch.int64)
        multiply(8, plain, replace(wide, bias=y), mask=chosen, experts=experts)
        multiply(8, plain, replace(sparse_wide, threshold=0.1), experts=experts)
        multiply(8, None, down, experts=experts)
        attention(of_heads, None, int8=True)
        return self.built.values()

    def _build_planes(self, norm, dense):
        hidden, neurons = self._config.hidden_size, self._config.mlps[0].intermediate_size
        wide, down = random_planes(hidden, neurons), random_planes(neurons, hidden, planes=2)
        for tokens in 1, 8, 32:
            x, y = torch.empty(tokens, hidden), torch.empty(tokens, neurons)
            multiply = self.gemv if tokens == 1 else self.planes_gemm
            multiply(Inputs(x, norm, dense=dense), wide, y, False, **({"second": wide} if tokens == 1 else {}))
            multiply(Inputs(y, None, self._activation, up=y, dense=dense), down, x, True)
        self.unpack(wide, 0, torch.empty(hidden, 512, dtype=self.dtype))
        return self.built.values()

    def _choose(self, launch, choices, matrix, y):
        for tile in choices if self.alternatives else choices[:1]:
            launch(tile)

    def _launch(self, kernel, grid, tile, arguments):
        class Warmup:
            arg_names = kernel.arg_names

            def __getitem__(_, grid):
                return lambda **given: self._keep(kernel.run(grid=grid, warmup=True, **given), given)

        super()._launch(Warmup(), grid, tile, arguments)

    def _keep(self, kernel, arguments):
        self.built[kernel.hash] = kernel, arguments


def set_target(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: capability)
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)


def disassemble(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.run([tools.nvdisasm.path, "-c", file.name], text=True, capture_output=True, check=True)
    return usage, sass.stdout


def weight_loops(sass):
    """Return the opcodes of each loop that loads weights, which are the loads that are marked evict-first."""
    labels, opcodes, loops = {}, [], []
    for label, opcode, operands in re.findall(r"^(\.L\w+):|/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*)(.*);", sass, re.M):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append("MOV" if opcode.startswith("IMAD") and "RZ, RZ," in operands else opcode)
        if opcode.startswith("BRA") and (target := re.search(r"\.L\w+", operands)[0]) in labels:
            loops.append(opcodes[labels[target] :])
    return [loop for loop in loops if any(re.match(r"LDG.*\.EF", opcode) for opcode in loop)]


def loop_costs(sass, arguments, card):
    """Return a GEMV's costs. The conversions of floats to fp32 are shifts, so they count as integer operations."""
    matrix = arguments.get("matrix") or arguments["up"]
    width, height, loops = matrix.WIDTH.value, matrix.HEIGHT.value, weight_loops(sass)
    if "WORDS" in arguments:  # In bit planes, these count for a weight that is read at full depth.
        weights, size = arguments["UNROLL"] * 16 * arguments["WORDS"] / matrix.PLANES.value, matrix.codes.nbytes
    else:
        chunks = max(1, triton.next_power_of_2(triton.cdiv(width, matrix.CHUNK.value)) // arguments["THREADS"])
        weights = arguments["UNROLL"] * matrix.CHUNK.value * (chunks if "ROWS" in arguments else 1)
        size = matrix.weight.nbytes

    def per_weight(counts):
        return max(sum(map(counts, loop)) for loop in loops) / weights

    integer = per_weight(lambda opcode: opcode.split(".")[0] in INTEGER_OPERATIONS)
    on_multiplier, total = per_weight(lambda opcode: opcode.startswith(("IDP", "IMAD", "FFMA"))), per_weight(bool)
    on_alu = per_weight(lambda opcode: opcode.split(".")[0] in INTEGER_OPERATIONS - {"IDP", "IMAD"})
    cycles = max(total / 128, on_alu / 64, on_multiplier / card.fma_lanes)
    return {
        "instructions": total,
        "integer": integer,
        "barriers": sum(opcode.startswith("BAR") for loop in loops for opcode in loop),
        "compute_us": width * height * cycles / card.cores / card.ghz / 1e3,
        "memory_us": size / card.gb_per_s / 1e3,
    }


def describe(kernel, arguments, card):
    (usage, sass), ptx, threads = disassemble(kernel), kernel.asm["ptx"], 32 * kernel.metadata.num_warps
    registers, shared = int(re.search(r"REG:(\d+)", usage)[1]), kernel.metadata.shared
    limits = CORE_REGISTERS // (threads * triton.cdiv(registers, 8) * 8), card.threads // threads
    programs = min(*limits, (card.shared_kb << 10) // max(shared, 1))
    return {
        "name": kernel.name,
        "tile": {name: arguments[name] for name in ("ROWS", "COLUMNS", "SPLITS", "maxnreg") if name in arguments},
        "target": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "threads": threads,
        "registers": registers,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": shared,
        "occupancy": programs * threads / card.threads,
        "tensor_cores": bool(re.search(r"\b[HI]G?MMA\b", sass)),  # On 8.0, HFMA2.MMA is a plain move.
        "fused": kernel.metadata.enable_fp_fusion,
        "weight_loads": sorted(set(re.findall(r"(@%p)?\d* ?ld\.global\.L1::evict_first\S*?\.((?:v\d\.)?b\d+)", ptx))),
        **(loop_costs(sass, arguments, card) if "UNROLL" in arguments else {}),
    }


def table(built):
    columns = "instructions", "integer", "barriers", "registers", "spilled", "occupancy", "compute_us", "memory_us"
    lines = [f"{'':34}" + "".join(f"{column:>13}" for column in columns)]
    for case, kernels in built.items():
        for kernel in kernels:
            cells = (f"{kernel[column]:13.3g}" if column in kernel else 13 * " " for column in columns)
            lines.append(f"{case:12}{kernel['name']:22}" + "".join(cells))
    return "\n".join([*lines, "Instructions and integer operations are for each live weight, and spills are in bytes."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CARDS)
    parser.add_argument("cases", nargs="+", metavar="SHAPE:FORM[:ACTIVATION]")
    parser.add_argument("--alternatives", action="store_true", help="also the settings that autotuning tries")
    parser.add_argument("--every-use", action="store_true", help="also as stage 2, thresholds and predictors use them")
    parser.add_argument("--json", action="store_true")
    args, built = parser.parse_args(), {}
    set_target(args.capability)
    for case in args.cases:
        size, *rest = case.split(":")
        kernels = Compiler(args.capability, SHAPES[size], *rest, alternatives=args.alternatives).build(args.every_use)
        built[case] = [describe(*each, CARDS[args.capability]) for each in kernels]
    print(json.dumps(built) if args.json else table(built))
