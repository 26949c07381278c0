"""Train the small Llama in tests/trained/model. It takes about four minutes on one core with bfloat16 instructions.

    python tests/trained/make_model.py

Everything is seeded, but another CPU rounds differently and so trains a slightly different model. After replacing the
stored model, measure the gates in test_routes.py again.
"""

import argparse
from pathlib import Path

import torch
from language import documents, render
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_wsd_schedule

CONTEXT, BATCH_TOKENS = 512, 1024
SHORT_WINDOW = 128  # Most batches have short windows, which train faster.
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def train_tokenizer(texts):
    """Byte-level BPE with a token for each digit and for most words."""
    core = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=704, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def batches(tokenizer, steps):
    """Yield batches of fresh text. Each window starts with a document, and EOS separates the documents."""
    for step in range(steps):
        length = CONTEXT if step % 8 == 7 else SHORT_WINDOW
        texts, windows = map(render, documents(64, f"training {step}")), []
        for _ in range(BATCH_TOKENS // length):
            ids = []
            while len(ids) < length:
                ids += tokenizer.backend_tokenizer.encode(next(texts).removesuffix("</s>") + "</s>").ids
            windows.append(ids[:length])
        yield torch.tensor(windows)


def make_model(vocab):
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        initializer_range=0.05,
        bos_token_id=0,
        eos_token_id=1,
    )
    return LlamaForCausalLM(config)


def train(model, tokenizer, steps):
    """Muon for the blocks' matrices, which learns to copy in far fewer steps than AdamW, and AdamW for the rest."""
    matrices = {name: each for name, each in model.named_parameters() if name.endswith("proj.weight")}
    others = [each for name, each in model.named_parameters() if name not in matrices]
    optimizers = [
        torch.optim.Muon(matrices.values(), lr=0.015, weight_decay=0.03, momentum=0.9),
        torch.optim.AdamW(others, lr=5e-3, betas=(0.9, 0.98), weight_decay=0.0),
    ]
    schedules = [get_wsd_schedule(each, steps // 30, steps // 2, steps, decay_type="linear") for each in optimizers]
    for step, ids in enumerate(batches(tokenizer, steps)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in optimizers + schedules:
            each.step()
        model.zero_grad()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "model")
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = train_tokenizer(map(render, documents(3000, "tokenizer")))
    model = make_model(len(tokenizer))
    train(model, tokenizer, args.steps)
    model.to(torch.bfloat16).save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
