"""Checkpoints in FP8 and MXFP4, against transformers' own dequantization and against hand-computed values."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import relufy
import tiny
from relufy.models.checkpoint.quantized import find_quantized

IDS = tiny.token_ids(20)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 4]}


def quantized(source, folder, settings, change):
    """Copy a checkpoint. `change` gives the stored tensors for a name and its tensor."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(source / "model.safetensors").items()
    stored = {key: part for name, tensor in tensors for key, part in change(name, tensor).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_fp8(name, tensor):
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    scales = 0.01 + 0.01 * torch.rand(len(tensor) // 4, tensor.shape[1] // 4)
    return {name: (tensor * 50).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}
    shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(121, 125, shape)
    return {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": scales.to(torch.uint8)}


@pytest.mark.parametrize("variant", ["qwen3", "qwen3_moe"])
def test_fp8_gives_the_logits_of_transformers(cli, checkpoint, text_file, tmp_path, variant):
    path = quantized(checkpoint(variant), tmp_path / "fp8", FP8, in_fp8)
    settings = FineGrainedFP8Config(dequantize=True)
    expected = tiny.logits_of(AutoModelForCausalLM.from_pretrained(path, quantization_config=settings), IDS)
    tiny.assert_near(relufy.Engine.load(path).logits(IDS), expected)
    cli("convert", path, "--out", out := tmp_path / "out", "--data", text_file, "--no-repair")
    assert "quantization_config" not in (out / "config.json").read_text()


def test_mxfp4_gives_the_logits_of_transformers(tmp_path):
    source = tiny.make_model(tmp_path / "plain", "gpt_oss", hidden_size=96)
    path = quantized(source, tmp_path / "mxfp4", {"quant_method": "mxfp4"}, in_mxfp4)
    model = AutoModelForCausalLM.from_pretrained(path, quantization_config=Mxfp4Config(dequantize=True)).float()
    tiny.assert_near(relufy.Engine.load(path).logits(IDS), tiny.logits_of(model, IDS))


@pytest.mark.parametrize(
    ("settings", "scales", "expected"),
    [
        ({}, 2.0, [[2, 2, 2], [2, 2, 2], [2, 2, 2]]),
        ({}, [[1.0], [2.0], [3.0]], [[1, 1, 1], [2, 2, 2], [3, 3, 3]]),
        ({"weight_block_size": [2, 2]}, [[1.0, 2.0], [3.0, 4.0]], [[1, 1, 2], [1, 1, 2], [3, 3, 4]]),
        ({"config_groups": {"a": {"weights": {"block_structure": [3, 2]}}}}, [[1.0, 2.0]], 3 * [[1, 1, 2]]),
    ],
)
def test_scales_for_a_tensor_for_rows_and_for_short_blocks(settings, scales, expected):
    stored = {"a.weight": torch.ones(3, 3).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(scales)}
    assert find_quantized(stored, settings)["a.weight"].dequantize(*stored.values()).tolist() == expected


@pytest.mark.parametrize("block", [[0, 4], [4], "4", 4])
def test_a_malformed_block_size_is_refused(cli, checkpoint, tmp_path, block):
    path = quantized(checkpoint("qwen3"), tmp_path, FP8 | {"weight_block_size": block}, in_fp8)
    assert "does not fit" in cli.error("run", path, "--prompt", "a")


def test_weights_without_fitting_scales_are_refused(cli, checkpoint, tmp_path):
    path = quantized(checkpoint("qwen3"), tmp_path / "a", FP8 | {"weight_block_size": [8, 4]}, in_fp8)
    assert "scales" in cli.error("run", path, "--prompt", "a")
    path = quantized(checkpoint("qwen3"), tmp_path / "b", FP8, lambda name, tensor: {name: in_fp8(name, tensor)[name]})
    assert "scales" in cli.error("run", path, "--prompt", "a")
