"""Gates on the quality and the weight traffic of every route, on a model that was trained by make_model.py.

A random model has nothing to lose, so only a trained one shows that a method has become worse.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import relufy
import tiny
from engines import with_plan
from jobs import with_the_weights_of
from relufy.calibration.optimize.trials import QUESTIONS_OF_A_KIND
from relufy.data.questions import CALIBRATION, KINDS, make_questions
from relufy.evaluation.answers import SPARE_TOKENS
from relufy.evaluation.bytes_read import decode_reads
from relufy.formats.manifest import Manifest
from trained.language import documents, render

ORIGINAL = Path(__file__).parent / "model"
# Each route is a command, the route that makes its input (None for the original), and its options.
ROUTES = {
    "thresholds": ("convert", None, "--activation", "threshold", "--sparsity", 0.4, "--tokens", "4k"),
    "stage-1": ("convert", None, "--stage", 1, "--tokens", "8k"),
    "no-bypass": ("convert", None, "--stage", 1, "--no-bypass", "--tokens", "8k"),
    "stage-2": ("convert", None, "--stage", 2, "--tokens", "8k"),
    "no-repair": ("convert", None, "--stage", 1, "--no-repair", "--tokens", "2k"),
    "finetune": ("finetune", "no-repair", "--config", "quick", "--tokens", "32k"),
    "int8": ("export", None, "--weights", "int8"),
    "int4": ("export", None, "--weights", "int4", "--tokens", "8k"),
    "optimize": ("optimize", None, "--tokens", "4k"),
    "optimize-stage-1": ("optimize", "no-bypass", "--max-kl", 0.02, "--tokens", "4k"),
    "compress": ("compress", None, "--bits", 3, "--tokens", "8k"),
    "predictors": ("train-predictors", "no-bypass", "--tokens", "8k"),
}
# The most KL in nats and the most bytes, per token. The comments have the measured values, and the KL with the method
# disabled. The original reads 796k bytes. `pytest -s` prints the measurements.
GATES = {
    "thresholds": (1.5e-3, 575_000),  # 1.25e-3, 534k
    "stage-1": (7.2e-5, 700_000),  # 5.7e-5, 674k
    "no-bypass": (2.3e-4, 660_000),  # 1.85e-4, 613k; 1.67e-3 with --no-repair
    "stage-2": (1.05e-2, 560_000),  # 8.4e-3, 521k; 5.2 with --no-repair
    "finetune": (1.55e-3, 660_000),  # 1.31e-3, 615k; 1.67e-3 before training
    "int8": (2.1e-5, 470_000),  # 1.75e-5, 464k
    "int4": (4.7e-4, 302_000),  # 3.73e-4, 298k; 8.9e-4 with an identity Hessian
    "compress": (2.6e-3, 210_000),  # 2.09e-3, 207k; 3.4e-3 with an identity Hessian
    "predictors": (2.9e-4, 565_000),  # 2.37e-4, 523k
    # The search's choices vary with the seed and the CPU, and a few tokens dominate the KL, so it varies twofold. The
    # bytes are the tight gate here, because a worse method reads more to stay within the same KL budget.
    "optimize": (5e-4, 245_000),  # 1.9e-4, 225k
    "optimize-stage-1": (2.4e-2, 135_000),  # 7.5e-3 to 1.54e-2, 122k to 123k
}


@pytest.fixture(scope="module")
def run_route(cli, tmp_path_factory):
    """Run a route once, and return its folder and the command's result."""
    text = tmp_path_factory.mktemp("language") / "calibration.jsonl"
    text.write_text("".join(json.dumps(row) + "\n" for row in documents(800, "calibration")))

    @tiny.shared
    def run(route):
        (command, source, *options), out = ROUTES[route], tmp_path_factory.mktemp(route)
        data = ["--data", text] if "--tokens" in options else []
        model = run(source)[0] if source else ORIGINAL
        return out, cli(command, model, "--out", out, *data, *options, "--device", "cpu")

    return run


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(ORIGINAL)


@pytest.fixture(scope="module")
def held_out(tokenizer):
    """The ids of documents that no route has seen, each with the original's log-probabilities from transformers."""
    model = AutoModelForCausalLM.from_pretrained(ORIGINAL, dtype=torch.float32)
    texts = [tokenizer.encode(render(row)) for row in documents(200, "held-out")]
    return [(ids, tiny.logits_of(model, ids)[:-1].log_softmax(1)) for ids in texts]


def measure(folder, held_out):
    """Return a saved model's KL from the original and its bytes of weights, both per token decoded on the CPU."""
    engine = relufy.Engine.load(folder, backend="cpu", dtype="float32")
    kls = [(theirs.exp() * (theirs - engine.logits(ids[:-1]).log_softmax(1))).sum(1) for ids, theirs in held_out]
    return torch.cat(kls).mean().item(), decode_reads(engine, [ids for ids, _ in held_out[:6]])["bytes_per_token"]


@pytest.mark.parametrize("route", GATES)
def test_a_route_stays_within_its_gates(run_route, held_out, route):
    (kl, bytes_read), (max_kl, max_bytes) = measure(run_route(route)[0], held_out), GATES[route]
    print(f"{route}: KL {kl:.3g}, {bytes_read:,.0f} bytes")
    assert 0 < kl <= max_kl and 0 < bytes_read <= max_bytes


@torch.no_grad()
def count_right_answers(model, tokenizer, prefill_model=None):
    """Ask the questions of `optimize` through transformers' generate. A `prefill_model` computes the prompts."""
    right = 0
    for kind in KINDS:
        example, questions = make_questions(kind, QUESTIONS_OF_A_KIND, CALIBRATION, 0)
        for question in questions:
            turns = ("user", example.text), ("assistant", example.answer), ("user", question.text)
            messages = [{"role": role, "content": text} for role, text in turns]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
            prefill = (prefill_model or model)(ids)
            started = torch.cat([ids, prefill.logits[:, -1:].argmax(2)], 1)
            limit = len(tokenizer.encode(question.answer)) + SPARE_TOKENS - 1
            reply = model.generate(started, past_key_values=prefill.past_key_values, max_new_tokens=limit)
            right += question.is_right(tokenizer.decode(reply[0, ids.shape[1] :], skip_special_tokens=True).strip())
    return right


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_optimize_reports_the_right_answers_that_transformers_counts(run_route, tokenizer, tmp_path):
    (export, result), (int8, _) = run_route("optimize"), run_route("int8")
    manifest, questions = Manifest.read(export / "manifest.json"), result["answers"]["questions"]
    with_thresholds = with_plan(shutil.copytree(ORIGINAL, tmp_path / "model"), *manifest.history.plan.layers)
    dense = with_the_weights_of(export, ORIGINAL).float() if manifest.dense_prompt else None
    counted = {
        "int8_right": count_right_answers(with_the_weights_of(int8, ORIGINAL).float(), tokenizer),
        "right": count_right_answers(with_the_weights_of(export, with_thresholds).float(), tokenizer, dense),
    }
    assert questions == len(KINDS) * QUESTIONS_OF_A_KIND
    for key, count in counted.items():
        assert 0.6 * questions < count < questions - 2  # Answers can be lost, and not every reply counts as right.
        assert round(result["answers"][key] * questions) == pytest.approx(count, abs=1)  # A near tie may flip one.
