"""The BPE pre-tokenizer for each value of `tokenizer.ggml.pre`. A GGUF file stores only this name.

The names and their meanings come from llama.cpp. Where its regex engine can only approximate a model's pattern, as with
Tekken's non-ASCII upper and lower case, this table uses the model's original pattern.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Applied in order: each pattern splits the output of the previous one.
    ignore_merges: bool = False  # If set, a word that is in the vocabulary becomes a single token.
    add_bos: bool = False  # The default, which the file may override.


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _like_gpt4(number: str, word: str = r"\p{L}+", symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return f"{_CONTRACTION}|{_LEAD}{word}|{number}| ?{symbols}|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_DEEPSEEK_CJK = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek lists cased letters range by range, and omits the ranges that are excluded here.
_DEEPSEEK_WORD = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2D}\x{A790}-\x{A7FF}"
    r"\x{AB30}-\x{AB6F}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DFFF}]]+"
)
_DEEPSEEK_SYMBOLS = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_GROUPS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_like_gpt4(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_like_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_like_gpt4(_THREE_DIGITS),), ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _like_gpt4(_DIGITS)), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer(
        (_like_gpt4(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_like_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_like_gpt4(_DIGIT, symbols=r"[^\s\p{L}\p{N}]+"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-llm": PreTokenizer((r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_SYMBOLS, r"\s+\z", _DEEPSEEK_CJK, _DIGITS)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _GROUPS.items() for name in names.split()}
