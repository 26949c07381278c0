"""The settings in a model's generation_config.json that affect token selection. An export stores them."""

from typing import Any

APPLIED = (
    *("sequence_bias", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
STOP_STRINGS = "stop_strings"
SERVER_DEFAULTS = "do_sample", "temperature", "top_p", "top_k", "min_p", "max_new_tokens"
NOT_APPLIED = "num_beams", "guidance_scale", "penalty_alpha", "dola_layers", "watermarking_config"
NEUTRAL = {"repetition_penalty": 1, "num_beams": 1, "guidance_scale": 1}
NEUTRAL |= dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0)


def settings_of(generation_config: Any) -> dict[str, Any]:
    """Return the settings that differ from their neutral values."""
    stored = generation_config.to_dict()
    keys = *APPLIED, STOP_STRINGS, *NOT_APPLIED, *SERVER_DEFAULTS
    return {key: stored[key] for key in keys if stored.get(key) not in (None, [], NEUTRAL.get(key))}


def stop_strings(settings: dict[str, Any]) -> list[str]:
    """Return the stop strings as a list. transformers accepts one string or a list."""
    given = settings.get(STOP_STRINGS)
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str) and each]
