"""Tiny random models of every family, with odd sizes and weights large enough for faults to show."""

import copy
import inspect
import json
import os
import random
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from relufy.errors import UserError
from relufy.formats.weight_formats import Codebook, Int8, count_groups
from relufy.models.families.table import family_of

TRITON_DEVICE = torch.device(os.environ["RELUFY_TEST_DEVICE"])
VOCAB, CONTEXT = 331, 96
# What the files of a converted Llama hold only for transformers: the bypass's gates, their biases, and an identity.
BYPASS_CONSTANTS = 2 * (2 * 60 * 60 + 60)
COMMON = {"vocab_size": VOCAB, "num_hidden_layers": 2, "hidden_size": 60, "num_attention_heads": 6}
COMMON |= {"max_position_embeddings": CONTEXT, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GATED = {"intermediate_size": 172, "num_key_value_heads": 2, "pad_token_id": None}
GEMMA = GATED | {"head_dim": 18, "query_pre_attn_scalar": 7, "sliding_window": 8}
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0}}
GEMMA3_ROPE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.7, 2.0], "long_factor": [4.0] * 5}
GRANITE = GATED | {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
GRANITE |= {"logits_scaling": 1.7, "rms_norm_eps": 0.1}
GRANITE4 = GRANITE | {"shared_intermediate_size": 88, "position_embedding_type": "rope", "mamba_n_heads": 6}
GRANITE4 |= {"layer_types": ["full_attention"] * 2}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 8.0, "original_max_position_embeddings": 12}
OLMO3_ROPE = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
MIXED = ["full_attention", "sliding_attention"]
VARIANTS = {
    "llama": ("llama", {"intermediate_size": 172, "num_key_value_heads": 2, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"intermediate_size": 171, "head_dim": 18, "attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": LLAMA3_ROPE},
    ),
    "falcon": ("falcon", {"ffn_hidden_size": 172}),
    "falcon-40b": ("falcon", {"ffn_hidden_size": 172, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-sequential": ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    "opt": ("opt", {"ffn_dim": 172, "init_std": 0.2}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 172, "rotary_pct": 0.4}),
    "gpt_neox-sequential": ("gpt_neox", {"intermediate_size": 172, "rotary_pct": 0.6, "use_parallel_residual": False}),
    "gpt2": ("gpt2", {"n_inner": 172}),
    "qwen3": ("qwen3", GATED | {"head_dim": 18, "attention_bias": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE}),
    "phi3": ("phi3", GATED | {"sliding_window": 11, "partial_rotary_factor": 0.8}),
}
# These differ from one of the above only in flags, so fewer tests take them.
AWKWARD = {
    "mistral": ("mistral", GATED | {"sliding_window": 7}),
    "ministral": ("ministral", GATED | {"sliding_window": 7, "head_dim": 10, "layer_types": MIXED}),
    "qwen2": ("qwen2", GATED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "gemma": ("gemma", GATED | {"head_dim": 18, "hidden_act": "gelu"}),
    "gemma3-all-windows": ("gemma3_text", GEMMA),
    "phi3-longrope": ("phi3", GATED | {"original_max_position_embeddings": 44, "rope_parameters": LONG_ROPE}),
    "falcon-11b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "exaone4-no-window": ("exaone4", GATED | {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    "granite4-experts": ("granitemoehybrid", GRANITE4 | {"intermediate_size": 44}),
    "opt-350m": ("opt", {"ffn_dim": 172, "init_std": 0.2, "do_layer_norm_before": False, "word_embed_proj_dim": 36}),
    "opt-no-final-norm": ("opt", {"ffn_dim": 172, "init_std": 0.2, "_remove_final_layer_norm": True}),
}
# transformers' products of experts need sizes that are multiples of four.
EXPERTS = {"intermediate_size": 44, "num_experts_per_tok": 2}
QWEN_EXPERTS = GATED | {"moe_intermediate_size": 36, "num_experts": 7, "num_experts_per_tok": 3}
MIXTURES = {
    "mixtral": ("mixtral", GATED | EXPERTS | {"num_local_experts": 5, "sliding_window": 9}),
    "qwen2_moe": ("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 72}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 18, "norm_topk_prob": True}),
    "qwen3_moe-dense-layer": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 18, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", GATED | EXPERTS | {"num_experts": 4, "num_experts_per_tok": 1}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS | {"num_local_experts": 6, "tie_word_embeddings": True}),
    "granitemoeshared": ("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 88}),
}
GLM_EXPERTS = {"moe_intermediate_size": 36, "n_routed_experts": 7, "num_experts_per_tok": 3, "head_dim": 12}
GPT_OSS = {"head_dim": 18, "sliding_window": 9, "num_local_experts": 5, "swiglu_limit": 1.5, "rope_parameters": YARN}
ROUTERS = {
    "glm4_moe": ("glm4_moe", GATED | GLM_EXPERTS | {"routed_scaling_factor": 2.5, "use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", GATED | EXPERTS | GPT_OSS | {"intermediate_size": 64}),
}
NEMOTRON_H = GATED | {"head_dim": 12, "mamba_num_heads": 4, "mamba_head_dim": 20, "ssm_state_size": 7, "n_groups": 2}
NEMOTRON_H |= {"num_hidden_layers": 6, "hybrid_override_pattern": "M-M*E-", "chunk_size": 16, "n_routed_experts": 5}
NEMOTRON_H |= {"moe_intermediate_size": 36, "moe_shared_expert_intermediate_size": 72, "routed_scaling_factor": 2.5}
SINGLE_SUBLAYERS = {"nemotron_h": ("nemotron_h", NEMOTRON_H | {"num_experts_per_tok": 2})}
SQUARED = {"arcee": ("arcee", GATED), "nemotron": ("nemotron", GATED | {"head_dim": 12, "mlp_bias": True})}
GEMMA4 = GATED | {"head_dim": 12, "global_head_dim": 24, "sliding_window": 8, "final_logit_softcapping": 4.0}
GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": 2 * MIXED[::-1],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB, "intermediate_size": 88}
GEMMA4_LARGE = {"layer_types": MIXED[::-1], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 36}
GEMMA4S = {
    "gemma4-e2b": ("gemma4_text", GEMMA4 | GEMMA4_SMALL),
    "gemma4-31b": ("gemma4_text", GEMMA4 | GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    "gemma4-26b": ("gemma4_text", GEMMA4 | GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MAMBA = GRANITE4 | HYBRID | {"position_embedding_type": "nope", "mamba_d_state": 7, "mamba_chunk_size": 16}
QWEN3_5 = HYBRID | {"num_key_value_heads": 2, "head_dim": 24, "linear_key_head_dim": 9, "linear_value_head_dim": 36}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5_EXPERTS = {"moe_intermediate_size": 36, "shared_expert_intermediate_size": 36, "num_experts": 5}
HYBRIDS = {
    "granite4h": ("granitemoehybrid", MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2}),
    "granite4h-experts": ("granitemoehybrid", MAMBA | {"intermediate_size": 44, "mamba_proj_bias": True}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | {"intermediate_size": 172}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN3_5_EXPERTS | {"num_experts_per_tok": 2}),
    "lfm2": (
        "lfm2",
        GATED | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 12, "conv_bias": True},
    ),
}
# These have tests of their own, with each rule.
RECENT = MIXTURES | ROUTERS | GEMMA4S | HYBRIDS
RECENT |= {
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "ernie": ("ernie4_5", GATED | {"head_dim": 18, "use_bias": True}),
    "glm": ("glm", GATED | {"head_dim": 18}),
    "glm4": ("glm4", GATED | {"head_dim": 12}),
    "exaone4": ("exaone4", GATED | {"sliding_window": 7, "sliding_window_pattern": 2}),
    "seed_oss": ("seed_oss", GATED | {"head_dim": 18}),
    "smollm3": ("smollm3", GATED | {"no_rope_layers": [0, 1]}),
    "olmo2": ("olmo2", GATED),
    "olmo3": ("olmo3", GATED | {"sliding_window": 7, "layer_types": MIXED, "rope_parameters": OLMO3_ROPE}),
    "ministral3": ("ministral3", GATED | {"head_dim": 10, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
}
FAMILIES = ["llama", "falcon", "opt", "gpt_neox", "gpt2", "gemma2", "phi3"]
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "and", "then", "slept", "café", "big"]


def shared(make):
    """Caches `make`. Neither its result nor a test's random numbers depend on which test calls it first."""

    @cache
    def once(*args, **options):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return make(*args, **options)
        finally:
            torch.set_num_threads(threads)

    def with_defaults(*args, **options):
        """`cache` alone would make the model again for a call that names an argument or spells out a default."""
        bound = inspect.signature(make).bind(*args, **options)
        bound.apply_defaults()
        return once(*bound.args, **bound.kwargs)

    return with_defaults


def documents(count=60, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(20, 120))) + "." for _ in range(count)]


def make_tokenizer(bos=False):
    """Byte-level BPE, with fewer ids than the models have."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(documents(), trainer)
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_piece_tokenizer():
    """Like Llama 2's: pieces of words, and a token for each byte that they do not cover."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator(
        documents(), trainers.BpeTrainer(vocab_size=320, special_tokens=specials, show_progress=False)
    )
    spec = json.loads(core.to_str())
    spec["added_tokens"], spec["model"]["byte_fallback"] = spec["added_tokens"][:3], True
    core = Tokenizer.from_str(json.dumps(spec))
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def refusal(config):
    try:
        family_of(config)
    except UserError as error:
        return str(error)
    return ""


def make_model(folder, variant="llama", dtype=torch.float32, tokenizer=True, **changes):
    model_type, particular = copy.deepcopy(
        (VARIANTS | AWKWARD | RECENT | SQUARED | SINGLE_SUBLAYERS)[variant]
    )  # transformers changes nested ones
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(COMMON | particular | changes))
    if model_type in ("granitemoehybrid", "nemotron_h") and "needs transformers" in (reason := refusal(config)):
        pytest.skip(reason)
    model = AutoModelForCausalLM.from_config(config)
    stored = model.state_dict()
    for name, parameter in (*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in stored)):
        if parameter.ndim == 1 or name.endswith("bias"):  # norms and biases start as ones and zeros, which hide mix-ups
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    if tokenizer:
        make_tokenizer().save_pretrained(folder)
    return folder


def random_packed(height, width, bits, grouped=True):
    """Packed rows with random codes, how to read them, and the weights that they stand for."""
    groups, levels = count_groups(width), torch.randint(-127, 128, (2**bits,), dtype=torch.int8) if bits < 8 else None
    codes = torch.randint(*((0, 2**bits) if bits < 8 else (-128, 128)), (height, groups, 32), dtype=torch.int8)
    scales = (torch.randn(height, groups if grouped else 1) / 64).half()
    packing = Int8(width, grouped=grouped) if levels is None else Codebook(width, levels, grouped=grouped)
    weights = (codes if levels is None else levels[codes.int()]) * scales[..., None].float()
    return packing.pack(codes, scales), packing, weights.flatten(1)[:, :width]


def write_task(folder):
    """Return the file of an lm-eval task that scores the last word of each text."""
    rows = [dict(zip(("start", "word"), text[:60].strip().rsplit(" ", 1), strict=True)) for text in documents(8)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "last_word", "output_type": "loglikelihood", "test_split": "train", "dataset_path": "json"}
    task |= {
        "doc_to_text": "start",
        "doc_to_target": "word",
        "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")},
    }
    task["metric_list"] = [
        {"metric": "perplexity", "aggregation": "mean"},
        {"metric": "acc"},
    ]  # The mean log-likelihood.
    (path := folder / "last_word.yaml").write_text(json.dumps(task))
    return path


def token_ids(count=40, seed=0):
    return torch.randint(2, 290, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logits_of(model, ids):
    return model.eval()(torch.tensor([ids])).logits[0].float()


def assert_near(found, expected, share=1e-4):
    """Within a share of the largest expected value."""
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=share * expected.abs().max().item())
