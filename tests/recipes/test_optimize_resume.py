"""What `optimize` keeps, in --out and in the user's cache, never changes its export, and is not lost to a mistake."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from relufy.calibration.optimize import candidates, search

QUICK = "--tokens", 512, "--device", "cpu", "--max-kl", 0.2
DAMAGES = {
    "zeroed": lambda file: file.write_bytes(file.read_bytes()[:-64].ljust(file.stat().st_size, b"\0")),
    "cut off": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "missing": Path.unlink,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def undisturbed(cli, checkpoint, tmp_path_factory):
    return optimize(cli, checkpoint(), tmp_path_factory.mktemp("undisturbed"))


def optimize(cli, model, out):
    """Return the figures and the tensors."""
    result = cli("optimize", model, "--out", out, *QUICK)
    return result | {"out": None}, {file.name: file.read_bytes() for file in out.glob("*.safetensors")}


def interrupt(cli, model, out, *options):
    """Press Ctrl-C when all the work is done."""

    def press(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search.Search, "report", press)
        assert cli.raw("optimize", model, "--out", out, *QUICK, *options).exit_code


def files_in(folder):
    return [each for each in folder.rglob("*") if each.is_file()]


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_work_is_made_again(cli, checkpoint, undisturbed, tmp_path, damage):
    interrupt(cli, checkpoint(), tmp_path / "out")
    files = [each for each in files_in(tmp_path / "out/.relufy/work") if each.parent.name != "checksums"]
    assert len(files) > 10
    for file in files:
        DAMAGES[damage](file)
    assert optimize(cli, checkpoint(), tmp_path / "out") == undisturbed


def test_a_zeroed_tail_of_the_cached_text_is_sampled_again(cli, checkpoint, undisturbed, cache, tmp_path):
    optimize(cli, checkpoint(), tmp_path / "first")
    (file,) = files_in(cache / "relufy/optimize")
    DAMAGES["zeroed"](file)
    assert optimize(cli, checkpoint(), tmp_path / "second") == undisturbed


def test_an_unwritable_cache_costs_only_time(cli, checkpoint, undisturbed, cache, tmp_path):
    cache.write_text("A file in the folder's place stops even root from writing.")
    assert optimize(cli, checkpoint(), tmp_path / "out") == undisturbed


@pytest.mark.parametrize("changed", ["template", "tokenizer", "generation config"])
def test_neither_text_nor_work_outlives_what_decided_it(cli, checkpoint, undisturbed, cache, tmp_path, changed):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    interrupt(cli, model, tmp_path / "out")
    if changed == "template":
        (model / "chat_template.jinja").write_text("the big dog " + tiny.CHAT_TEMPLATE)
    else:
        file, setting = {
            "tokenizer": (model / "tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
            "generation config": (model / "generation_config.json", {"eos_token_id": list(range(2, 200))}),
        }[changed]
        file.write_text(json.dumps(json.loads(file.read_bytes()) | setting))
    found = optimize(cli, model, tmp_path / "out")
    shutil.rmtree(cache)
    assert found == optimize(cli, model, tmp_path / "fresh") and found[0]["kl"] != undisturbed[0]["kl"]


def test_other_commands_that_fail_lose_no_work(cli, checkpoint, undisturbed, cache, tmp_path, monkeypatch):
    interrupt(cli, checkpoint(), out := tmp_path / "out")
    assert "Even 8-bit" in cli.error("optimize", checkpoint(), "--out", out, *QUICK, "--seed", 1, "--max-kl", 1e-9)
    interrupt(cli, checkpoint(), out, "--seed", 2)
    cli.error("convert", checkpoint(), "--out", out, "--data", tmp_path / "missing.txt")
    shutil.rmtree(cache)
    monkeypatch.setattr(candidates, "observe_backward", lambda *_: 1 / 0)  # So nothing can be quantized again.
    assert optimize(cli, checkpoint(), out) == undisturbed
    assert not (out / ".relufy/work").exists()


def test_a_file_in_the_way_of_the_finished_export_loses_no_work(cli, checkpoint, undisturbed, tmp_path, monkeypatch):
    cli("convert", checkpoint(), "--out", out := tmp_path / "out", "--no-repair")
    (out / "outer.safetensors").write_text("the user's")
    assert "is in the way" in cli.error("optimize", checkpoint(), "--out", out, *QUICK, "--overwrite")
    (out / "outer.safetensors").unlink()
    monkeypatch.setattr(candidates, "observe_backward", lambda *_: 1 / 0)
    assert cli("optimize", checkpoint(), "--out", out, *QUICK, "--overwrite")["kl"] == undisturbed[0]["kl"]


@pytest.mark.parametrize("job", [["export"], ["convert", "--no-repair"]], ids=lambda each: each[0])
def test_any_job_that_finishes_deletes_the_work(cli, checkpoint, tmp_path, job):
    interrupt(cli, checkpoint(), out := tmp_path / "out")
    assert (out / ".relufy/work").exists()
    cli(*job, checkpoint(), "--out", out)
    assert not (out / ".relufy/work").exists()
