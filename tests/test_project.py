import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from serving import ask, serving

ROOT = Path(__file__).parent.parent
FOLDERS = {"relufy": "relufy", "cli": "relufy/cli", "recipes": "relufy/recipes", "configs": "relufy/configs"}


def run_without(modules, *args):
    """Run the command in a process where `modules` are not installed."""
    program = f"import sys; sys.modules.update(dict.fromkeys({modules})); from relufy.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", program, *args], check=True, stdout=subprocess.PIPE, text=True).stdout


# Each part may import those before it.
ORDER = ["errors", "progress", "counts", "encoding", "cores", "hardware", "jit", "output", "cache"]
ORDER += [
    "onednn",
    "numba_internals",
    "jit_cache",
    "tensor_file",
    "text_options",
    "convert_methods",
    "models",
    "formats",
    "kernels",
    "engine",
    "server",
    "data",
    "evaluation",
    "calibration",
    "training",
    "temporary",
    "__init__",
    "configs",
    "recipes",
    "cli",
]


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            for alias in node.names:
                package, part, *_ = f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".").split(".")
                yield package if package != "relufy" else part if part in ORDER else "__init__"


def test_imports_run_one_way():
    for folder, installed in FOLDERS.items():
        for file in (ROOT / folder).rglob("*.py"):
            part = Path(installed, file.relative_to(ROOT / folder)).parts[1].removesuffix(".py")
            barred = {*ORDER[ORDER.index(part) + 1 :], *(() if part == "cli" else ("typer", "rich"))}
            assert not barred & set(imported_parts(file)), file


def test_the_readmes_commands_work(cli, checkpoint, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("web").mkdir()
    shutil.copy(text_file, "web")
    blocks = re.findall("```(?:sh|console)(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    lines = re.findall(r"^(?:\$ )?(relufy .*)", "".join(blocks), re.MULTILINE)
    assert len(lines) >= 8
    for line in (each for each in lines if not each.startswith("relufy serve")):
        words = [
            checkpoint() if word.startswith("HuggingFaceTB/") else word for word in shlex.split(line, comments=True)
        ]
        assert cli.raw(*words[1:], stdin="Hello").exit_code == 0, line
    (model,), ((path, body),) = (
        re.findall(r"relufy serve (\S+)", "".join(blocks)),
        re.findall(r":8000(\S+) -d '(.*)'", "".join(blocks)),
    )
    with serving(model, name=None) as server:
        assert ask(server.url, body.encode(), path)[1]["choices"][0]["message"]["role"] == "assistant"


@pytest.mark.slow
def test_the_papers_table_comes_from_one_command_with_the_documented_task(checkpoint, text_file, tmp_path):
    (task,) = re.findall("```yaml\n(task:.*?)```", (ROOT / "docs/how-to/evaluate.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "my-task.yaml").write_text(task)
    rows = [{"query": "the cat", "choices": ["sat", "ran"], "gold": gold} for gold in (0, 1)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, ROOT / "scripts/paper_table.py", checkpoint(), "--data", text_file, "--text", text_file]
    command += [
        "--repair-tokens",
        "1k",
        "--tokens",
        "1k",
        "--tasks",
        "my-task.yaml",
        "--stage1",
        checkpoint("llama", 1),
    ]
    shown = subprocess.check_output(command, text=True, cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path)})
    assert re.search(r"zeros at qkv +0% +0% +(39|40|41)%", shown)
    assert re.search(r"zero-shot mean( +50.0%){3}", shown)  # One question has both answers, so half are right.
    table = json.loads((tmp_path / "out/paper/table.json").read_text())
    assert f"{table['stage 2']['aggregated_by_layer']['8'][1]:.1%}" in shown.partition("sparsity of stage 2")[2]


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
            text = (page.parent / (file or page.name)).read_text("utf-8")
            titles = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("#+ (.*)", text)]
            assert not anchor or anchor in titles, (page.name, file, anchor)


def test_the_page_of_options_is_that_of_the_commands():
    shown = subprocess.check_output([sys.executable, ROOT / "scripts/list_options.py"], text=True)
    assert shown == (ROOT / "docs/options.md").read_text("utf-8"), "Run scripts/list_options.py > docs/options.md"


def test_the_list_of_commands_cuts_no_description_short(cli):
    commands = cli.raw("--help").stdout.partition("Commands:")[2]
    assert "train-predictors" in commands and "..." not in commands


def test_a_library_whose_private_names_are_used_has_an_upper_bound():
    code = "".join(file.read_text("utf-8") for folder in FOLDERS for file in (ROOT / folder).rglob("*.py"))
    private = set(re.findall(r"(?m)^ *from (?!relufy)(\w+)(?:\.core\b|\S*\._|\S* import _)", code))
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert "numba" in private and private <= {re.split("[<>=]", each)[0] for each in needed if "<" in each}


def test_help_and_the_version_need_no_torch():
    assert run_without(["torch"], "--version") == f"relufy {version('relufy')}\n"
    assert "measure-sparsity" in run_without(["torch", "transformers"], "--help")


@pytest.mark.parametrize(("command", "key"), [("run", "token_ids"), ("bench", "variants")])
@pytest.mark.slow
def test_running_needs_no_training_code(checkpoint, command, key):
    absent = [
        "datasets",
        "pydantic",
        "fastapi",
        "llguidance",
        "prompt_toolkit",
        "accelerate",
        "peft",
        "pyarrow",
        "relufy.data",
    ]
    absent += ["relufy.calibration", "relufy.training"]
    assert json.loads(run_without(absent, command, checkpoint("llama", 2), "--prompt", "a", "--json"))[key]


@pytest.mark.slow
def test_the_wheel_holds_everything_and_works_outside_the_checkout(checkpoint, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{installed}/{file.relative_to(source / folder)}"
        for folder, installed in FOLDERS.items()
        for file in (source / folder).rglob("*.*")
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)
    command = [sys.executable, "-m", "relufy.cli", "finetune", checkpoint(), "--out", "x", "--config", "paper-stage2"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    shown = subprocess.check_output([*command, "--dry-run", "--json"], cwd=tmp_path, env=environment)
    assert json.loads(shown)["tokens"] == 50 * 10**9


@pytest.mark.slow
@pytest.mark.parametrize("route", [["--tune-tokens", "1k"], ["--optimize"]])
def test_the_demo_runs_through(checkpoint, tmp_path, route):
    sizes = ["--repair-tokens", "1k", *route]
    command = [sys.executable, ROOT / "scripts/demo.py", "--model", checkpoint(), "--out", tmp_path, *sizes]
    shown = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    assert all(words in shown for words in ("Wrote ", "Weights read", "perplexity", "tokens/s"))
