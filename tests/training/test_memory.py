"""What training holds on a device, against what --dry-run estimates."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, LlamaConfig

import tiny
from jobs import launch
from relufy.hardware import Compute
from relufy.training.estimate import Footprint
from relufy.training.objective import MicroBatch, Objective
from relufy.training.settings import Settings
from relufy.training.sharding import shard
from relufy.training.student import Student

WIDE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 16}  # so that weights outweigh activations
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


@contextmanager
def kept_for_backward():
    """Yield a function that counts the bytes which the tensors saved by autograd hold now."""
    storages = weakref.WeakSet()

    def keep(tensor):
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield lambda: sum(storage.nbytes() for storage in storages)


def estimated(cli, model, *options):
    return cli("finetune", model, "--out", model / "unused", "--dry-run", "--dtype", "bfloat16", *options)


@pytest.mark.parametrize("options", [["--lora"], ["--set", "train=mlp"]], ids=str)
@pytest.mark.slow
def test_the_casts_of_an_fp16_model_are_estimated(cli, text_file, tmp_path, monkeypatch, options):
    model, measured = tiny.make_model(tmp_path / "in", dtype=torch.float16, **WIDE), []
    options = [*options, "--tokens", 16, "--seq-len", 16, "--data", text_file]
    backward = torch.Tensor.backward
    with kept_for_backward() as kept:
        monkeypatch.setattr(torch.Tensor, "backward", lambda loss: [measured.append(kept()), backward(loss)])
        cli("finetune", model, "--out", tmp_path / "out", "--dtype", "bfloat16", "--device", "cpu", *options)
    found = estimated(cli, model, *options)
    # Every weight is in fp32, and a trainable one has a gradient and two moments too. An adapter is a further weight.
    weights = 4 * found["parameters"] + (16 if "--lora" in options else 12) * found["trainable_parameters"]
    assert found["memory_bytes"] - weights == pytest.approx(max(measured), rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("settings", [{}, {"train": "blocks", "sparsity": 0.6}, {"lora": True}], ids=str)
def test_a_tokens_activations_are_estimated(dtype, settings):
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=50, hidden_act="relu", dtype=torch.bfloat16)
    settings, model, measured = Settings(**settings), AutoModelForCausalLM.from_config(config), []
    objective = Objective(Student(model, settings, dtype).model, None, settings, torch.device("cpu"))
    for sequences in (1, 2):
        with kept_for_backward() as kept, torch.autocast("cpu", enabled=dtype != torch.float32):
            losses = objective(MicroBatch(torch.zeros(sequences, 8, dtype=torch.int64)), {"down": 1.0})
            measured.append(kept())
        del losses
    estimate = Footprint(config, settings, 8, Compute(torch.device("cpu"), dtype)).activation_bytes()
    assert estimate == pytest.approx((measured[1] - measured[0]) / 8, rel=0.12)


def test_lora_on_llama_2_7b_in_fp16_needs_47_gb(cli, tmp_path):
    """That is 27 GB of weights in fp32, 13 of their casts, 6.5 of activations, and 1 for the adapters."""
    LlamaConfig(dtype="float16").save_pretrained(tmp_path)
    assert estimated(cli, tmp_path, "--lora")["memory_bytes"] == pytest.approx(47.4e9, rel=0.02)
    assert estimated(cli, tmp_path, "--lora", "--set", "gradient_checkpointing=true")["memory_bytes"] < 30e9


@pytest.mark.slow
def test_fsdp_is_estimated_to_hold_a_few_blocks_of_70b(cli, tmp_path, monkeypatch):
    LlamaConfig(**LLAMA_70B, num_key_value_heads=8, dtype="bfloat16").save_pretrained(tmp_path)
    options = ["--set", "gradient_checkpointing=true", "--tokens", "1B"]
    monkeypatch.setenv("WORLD_SIZE", "512")
    # Its slice is 2.2 GB, two blocks in bf16 3.4, one's gradients 5.1, embeddings and head 5.8, and activations 3.2.
    assert estimated(cli, tmp_path, *options, "--set", "fsdp=true")["memory_bytes"] == pytest.approx(19.7e9, rel=0.02)
    assert estimated(cli, tmp_path, *options)["memory_bytes"] > 16 * 69e9
    monkeypatch.setenv("WORLD_SIZE", "many")
    assert "WORLD_SIZE is 'many'" in cli.error("finetune", tmp_path, "--out", tmp_path / "unused", "--dry-run")


@pytest.mark.slow
def test_fsdp_keeps_no_copy_of_a_block_for_the_backward_pass(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path, **WIDE))
    blocks = model.model.layers
    in_block = sum(weight.numel() for weight in blocks[0].parameters())
    AcceleratorState._reset_state(reset_partial_state=True)
    Accelerator(mixed_precision="bf16", cpu=True)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        shard(model, blocks, torch.device("cpu"))
        with kept_for_backward() as kept, torch.autocast("cpu", torch.bfloat16):
            logits = model(torch.zeros(1, 4, dtype=torch.int64), use_cache=False).logits
        assert logits.requires_grad and kept() < 2 * in_block
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("variant", "options"), [("gpt_neox", []), ("llama", ["--lora", "--set", "gradient_checkpointing=true"])], ids=str
)
@pytest.mark.slow
def test_fsdp_in_bf16_learns_as_one_process_does(cli, checkpoint, text_file, tmp_path, variant, options):
    command = ["finetune", checkpoint(variant, 1), "--data", text_file, "--tokens", 2304, "--batch-tokens", 384]
    command += ["--lr", 0.01, "--dtype", "bfloat16", "--set", "distill=0.1", "--set", "match=1", *options]
    alone, sharded = (
        cli(*command, "--out", tmp_path / "one"),
        launch(*command, "--set", "fsdp=true", out=tmp_path / "two"),
    )
    assert sharded["loss"] == pytest.approx(alone["loss"], rel=0.02)
