"""The kernel cache, and compilation for other CPUs."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import relufy
from relufy.kernels.cpu import isa

KEYS = """
from relufy.calibration.quantization.codebook import quantize_rows
from relufy.kernels.cpu.linear import linear
from relufy.kernels.cpu.vectors import activate
print(*(each.py_func.__qualname__ for each in (activate, linear, quantize_rows)))
"""
pytestmark = pytest.mark.slow


def test_a_constant_from_another_module_is_part_of_the_caches_key(tmp_path):
    package = shutil.copytree(Path(relufy.__file__).parent, tmp_path / "relufy", ignore=shutil.ignore_patterns("__py*"))

    def keys(file="__init__.py", old="", new=""):
        text = (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new))
        return subprocess.check_output([sys.executable, "-Bc", KEYS], cwd=tmp_path, text=True).split()

    first = keys()
    assert keys() == first
    reordered = keys("formats/manifest.py", '("relu", "silu", "gelu",', '("relu", "gelu", "silu",')
    assert reordered[0] != first[0]
    regrouped = keys("formats/weight_formats.py", "GROUP = 32", "GROUP = 64")
    assert not set(regrouped[1:]) & set(reordered)
    assert (
        keys("formats/weights.py", "    weight: Any\n    bias: Any", "    bias: Any\n    weight: Any")[1]
        != regrouped[1]
    )


def test_only_one_module_uses_numbas_private_names():
    package = Path(relufy.__file__).parent
    private = re.compile(r"numba\.(core|np|cpython|parfors|_\w+[a-z]\b)|\b_nrt\b|\bcgutils\b")
    assert [file.name for file in package.rglob("*.py") if private.search(file.read_text("utf-8"))] == [
        "numba_internals.py"
    ]


EVERY_FP16 = """
import numpy as np
from numba import types
from numba.extending import intrinsic
from relufy.kernels.cpu import llvm

@intrinsic
def load(typing, place):
    def build(context, builder, signature, args):
        return builder.extract_element(llvm.load_floats(builder, args[0], llvm.FORMATS[place.dtype], 1), llvm.INT(0))
    return types.float32(place), build

@llvm.kernel()
def copy(source, target):
    for index in range(len(source)):
        llvm.store_float(llvm.at(target, index), load(llvm.at(source, index)))

assert not llvm.CONVERTS_FP16
halves, wide = np.arange(-2**15, 2**15).astype(np.int16), np.empty(2**16, np.float32)
copy(halves, wide)
np.testing.assert_array_equal(wide, halves.view(np.float16).astype(np.float32))
ties = (wide[:-1] + wide[1:]) / 2
values = np.concatenate([wide, ties, np.nextafter(ties, 0), ties * 1.0001, [65520, 65519, 1e9]], dtype=np.float32)
copy(values, narrow := np.empty(len(values), np.int16))
np.testing.assert_array_equal(narrow.view(np.float16), values.astype(np.float16))
"""
PACKED = """
import sys, torch, relufy

cpu, reference = (relufy.Engine.load(sys.argv[1], backend=name, dtype="fp16") for name in ("cpu", "reference"))
torch.testing.assert_close(cpu.logits(range(9)), reference.logits(range(9)), rtol=0, atol=0.05)
assert cpu.generate(range(20), 1) == reference.generate(range(20), 1)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_fp16_without_f16c(cli, checkpoint, tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": ""}
    cli("export", checkpoint(), "--out", tmp_path, "--weights", "int8")
    subprocess.run([sys.executable, "-Wignore", "-c", EVERY_FP16 + PACKED, tmp_path], env=environment, check=True)


# Numba compiles for the CPU that the environment names, and nothing that is compiled here is run.
FOR_ANOTHER_CPU = """
import numba, numpy as np, torch
from relufy.formats.weight_formats import Codebook
from relufy.formats.weights import Matrix
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import SET, make_scratch, matrix_arguments
from relufy.kernels.cpu.input_sparse import input_sparse
from relufy.kernels.cpu.output_sparse import output_sparse
from relufy.kernels.cpu.unpacking import Unpacker

packing = Codebook(128, torch.zeros(16, dtype=torch.int8))
unpacker = Unpacker(isa.available()[0], packing.encoding)
matrix = Matrix(torch.zeros(1, packing.row_bytes, dtype=torch.uint8), packing, in_out=True)
arguments = 0, matrix_arguments(matrix, unpacker), make_scratch(128, 1, 1, False), np.empty((1, 1), np.float32), SET
print(unpacker.isa.name)
for kernel in input_sparse, output_sparse:
    worker = kernel(unpacker).py_func.__globals__["worker"]
    worker.compile(tuple(map(numba.typeof, arguments)))
    print(worker.inspect_asm(worker.signatures[0]), "THE END")
"""
INSTRUCTIONS = {
    "avx512-vnni": "vpdpwssd.*zmm",
    "avx512": "vpmaddwd.*zmm",
    "avx-vnni": "vpdpwssd.*ymm",
    "avx2": "vpmaddwd.*ymm",
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(
    "target", [each for each in isa.INSTRUCTION_SETS if each.name in INSTRUCTIONS], ids=lambda each: each.name
)
def test_every_instruction_set_compiles_to_its_own_multiply_instruction(target):
    features = ",".join([*target.features, "+avx2", "+fma", "+f16c"])
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    shown = subprocess.check_output([sys.executable, "-c", FOR_ANOTHER_CPU], env=environment, text=True)
    assert shown.startswith(f"{target.name}\n")
    assert [bool(re.search(INSTRUCTIONS[target.name], code)) for code in shown.split("THE END")] == [True, True, False]


def test_a_first_run_says_what_it_compiles_and_builds_nothing_else(cli, checkpoint, tmp_path):
    cli("export", checkpoint("llama", 1, activation="threshold"), "--out", tmp_path / "out", "--weights", "int8")
    command = [sys.executable, "-m", "relufy.cli", "run", tmp_path / "out", "--prompt", "a"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in "ab")
    matmuls = re.findall("^Compiling the (.*) matmul", first.stderr, re.MULTILINE)
    assert sorted(matmuls) == ["input-sparse int8-group", "output-sparse int8-group"]
    assert "Compiling attention" in first.stderr and "Compiling" not in second.stderr and first.stdout == second.stdout
