"""Tests `--data refinedweb` with the real Hub clients, against a local server that has the dataset's layout."""

import io
import json
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from jobs import free_port, metrics
from mock_hub import Handler, local_server

REPOSITORY, COMMIT = "tiiuae/falcon-refinedweb", "c0ffee" + "0" * 34
CARD = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/train-*\n---\n"
SCALE = Path(__file__).parents[2] / "docs/how-to/fine-tune.md"
pytestmark = pytest.mark.slow


def shard(seed):
    others = {"url": "https://example.com", "timestamp": datetime(2020, 1, 1), "dump": "CC-MAIN-2020-05"}
    others |= {"segment": "1", "image_urls": [["https://example.com/a.png", "alt"]]}
    rows = [{"content": text, **others} for text in tiny.documents(5, seed)]
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "README.md": CARD,
    "data/train-00000-of-05534-b8fc5348cbe605a5.parquet": shard(0),
    "data/train-00001-of-05534-9bca3ce859516338.parquet": shard(1),
    "rows.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in tiny.documents(200)).encode(),
}
ENTRIES = [{"type": "directory", "path": "data", "oid": COMMIT}]
ENTRIES += [{"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in FILES.items()]


class Hub(Handler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api, files = f"/api/datasets/{REPOSITORY}", f"/datasets/{REPOSITORY}/resolve/"
        if path.startswith("/gated/"):
            self.reply({}, 401, {"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"{api}/tree/"):
            folder = path.removeprefix(f"{api}/tree/").partition("/")[2]
            deep = "recursive=true" in self.path.lower()
            parents = [(entry, entry["path"].rpartition("/")[0]) for entry in ENTRIES]
            self.reply([entry for entry, parent in parents if parent == folder or (deep and not folder)])
        elif path.startswith(api):
            self.reply({"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
        elif (name := path.removeprefix(files).partition("/")[2]) not in FILES:
            self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        elif span := self.headers["Range"]:
            self.server.ranges_read.append(path)
            if self.server.is_down():
                # The Hub client does not retry this status, so the test does not wait for its retries.
                self.reply({}, 501)
            elif len(self.server.ranges_read) > 1:  # The first connection is dropped.
                start, stop = span.removeprefix("bytes=").split("-")
                self.reply(FILES[name][int(start) : int(stop) + 1], 206)
        else:
            self.reply(FILES[name])

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply([entry for entry in ENTRIES if entry["type"] == "file" and entry["path"] in asked])

    def standard_headers(self, content):
        return super().standard_headers(content) | {"X-Repo-Commit": COMMIT, "ETag": f'"{len(content)}"'}


@pytest.fixture
def hub():
    with local_server(Hub) as server:
        server.ranges_read, server.is_down = [], bool
        yield server


# Small buffers cause many requests, and short waits keep the test fast.
FAST_RETRIES = """
from relufy.cli.main import main
from relufy.data import hub, readers
hub.RETRY_TIMEOUT_S, hub.RETRY_INTERVAL_S, readers.BUFFER_BYTES = 1, 0.05, 256
main()
"""


def online(hub, home, *command, program=("-m", "relufy.cli")):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home / "home")}
    environment |= {"HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    words = [sys.executable, *program, *map(str, command), "--json"]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("data", ["refinedweb", f"hf://datasets/{REPOSITORY}/data/*.parquet"])
def test_a_stream_is_pinned_to_one_revision_and_trains_like_a_local_copy(cli, checkpoint, hub, tmp_path, data):
    for name in list(FILES)[:3]:
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(FILES[name])
    command = ["finetune", checkpoint("llama", 1), "--tokens", "10k"]
    local = cli(*command, "--out", tmp_path / "local", "--data", tmp_path / "copy")
    streamed = json.loads(online(hub, tmp_path, *command, "--out", tmp_path / "streamed", "--data", data).stdout)
    assert streamed["tokens"] == local["tokens"] and streamed["loss"] == pytest.approx(local["loss"], rel=1e-5)
    assert len(set(hub.ranges_read)) == 2 and all(COMMIT in path for path in hub.ranges_read)


@pytest.mark.parametrize("kind", ["--multi_gpu", "--use_fsdp"])
def test_two_processes_under_accelerate_stream_the_same_data_as_one(checkpoint, hub, tmp_path, kind):
    """Runs the documented command with two processes, each of which writes its own log."""
    (line,) = re.findall(f"^accelerate launch ({kind} .* relufy.cli) ", SCALE.read_text("utf-8"), re.MULTILINE)
    launcher = ["-m", "accelerate.commands.launch", f"--main_process_port={free_port()}", "--tee=2"]
    launcher += [f"--log_dir={tmp_path / 'logs'}", *line.replace("8", "2").split()]
    command = ["finetune", checkpoint("llama", 2), "--config", "quick", "--tokens", 1024, "--seq-len", 32]
    one = json.loads(online(hub, tmp_path, *command, "--out", tmp_path / "one").stdout)
    two = online(hub, tmp_path, *command, "--out", tmp_path / "two", "--resume", program=launcher)
    assert two.returncode == 0 and len(list(tmp_path.glob("logs/**/stderr.log"))) == 2, two.stderr
    assert json.loads(two.stdout)["held_out"]["after"]["kl"] == pytest.approx(one["held_out"]["after"]["kl"], rel=1e-3)


def test_a_short_outage_is_retried_and_a_long_one_saves_a_checkpoint(cli, checkpoint, hub, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(FILES["rows.jsonl"])
    out, failures = tmp_path / "out", iter(range(3))
    command = ["finetune", checkpoint("llama", 1), "--tokens", 2048, "--batch-tokens", 256, "--seq-len", 32, "--resume"]
    # Otherwise this small file would be read all at once.
    command += ["--set", "shuffle=false", "--set", "held_out_tokens=0"]
    streaming = [*command, "--out", out, "--data", f"hf://datasets/{REPOSITORY}/rows.jsonl"]
    hub.is_down = lambda: (out / "metrics.jsonl").exists() and len(metrics(out, "step")) > 1
    stopped = online(hub, tmp_path, *streaming, program=("-c", FAST_RETRIES))
    assert stopped.returncode == 1 and "unreachable for 1 s" in stopped.stderr and "Traceback" not in stopped.stderr
    assert f"saved at step {len(metrics(out, 'step'))}" in stopped.stderr and any(out.glob("checkpoints/*"))
    hub.is_down = lambda: next(failures, None) is not None
    resumed = online(hub, tmp_path, *streaming, program=("-c", FAST_RETRIES))
    assert resumed.returncode == 0 and "Trying again" in resumed.stderr
    cli(*command, "--out", tmp_path / "local", "--data", tmp_path / "rows.jsonl")
    assert metrics(out, "loss") == pytest.approx(metrics(tmp_path / "local", "loss"), rel=1e-5)


def test_a_gated_model_is_reported_as_gated(hub, tmp_path):
    refused = online(hub, tmp_path, "run", "gated/model", "--prompt", "a")
    assert refused.returncode == 2 and "is a gated model" in refused.stderr and "HF_TOKEN" in refused.stderr
