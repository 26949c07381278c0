import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

import relufy
import tiny
from relufy.evaluation.activations import observing
from relufy.evaluation.neurons import BINS, NeuronStatistics
from relufy.models.block import blocks_of


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("variant", "stage"), [("llama", 0), ("opt", 2), ("phi3", 1), ("qwen3_moe-dense-layer", 1)])
def test_the_page_has_the_figures_fetches_nothing_and_keeps_names_as_text(
    cli, checkpoint, text_file, tmp_path, variant, stage
):
    model = shutil.copytree(checkpoint(variant, stage), tmp_path / "<script>{{ 6 * 7 }} & é")
    data, report = shutil.copy(text_file, tmp_path / "<img src=x>.jsonl"), tmp_path / "my report.html"
    result = cli("measure-sparsity", model, "--data", data, "--tokens", 500, "--report", report)
    page = Page(report)
    assert model.name in page.text and data.name in page.text and result["report"] == str(report)
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("figure") == 2
    for share in (result["weights_read"], *result["layers"][1].values()):
        assert f"{share:.1%}" in page.text
    least, most = (round(50e9 / (2 * result["multiply_adds"] + rounding)) for rounding in (1, -1))
    assert any(f"→ {speed:,}" in page.text for speed in range(least, most + 1))


def test_histograms_and_the_hot_curve_are_those_of_the_models_values(checkpoint):
    model, gates = relufy.load_model(checkpoint("gpt2", 1)), []
    for block in model.transformer.h:
        block.mlp.c_fc.register_forward_hook(lambda _, __, output: gates.append(output[0].numpy()))
    with observing(blocks_of(model), neurons := NeuronStatistics()):
        tiny.logits_of(model, tiny.token_ids())
    for values, found in zip(gates, neurons.histograms.values(), strict=True):
        expected, _ = np.histogram(values.clip(found.low, found.high), BINS, (found.low, found.high))
        assert (found.counts - torch.tensor(expected)).abs().sum() <= 2  # a value on an edge may round either way
    fired = [sorted((values > 0).sum(0), reverse=True) for values in gates]
    assert neurons.hottest_share(25) == pytest.approx(sum(sum(each[:43]) for each in fired) / np.sum(fired))


def test_it_replaces_its_own_page_and_no_other_file(cli, checkpoint, text_file, tmp_path):
    command = ["measure-sparsity", checkpoint(), "--data", text_file, "--report"]
    for tokens in (2, 77):
        cli(*command, tmp_path / "a.html", "--tokens", tokens)
    assert "77 tokens" in Page(tmp_path / "a.html").text
    (tmp_path / "b.html").write_text("mine")
    assert "did not write" in cli.error(*command, tmp_path / "b.html")
    assert "folder that exists" in cli.error(*command, tmp_path / "no/c.html")
    assert (tmp_path / "b.html").read_text() == "mine" and len(list(tmp_path.iterdir())) == 2
