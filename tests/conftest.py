import json
import os

os.environ["HF_HUB_OFFLINE"] = "1"
if os.environ.setdefault("RELUFY_TEST_DEVICE", "cpu") == "cpu":  # scripts/gpu_check.sh sets it to cuda
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import pytest
import torch
from accelerate.state import AcceleratorState
from hypothesis import settings
from transformers import dynamic_module_utils
from typer.testing import CliRunner

import tiers
import tiny
from relufy.cli.main import app
from relufy.engine.cache.block_pool import BlockPool
from relufy.engine.speculation.speculator import FIRST_SLOPE, OVERHEAD, StepCosts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of the sweeps that tests/tiers.py samples")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """This runs before -m and -k, so they select within the same sample."""
    tiers.mark_slow(items)
    if not config.getoption("--full"):
        kept = tiers.ci_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
        tiers.reduce_examples(items)


class Command:
    """Runs `relufy ...` in this process."""

    def raw(self, *args, stdin=None):
        AcceleratorState._reset_state(reset_partial_state=True)  # accelerate allows one precision a process
        return CliRunner().invoke(app, [str(arg) for arg in args], input=stdin, catch_exceptions=False)

    def __call__(self, *args, stdin=None):
        result = self.raw(*args, "--json", stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def error(self, *args, code=2):
        """The one message of a command that must fail."""
        result = self.raw(*args)
        assert (result.exit_code, result.stdout) == (code, "")
        assert result.stderr.count("Error: ") >= 1 and "Traceback" not in result.stderr
        return result.stderr.splitlines()[-1]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    dynamic_module_utils.HF_MODULES_CACHE = os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def new_blocks_hold_nan():
    """So any test fails if attention reads a slot that was never written."""
    grow = BlockPool._grow

    def poisoning(pool):
        before = pool.size
        grow(pool)
        for part in (part for layer in pool.layers.values() for part in layer if part is not None):
            part[:, before:] = torch.nan if part.is_floating_point() else 127

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlockPool, "_grow", poisoning)
        yield


@pytest.fixture(scope="session", autouse=True)
def drafts_ignore_the_clock():
    """Their lengths follow what steps cost, which would make a test's steps differ from run to run."""

    class SteadyCosts(StepCosts):
        def record(self, drafted, seconds):
            super().record(drafted, OVERHEAD + FIRST_SLOPE * drafted if drafted else 1.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("relufy.engine.core.StepCosts", SteadyCosts)
        yield


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def threads_for_kernels(request):
    """The kernels' tests share their work between two threads, whatever the others have."""
    before = torch.get_num_threads()
    if request.path.parent.name in ("kernels", "engine"):
        torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def cli():
    return Command()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.documents(200)))
    return path


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, cli, text_file):
    """A tiny model at a stage, 0 being the original. The folders are shared: copy one before changing it."""

    @tiny.shared
    def make(variant="llama", stage=0, repair=True, activation="relu", norm_sparsity=None):
        folder = tmp_path_factory.mktemp(f"{variant}-{stage}-")
        if not stage:
            return tiny.make_model(folder, variant)
        options = ["--stage", stage, "--data", text_file, "--tokens", 4096, "--repair" if repair else "--no-repair"]
        options += ["--sparsity", 0.4] * (activation == "threshold")
        options += ["--norm-sparsity", norm_sparsity] if norm_sparsity else []
        cli("convert", make(variant), "--out", folder, *options, "--activation", activation, "--device", "cpu")
        return folder

    return make


@pytest.fixture(scope="session")
def predicted(tmp_path_factory, cli, checkpoint, text_file):
    """A tiny model with predictors, whose recall is so low that they skip a lot. The folders are shared."""

    @tiny.shared
    def make(variant="llama", stage=1, *options, activation="relu"):
        source, folder = checkpoint(variant, stage, activation=activation), tmp_path_factory.mktemp("predicted")
        data = ["--data", text_file, "--tokens", 4096, "--device", "cpu"]
        cli("train-predictors", source, "--out", folder, *data, "--recall", 0.6, *options)
        return folder

    return make
