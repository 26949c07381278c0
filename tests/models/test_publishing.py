"""Results that are uploaded to a local hub, and used by their id from an empty cache."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

import relufy
import tiny
from mock_hub import mock_hub
from relufy.cli.options import located
from serving import HELLO, chat_model, serving

pytestmark = pytest.mark.slow
GUIDE = Path(__file__).parents[2] / "docs/how-to/publish.md"
PROMPT = "--prompt", "the cat", "--max-new-tokens", 5


@pytest.fixture(scope="module")
def export(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    (chat_model(folder / "original") / "LICENSE").write_text("The terms.")
    (folder / "original/README.md").write_text("---\nlicense: mit\n---\n")
    return Path(cli("export", folder / "original", "--out", folder / "fast", "--weights", "int8")["out"])


def hf(hub, home, *words):
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": "hf_a"}
    environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    command = [sys.executable, "-m", "huggingface_hub.cli.hf", *map(str, words)]
    done = subprocess.run(command, env=os.environ | environment, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def upload(hub, name, folder):
    """Run the guide's command, and return the commit."""
    words = shlex.split(re.search(r"^hf (upload .*)", GUIDE.read_text(), re.MULTILINE)[1], comments=True)
    hf(hub, folder.parent, words[0], name, folder, *words[3:])
    return list(hub.repositories[name])[-1]


@pytest.fixture(scope="module")
def running_hub(export):
    with mock_hub() as hub:
        hub.first = upload(hub, "you/fast", export)
        yield hub


@pytest.fixture
def hub(running_hub, tmp_path, monkeypatch):
    files = running_hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {
        "ENDPOINT": running_hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": files,
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", running_hub.url)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr(running_hub, "downloads", [])
    return running_hub


def test_an_export_runs_serves_and_is_evaluated_by_id_and_then_offline(cli, hub, export, text_file, monkeypatch):
    expected, data = cli("run", export, *PROMPT)["text"], ("--data", text_file, "--tokens", 200)
    assert cli("run", "you/fast", *PROMPT)["text"] == expected
    found = cli("evaluate", "you/fast", "--baseline", "you/fast", *data)
    assert found["perplexity"] == cli("evaluate", export, *data)["perplexity"] == found["baseline_perplexity"]
    with serving(located("you/fast"), name=None) as server:
        assert server.client.chat.completions.create(model="you/fast", messages=HELLO, max_tokens=1).model == "you/fast"
    assert len(hub.downloads) == len(set(hub.downloads))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert relufy.Engine.load("you/fast").generate("the cat", 5, speculate="you/fast") == expected


def test_a_download_resumes_after_a_dropped_connection_and_after_a_failed_command(cli, hub, export, monkeypatch):
    outer, last = "outer.safetensors", sorted(each.name for each in export.glob("layer*"))[-1]
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    monkeypatch.setattr(hub, "alter", lambda file, _, content: b"" if file == last else content)
    assert "did not give you/fast" in cli.error("run", "you/fast", *PROMPT)
    (Path(constants.HF_HUB_CACHE, "models--you--fast/snapshots", hub.first) / outer).resolve().unlink(missing_ok=True)
    hub.downloads.clear()
    monkeypatch.setattr(hub, "alter", lambda file, start, content: content if start else content[:4096])
    assert cli("run", "you/fast", *PROMPT)["text"] == cli("run", export, *PROMPT)["text"]
    assert (last, 4096) in hub.downloads and ("tokenizer.json", 0) not in hub.downloads


def test_a_damaged_file_is_refused_by_name_and_the_advice_repairs_it(cli, hub, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hub, "alter", lambda file, _, data: data[:-9] + b"not right" if "outer" in file else data)
        message = cli.error("run", "you/fast", *PROMPT)
    assert "outer.safetensors has been altered or damaged" in message
    hf(hub, tmp_path, *shlex.split(message.split("`")[1])[1:])
    cli("run", "you/fast", *PROMPT)


def test_a_command_that_needs_a_checkpoint_downloads_no_weights_of_an_export(cli, hub, tmp_path):
    assert "you/fast is an export" in cli.error("convert", "you/fast", "--out", tmp_path / "out")
    assert not any(file.endswith(".safetensors") for file, _ in hub.downloads)


def test_a_result_records_the_id_the_revision_and_the_license_of_its_original(cli, hub, export, text_file, tmp_path):
    shutil.copytree(export.parent / "original", tmp_path / "original")
    first = upload(hub, "you/base", tmp_path / "original")
    upload(hub, "you/base", tiny.make_model(tmp_path / "newer", num_hidden_layers=1))
    for revision, layers in (["--revision", first], 2), ([], 1):
        out = tmp_path / f"relu{layers}"
        cli("convert", "you/base", *revision, "--out", out, "--data", text_file, "--tokens", 1000)
        card, config = ModelCard.load(out / "README.md"), json.loads((out / "config.json").read_text())
        assert (card.data.base_model, card.data.license, (out / "LICENSE").read_text()) == (
            "you/base",
            "mit",
            "The terms.",
        )
        assert config["num_hidden_layers"] == layers and (first in card.text) == bool(revision)
    hub.downloads.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    options = "--data", text_file, "--tokens", 64, "--set", "distill=1"
    cli("finetune", tmp_path / "relu2", "--out", tmp_path / "tuned", *options)
    assert os.listdir(Path(constants.HF_HUB_CACHE, "models--you--base/snapshots")) == [first]
