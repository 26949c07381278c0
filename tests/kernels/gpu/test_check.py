"""scripts/gpu_check.sh, at toy sizes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Python runs this at startup. It makes a command fail, crashes pytest, and does both to parts of the benchmark.
FAULTS = """
import os, sys

def crash(*_):
    os._exit(139)

if "convert" in sys.orig_argv or "pytest" in sys.orig_argv:
    crash()
if "scripts/gpu_bench.py" in sys.orig_argv:
    import dense_baseline, kernel_times
    dense_baseline.DenseDecoder, kernel_times.attention_times = None, crash
"""
pytestmark = pytest.mark.slow


def check(folder, on_start, *options):
    (folder / "sitecustomize.py").write_text(on_start)
    environment = os.environ | {"OUT": str(folder), "PYTHON": sys.executable, "PYTHONPATH": str(folder)}
    command = [Path(__file__).parents[3] / "scripts/gpu_check.sh", "--toy", *options]
    done = subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE)
    summary = (folder / "summary.txt").read_text()
    assert done.stdout.endswith(summary)
    return done.returncode, summary


def test_it_runs_through_without_datasets_or_pydantic(tmp_path):
    code, summary = check(tmp_path, "import sys; sys.modules.update(datasets=None, pydantic=None)")
    shown = (tmp_path / "gpu.md").read_text()
    assert "1 passed" in (tmp_path / "tests.txt").read_text()
    assert "whose times mean nothing" in shown and "| torch_compile |" in shown and "Batches at 62%" in shown
    assert all(f"| {name}%" in shown for name in ("int4, 62", "predictors, 90", "look-ahead, 90", "hybrid, 90"))
    levels = json.loads((tmp_path / "gpu.json").read_text())["levels"]
    assert [level["zeros"]["down"] for level in levels.values()] == pytest.approx([0, 0.5, 0.62, 0.9, 0.65], abs=0.07)
    assert code == 0, summary
    assert all(f"passed  {step}\n" in summary for step in ("convert", "finetune", "export", "run the export", "run"))


def test_it_goes_on_past_every_failure_and_lists_them(tmp_path):
    code, summary = check(tmp_path, FAULTS)
    assert code == 1 and summary.endswith("5 failed, 8 passed.\n"), summary
    assert "FAILED  convert: exit code 139" in summary and "test_triton_engine.py: exit code 139" in summary
    assert "torch_compile raised TypeError" in summary and "0% ended its process" in summary
    assert all(f"passed  {step}\n" in summary for step in ("finetune", "export", "run"))
    assert all(f"| {name}%" in (tmp_path / "gpu.md").read_text() for name in ("relufy, 50", "int4, 62", "hybrid, 90"))


def test_it_ends_on_time(tmp_path):
    hang = "import sys, time; 'scripts/gpu_check.py' in sys.orig_argv or time.sleep(600)"
    code, summary = check(tmp_path, hang, "--minutes", "0.05")
    assert code == 1 and "FAILED  benchmark: it ran out of time" in summary and summary.endswith(" 0 passed.\n")
