"""Files written by earlier releases. Never regenerate them: a new format version gets a folder of its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import relufy
import tiny
from engines import greedy_logits


@pytest.fixture(params=["v1", "v2", "v3", "v6", "v9"])
def stored(request):
    """Versions 1 and 9 are at stage 2, the second with added biases.

    The others have thresholds, which from version 3 spare the first token.
    """
    folder = Path(__file__).parent / request.param
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["checkpoint", "export"])
def test_a_model_gives_the_logits_that_transformers_gave(stored, name, backend):
    folder, expected = stored
    found = relufy.Engine.load(folder / name, backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"]), share=0.02 if name == "export" else 1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_packed_export_gives_the_logits_that_transformers_gave_on_its_weights(backend):
    folder = Path(__file__).parent / "v3"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / "int4", dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["int4_logits"]))


def test_an_unfinished_run_resumes_from_its_config(cli, stored, tmp_path, monkeypatch):
    folder, expected = stored
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    first_step = Path("run/metrics.jsonl").read_text()
    result = cli("finetune", "checkpoint", "--out", "run", "--config", "config.yaml", "--resume")
    assert result["loss"] == pytest.approx(expected["last_loss"], rel=1e-4)
    assert Path("run/metrics.jsonl").read_text().startswith(first_step)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["checkpoint", "export"])
def test_predictors_skip_what_they_skipped_in_transformers(name, backend):
    folder = Path(__file__).parent / "v4"
    expected = json.loads((folder / "expected.json").read_text())
    for key, predictors in (("logits", True), ("exact_logits", False)):
        found = relufy.Engine.load(folder / name, backend=backend, predictors=predictors).logits(expected["ids"])
        tiny.assert_near(found[-1, :16], torch.tensor(expected[key]), share=0.005 if name == "export" else 1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_clustered_export_gives_the_logits_that_transformers_gave_on_its_weights(backend):
    folder = Path(__file__).parent / "v5"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / "export", dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"]))


def test_an_unfinished_clustering_resumes(cli, tmp_path, monkeypatch):
    """It is of version 3's checkpoint."""
    for version in ("v3", "v5"):
        shutil.copytree(Path(__file__).parent / version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    first_step, options = Path("clustering/metrics.jsonl").read_text(), ["--tokens", 192, "--batch-tokens", 64]
    result = cli("compress", "checkpoint", "--out", "clustering", "--data", "text.txt", *options, "--resume")
    assert result["loss"] == pytest.approx(json.loads(Path("expected.json").read_text())["last_loss"], rel=1e-3)
    assert Path("clustering/metrics.jsonl").read_text().startswith(first_step)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "opt-350m"])
def test_exports_with_the_flags_of_version_5_give_the_logits_that_transformers_gave(family, backend):
    folder = Path(__file__).parent / "v5/families"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / family, backend=backend).logits(expected["ids"])[-1]
    tiny.assert_near(found, torch.tensor(expected["logits"][family]), share=0.003)  # OPT's embeddings are rounded anew


def test_an_export_of_version_6_applies_its_penalty_and_finds_its_original(cli):
    folder = Path(__file__).parent / "v6"
    expected = json.loads((folder / "expected.json").read_text())
    assert relufy.Engine.load(folder / "export").generate(expected["ids"][:4], 20) == expected["continuation"]
    assert cli("evaluate", folder / "export", "--tokens", 64)["data"]["sampled"]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_export_that_states_its_formats_gives_the_logits_that_transformers_gave_on_its_weights(backend):
    folder = Path(__file__).parent / "v7"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / "export", dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_export_with_a_screen_and_a_dense_prompt_gives_the_logits_that_transformers_gave(backend):
    folder = Path(__file__).parent / "v8"
    expected = json.loads((folder / "expected.json").read_text())
    engine = relufy.Engine.load(folder / "export", dtype="float32", backend=backend)
    screened, exact = (torch.tensor(expected[key]) for key in ("logits", "exact_logits"))
    tiny.assert_near(engine.logits(expected["ids"], 7, prompt=True)[0, :32], exact)
    # The stored logits are the screen's own, but for the candidates that the head scored.
    greedy, candidates = greedy_logits(engine, expected["ids"][:8])[-1, :32], (screened - exact).abs() < 1e-4
    assert torch.equal(greedy.isfinite(), candidates) and 0 < candidates.sum() < 32
    tiny.assert_near(greedy[candidates], exact[candidates])


def test_a_run_of_version_2_keeps_its_files_though_its_folder_now_gives_more(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v3", tmp_path / "copy"))
    Path("data").mkdir()
    Path("text.txt").rename("data/text.txt")
    for name in "a.md", "_b.txt":
        Path("data", name).write_text("the dog " * 99)
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"data": ["data"]}))
    result = cli("finetune", "checkpoint", "--out", "run", "--config", "config.yaml", "--data", "data", "--resume")
    assert result["loss"] == pytest.approx(json.loads(Path("expected.json").read_text())["last_loss"], rel=1e-4)


