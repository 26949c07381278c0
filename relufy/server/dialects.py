"""Translates request fields of other servers' APIs to their OpenAI equivalents, and rejects the unsupported ones.

Any other field, such as `user`, `store` or `keep_alive`, is treated as a label or a hint and is ignored.
"""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from relufy.server.errors import ApiError

MAX_FIELDS = 256
_ALIASES = {"repeat_penalty": "repetition_penalty", "random_seed": "seed", "stop_sequences": "stop"}
_ALIASES |= dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), "max_tokens")
_ALIASES |= {"min_new_tokens": "min_tokens", "n_cmpl": "n", "max_tokens_to_sample": "max_tokens"}
_THINKING_BUDGETS = "thinking_budget", "thinking_token_budget", "reasoning_budget"
# Each of these fields would change the reply, unless it is empty, false, zero or equal to the value given here.
_UNSUPPORTED: dict[str, object] = {
    # OpenAI
    **dict.fromkeys(("audio", "functions", "web_search_options", "tools", "suffix", "echo", "top_logprobs")),
    "function_call": "none",
    # vLLM and SGLang
    **dict.fromkeys(("allowed_token_ids", "bad_words", "chat_template", "continue_final_message", "documents")),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_regex", "structured_outputs", "structural_tag")),
    **dict.fromkeys(("include_stop_str_in_output", "logits_processors", "prompt_embeds", "prompt_logprobs")),
    **dict.fromkeys(("truncate_prompt_tokens", "use_beam_search", "return_token_ids")),
    **dict.fromkeys(("regex", "ebnf", "stop_regex", "no_stop_trim", "lora_path", "no_repeat_ngram_size")),
    # llama.cpp, Ollama and text-generation-webui
    **dict.fromkeys(("grammar", "lora", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs")),
    **dict.fromkeys(("top_a", "smoothing_factor", "epsilon_cutoff", "eta_cutoff", "banned_strings", "system")),
    **dict.fromkeys(("typical_p", "tfs_z", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("top_n_sigma", *_THINKING_BUDGETS), -1),
}


def to_openai_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Return the body with other servers' fields translated. A field given under its native name takes precedence."""
    options = body["options"] if isinstance(body.get("options"), dict) else {}  # Ollama nests its fields here.
    if len(options) + len(body) > MAX_FIELDS:
        raise ApiError(400, f"The body has over {MAX_FIELDS} fields.")
    given = {key: value for part in (options, body) for key, value in part.items() if value is not None}
    found = {_ALIASES[key]: value for key, value in given.items() if key in _ALIASES}
    for schema in (given.get(key) for key in ("json_schema", "guided_json", "format")):
        if isinstance(schema, dict) or schema == "json":
            found["response_format"] = {"type": "json_object"} | ({} if schema == "json" else {"schema": schema})
        elif schema:
            raise ApiError(400, "Give a schema in 'response_format'.", "response_format", "invalid_value")
    for option in (given.get(key) for key in ("reasoning", "thinking", "think", "enable_thinking")):
        if (effort := _effort(option)) is not None:
            found["reasoning_effort"] = effort
    if any(given.get(key) == 0 for key in _THINKING_BUDGETS):
        found["reasoning_effort"] = "none"
    # Some languages serialize every number as a float, and a web form may send an empty `stop`.
    return {key: _int_if_integral(value) for key, value in (found | given).items() if (key, value) != ("stop", "")}


def check_extra_fields(body: dict[str, Any], known: Collection[str]) -> None:
    # A raw prompt gets the tokenizer's special tokens, while a chat gets only those of its template.
    fixed = {"add_generation_prompt": True, "skip_special_tokens": True, "add_special_tokens": "prompt" in known}
    for key, value in body.items():
        if key in known or key in _ALIASES:
            continue
        if (key in _UNSUPPORTED and value and value != _UNSUPPORTED[key]) or value != fixed.get(key, value):
            raise ApiError(400, f"'{key}' is not supported.", key, "unsupported_parameter")
        # Without this check, a misspelled option would be silently ignored like a label.
        if key not in _UNSUPPORTED and (
            suggestions := get_close_matches(key[:64].lower(), {*known} - {"model"}, 1, 0.9)
        ):
            raise ApiError(
                400, f"'{key}' is not a known field. Did you mean '{suggestions[0]}'?", key, "unsupported_parameter"
            )


def _int_if_integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _effort(option: Any) -> Any:
    """Return the `reasoning_effort` that corresponds to another server's thinking option."""
    if isinstance(option, dict):
        kind = {"enabled": True, "disabled": False}.get(str(option.get("type")))
        option = option.get("effort") or option.get("enabled", kind)
    return ("medium" if option else "none") if isinstance(option, bool) else option
