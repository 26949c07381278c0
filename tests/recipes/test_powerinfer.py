"""Through the gguf library's reader. The expected names are those that PowerInfer's loader asks for."""

import gguf
import pytest
import torch

import relufy
import tiny
from relufy.models.block import blocks_of

NORMS = {"attn_norm.weight", "attn_norm.bias"}
COMMON = {"attn_output.weight", "ffn_up.weight", "ffn_down_t.weight", "fc1.weight", "fc2.weight"}
LLAMA = COMMON | {f"{name}.weight" for name in ("attn_norm", "attn_q", "attn_k", "attn_v", "ffn_norm", "ffn_gate")}
FALCON = COMMON | NORMS | {"attn_qkv.weight", "attn_norm_2.weight", "attn_norm_2.bias"}
OPT = (LLAMA | {name.replace("weight", "bias") for name in LLAMA}) - {"fc1.bias", "fc2.bias"}
OPT -= {"ffn_gate.weight", "ffn_gate.bias"}


@pytest.fixture
def converted(cli, text_file, tmp_path):
    def make(variant="llama", *options, **changes):
        source = tiny.make_model(tmp_path / "in", variant, **{"hidden_size": 96} | changes)
        data = ["--data", text_file, "--tokens", 1000]
        return cli("convert", source, "--out", tmp_path / "relu", "--no-repair", *data, *options)["out"]

    return make


@pytest.fixture
def export(cli, text_file, tmp_path):
    def run(source):
        data = ["--data", text_file, "--tokens", "8k"]
        result = cli("export", source, "--out", tmp_path / "out", "--format", "powerinfer", *data)
        content = (tmp_path / "out/model.powerinfer.gguf").read_bytes()
        assert content[:8] == b"PWRI\x03\0\0\0" and result["bytes"] > len(content)
        (tmp_path / "plain.gguf").write_bytes(b"GGUF" + content[4:])
        reader = gguf.GGUFReader(tmp_path / "plain.gguf")
        tensors = {each.name: torch.tensor(each.data).float() for each in reader.tensors}
        return {name: field.contents() for name, field in reader.fields.items()}, tensors, result

    return run


@pytest.mark.parametrize(
    ("variant", "activation", "architecture", "names"),
    [
        ("llama", "relu", "llama", LLAMA),
        ("llama", "drelu", "bamboo", LLAMA),
        ("falcon-40b", "relu", "falcon", FALCON),
        ("opt", "relu", "opt", OPT),
    ],
)
def test_the_predictors_work_on_the_stream_before_the_norm(
    converted, export, tmp_path, monkeypatch, variant, activation, architecture, names
):
    monkeypatch.setattr(
        "relufy.calibration.predictors.powerinfer.SINK_CONTRIBUTION", 1e9
    )  # random weights make most neurons vital
    monkeypatch.setattr("relufy.calibration.predictors.powerinfer.RECALL", 0.9)
    fields, tensors, result = export(source := converted(variant, "--activation", activation))
    assert fields["general.architecture"] == architecture and fields["powerinfer.sparse_threshold"] == 0
    assert {name.removeprefix("blk.1.") for name in tensors if name.startswith("blk.1.")} == names
    assert ("output.weight" in tensors) == (architecture != "opt")

    model, seen = relufy.load_model(source), {}
    block = blocks_of(model)[1]
    block.norm("up").register_forward_pre_hook(lambda _, x: seen.update(stream=x[0].flatten(0, -2)[1:]))
    (down,) = block.readers("down")
    down.register_forward_pre_hook(lambda _, x: seen.update(hidden=x[0].flatten(0, -2)[1:]))
    tiny.logits_of(model, tiny.make_tokenizer()(" ".join(tiny.documents(5, seed=9))).input_ids[:90])
    chosen = (seen["stream"] @ tensors["blk.1.fc1.weight"].T).relu() @ tensors["blk.1.fc2.weight"].T >= 0
    worth = (seen["hidden"] * down.weight.norm(dim=0)).square()
    assert (worth[chosen].sum() / worth.sum()).item() == pytest.approx(0.9, abs=0.05)
    assert chosen.float().mean().item() == pytest.approx(result["layers"][1]["predicted_active"], abs=0.03)
    assert chosen.float().mean() < 0.75
    tiny.assert_near(tensors["blk.1.ffn_down_t.weight"], down.weight.detach().T, 1e-3)
    counts = torch.load(tmp_path / "out/activation/activation_1.pt")
    assert counts.dtype == torch.int32 and counts.shape == (172,) and 0 < counts.max() < result["tokens"]


def test_llama_has_its_rotary_pairs_side_by_side_and_its_vocabulary_padded(converted, export):
    fields, tensors, _ = export(source := converted(rope_parameters={"rope_type": "default", "rope_theta": 500.0}))
    keys = relufy.load_model(source).model.layers[0].self_attn.k_proj.weight.detach()
    assert torch.equal(tensors["blk.0.attn_k.weight"][16:20], keys[[16, 24, 17, 25]].half().float())
    assert (fields["llama.rope.freq_base"], fields["llama.attention.head_count_kv"]) == (500, 2)
    assert fields["tokenizer.ggml.model"] == "gpt2" and len(set(fields["tokenizer.ggml.tokens"])) == tiny.VOCAB
    assert (
        fields["tokenizer.ggml.token_type"][1] == gguf.TokenType.CONTROL and fields["tokenizer.ggml.eos_token_id"] == 1
    )


def test_pieces_are_scored_in_the_order_of_their_merges(converted, export):
    (tokenizer := tiny.make_piece_tokenizer()).save_pretrained(source := converted())
    fields = export(source)[0]
    scores = fields["tokenizer.ggml.scores"][len(tokenizer) - 20 : len(tokenizer)]
    assert fields["tokenizer.ggml.model"] == "llama" and scores == sorted(set(scores), reverse=True)
    assert fields["tokenizer.ggml.token_type"][3:259] == 256 * [gguf.TokenType.BYTE]


@pytest.mark.parametrize(
    ("variant", "options", "changes", "cause"),
    [
        ("gpt2", [], {}, "the gpt2 family"),
        ("llama", ["--stage", 2], {}, "stage 2"),
        ("llama", ["--activation", "fatrelu"], {}, "fatrelu"),
        ("llama", ["--activation", "threshold"], {}, "without ReLU"),
        ("llama", [], {"rope_parameters": tiny.LLAMA3_ROPE}, "rope_type=llama3"),
        ("llama", [], {"attention_bias": True}, "biases at qkv, o"),
        ("llama", [], {"head_dim": 8}, "heads that do not add up"),
        ("llama", [], {"hidden_size": 60}, "multiple of 8"),
        ("falcon-sequential", [], {}, "parallel_attn=false"),
        ("opt", [], {"tie_word_embeddings": False}, "a head apart"),
        ("opt", [], {"do_layer_norm_before": False}, "post-norm"),
        ("opt", [], {"word_embed_proj_dim": 24}, "word_embed_proj_dim"),
        ("mistral", [], {}, "sliding windows"),
    ],
)
def test_what_the_format_cannot_express_is_refused(cli, converted, tmp_path, variant, options, changes, cause):
    source = converted(variant, *options, **changes)
    assert cause in cli.error("export", source, "--out", tmp_path / "out", "--format", "powerinfer")
    assert not (tmp_path / "out").exists()


def test_low_bits_are_explained(cli, converted, tmp_path):
    command = ["export", converted(), "--out", tmp_path / "out", "--format", "powerinfer"]
    assert "Q4_0" in cli.error(*command, "--weights", "int4")
