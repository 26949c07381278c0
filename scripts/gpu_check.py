"""Run the benchmark, the commands and the tests on a GPU, and list all failures. Run it through gpu_check.sh.

Each step is a separate process, because one faulty kernel leaves CUDA unusable for the rest of its process.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Lock
from time import monotonic
from typing import Any

LOGS = {"commands": "commands.txt", "tests": "tests.txt", "bench": "bench.txt"}
BENCH_SHARE = 0.65  # The most of the time that the benchmark may take, if the commands or tests follow it.
GRACE_S = 8  # The time for an interrupted pytest to print its failures.
# Creates the test suite's tiny Llama, and text in its small vocabulary.
MAKE_MODEL = """
import json, pathlib, sys, tiny
tiny.make_model(sys.argv[1])
pathlib.Path(sys.argv[2]).write_text("".join(json.dumps({"text": text}) + "\\n" for text in tiny.documents(200)))
"""


class Check:
    def __init__(self, out: Path, toy: bool) -> None:
        self.out, self.toy, self.deadline, self._lock = out, toy, 0.0, Lock()
        self.faults: dict[str, str | None] = {}  # By step. A step that passed has None.

    def commands(self, folder: Path) -> None:
        """Run the commands on a tiny model. After a failure, the next command uses the last model that was written."""

        def relufy(name: str, *words: object, device: str = "cpu" if self.toy else "cuda") -> str | None:
            return self._step("commands", name, "-m", "relufy.cli", *words, "--device", device, "--json")

        model, data = folder / "original", ["--data", folder / "text.jsonl", "--tokens", 4096]
        self._step("commands", "make a tiny model", "-c", MAKE_MODEL, model, folder / "text.jsonl")
        for command in ("convert", "finetune"):
            if relufy(command, command, model, "--out", folder / command, *data):
                model = folder / command
        prompt = ["--prompt", "the cat sat", "--max-new-tokens", 2 if self.toy else 16, "--ignore-eos"]
        export = folder / "export"
        if relufy("export", "export", model, "--out", export, "--weights", "int4", *data):
            relufy("run the export", "run", export, *prompt, "--backend", "triton")
        if relufy(
            "optimize", "optimize", folder / "original", "--out", fast := folder / "fast", *data, "--max-kl", 0.3
        ):
            relufy("run the optimized export", "run", fast, *prompt, "--backend", "triton", "--kv-cache", "int8")
        # In fp32, rounding errors are too small to change a token.
        run = ["run", model, *prompt, "--dtype", "float32", "--backend"]
        shown = relufy("run", *run, "triton"), relufy("run on the CPU", *run, "reference", device="cpu")
        tokens = [re.findall(r'"token_ids": (\[[^]]*\])', each) for each in shown if each]
        if len(tokens) == 2 and (tokens[0] != tokens[1] or not tokens[0]):
            self.faults["run"] = f"it gave {tokens[0]}, and the CPU {tokens[1]}"

    def test(self, file: Path) -> None:
        chosen = ["-k", "graph_equals_eager"] if self.toy else ["-m", "triton or gpu"]
        self._step("tests", str(file), "-m", "pytest", file, "-q", "--tb=short", "-p", "no:cacheprovider", *chosen)

    def bench(self, options: Sequence[object]) -> None:
        """Run the benchmark. If a part crashes its process, a new process runs the remaining parts."""
        file, before, result = self.out / "gpu.json", None, dict[str, Any]()
        while not result.get("finished") and result != before:
            before, resume = result, ["--resume"] if result else []
            self._step("bench", "benchmark", "scripts/gpu_bench.py", "--out", self.out, *options, *resume)
            with suppress(OSError, ValueError):  # It may have exited before writing its results.
                result = json.loads(file.read_text())
            if monotonic() > self.deadline:
                break
        if result.get("finished") and result["failures"]:
            del self.faults["benchmark"]
        self.faults |= {f"benchmark, fault {index + 1}": each for index, each in enumerate(result.get("failures", []))}

    def summary(self) -> str:
        lines = [f"FAILED  {name}: {fault}" if fault else f"passed  {name}" for name, fault in self.faults.items()]
        failed = sum(map(bool, self.faults.values()))
        return "\n".join([*sorted(lines, reverse=True), f"{failed} failed, {len(lines) - failed} passed."])

    def _step(self, part: str, name: str, *words: object) -> str | None:
        """Run Python, log what it printed, and return that if it succeeded."""
        started = monotonic()
        # The commands and the test files run in parallel.
        environment = os.environ | ({} if part == "bench" else {"OMP_NUM_THREADS": "1"})
        code, shown = run_python(words, environment, self.deadline - started) if started < self.deadline else (None, "")
        lines = shown.strip().splitlines() or [""]
        fault = "it ran out of time" if code is None else f"exit code {code}" if code else None
        failed_tests = [
            line.split("::")[-1].split(" - ")[0] for line in lines if re.match(r"(FAILED|ERROR) \S+::", line)
        ]
        with self._lock, (self.out / LOGS[part]).open("a") as log:
            self.faults[name] = fault and f"{fault}. {', '.join(failed_tests[:5]) or lines[-1][:200]}"
            print(f"===== {name}\n{shown}", file=log)
            print(f"{name}: {fault or 'passed'}, after {monotonic() - started:.0f} s")
        return None if fault else shown


def run_python(words: Sequence[object], environment: dict[str, str], seconds: float) -> tuple[int | None, str]:
    """Return the exit code, which is None after a timeout, and the process's output."""
    with TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=output, stderr=output, env=environment)
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            process.kill()
        output.seek(0)
        return code, output.read()


