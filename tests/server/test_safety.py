"""Tests access control, request limits, and cleanup after a client disconnects or a step fails."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import patch

import openai
import pytest

from relufy.engine.grammar.matcher import Matcher
from serving import HELLO, ask, begin, chat_model, serving, wait_for, with_schema

LONG = {"max_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, max_sequences=2, max_queue=1, origins=["http://localhost:3000/"], hosts=["Proxy.example"]
    ) as server:
        yield server


@contextmanager
def manual_stepping(server):
    """Make the engine run a step only when the yielded semaphore is released."""
    steps, run = threading.Semaphore(0), server.engine.runner.run
    with patch.object(server.engine.runner, "run", lambda *given: steps.acquire(timeout=60) and run(*given)):
        try:
            yield steps
        finally:
            steps.release(10**4)


def idle(server):
    return server.worker.sequences == server.engine.cache.blocks_in_use == len(server.engine.scheduler.waiting) == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LocalHost:80"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "proxy.example:80"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example:8000"}, 403),
        ({"Host": "localhost:1@evil.example"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3001"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
    ],
    ids=str,
)
def test_only_allowed_hosts_and_origins_are_accepted(server, headers, status):
    assert (
        ask(server.url, {"max_tokens": 1}, **headers)[0] == ask(server.url, None, "/v1/models", **headers)[0] == status
    )


def test_a_rejected_host_error_explains_the_fix(server):
    assert "--allow-host" in ask(server.url, {}, Host="other.example")[1]["error"]["message"]


def test_an_allowed_origin_gets_cors_headers(server):
    with closing(begin(server.url, {"max_tokens": 1}, Origin="http://localhost:3000")) as connection:
        assert connection.getresponse().headers["access-control-allow-origin"] == "http://localhost:3000"


def test_the_api_key_is_required_everywhere_except_health(model):
    with serving(model, api_key="secret") as server:
        assert server.client.models.list().data and ask(server.url, None, "/health")[0] == 200
        with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
            server.client.with_options(api_key="secre").models.list()
        assert ask(server.url, {})[0] == ask(server.url, {}, Authorization="Bearer é")[0] == 401


def test_startup_errors_are_reported_before_the_model_loads(cli, server):
    assert "give --api-key" in cli.error("serve", "gone", "--host", "0.0.0.0")
    assert "give --api-key" in cli.error("serve", "gone", "--host", "")
    assert "--api-key is empty" in cli.error("serve", "gone", "--host", "0.0.0.0", "--api-key", "")
    assert "another --host or --port" in cli.error("serve", "gone", "--port", server.client.base_url.port)


def test_no_url_in_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
        assert ask(server.url, {"messages": image})[0] == ask(server.url, {"response_format": schema})[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"[" * 10**5, b'{"temperature": NaN}', b'{"model": "\\ud83d"}', b"\xff"], ids=len
)
def test_a_body_that_is_not_a_json_object_is_rejected(server, body):
    status, found = ask(server.url, body)
    assert status == 400 and "JSON" in found["error"]["message"]


def test_a_large_body_is_refused_with_or_without_a_length(server):
    assert ask(server.url, b"", **{"Content-Length": str(10**12)})[0] == 413
    assert ask(server.url, iter(41 * [b" " * 10**5]))[0] == 413


def test_a_stalled_body_times_out(server, monkeypatch):
    monkeypatch.setattr("relufy.server.app.STALL_SECONDS", 0.05)
    assert ask(server.url, b"{", **{"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_rejects_requests_and_disconnects_free_slots(server, stream):
    with manual_stepping(server) as steps, patch.object(server.engine, "add", wraps=server.engine.add) as add:
        connections = [begin(server.url, LONG | {"stream": stream}) for _ in range(3)]
        wait_for(lambda: add.call_count == 3)
        with pytest.raises(openai.RateLimitError):
            server.client.chat.completions.create(model="tiny", messages=HELLO)
        steps.release(3)
        for each in connections:
            each.close()
        wait_for(lambda: server.worker.sequences == 0)
    wait_for(lambda: idle(server))
    assert all(call.args[0].finish_reason == "abort" and len(call.args[0].output_ids) < 9 for call in add.mock_calls)
    assert ask(server.url, {"n": 4})[0] == 400 and ask(server.url, {"n": 3, "max_tokens": 2})[0] == 200


def test_a_request_with_many_choices_leaves_room_for_another(server):
    with manual_stepping(server) as steps, closing(begin(server.url, LONG | {"n": 3})):
        steps.release(2)
        wait_for(lambda: len(server.engine.scheduler.running) == 2 and not steps._value)
        with patch.object(server.engine, "add", wraps=server.engine.add) as add:
            other = begin(server.url, {"max_tokens": 1})
            wait_for(lambda: add.called)
        steps.release(2)  # One step that may already have been scheduled, and one for the new request.
        with closing(other):
            assert other.getresponse().status == 200
    wait_for(lambda: idle(server))


def test_a_grammar_is_compiled_off_the_engines_thread_and_a_vast_pattern_is_harmless(server):
    threads, compile = [], Matcher.__init__
    schema = with_schema({"type": "string", "pattern": "^(a{1000}){1000}b{99999}$"})
    with patch.object(
        Matcher, "__init__", lambda *given: threads.append(threading.current_thread()) or compile(*given)
    ):
        status, body = ask(server.url, schema | {"max_tokens": 4})
    assert (status, body["choices"][0]["message"]["content"].strip()) == (200, '"aaa')
    assert [each.name for each in threads] == ["AnyIO worker thread"]


def test_a_failed_step_fails_its_requests_without_logging_prompts(server):
    words = "the secret cat"
    with (
        patch.object(server.engine.runner, "run", side_effect=KeyError(words)),
        patch("relufy.server.errors.log") as log,
    ):
        with pytest.raises(openai.InternalServerError, match="KeyError"):
            server.client.chat.completions.create(model="tiny", messages=HELLO)
        with pytest.raises(openai.APIError, match="KeyError"):
            list(server.client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    assert "KeyError" in str(log.mock_calls) and words not in str(log.mock_calls)
    assert ask(server.url, {"max_tokens": 2})[0] == 200


def test_concurrent_replies_match_sequential_ones(model):
    def reply(index, leave=False):
        messages = [{"role": "user", "content": "the cat " * (index % 7) + str(index % 5)}]
        fields = {"max_tokens": 10 + index, "seed": index, "temperature": index % 2, "stream": True}
        with server.client.chat.completions.create(model="tiny", messages=messages, **fields) as chunks:
            return next(chunks) and None if leave else "".join(each.choices[0].delta.content or "" for each in chunks)

    with serving(model, max_sequences=8) as server, ThreadPoolExecutor(32) as pool:
        together = list(pool.map(lambda index: reply(index, index % 4 == 3), range(32)))
        wait_for(lambda: idle(server))
        server.engine.reset_prefix_cache()
        assert together == [None if index % 4 == 3 else reply(index) for index in range(32)]


@pytest.mark.slow
def test_sigterm_lets_a_reply_finish_and_nothing_logs_a_prompt(model):
    command = [sys.executable, "-m", "relufy.cli", "serve", model, "--port", "0", "--max-sequences", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            told = json.loads(process.stdout.readline())
            body = LONG | {"model": model.name, "messages": [{"role": "user", "content": "private words"}], "n": 8}
            assert told["model"] == model.name and ask(told["url"], body | {"seed": "private words"})[0] == 400
            with closing(begin(told["url"], body | {"stream": True})) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGTERM)
                events = response.read().decode()
            assert events.count('"finish_reason": "length"') == 8 and events.endswith("data: [DONE]\n\n")
            assert process.wait(60) == 0
            assert "private" not in (shown := process.stdout.read() + process.stderr.read()) and "leaked" not in shown
        finally:
            process.kill()
