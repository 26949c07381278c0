import pytest
import torch

import relufy
import tiny
from relufy.models.cost import dense_multiply_adds, multiply_adds
from relufy.models.families.table import family_of
from relufy.models.plan import Plan

# The reader of qkv, o, up and down, written out apart from the family table.
READERS = {
    "llama": ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    "falcon": ("query_key_value", "self_attention.dense", "dense_h_to_4h", "dense_4h_to_h"),
    "opt": ("v_proj", "out_proj", "fc1", "fc2"),
    "gpt_neox": ("query_key_value", "attention.dense", "dense_h_to_4h", "dense_4h_to_h"),
    "gpt2": ("c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"),
    "gemma2": ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj.up", "down_proj"),
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_agrees_with_plain_hooks_and_transformers_loss(cli, checkpoint, tmp_path, family):
    text, path = " ".join(tiny.documents(8)), checkpoint(family, 2)
    (tmp_path / "a.txt").write_text(text)
    result = cli("measure-sparsity", path, "--data", tmp_path / "a.txt", "--tokens", 150, "--seq-len", 64)

    model, seen = relufy.load_model(path), {}
    for name, module in model.named_modules():
        for site, reader in zip(("qkv", "o", "up", "down"), READERS[family], strict=True):
            if name.endswith(reader):
                log = seen.setdefault((int(".1." in name), site), [])
                module.register_forward_hook(lambda _, inputs, __, log=log: log.append(inputs[0].flatten(0, -2) == 0))
    windows = torch.tensor([tiny.make_tokenizer().encode(text)[:150]]).split(64, dim=1)
    loss = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows) / 147

    assert result["tokens"] == 150 and len(seen) == 8
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    for (layer, site), zeros in seen.items():
        assert result["layers"][layer][site] == pytest.approx(torch.cat(zeros).float().mean().item(), abs=5e-4)
    spans = [z[at : at + 8].all(0) for i in (0, 1) for z in seen[i, "down"] for at in range(0, len(z) - 7, 8)]
    assert result["aggregated_sparsity"]["8"] == pytest.approx(torch.stack(spans).float().mean().item(), abs=5e-4)
    assert result["aggregated_sparsity"]["1"] == result["sparsity"]["down"] > 0.3


def test_multiply_adds_by_hand(checkpoint):
    model = relufy.load_model(checkpoint("llama"))
    family, zeros = family_of(model.config), [{"qkv": 0.5, "o": 0.9, "up": 0.25, "down": 0.75}] * 2
    assert dense_multiply_adds(family) == sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    qkv, o, matrix, head = 60 * 100, 60 * 60, 60 * 172, 60 * 331
    assert multiply_adds(family, Plan.for_stage(1, 2), zeros) == head + 2 * (qkv + o + matrix + 2 * matrix / 4)
    assert multiply_adds(family, Plan.for_stage(2, 2), zeros) == head + 2 * (qkv / 2 + o + 0.75 * matrix + matrix / 2)


def test_an_unconverted_model_reads_every_weight(cli, checkpoint, text_file):
    assert cli("measure-sparsity", checkpoint(), "--data", text_file)["weights_read"] == 1
    assert "Weights read: 100.0%" in cli.raw("measure-sparsity", checkpoint(), "--data", text_file).stdout


def test_a_window_past_the_context_is_refused(cli, checkpoint):
    assert "context of 96" in cli.error("measure-sparsity", checkpoint(), "--seq-len", 97)
