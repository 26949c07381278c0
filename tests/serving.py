"""Test helpers: an in-process server, and a tiny model whose chat template supports tools."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai

import tiny
from relufy.engine.options import RuntimeOptions
from relufy.recipes.serve import Server
from relufy.server.choice import Choice

HELLO = [{"role": "user", "content": "the cat"}]
# Tool calls use the format of Hermes and Qwen.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
HERMES = (
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>\n'
)


def chat_model(
    folder,
    call=HERMES,
    added=("<tool_call>", "</tool_call>"),
    special=False,
    template=TEMPLATE,
    context=400,
    **generation,
):
    tiny.make_model(folder, tokenizer=False, max_position_embeddings=context)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(added), special_tokens=special)
    tokenizer.chat_template = template.replace("CALL", call)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | generation))
    return folder


@contextmanager
def serving(model, max_sequences=32, **given):
    """Run a server, and attach a real openai client to it as `client`."""
    settings = {"host": "127.0.0.1", "port": 0, "api_key": None, "origins": [], "name": "tiny", "max_queue": 128}
    server = Server(str(model), RuntimeOptions(max_sequences=max_sequences), speculate=None, **settings | given)
    (thread := threading.Thread(target=server.run)).start()
    try:
        with openai.OpenAI(base_url=server.url, api_key=given.get("api_key", "-"), max_retries=0, timeout=60) as client:
            server.client = client
            yield server
    finally:
        server.stop()
        thread.join(60)
    assert not thread.is_alive()


def script(engine, monkeypatch, text, after_tool=None):
    """Bias the model to write `text` as far as the grammar allows, and otherwise to close any open JSON.

    `after_tool` replaces the text once the prompt has a tool's result.
    """
    monkeypatch.undo()
    (first, later), run = ([*engine.encode(each), 1] for each in (text, after_tool or text)), engine.runner.run
    closing = engine.tokenizer.convert_tokens_to_ids(['"', "}", "]"])

    def biased_run(chunks, cache):
        logits = run(chunks, cache)
        places = [(each, at) for each in chunks for at in each.positions[len(each.positions) - each.logit_count :]]
        for row, (chunk, at) in zip(logits, places, strict=True):
            wanted = later if after_tool and "<s>tool:" in engine.tokenizer.decode(chunk.sequence.ids) else first
            row[wanted[min(at + 1 - chunk.sequence.prompt_length, len(wanted) - 1)]] += 100
            row[closing] += 30
        return logits

    monkeypatch.setattr(engine.runner, "run", biased_run)


def in_lockstep(server, monkeypatch):
    """Make the engine wait until each token has been read, so that a stream has the finest possible chunks."""
    step, deltas, read = server.engine.step, Choice.deltas, threading.Semaphore(0)

    def reading(choice):
        yield from deltas(choice)
        read.release()

    def waiting():
        read.acquire(timeout=0.5)
        return step()

    monkeypatch.setattr("relufy.server.worker.WAKE_SECONDS", 0)
    monkeypatch.setattr(Choice, "deltas", reading)
    monkeypatch.setattr(server.engine, "step", waiting)


def prompts_of(engine, monkeypatch):
    """Return a list that collects the text of each queued prompt."""
    texts, add = [], engine.add
    monkeypatch.setattr(
        engine, "add", lambda each, *rest: texts.append(engine.tokenizer.decode(each.ids)) or add(each, *rest)
    )
    return texts


def whole_and_streamed(server, messages=HELLO, **fields):
    """Return the non-streamed choice, after checking that the streamed chunks add up to the same reply."""
    fields = {"model": "tiny", "messages": messages, "seed": 0} | fields
    (choice,) = server.client.chat.completions.create(**fields).choices
    parts = [chunk.choices[0] for chunk in server.client.chat.completions.create(stream=True, **fields)]
    pieces = [call for each in parts for call in each.delta.tool_calls or ()]
    streamed = [
        (first.function.name, "".join(each.function.arguments for each in pieces if each.index == first.index))
        for first in pieces
        if first.id
    ]
    assert streamed == calls_of(choice) and parts[-1].finish_reason == choice.finish_reason
    for key in "content", "reasoning_content":
        assert "".join(getattr(each.delta, key, "") or "" for each in parts) == (getattr(choice.message, key, "") or "")
    return choice


def calls_of(choice):
    return [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def begin(url, body=None, path="/v1/chat/completions", **headers):
    """Send a raw request and return its connection."""
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)
    content = json.dumps({"model": "tiny", "messages": HELLO} | body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def ask(*arguments, **headers):
    with closing(begin(*arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
