from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import relufy
import tiny
from relufy.evaluation.bytes_read import bytes_per_token, decode_reads
from relufy.evaluation.speed import Timing, time_batch
from relufy.evaluation.survey import survey
from relufy.hardware import Compute
from relufy.models.cost import blocks_skipped, multiply_adds, weights_read
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.progress import silent
from relufy.recipes import bench

SLOT_BYTES = 2 * 2 * 2 * 10 * 4  # keys and values, layers, heads, head size, fp32
DENSE_BYTES = 4 * (2 * (60 * 100 + 60 * 60 + 3 * 60 * 172) + 331 * 60)
STAGE_2_BYTES = DENSE_BYTES + 4 * 2 * 2 * 60 * 60  # Both layers have a bypass and a rotation.


@pytest.mark.slow
def test_every_variant_has_its_figures(cli, checkpoint):
    sizes = ["--prompt-tokens", 70, "--max-new-tokens", 4, "--rounds", 2]
    result = cli("bench", checkpoint("llama", 2), "--baseline", checkpoint(), *sizes)
    sparse, dense, baseline = (result["variants"][name] for name in ("sparse", "dense", "baseline"))
    assert baseline["bytes_per_token"] == DENSE_BYTES + 72 * SLOT_BYTES
    assert dense["bytes_per_token"] == STAGE_2_BYTES + 72 * SLOT_BYTES
    assert sparse["bytes_per_token"] < 0.8 * dense["bytes_per_token"]
    for found in (sparse, dense, baseline):
        assert found["ttft_s"] > 0 and found["peak_memory_bytes"] > 1e8
    assert result["bandwidth_gb_per_s"] > 0 and result["prompt_tokens"] == 70


def test_the_figures_follow_from_the_rounds_timings(cli, checkpoint, monkeypatch):
    # The first of each is the warm-up, and the last is the run whose bytes are counted.
    speeds = {"sparse": iter([1, 30, 10, 24, 1]), "dense": iter([1, 10, 20, 12, 1])}
    monkeypatch.setattr(bench, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(bench, "Bandwidth", lambda _: SimpleNamespace(gb_per_s=lambda: 5.0))
    monkeypatch.setattr(bench, "_generate", lambda _, variant: Timing(0.25, next(speeds[variant]), [74 * [5]]))
    sizes = ["--prompt-tokens", 70, "--max-new-tokens", 4, "--rounds", 3]
    sparse, dense = cli("bench", checkpoint("llama", 2), *sizes)["variants"].values()
    assert (sparse["decode_tokens_per_s"], sparse["decode_range"], sparse["ttft_s"]) == (24, [10, 30], 0.25)
    assert (dense["sparse_speedup"], dense["sparse_speedup_range"]) == (2, [0.5, 3])
    assert dense["gb_per_s"] == pytest.approx(12 * (STAGE_2_BYTES + 72 * SLOT_BYTES) / 1e9)


@pytest.mark.parametrize(("stage", "activation"), [(1, "relu"), (2, "relu"), (1, "drelu"), (1, "threshold")])
def test_the_bytes_follow_the_sparsity_that_transformers_finds(checkpoint, stage, activation):
    model, ids = relufy.load_model(path := checkpoint("llama", stage, activation=activation)), tiny.token_ids(90)

    def work(count):
        zeros = survey(model, [torch.tensor(ids[:count])], Compute.choose("cpu"), silent).zeros.layers()
        config = family_of(model.config).config
        return count * multiply_adds(config, weights_read(config, history_of(model.config).plan, zeros))

    engine = relufy.Engine.load(path)
    expected = 4 * (work(90) - work(60)) / 30 + 75.5 * SLOT_BYTES
    assert bytes_per_token(engine.model, engine.options, [ids], 30) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe-dense-layer"])
def test_decode_reads_is_the_mean_over_texts_of_what_transformers_finds(checkpoint, name):
    model, texts = relufy.load_model(path := checkpoint(name, 2)), [tiny.token_ids(30), tiny.token_ids(20, 1)]
    config, plan = family_of(model.config).config, history_of(model.config).plan

    def skipped(ids):
        layers = survey(model, [torch.tensor(ids)], Compute.choose("cpu"), silent).zeros.layers()
        return blocks_skipped(config, plan, layers)

    engine = relufy.Engine.load(path)
    found, alone = decode_reads(engine, texts), [decode_reads(engine, [ids]) for ids in texts]
    assert found == pytest.approx({key: (alone[0][key] + alone[1][key]) / 2 for key in found})
    # transformers also counts each text's first token.
    assert found["blocks_skipped"] == pytest.approx(sum(map(skipped, texts)) / 2, abs=0.01)


def test_a_text_past_the_context_is_refused(cli, checkpoint):
    assert "pass the context of 96" in cli.error("bench", checkpoint(), "--prompt-tokens", 90)


def test_a_batch_reads_each_weight_once_and_has_fewer_zeros_in_common(cli, checkpoint, monkeypatch):
    monkeypatch.setattr(bench, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(bench, "Bandwidth", lambda _: SimpleNamespace(gb_per_s=lambda: 5.0))
    command = ["bench", checkpoint("llama", 2), "--prompt", "a cat", "--prompt-tokens", 10, "--max-new-tokens", 4]
    one, four = (cli(*command, "--rounds", 1, "--batch", size) for size in (1, 4))
    assert four["batch"] == 4 and four["variants"]["dense"]["bytes_per_token"] == STAGE_2_BYTES / 4 + 12 * SLOT_BYTES
    alone, together = (each["variants"]["sparse"]["bytes_per_token"] - 12 * SLOT_BYTES for each in (one, four))
    assert 1.2 * alone < 4 * together < STAGE_2_BYTES


def test_a_batch_is_timed_while_all_of_it_decodes_and_its_prompts_are_computed_each_time(checkpoint, monkeypatch):
    engine, clock = relufy.Engine.load(checkpoint()), [0]
    run = engine.runner.run

    def a_second_a_token(chunks, cache):
        clock[0] += sum(len(each.positions) for each in chunks if not each.decoded) or 2
        return run(chunks, cache)

    engine.runner.run = a_second_a_token
    monkeypatch.setattr("relufy.evaluation.speed.perf_counter", lambda: clock[0])
    for _ in range(2):
        assert time_batch(engine, [tiny.token_ids(20, seed) for seed in range(3)], 5)[:2] == (60, 1.5)
