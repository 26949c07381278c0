"""The metrics, as Prometheus's own parser reads them, and the request log."""

import json
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from relufy.errors import UserError
from serving import ask, begin, chat_model, in_lockstep, serving, wait_for

KEY = {"Authorization": "Bearer hidden-key"}


def samples(server):
    with closing(begin(server.url, None, "/metrics", **KEY)) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_requests_are_counted_and_logged_without_their_text(tmp_path, monkeypatch):
    log = tmp_path / "requests.jsonl"
    with serving(chat_model(tmp_path / "model"), api_key="hidden-key", request_log=log) as server:
        body = {"messages": [{"role": "user", "content": "hidden cat"}], "user": "hidden", "ignore_eos": True}
        _, reply = ask(server.url, body | {"max_tokens": 5, "n": 2}, **KEY)
        assert (
            ask(server.url, body | {"model": "hidden"}, **KEY)[0] == ask(server.url, None, "/hidden", **KEY)[0] == 404
        )
        assert ask(server.url, None, "/metrics")[0] == 401
        found = samples(server)
        assert found["relufy_prompt_tokens_total",] == reply["usage"]["prompt_tokens"]
        assert found["relufy_generation_tokens_total",] == 10
        assert found["relufy_requests_total", "/v1/chat/completions", "200"] == 1
        assert found["relufy_requests_total", "other", "404"] == found["relufy_time_to_first_token_seconds_count",] == 1
        assert found["relufy_sequences_waiting",] == 0 and "hidden" not in str(found)
        in_lockstep(server, monkeypatch)
        with closing(begin(server.url, body | {"stream": True}, **KEY)) as connection:
            connection.getresponse().close()
        wait_for(lambda: log.read_text().count("\n") == 5)
    entries = list(map(json.loads, log.read_text().splitlines()))
    assert [each["status"] for each in entries] == [200, 404, 404, 401, 499] and "hidden" not in log.read_text()
    first = entries[0]
    assert (first["id"], first["finish_reasons"]) == (reply["id"], ["length", "length"])
    assert 0 < first["ttft_s"] <= first["duration_s"]


def test_a_log_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(UserError, match="--request-log"), serving(chat_model(tmp_path), request_log=tmp_path):
        pass
