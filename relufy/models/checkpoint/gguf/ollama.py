"""Fixes metadata that is missing or wrong in Ollama's published GGUF files, as Ollama does when it loads them."""

from relufy.models.checkpoint.gguf.contents import Contents

LLAMA3_EOT = 128_009, "<|eot_id|>"
GEMMA3_1B_LAYERS = 26
GEMMA3_LARGER_LAYERS = (34, 48, 62)
GEMMA3_SCALED_CONTEXT = 131_072
GEMMA2_LOGIT_CAP = 30  # Ollama's converter used to write this for Gemma 3 too, which has no logit soft-capping.
# Maps Ollama's setting names to those of llama.cpp.
GEMMA3_RENAMED = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
}
# Only Ollama's converter writes any of these keys.
OLLAMA_KEYS = (
    *(f"gemma3.{key}" for key in (*GEMMA3_RENAMED, "mm.tokens_per_image")),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)
# Ollama stores chat templates outside the GGUF file. Gemma has no system role, so the system prompt is prepended to the
# first turn.
GEMMA3_TEMPLATE = """\
{{- bos_token -}}
{%- set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' -%}
{%- for message in (messages[1:] if system else messages) -%}
  {%- if message.role not in ('user', 'assistant') -%}
    {{- raise_exception('Gemma 3 has no turn for the role ' ~ message.role) -}}
  {%- endif -%}
  {{- '<start_of_turn>' ~ ('user' if message.role == 'user' else 'model') ~ '\\n' -}}
  {{- (system if loop.first else '') ~ (message.content | trim) ~ '<end_of_turn>\\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' -}}
"""


def correct_ollama_metadata(contents: Contents) -> None:
    if contents.architecture == "gemma3":
        _correct_gemma3(contents)
    elif contents.value("tokenizer.ggml.pre", "") in ("", "default"):
        index, token = LLAMA3_EOT
        if contents.value("tokenizer.ggml.tokens", [])[index : index + 1] == [token]:
            contents.metadata["tokenizer.ggml.pre"] = "llama-bpe"


def _correct_gemma3(contents: Contents) -> None:
    metadata = contents.metadata
    setting = contents.setting
    epsilon = "gemma3.attention.layer_norm_rms_epsilon"
    by_ollama = contents.has_vision or epsilon not in metadata or not metadata.keys().isdisjoint(OLLAMA_KEYS)
    for old, new in GEMMA3_RENAMED.items():
        if (value := setting(old, None)) is not None:
            metadata.setdefault(f"gemma3.{new}", value)
    metadata.setdefault(epsilon, 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1_000_000.0)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    if by_ollama and "<start_of_turn>" in contents.value("tokenizer.ggml.tokens", []):
        metadata.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)

    layers = setting("block_count")
    context = setting("context_length")
    # Other models reuse the architecture without sliding windows. Their soft-capping and RoPE scaling are correct.
    if not 0 < setting("attention.sliding_window", 0) < context:
        return
    if (by_ollama or layers == GEMMA3_1B_LAYERS) and setting("final_logit_softcapping", 0) == GEMMA2_LOGIT_CAP:
        del metadata["gemma3.final_logit_softcapping"]
    if contents.has_vision or layers in GEMMA3_LARGER_LAYERS or (by_ollama and context >= GEMMA3_SCALED_CONTEXT):
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)  # The scaling type defaults to linear.