def test_a_run_of_version_4_goes_on_raising_its_thresholds(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v9", tmp_path / "copy"))
    options = ["--config", "config.yaml", "--set", "blocks_skipped=0.6", "--resume"]
    result = cli("finetune", "thresholds", "--out", "rising", *options)
    assert result["loss"] == pytest.approx(json.loads(Path("expected.json").read_text())["rising_loss"], rel=1e-4)


def test_a_run_of_version_5_resumes_in_its_second_epoch_of_replies(cli, tmp_path, monkeypatch):
    """It is of version 9's checkpoint."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v9-run5", tmp_path / "copy"))
    earlier, model = Path("run/metrics.jsonl").read_text(), Path(__file__).parent / "v9/checkpoint"
    result = cli("finetune", model, "--out", "run", "--config", "config.yaml", "--resume")
    assert result["loss"] == pytest.approx(json.loads(Path("expected.json").read_text())["last_loss"], rel=1e-4)
    assert Path("run/metrics.jsonl").read_text().startswith(earlier)


def test_a_run_that_began_under_the_earlier_quick_keeps_to_that(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v6", tmp_path / "copy"))
    earlier = {"distill": 1, "match": 10, "train": "mlp", "lr_scale": 0.4, "batch_tokens": 64, "sparsity": 0.605}
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | earlier))
    Path("earlier.yaml").write_text(json.dumps(earlier))
    options = ["--data", "text.txt", "--tokens", 192, "--batch-tokens", 64, "--lr", 0.01, "--resume"]
    shutil.copytree("run", "same")
    runs = ("run", "quick"), ("same", "earlier.yaml")
    ours, theirs = (cli("finetune", "checkpoint", "--out", out, "--config", name, *options) for out, name in runs)
    assert ours["loss"] == theirs["loss"] and ours["held_out"] is None


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["checkpoint", "export"])
def test_a_mixture_at_stage_2_with_predictors_gives_the_logits_that_transformers_gave(name, backend):
    folder = Path(__file__).parent / "v10/predicted"
    expected = json.loads((folder / "expected.json").read_text())
    for key, predictors in (("logits", True), ("exact_logits", False)):
        engine = relufy.Engine.load(folder / name, dtype="float32", backend=backend, predictors=predictors)
        tiny.assert_near(engine.logits(expected["ids"])[-1, :16], torch.tensor(expected[key]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", ["experts", "olmo2", "smollm3", "ministral3", "phi3-longrope"])
def test_exports_with_the_flags_of_version_10_give_the_logits_that_transformers_gave(family, backend):
    folder = Path(__file__).parent / "v10"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / family, dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"][family]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_mixture_with_a_dense_layer_and_thresholds_beside_relu_gives_the_logits_that_transformers_gave(backend):
    folder = Path(__file__).parent / "v11"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / "export", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["checkpoint", "export"])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_bypass_gives_the_logits_that_transformers_gave(family, name, backend):
    """The Llama has biases, and the Phi-3 has a carrier."""
    folder = Path(__file__).parent / "v12"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / family / name, dtype="float32", backend=backend).logits(expected["ids"])
    tiny.assert_near(found[-1, :16], torch.tensor(expected["logits"][family]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["checkpoint", "export"])
def test_rotations_and_an_unclipped_bypass_give_the_logits_that_transformers_gave(name, backend):
    folder = Path(__file__).parent / "v13"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / name, dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"]), share=0.005 if name == "export" else 1e-4)


def test_a_run_of_version_6_resumes_with_its_penalties(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v13", tmp_path / "copy"))
    result = cli("finetune", "checkpoint", "--out", "run", "--config", "config.yaml", "--resume")
    assert result["loss"] == pytest.approx(json.loads(Path("expected.json").read_text())["last_loss"], rel=1e-4)


def test_bit_planes_give_the_logits_that_transformers_gave_on_their_weights_at_each_depth(monkeypatch):
    """The export has two and three planes, and outliers. transformers' linear layers ran `multiply_planes`, with
    each group of inputs scaled by its largest magnitude alone.
    """
    folder = Path(__file__).parent / "v14"
    expected = json.loads((folder / "expected.json").read_text())

    def logits(backend, level):
        engine = relufy.Engine.load(folder / "export", dtype="float32", backend=backend, max_kl=level["kl"])
        return engine.logits(expected["ids"])[-1, :16]

    for level in expected["levels"]:
        tiny.assert_near(logits("cpu", level), logits("reference", level), share=1e-3)
        with monkeypatch.context() as patch:
            patch.setattr("relufy.kernels.planes.MAX_LANE_SUM", torch.inf)
            tiny.assert_near(logits("reference", level), torch.tensor(level["logits"]), share=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "family",
    [
        "granite4h",
        "qwen3_5",
        "lfm2",
        "gpt_oss",
        "glm4_moe",
        "gemma4-e2b",
        "gemma4-31b",
        "gemma4-26b",
        "nemotron_h",
        "arcee",
    ],
)
def test_exports_with_the_layers_of_version_15_give_the_logits_that_transformers_gave(family, backend):
    folder = Path(__file__).parent / "v15"
    expected = json.loads((folder / "expected.json").read_text())
    found = relufy.Engine.load(folder / family, dtype="float32", backend=backend).logits(expected["ids"])[-1, :16]
    tiny.assert_near(found, torch.tensor(expected["logits"][family]))