def files_with_gpu_tests(toy: bool) -> list[Path]:
    if toy:  # The other files run in the interpreter with the rest of the test suite.
        return [Path("tests/kernels/gpu/test_triton_engine.py")]
    files = sorted(Path("tests").rglob("test_*.py"), key=lambda file: (file.parent.name != "gpu", file))
    return [file for file in files if re.search(r"pytest\.mark\.(triton|gpu)\b", file.read_text("utf-8"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=LOGS, default=list(LOGS), help="these parts get all the time")
    parser.add_argument("--minutes", type=float, help="what is unfinished by then fails. Default: 20, or 60 with --toy")
    parser.add_argument("--layers", type=int, default=32, help="the default is for a GPU with 80 GB")
    parser.add_argument("--parts", default="", help="a regular expression for the parts of the benchmark to run")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on a CPU, to check these scripts")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in (*(LOGS[part] for part in args.only), *(("gpu.json", "gpu.md") if "bench" in args.only else ())):
        (args.out / name).unlink(missing_ok=True)

    check, started, seconds = Check(args.out, args.toy), monotonic(), 60 * (args.minutes or (60 if args.toy else 20))
    if "bench" in args.only:  # It runs first and alone, so that nothing disturbs its timings.
        check.deadline = started + seconds * (BENCH_SHARE if len(set(args.only)) > 1 else 1)
        check.bench(["--layers", args.layers, "--parts", args.parts, *(["--toy"] if args.toy else [])])
    check.deadline = started + seconds
    with TemporaryDirectory() as folder, ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        jobs = [pool.submit(check.commands, Path(folder))] if "commands" in args.only else []
        jobs += [pool.submit(check.test, file) for file in files_with_gpu_tests(args.toy) if "tests" in args.only]
        for job in jobs:
            job.result()
    if "bench" in args.only and (args.out / "gpu.md").exists():
        print("\n" + (args.out / "gpu.md").read_text())
    (args.out / "summary.txt").write_text(check.summary() + "\n")
    print(check.summary())
    sys.exit(any(check.faults.values()))


if __name__ == "__main__":
    main()
