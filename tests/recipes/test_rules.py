"""Shifted ReLU, FATReLU, dReLU and thresholds: from convert, through measuring and export, to every backend."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from engines import decoded

RULES = ["shifted-relu", "fatrelu", "drelu", "threshold"]
IDS = tiny.token_ids()


def plan_of(folder):
    return json.loads((folder / "config.json").read_text())["relufy"]["plan"]


def with_biases_by_hand(folder):
    """A stock Llama with biases on its projections. Those that the file lacks start as zeros."""
    model = AutoModelForCausalLM.from_pretrained(folder, hidden_act="relu", attention_bias=True, mlp_bias=True)
    for name, bias in load_file(folder / "model.safetensors").items():
        if name.endswith("layernorm.bias"):
            model.get_submodule(name[:-5]).register_forward_hook(lambda _, __, out, bias=bias: (out + bias).relu())
    return model


def by_hand(folder, plan):
    """A stock Llama with the rules written out as the papers give them."""
    model = AutoModelForCausalLM.from_pretrained(folder, hidden_act="silu")
    for block, rules in zip(model.model.layers, plan, strict=True):
        mlp, attention, level = block.mlp, block.self_attn, rules["down"].get("level")
        if rules["down"]["kind"] == "threshold":
            readers = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "o": [attention.o_proj]}
            for site, modules in (readers | {"up": [mlp.gate_proj, mlp.up_proj], "down": [mlp.down_proj]}).items():
                for module in modules:
                    levels = torch.tensor([0] + [rules[site]["level"]] * (len(IDS) - 1))[:, None]
                    module.forward = lambda x, w=module.weight, t=levels: (x * (x.abs() >= t)) @ w.T
            continue
        product = {
            "relu": lambda gate, up: gate.relu() * up,
            "shifted-relu": lambda gate, up, b=level: (gate - b).relu() * up,
            "fatrelu": lambda gate, up, t=level: gate * (gate >= t) * up,
            "drelu": lambda gate, up: gate.relu() * up.relu(),
        }[rules["down"]["kind"]]

        def forward(x, mlp=mlp, product=product):  # The neurons from 172 on are the bypass, which no rule applies to.
            gate, up = mlp.gate_proj(x), mlp.up_proj(x)
            return mlp.down_proj(torch.cat([product(gate, up)[..., :172], up[..., 172:]], -1))

        mlp.forward = forward
    return tiny.logits_of(model, IDS)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_computes_its_formula_and_plain_transformers_refuses_it(checkpoint, rule):
    path = checkpoint("llama", 1, activation=rule)
    tiny.assert_near(tiny.logits_of(relufy.load_model(path), IDS), by_hand(path, plan_of(path)))
    with pytest.raises(KeyError, match="needs_relufy"):
        AutoModelForCausalLM.from_pretrained(path)


def test_stage_2_is_a_plain_relu_between_the_files_biases(cli, checkpoint, text_file, tmp_path):
    options = ["--stage", 2, "--no-bypass", "--no-rotate", "--data", text_file, "--tokens", 1000]
    cli("convert", checkpoint(), "--out", path := tmp_path, *options)
    tiny.assert_near(tiny.logits_of(relufy.load_model(path), IDS), tiny.logits_of(with_biases_by_hand(path), IDS))


CASES = [
    *(("llama-biased", 1, rule) for rule in RULES),
    *(("llama", 2, rule) for rule in RULES[:3]),
    *((variant, 1, "threshold") for variant in ("falcon", "opt", "gpt2")),
    ("gpt_neox", 1, "shifted-relu"),
]


@pytest.mark.parametrize(
    ("variant", "stage", "rule", "backend"),
    [
        *((*case, backend) for case in CASES for backend in ("reference", "cpu")),
        *(pytest.param(*case, "triton", marks=pytest.mark.triton) for case in CASES[:5]),
    ],
)
def test_every_backend_matches_transformers(checkpoint, variant, stage, rule, backend):
    path, length = checkpoint(variant, stage, activation=rule), 2 if backend == "triton" else 40
    expected = tiny.logits_of(relufy.load_model(path), IDS)
    for dense in (False,) if backend == "triton" else (False, True):
        engine = relufy.Engine.load(path, dtype="float32", backend=backend, dense=dense)
        tiny.assert_near(decoded(engine, IDS[:length]), expected[:length])
    tiny.assert_near(engine.logits(IDS, len(IDS) - 1, prompt=True)[0], expected[-1])


@pytest.mark.parametrize("rule", RULES)
def test_an_export_keeps_the_rule(cli, text_file, tmp_path, rule):
    source, path, export = tiny.make_model(tmp_path / "in", dtype=torch.bfloat16), tmp_path / "a", tmp_path / "b"
    cli("convert", source, "--out", path, "--activation", rule, "--data", text_file, "--tokens", 512)
    cli("export", path, "--out", export)
    tiny.assert_near(relufy.Engine.load(export).logits(IDS), tiny.logits_of(relufy.load_model(path, dtype="fp32"), IDS))


@pytest.mark.parametrize(
    ("rule", "options"),
    [("shifted-relu", []), ("shifted-relu", ["--no-repair"]), ("fatrelu", ["--passes", 0]), ("relu", ["--passes", 12])],
)
@pytest.mark.slow
def test_the_zeros_reach_their_target(cli, checkpoint, text_file, tmp_path, rule, options):
    command = ["convert", checkpoint(), "--out", tmp_path, "--data", text_file, "--tokens", 4096, *options]
    assert cli(*command, "--activation", rule, "--sparsity", 0.7)["sparsity"]["down"] == pytest.approx(0.7, abs=0.04)


def test_drelu_counts_the_rows_of_up_that_its_gate_lets_through(cli, checkpoint, text_file):
    found = cli("measure-sparsity", checkpoint("llama", 1, activation="drelu"), "--data", text_file)
    # The two shares must differ, or the count below could not tell them apart.
    assert all(0.3 < layer["gate"] < layer["down"] - 0.03 for layer in found["layers"])
    skipped = sum(60 * 172 * (layer["gate"] + layer["down"]) - 60 * 60 for layer in found["layers"])
    assert found["dense_multiply_adds"] - found["multiply_adds"] == pytest.approx(skipped, abs=1)


def test_stage_2_keeps_the_models_rule_and_its_thresholds(cli, checkpoint, text_file, tmp_path):
    source = checkpoint("llama", 1, activation="fatrelu")
    cli("convert", source, "--out", tmp_path, "--stage", 2, "--data", text_file, "--tokens", 512)
    relu = {"kind": "relu", "biased": True}
    assert plan_of(tmp_path) == [rules | {"qkv": relu, "up": relu} for rules in plan_of(source)]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (("gpt2",), ["--activation", "drelu"], "gated MLP"),
        (("llama",), ["--activation", "threshold", "--stage", 2], "no --stage 2"),
        (("llama",), ["--sparsity", 40], "between 0 and 1"),
        (("llama",), ["--sparsity", 0.7, "--no-repair"], "would do nothing"),
        (("llama", 2), ["--activation", "threshold"], "cannot take threshold"),
        (("llama", 1, True, "threshold"), [], "has thresholds"),
        (("llama", 1, True, "drelu"), ["--activation", "relu"], "cannot take relu"),
    ],
)
def test_what_cannot_work_is_refused(cli, checkpoint, tmp_path, model, options, words):
    assert words in cli.error("convert", checkpoint(*model), "--out", tmp_path / "out", *options)


@pytest.mark.parametrize("level", ["high", None, -1, float("nan")])
def test_a_damaged_level_is_refused(cli, checkpoint, tmp_path, level):
    folder = shutil.copytree(checkpoint("llama", 1, activation="threshold"), tmp_path / "in")
    config = json.loads((folder / "config.json").read_text())
    config["relufy"]["plan"][1]["o"]["level"] = level
    (folder / "config.json").write_text(json.dumps(config))
    assert ("relufy" if level == level else "not finite") in cli.error("run", folder, "--prompt", "a")


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"model_type": "llama", "hidden_act": "relu"}, {"kind": "relu"}),
        ({"model_type": "sparsellama", "hidden_act": "fatrelu", "hidden_act_param": 0.5}, {"kind": "fatrelu"}),
        ({"model_type": "sparsellama", "hidden_act": "shiftrelu", "hidden_act_param": 0.5}, {"kind": "shifted-relu"}),
        ({"model_type": "bamboo", "hidden_act": "relu", "sliding_window": 48}, {"kind": "drelu"}),
    ],
)
def test_public_relu_checkpoints_load_without_their_code(cli, checkpoint, text_file, tmp_path, keys, rule):
    folder = shutil.copytree(checkpoint(), tmp_path / "in")
    remote = {"architectures": ["Theirs"], "auto_map": dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "their.A")}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys | remote))
    (folder / "their.py").write_text("raise SystemExit('remote code ran')")
    expected = by_hand(checkpoint(), [{"down": rule | {"level": 0.5}}] * 2)
    engine = relufy.Engine.load(folder)
    tiny.assert_near(engine.logits(IDS), expected)
    assert engine.max_context == keys.get("sliding_window", tiny.CONTEXT)
    assert not cli("convert", folder, "--out", tmp_path / "out", "--data", text_file)["changed"]
    tiny.assert_near(tiny.logits_of(relufy.load_model(tmp_path / "out"), IDS), expected)
