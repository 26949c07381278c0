import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from jobs import launch, metrics
from relufy.hardware import Compute
from relufy.models.block import blocks_of
from relufy.models.checkpoint.loading import load_model
from relufy.training.centering import InputCentering
from relufy.training.processes import Processes


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_an_update_is_adams_on_a_linear_with_centered_inputs(checkpoint, variant):
    block = blocks_of(load_model(checkpoint(variant, 2)))[0]
    AcceleratorState._reset_state(reset_partial_state=True)
    centering = InputCentering([block], Processes(Compute.choose("cpu"), fsdp=False))
    readers = [*block.readers("qkv"), *block.readers("up")]
    reader, x = readers[0], torch.randn(40, block.config.hidden_size).relu()
    centered = torch.nn.Linear(*block.weight(reader).shape[::-1])
    centered.weight.data, centered.bias.data = block.weight(reader).clone(), reader(x.mean(0)).detach()

    centered(x - x.mean(0)).square().sum().backward()
    torch.optim.Adam(centered.parameters(), lr=0.01).step()
    for part in x.split([10, 30]):
        with centering.watching(len(part) / len(x)):
            sum(each(part).square().sum() for each in readers).backward()
    with centering.updating():
        torch.optim.Adam(reader.parameters(), lr=0.01).step()
    torch.testing.assert_close(reader(x), centered(x - x.mean(0)), atol=1e-4, rtol=1e-4)


def test_saving_memory_changes_no_update(cli, checkpoint, text_file, tmp_path):
    command = ["finetune", checkpoint("llama", 2), "--data", text_file, "--tokens", 150, "--batch-tokens", 150]
    command += ["--seq-len", 32, "--lr", 1e-3, "--set", "held_out_tokens=0"]
    cli(*command, "--out", tmp_path / "a")
    cli(*command, "--out", tmp_path / "b", "--set", "micro_batch_tokens=64", "--set", "gradient_checkpointing=true")
    whole, split = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    assert all((whole[name] - split[name]).abs().mean() < 1e-6 for name in whole)


@pytest.mark.slow
def test_fsdp_centers_transposed_weights_as_one_process_does(cli, checkpoint, text_file, tmp_path):
    """GPT-2's weights are sharded by input, and its biases by output."""
    command = ["finetune", checkpoint("gpt2", 2), "--data", text_file, "--tokens", 384, "--batch-tokens", 128]
    command += ["--seq-len", 32, "--lr", 1e-3, "--set", "held_out_tokens=0"]
    cli(*command, "--out", tmp_path / "one")
    launch(*command, "--set", "fsdp=true", out=tmp_path / "two")
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key), rel=1e-3)


def test_quick_raises_its_rate_only_where_inputs_are_centered(cli, checkpoint, text_file, tmp_path):
    def gain(*model):
        command = ["finetune", checkpoint(*model), "--out", tmp_path, "--overwrite", "--config", "quick"]
        command += ["--data", text_file, "--tokens", 32, "--set", "held_out_tokens=0"]
        return cli(*command)["lr"] / cli(*command, "--set", "center_inputs=false")["lr"]

    assert gain("llama", 2) == pytest.approx(10) and gain("llama", 2, False) == 1  # Only repair adds the biases.
