"""Compiled code is cached where possible, and a corrupted or read-only cache costs only time."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
MODULE = """
from relufy.kernels.cpu.launch import cached

@cached("a square")
def square(x):
    return x * x

print(square(7), square(0.5))
"""


@pytest.fixture
def compiles(tmp_path):
    """Run a module with a cached kernel, and return how many signatures it compiled."""
    (tmp_path / "square.py").write_text(MODULE)
    (blocked := tmp_path / "a-file").touch()  # Not even root can make a folder under a file.

    def run(**changes):
        homeless = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
        options = {"cwd": tmp_path, "env": os.environ | homeless | changes, "capture_output": True, "text": True}
        shown = subprocess.run([sys.executable, "-Bc", "import square"], **options)
        assert shown.stdout == "49 0.25\n", shown.stderr
        return shown.stderr.count("Compiling a square")

    return run


def test_kernels_run_with_no_writable_folder_and_use_the_users_cache_when_there_is_one(compiles, tmp_path):
    (tmp_path / "__pycache__").touch()
    assert compiles() == compiles(NUMBA_CACHE_DIR=str(tmp_path / "a-file")) == 2
    assert [compiles(XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in range(2)] == [2, 0]


def test_damaged_code_is_compiled_again_and_replaced(compiles, tmp_path):
    assert compiles() == 2
    cut, *zeroed = sorted((tmp_path / "__pycache__").iterdir())
    cut.write_bytes(cut.read_bytes()[:-99])
    for file in zeroed:
        content = file.read_bytes()
        file.write_bytes(content[:200] + bytes(100) + content[300:])
    assert [compiles(), compiles()] == [2, 0]
