"""What scripts/test_arm.sh runs under emulation, where there is no pytest or transformers."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import torch
from planes import assert_nearly_equal, random_planes

from relufy.engine.core import EngineCore
from relufy.engine.loading import load
from relufy.engine.options import RuntimeOptions
from relufy.formats.weight_formats import Codebook, Int8, count_groups
from relufy.formats.weights import Matrix
from relufy.jit import share_threads_with_numba
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import NO_NORM, NO_TAPE, SET, make_scratch
from relufy.kernels.cpu.backend import bind
from relufy.kernels.cpu.input_sparse import input_sparse
from relufy.kernels.cpu.output_sparse import output_sparse
from relufy.kernels.cpu.unpacking import Unpacker
from relufy.kernels.planes import multiply_planes

STORED = Path(__file__).parent.parent / "stored/v10"
SIZES = (1, 1), (7, 33), (37, 95), (200, 545)


def random_matrix(bits, height, width, in_out):
    codebook = torch.randint(-128, 128, (2**bits,), dtype=torch.int8) if bits < 8 else None
    shape, packing = (height, count_groups(width)), Int8(width) if codebook is None else Codebook(width, codebook)
    codes = torch.randint(*((0, 2**bits) if bits < 8 else (-128, 128)), (*shape, 32), dtype=torch.int8)
    return Matrix(packing.pack(codes, torch.randn(shape) / 64), packing, in_out=in_out)


def multiply(instructions, matrix, x, wanted):
    scratch, y = make_scratch(600, 600, share_threads_with_numba(), False), torch.zeros(len(x), matrix.outputs)
    kernel = bind(matrix, instructions, scratch)
    kernel(NO_TAPE, NO_NORM, x.numpy(), np.empty(0, bool), wanted.float().numpy(), y.numpy(), SET)
    return y if matrix.in_out else y * wanted


def check_matmuls(instructions, bits, in_out):
    """Check decode (one token) and prefill (several). Rows that no token needs hold NaN."""
    for (height, width), tokens in product(SIZES, (1, 2, 5, 19)):
        matrix, live = random_matrix(bits, height, width, in_out), torch.rand(tokens, height) < 0.6
        weights = matrix.dequantize().double()
        x = torch.randn(tokens, height) * live if in_out else torch.randn(tokens, width)
        expected = x.double() @ weights if in_out else x.double() @ weights.T * live
        matrix.weight[~live.any(0)] = 255
        found = multiply(instructions, matrix, x, live)
        assert ((found - expected).abs() <= 5e-4 * x.norm(dim=1, keepdim=True) * weights.abs().max()).all()
        assert torch.equal(found[-1:], multiply(instructions, matrix, x[-1:], live[-1:]))
    locator = (input_sparse if in_out else output_sparse)(Unpacker(instructions, matrix.format.encoding))
    if not (compiled := (worker := locator.py_func.__globals__["worker"]).signatures):
        return "from the cache"
    dots = len(re.findall(r"\bsdot\b", worker.inspect_asm(compiled[0])))
    assert bool(dots) == instructions.dots
    return f"{dots} sdot"


def check_planes(instructions):
    """Check the GEMV, both GEMMs, and tiles with and without masks."""
    for (height, width), tokens in product(SIZES[1:], (1, 2, 9, 30)):
        matrix, x, dense = random_planes(height, width), torch.randn(tokens, height), torch.arange(tokens) > 2
        scratch, y = make_scratch(600, 600, share_threads_with_numba(), False), torch.zeros(tokens, width)
        bind(matrix, instructions, scratch)(NO_TAPE, NO_NORM, x.numpy(), dense.numpy(), y[:0].numpy(), y.numpy(), SET)
        assert_nearly_equal(y, multiply_planes(x, matrix, dense))


def check_model():
    """Check a quantized mixture of experts, which also uses every other kernel."""
    expected, options = json.loads((STORED / "expected.json").read_text()), RuntimeOptions(backend="cpu", dtype="fp16")
    engine, logits = (
        EngineCore(load(str(STORED / "experts"), options), options),
        torch.tensor(expected["logits"]["experts"]),
    )
    for start in 0, len(expected["ids"]) - 2:
        engine.wait([sequence := engine.add_scoring(expected["ids"], start, prompt=True)])
        torch.testing.assert_close(sequence.logits[-1, :16], logits, rtol=0, atol=0.01 * logits.abs().max().item())


def main():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    dots, plain, _ = isa.available()
    assert (dots.name, plain.name) == ("neon-dot", "neon")
    for instructions, bits in (dots, 4), (dots, 8), (plain, 4):
        for in_out in True, False:
            found = check_matmuls(instructions, bits, in_out)
            print(f"{instructions.name} int{bits} {'input' if in_out else 'output'}-sparse matches ({found})")
    for instructions in dots, plain:
        check_planes(instructions)
        print(f"{instructions.name} bit planes match")
    check_model()
    print("A whole model gives the logits of transformers")


if __name__ == "__main__":
    main()
