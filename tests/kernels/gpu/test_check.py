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
    assert "whose times mean nothing" in shown and "x int4, compiled" in shown and "at 25%, sampled |" in shown
    assert all(f"| bf16, {name} at 90% |" in shown for name in ("predictors", "look-ahead", "hybrid"))
    assert "| transformers, bf16 |" in shown and "| lora |" in shown
    decoding = json.loads((tmp_path / "gpu.json").read_text())["decoding"]
    skipped = [
        decoding[name]["skipped"] for name in ("bf16, thresholds at 50%", "int4, thresholds at 25%", "bf16, dense")
    ]
    assert skipped == pytest.approx([0.5, 0.25, 0], abs=0.05)
    assert code == 0, summary
    assert all(f"passed  {step}\n" in summary for step in ("convert", "finetune", "export", "run the export", "run"))


def test_it_goes_on_past_every_failure_and_lists_them(tmp_path):
    code, summary = check(tmp_path, FAULTS)
    assert code == 1 and summary.endswith("7 failed, 8 passed.\n"), summary
    assert "FAILED  convert: exit code 139" in summary and "test_triton_engine.py: exit code 139" in summary
    assert "compiled raised TypeError" in summary and "attention_us: bf16 ended its process" in summary
    assert all(f"passed  {step}\n" in summary for step in ("finetune", "export", "run"))
    assert all(f"| {name} |" in (tmp_path / "gpu.md").read_text() for name in ("int4, dense", "bf16, hybrid at 90%"))


def test_it_ends_on_time(tmp_path):
    hang = "import sys, time; 'scripts/gpu_check.py' in sys.orig_argv or time.sleep(600)"
    code, summary = check(tmp_path, hang, "--minutes", "0.05")
    assert code == 1 and "FAILED  benchmark: it ran out of time" in summary and summary.endswith(" 0 passed.\n")
