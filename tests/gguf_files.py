"""GGUF files for tests: edited copies of those in models/gguf/, and small vocabularies to put in them."""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

import relufy
import tiny

FILES = Path(__file__).parent / "models" / "gguf"
LOGITS = json.loads((FILES / "logits.json").read_text())
START, END, ASK = (f"<\uff5c{name}\uff5c>" for name in ("text\u2581start", "text\u2581end", "Ask"))
TEXT = "I'LL pay $1234567+½ for a/b`camelCase's,\r\n\n  e\u0301 ü 中文。x!\n\t(wow)  "


def last_logits(path):
    return relufy.Engine.load(path).logits(tiny.token_ids())[-1, :16]


def write(path, fields, tensors):
    """A field or a tensor of None is left out."""
    fields = dict(fields)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    fill(writer, fields, tensors)
    return path


def fill(writer, fields, tensors):
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
    for key, value in fields.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, data in tensors.items():
        if data is not None:
            writer.add_tensor(name, data)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()


def read(name):
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}


def edited(folder, fields=(), tensors=(), name="llama"):
    own_fields, own_tensors = read(name)
    return write(folder / "edited.gguf", own_fields | dict(fields), own_tensors | dict(tensors))


def with_vocabulary(folder, vocabulary, name="llama", fields=(), says=()):
    """Write a model with this vocabulary, whose next token depends on the last alone, as the mapping `says` tells."""
    own_fields, tensors = read(name)
    tokens, says = vocabulary["tokens"], dict(says)
    embedding, head = (np.zeros((len(tokens), own_fields[f"{name}.embedding_length"]), np.float32) for _ in range(2))
    for channel, (last, then) in enumerate(says.items()):
        embedding[tokens.index(last), channel] = 1
        for rank, token in enumerate([then] if isinstance(then, str) else then, 1):
            head[tokens.index(token), channel] = 1 / rank
    tensors |= {key: 0 * data for key, data in tensors.items() if "attn_output" in key or "ffn_down" in key}
    tensors |= {"token_embd.weight": embedding, "output.weight": head, "output_norm.weight": np.ones_like(head[0])}
    own_fields = {key: value for key, value in own_fields.items() if not key.startswith("tokenizer.")}
    own_fields |= {f"{name}.vocab_size": None} | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return write(folder / "vocabulary.gguf", own_fields | dict(fields), tensors)


def byte_level(pre="gpt-2", added=(), **settings):
    """Any two neighbouring bytes of TEXT merge, so that its ids show where a pre-tokenizer has split it."""
    spelled = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)[0][0]
    merges = list(dict.fromkeys(pairwise(spelled)))
    types = dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges), "Ġpay"], TokenType.NORMAL)
    types |= dict.fromkeys([START, END, ASK], TokenType.CONTROL)
    types |= dict.fromkeys(["<think>", "für x"], TokenType.USER_DEFINED) | dict(added)
    types |= {f"[PAD{len(types) + at}]": TokenType.UNUSED for at in range(2)}
    ids = {"bos_token_id": list(types).index(START), "eos_token_id": list(types).index(END)}
    return _vocabulary("gpt2", types, pre=pre, merges=list(map(" ".join, merges)), **ids | settings)


def sentencepiece(added=(), **settings):
    """Its scores are not in the order of its ids, and its runs of spaces tie, as Llama 2's do."""
    scores = {"ab": -5.0, "bc": -2.0, "_a": -3.0, "_b": -6.0, "_ab": -4.0, "abc": -7.0, "__": -9.0, "____": -9.0}
    scores |= {"___": -9.0, "<s": -1.0} | dict.fromkeys("_abc<s>", -20.0)
    scores = {token.replace("_", "\u2581"): score for token, score in scores.items()}
    types = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | dict.fromkeys(scores, TokenType.NORMAL)
    types |= {ASK: TokenType.CONTROL, "<think>": TokenType.USER_DEFINED, "cc": TokenType.UNUSED} | dict(added)
    return _vocabulary("llama", types, scores=[scores.get(token, 0.0) for token in types], **settings)


def _vocabulary(model, types, **settings):
    return {"model": model, "tokens": list(types), "token_type": list(map(int, types.values()))} | settings
