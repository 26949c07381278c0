import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from relufy.formats.storage import open_weights


@pytest.fixture(scope="module", params=["bf16", "int4"])
def original(request, cli, checkpoint, text_file, tmp_path_factory):
    options = ["--weights", request.param, "--data", text_file, "--tokens", 1000]
    return Path(cli("export", checkpoint("llama", 1), "--out", tmp_path_factory.mktemp("export"), *options)["out"])


@pytest.fixture
def export(original, tmp_path):
    return shutil.copytree(original, tmp_path / "export")


def test_each_weight_is_stored_once(cli, checkpoint, tmp_path):
    result = cli("export", checkpoint("llama", 1), "--out", tmp_path)
    assert result["bytes"] == sum(file.stat().st_size for file in tmp_path.iterdir() if file.is_file())
    stored, source = (
        sum(tensor.numel() for file in folder.glob("*.safetensors") for tensor in load_file(file).values())
        for folder in (tmp_path, checkpoint("llama", 1))
    )
    assert stored == source - tiny.BYPASS_CONSTANTS


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_export_is_mapped_not_copied(export):
    layer = open_weights(str(export), torch.device("cpu")).layers[0]
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{export}/layer-000" in line]
    spans = [range(*(int(edge, 16) for edge in line.split()[0].split("-"))) for line in lines]
    assert any(layer.down.weight.data_ptr() in span for span in spans)
    assert any(each.weight.data_ptr() % 64 == 0 for each in (layer.gate, layer.up, layer.down))  # They are the largest.


@pytest.mark.parametrize("name", ["manifest.json", "outer.safetensors", "layer-001.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 0.9])
def test_a_missing_empty_or_cut_off_file_is_named(cli, export, name, kept):
    if kept is None:
        (export / name).unlink()
    else:
        os.truncate(export / name, int((export / name).stat().st_size * kept))
    named = "did not finish" if (name, kept) == ("manifest.json", None) else name
    assert named in cli.error("run", export, "--prompt", "a")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda manifest: manifest.update(format="other"), "not the manifest of a relufy export"),
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: manifest.pop("layouts"), "damaged"),
        (lambda manifest: manifest.update(rope_frequencies=[1.0] * 6), "damaged"),
        (lambda manifest: manifest["shape"].update(kv_heads=4), "damaged"),
        (lambda manifest: manifest["shape"].update(neurons=999), "'gate' of layer-000 does not fit"),
        (lambda manifest: manifest["layouts"][1].update(qkv="in_out"), "damaged"),
        (lambda manifest: manifest.update(rope_scale=2.0), "manifest.json has been altered"),
        (lambda manifest: manifest.pop("formats"), "damaged"),
        (lambda manifest: manifest.update(formats={"outer": 4}), "damaged"),
        (lambda manifest: manifest["formats"]["layer-001"].update(o="int3-row"), "of layer-001 does not fit"),
        (lambda manifest: manifest["formats"]["layer-001"].update(o="fp16"), "'o' of layer-001 does not fit"),
        (lambda manifest: manifest["formats"]["outer"].clear(), "'embedding' of outer does not fit"),
        (lambda manifest: manifest.pop("checksums"), "damaged"),
        (lambda manifest: manifest.update(checksums=[1]), "damaged"),
    ],
)
def test_an_altered_manifest_is_refused(cli, export, edit, cause):
    edit(manifest := json.loads((export / "manifest.json").read_text()))
    (export / "manifest.json").write_text(json.dumps(manifest))
    assert cause in cli.error("run", export, "--prompt", "a")


@pytest.mark.parametrize(
    ("variant", "changes", "cause"),
    [
        ("falcon", {"alibi": True}, "alibi"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type=dynamic"),
        ("llama", {"hidden_act": "mish"}, "hidden_act=mish"),
    ],
)
def test_a_setting_that_the_runtime_lacks_is_refused_by_name(cli, tmp_path, variant, changes, cause):
    model = tiny.make_model(tmp_path / "in", variant, **changes)
    assert cause in cli.error("export", model, "--out", tmp_path / "out")
    assert cause in cli.error("run", model, "--prompt", "a")


def test_a_manifest_saved_by_another_editor_opens(cli, export):
    expected, path = cli("run", export, "--prompt", "a")["token_ids"], export / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert cli("run", export, "--prompt", "a")["token_ids"] == expected


def test_one_changed_bit_is_refused(cli, export):
    content = bytearray((path := export / "layer-001.safetensors").read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    assert "layer-001.safetensors has been altered" in cli.error("run", export, "--prompt", "a")


@pytest.mark.parametrize("cut", [(slice(-1),), (slice(None), slice(-16))])
def test_a_smaller_matrix_is_refused(cli, export, cut):
    tensors = load_file(path := export / "layer-000.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | {"down": tensors["down"][cut].clone()}, path)
    assert "'down' of layer-000 does not fit" in cli.error("run", export, "--prompt", "a")


@pytest.mark.parametrize(("weights", "factor"), [("fp16", 1e6), ("int8", 1e8)])
def test_weights_too_large_for_the_format_are_refused(cli, tmp_path, weights, factor):
    file = tiny.make_model(tmp_path / "in") / "model.safetensors"
    save_file({name: tensor * factor for name, tensor in load_file(file).items()}, file)
    assert "--weights bf16" in cli.error("export", file.parent, "--out", tmp_path / "out", "--weights", weights)


def test_convert_does_not_take_an_export(cli, export):
    assert "is an export" in cli.error("convert", export, "--out", export.parent / "never")
