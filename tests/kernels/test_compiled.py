"""The kernels' cache, and CPUs other than this one."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import relufy

KEYS = """
from relufy.calibration.codebook import round_inputs
from relufy.kernels.cpu.sublayers import mlp
print(mlp.py_func.__qualname__, round_inputs.py_func.__qualname__)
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
    assert not set(keys("formats/packing.py", "GROUP = 32", "GROUP = 64")) & set(reordered)


EVERY_FP16 = """
import numpy as np
from relufy.kernels.cpu.isa import generic

@generic.kernel()
def copy(source, target):
    for index in range(len(source)):
        generic.store_one(target, index, generic.load_one(source, index))

assert not generic.CONVERTS_FP16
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
