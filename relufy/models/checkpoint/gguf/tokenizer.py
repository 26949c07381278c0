"""Builds a tokenizer from GGUF metadata that produces the same token ids as llama.cpp."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from relufy.errors import UserError
from relufy.models.checkpoint.gguf.contents import Contents
from relufy.models.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS

SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"
SPACE = "\u2581"
# Maps the special token names of transformers to those of GGUF.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # The defaults for a file that specifies none.
# A GGUF file can store only a few stop token ids, and converters give these tokens the wrong type, so llama.cpp
# recognizes them by their text.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<eos>", "<EOT>", f"<\uff5cend{SPACE}of{SPACE}sentence\uff5c>"),
}
HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}
CONTROL_TOKENS = {*END_TOKENS, "<start_of_turn>"}
SPECIAL_TYPES = TokenType.CONTROL, TokenType.UNKNOWN
_MARKER = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """The file's vocabulary, truncated to the `rows` tokens that have an embedding in the model."""

    def __init__(self, contents: Contents, rows: int) -> None:
        self._contents = contents
        if (model := contents.value("tokenizer.ggml.model")) not in (SENTENCEPIECE, BYTE_LEVEL):
            raise self._unknown(f"the tokenizer '{model}'")
        # SentencePiece has no pre-tokenizer, regardless of what the file says.
        self.pre_tokenizer: str | None = (self._metadata("pre") or "default") if model == BYTE_LEVEL else None
        if self.pre_tokenizer and self.pre_tokenizer not in PRE_TOKENIZERS:
            raise self._unknown(f"the pre-tokenizer '{self.pre_tokenizer}'")
        tokens = contents.value("tokenizer.ggml.tokens")[:rows]
        self._tokens: list[str] = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
        self._roles = self._role_ids()
        self._types = self._token_types()
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    def special_ids(self) -> dict[str, Any]:
        """Return the special token ids for the model config. The EOS ids include all that end a text or a turn."""
        listed = [*map(self._roles.get, ("eos", "eot", "eom")), *self._metadata("eos_token_ids", [])]
        ends = {*END_TOKENS, "</s>"}
        if self._ids.keys() >= HARMONY_END_TOKENS:  # There, `<|end|>` only ends one of a reply's messages.
            ends = (ends | HARMONY_END_TOKENS) - {"<|end|>"}
        # In some vocabularies, `</s>` is only an HTML tag.
        named = [self._ids[token] for token in ends if self._is_special(self._ids.get(token))]
        stops = [index for index in dict.fromkeys([*listed, *sorted(named)]) if index in range(len(self._tokens))]
        return {
            "bos_token_id": self._roles.get("bos"),
            "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
            "pad_token_id": pad if self._is_special(pad := self._roles.get("pad")) else None,
        }

    def suppressed_ids(self) -> list[int] | None:
        return [index for index in self._metadata("suppress_tokens", []) if index in range(len(self._tokens))] or None

    def write_tokenizer(self, folder: Path) -> None:
        pipeline = self._byte_level(self.pre_tokenizer) if self.pre_tokenizer else self._sentencepiece()
        pipeline.add_tokens(self._added_tokens())
        pipeline.post_processor = self._post_processor()
        # Write null instead of omitting a token, because some transformers classes would add a default for it.
        named = {f"{role}_token": self._special_token(role) for role in ("bos", "eos", "unk", "pad")}
        config = named | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "from_gguf": True,  # This tells `load_tokenizer` to stop transformers from rebuilding the pipeline.
            "clean_up_tokenization_spaces": False,
            "chat_template": self._chat_templates(),
        }
        (folder / "tokenizer.json").write_text(pipeline.to_str(), "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def _metadata(self, key: str, default: Any = None) -> Any:
        return self._contents.value(f"tokenizer.ggml.{key}", default)

    def _per_token(self, key: str, default: Any) -> list[Any]:
        values = self._metadata(key, [default] * len(self._tokens))
        if len(values) < len(self._tokens):
            raise UserError(
                f"{self._contents.path} has {len(values)} values of tokenizer.ggml.{key} for {len(self._tokens)} "
                "tokens. Convert or download the model again."
            )
        return values[: len(self._tokens)]

    def _role_ids(self) -> dict[str, int]:
        listed = {role: self._metadata(f"{key}_token_id") for role, key in ROLES.items()}
        defaults = {} if self.pre_tokenizer else SENTENCEPIECE_IDS
        return defaults | {role: index for role, index in listed.items() if index in range(len(self._tokens))}

    def _token_types(self) -> list[int]:
        types = self._per_token("token_type", TokenType.NORMAL)
        with_roles = set(self._roles.values())
        for index, token in enumerate(self._tokens):
            # Some files use a token such as "!" for padding. It must remain a normal token.
            marker = index in with_roles and types[index] != TokenType.BYTE and _MARKER.fullmatch(token)
            if marker or token in CONTROL_TOKENS:
                types[index] = TokenType.CONTROL
        return types

    def _is_special(self, index: int | None) -> bool:
        return index is not None and index < len(self._types) and self._types[index] in SPECIAL_TYPES

    def _special_token(self, role: str) -> str | None:
        return self._tokens[self._roles[role]] if self._is_special(self._roles.get(role)) else None

    def _byte_level(self, name: str) -> Tokenizer:
        kind = PRE_TOKENIZERS[name]
        merges = self._listed_merges()
        pipeline = Tokenizer(models.BPE(self._ids, merges, ignore_merges=kind.ignore_merges))
        if self._metadata("normalizer.nfc"):
            pipeline.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        from_bytes = decoders.ByteLevel()
        # The decoder would mistake an added token such as DeepSeek's "ü" for a byte, so map it to the byte alphabet
        # first.
        replacements = [
            decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), to_bytes.pre_tokenize_str(token)[0][0])
            for token in (each.content for each in self._added_tokens())
            if from_bytes.decode([token]) != token
        ]
        pipeline.decoder = decoders.Sequence([*replacements, from_bytes]) if replacements else from_bytes
        return pipeline

    def _sentencepiece(self) -> Tokenizer:
        scores = self._per_token("scores", 0.0)
        unranked = len(set(scores)) == 1 and self._metadata("merges")
        merges = self._listed_merges() if unranked else self._merges_by_score(scores)
        unknown = self._tokens[self._roles["unk"]]
        pipeline = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        normalizing: list[Any] = [normalizers.Replace(" ", SPACE)]
        decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata("add_space_prefix", True):
            # Unlike Metaspace, this adds a space after each added token, and also to a text that starts with one.
            normalizing.insert(0, normalizers.Prepend(SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        pipeline.normalizer = normalizers.Sequence(normalizing)
        pipeline.decoder = decoders.Sequence(decoding)
        return pipeline

    def _listed_merges(self) -> list[tuple[str, str]]:
        """Return the merges listed in the file. A left part may be a space, and the first of any duplicates wins."""
        lines = dict.fromkeys(self._contents.value("tokenizer.ggml.merges"))
        pairs = ((line[:cut], line[cut + 1 :]) for line in lines if (cut := line.find(" ", 1)) > 0)
        return [(left, right) for left, right in pairs if {left, right, left + right} <= self._ids.keys()]

    def _merges_by_score(self, scores: list[float]) -> list[tuple[str, str]]:
        """Derive BPE merges from SentencePiece scores.

        SentencePiece merges the adjacent pair that forms the highest-scoring token, and the leftmost pair on a tie.
        Ties occur between runs of one character, such as spaces. Preferring the longer left part grows a run from the
        left.
        """
        ranked = []
        for token, index in self._ids.items():
            if self._types[index] not in (*SPECIAL_TYPES, TokenType.BYTE):
                rank = -scores[index], index if len(set(token)) > 1 else 0
                cuts = (cut for cut in range(1, len(token)) if token[:cut] in self._ids and token[cut:] in self._ids)
                ranked += [(rank, -cut, token[:cut], token[cut:]) for cut in cuts]
        return [(left, right) for _, _, left, right in sorted(ranked)]

    def _added_tokens(self) -> list[AddedToken]:
        """Return the tokens that are matched verbatim. They are stored as plain text, not in BPE's byte alphabet."""
        # Phi-3's added tokens strip the whitespace that follows them, and only the model name in the file reveals that.
        strips = bool(re.search("phi-?3", self._contents.value("general.name", ""), re.IGNORECASE))
        return [
            AddedToken(
                token,
                special=self._is_special(index),
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, index in self._ids.items()
            if self._types[index] in (*SPECIAL_TYPES, TokenType.USER_DEFINED)
        ]

    def _post_processor(self) -> processors.TemplateProcessing:
        defaults = {"bos": PRE_TOKENIZERS[self.pre_tokenizer].add_bos if self.pre_tokenizer else True, "eos": False}
        before, after = (
            [self._tokens[self._roles[role]]]
            if role in self._roles and self._metadata(f"add_{role}_token", adds)
            else []
            for role, adds in defaults.items()
        )
        return processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[(token, self._ids[token]) for token in {*before, *after}],
        )

    def _chat_templates(self) -> str | list[dict[str, str]] | None:
        # transformers uses template names as file names, so only word characters are accepted.
        keys = (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w+))?", key) for key in self._contents.metadata)
        templates = {key[1] or "default": self._contents.value(key[0]) for key in keys if key}
        if len(templates) > 1:
            return [{"name": name, "template": template} for name, template in templates.items()]
        return next(iter(templates.values()), None)

    def _unknown(self, what: str) -> UserError:
        return UserError(
            f"{self._contents.path} has {what}, which relufy does not know. Give the model's Hugging Face folder or id."
        )
