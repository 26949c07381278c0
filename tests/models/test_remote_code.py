"""Checkpoints that load in stock transformers with `trust_remote_code=True`.

RELUFY_TEST_PYTHON may name the interpreter of another environment, as scripts/test_remote_code.sh does.
"""

import ast
import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaForCausalLM

import relufy
import tiny
from relufy.models.checkpoint.loading import load_config, load_without_plan
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.surgery import apply_plan

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
PYTHON = os.environ.get("RELUFY_TEST_PYTHON", sys.executable)
IDS = tiny.token_ids(12)
KINDS = [(2, "relu"), (1, "threshold"), (1, "shifted-relu"), (1, "fatrelu"), (1, "drelu")]


def remote(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True, **options)


def elsewhere(folder, *arguments):
    done = subprocess.run([PYTHON, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("variant", tiny.VARIANTS | tiny.AWKWARD | tiny.RECENT | tiny.SQUARED | tiny.SINGLE_SUBLAYERS)
def test_each_kind_gives_the_logits_of_load_model_without_relufy(cli, checkpoint, text_file, tmp_path, variant):
    family = family_of(load_config(str(checkpoint(variant))))
    if variant in tiny.FAMILIES:
        kinds = [each for each in KINDS if family.up or each[1] != "drelu"]
    elif variant in tiny.SQUARED | tiny.SINGLE_SUBLAYERS or family.config.post_norm:
        kinds = [(1, "threshold")]
    else:
        kinds = [(1, "threshold"), (2 if family.attention_norm else 1, "fatrelu")]
    paths = [checkpoint(variant, stage, activation=kind) for stage, kind in kinds]
    if variant == "llama":
        options = "--activation", "threshold", "--sparsity", 0.5, "--data", text_file, "--tokens", 4096
        paths.append(cli("convert", checkpoint(variant, 1), "--out", tmp_path / "both", *options)["out"])
    cases = {str(path): (torch.tensor([IDS]), tiny.logits_of(relufy.load_model(path), IDS)) for path in paths}
    torch.save(cases, tmp_path / "expected.pt")
    errors = json.loads(elsewhere(tmp_path, Path(tiny.__file__).with_name("remote_logits.py"), "expected.pt"))
    if sys.executable != PYTHON and any("needs transformers 5" in str(each) for each in errors.values()):
        pytest.skip("It is refused with a message.")
    assert all(isinstance(each, float) and each < 1e-4 for each in errors.values()), errors


@pytest.mark.slow
def test_the_command_of_lm_eval_scores_it_as_evaluate_does(cli, checkpoint, tmp_path):
    path, task = checkpoint("llama", 2), tiny.write_task(tmp_path)
    model = "--model", "hf", "--model_args", f"pretrained={path},trust_remote_code=True", "--device", "cpu"
    elsewhere(tmp_path, "-m", "lm_eval", *model, "--tasks", task, "--output_path", tmp_path / "scores")
    (found,) = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"].values()
    (expected,) = cli("evaluate", path, "--tasks", task, "--tokens", 64)["tasks"].values()
    assert found["perplexity,none"] == pytest.approx(expected["perplexity"], rel=1e-4)


def test_the_file_imports_only_torch_and_transformers_and_relufy_never_runs_it(checkpoint, tmp_path):
    source = (checkpoint("llama", 2) / "modeling_relufy.py").read_text()
    nodes = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Import | ast.ImportFrom)]
    names = {getattr(each, "module", each.names[0].name).partition(".")[0] for each in nodes}
    assert names - sys.stdlib_module_names == {"torch", "transformers"}
    assert not (checkpoint("llama", 1) / "modeling_relufy.py").exists()
    remote(checkpoint("llama", 2)).save_pretrained(tmp_path)
    (tmp_path / "modeling_relufy.py").write_text("raise SystemExit")
    expected = tiny.logits_of(relufy.load_model(checkpoint("llama", 2)), IDS)
    tiny.assert_near(tiny.logits_of(relufy.load_model(tmp_path), IDS), expected)


@pytest.mark.parametrize("variant", ["llama", "phi3", "qwen2_moe"])
def test_a_trained_copy_saves_and_loads_with_its_rules(checkpoint, tmp_path, variant):
    model = copy.deepcopy(remote(checkpoint(variant, 2))).train()
    model.gradient_checkpointing_enable()
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), torch.tensor([IDS])
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    model.eval().save_pretrained(tmp_path)
    for loaded in remote(tmp_path), relufy.load_model(tmp_path):
        tiny.assert_near(tiny.logits_of(loaded, IDS), tiny.logits_of(model, IDS))
    with pytest.raises(KeyError, match="needs_relufy"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(remote(checkpoint())) is LlamaForCausalLM


@pytest.mark.parametrize("activation", ["threshold", "drelu"])
def test_the_rules_follow_lora_adapters_in_and_out(checkpoint, activation):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))

    path = checkpoint("llama", 1, activation=activation)
    reference, model = adapted(load_without_plan(str(path))), remote(path)
    apply_plan(reference.get_base_model(), history_of(reference.config).plan)
    before, expected = tiny.logits_of(model, IDS), tiny.logits_of(reference, IDS)
    assert not torch.allclose(before, expected, atol=1e-3)
    tiny.assert_near(tiny.logits_of(model := adapted(model), IDS), expected)
    tiny.assert_near(tiny.logits_of(model.merge_and_unload(), IDS), expected)


class MergedMlp(nn.Module):
    """What vLLM makes of a gated MLP."""

    def __init__(self, mlp):
        super().__init__()
        self.gate_up_proj, self.down_proj = copy.deepcopy(mlp.gate_proj), copy.deepcopy(mlp.down_proj)
        self.gate_up_proj.weight = nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(nn.functional.silu(gate) * up)


def test_an_engine_that_replaces_modules_gets_the_rules_or_an_error(checkpoint):
    path, inputs = checkpoint("llama", 1, activation="threshold"), {"input_ids": torch.tensor([IDS])}
    reference = relufy.load_model(path).model
    model = AutoModel.from_config(AutoConfig.from_pretrained(path, trust_remote_code=True), trust_remote_code=True)
    model.load_state_dict(reference.state_dict())
    model.layers[0].mlp = MergedMlp(model.layers[0].mlp)
    tiny.assert_near(model.forward(**inputs)[0], reference(**inputs)[0])
    model = remote(path)
    model.model.layers[0].mlp.forward = torch.zeros_like
    with pytest.raises(RuntimeError, match="fused kernel"):
        model(**inputs)
