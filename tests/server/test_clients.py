"""The examples of docs/how-to/clients.md, with the real frameworks and a tiny model whose replies are scripted."""

import json
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import tiny
from serving import chat_model, prompts_of, script, serving

pytestmark = pytest.mark.slow
ANSWER = '{"city": "Oslo", "celsius": 17}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>\n'


@pytest.fixture
def guide(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("check_clients")


@pytest.mark.parametrize(
    ("framework", "answer"),
    [
        ("pydantic-ai", call("final_result", ANSWER)),
        ("OpenAI Agents SDK", ANSWER),
        ("LangChain", call("Weather", ANSWER)),
    ],
    ids=["pydantic-ai", "agents", "langchain"],
)
def test_a_framework_finishes_a_tool_loop_with_a_structured_answer(guide, tmp_path, monkeypatch, framework, answer):
    with serving(chat_model(tmp_path, context=2000), name="local") as server:
        script(server.engine, monkeypatch, call("get_temperature", '{"city": "Oslo"}'), after_tool=answer)
        prompts = prompts_of(server.engine, monkeypatch)
        assert guide.run_example(guide.examples()[framework], server.url) == guide.EXPECTED
    assert len(prompts) == 2 and "tool:17" in prompts[1]


def test_lm_eval_scores_a_served_export_as_evaluate_does(guide, cli, checkpoint, tmp_path):
    export = cli("export", checkpoint("llama", 1, activation="threshold"), "--out", tmp_path / "export")["out"]
    task, (line,) = tiny.write_task(tmp_path), re.findall("(?m)^lm_eval .*", guide.GUIDE.read_text())
    with serving(export, name="local") as server:
        line = line.replace("$OPENAI_BASE_URL", server.url).replace("MODEL", export).replace("TASK", str(task))
        subprocess.run([sys.executable, "-m", *shlex.split(line), "--output_path", tmp_path], check=True)
    (found,) = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"].values()
    (expected,) = cli("evaluate", export, "--tasks", task, "--tokens", 64)["tasks"].values()
    assert found["perplexity,none"] == pytest.approx(expected["perplexity"], rel=1e-4)
    assert found["acc,none"] == expected["acc"]
