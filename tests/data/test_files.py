import bz2
import csv
import gzip
import io
import json
import lzma
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relufy import UserError
from relufy.data import readers
from relufy.data.documents import Chat
from relufy.data.readers import PIECE_CHARS, read_pieces
from relufy.data.shards import Shard, find_source

TEXTS = ['A café, with "quotes".', "Two\nlines", "NA", "007"]


CHAT = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "a dog"}]


def table(extension, rows):
    if extension in ("parquet", "arrow"):
        whole, sink = pa.Table.from_pylist(rows), io.BytesIO()
        with (pq.ParquetWriter if extension == "parquet" else pa.ipc.new_stream)(sink, whole.schema) as writer:
            writer.write_table(whole)
        return sink.getvalue()
    if extension in ("csv", "tsv"):
        writer = csv.writer(sink := io.StringIO(), delimiter=",\t"[extension == "tsv"], lineterminator="\n")
        writer.writerows([rows[0], *(row.values() for row in rows)])
        return sink.getvalue().encode()
    lines = json.dumps(rows, indent=1) if extension == "json" else "".join(json.dumps(row) + "\n" for row in rows)
    return lines.encode()


def encoded(extension, texts=TEXTS, column="text"):
    return table(extension, [{"id": number, column: text} for number, text in enumerate(texts)])


def read(path, content, column=None):
    path.write_bytes(content)
    pieces = (piece for shard in find_source(str(path)).shards for piece in read_pieces(shard, column))
    return [piece.content for piece in pieces if piece.content is not None]


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl", "ndjson", "json", "csv", "tsv"])
def test_common_file_formats_are_read(tmp_path, extension):
    folder = tmp_path / "my data [v2]"
    folder.mkdir()
    file, clean = folder / f"a.{extension}", encoded(extension)
    assert read(file, clean) == TEXTS
    assert read(folder / f"B.{extension.upper()}.GZ", gzip.compress(clean)) == TEXTS
    for suffix, packed in (
        ("zst", pa.compress(clean, "zstd", True)),
        ("xz", lzma.compress(clean)),
        ("bz2", bz2.compress(clean)),
    ):
        assert read(tmp_path / f"a.{extension}.{suffix}", packed) == TEXTS
    assert read(file, encoded(extension, [None, "", *TEXTS, " "], column="Content")) == TEXTS
    assert read(file, encoded(extension, column="Body"), column="body") == TEXTS
    if extension not in ("parquet", "arrow"):
        assert read(file, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n") + b"\r\n") == TEXTS
    assert find_source(str(folder / "a.*")).shards == [Shard(str(file))]
    (folder / "._a.txt").write_bytes(b"\0")
    assert len(find_source(str(folder)).shards) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "Привет, как дела? Это простой текст.".encode("cp1251"), "not UTF-8"),
        ("a.txt", b"text" + bytes(50), "NULs"),
        ("a.csv", b"text,text\na,b\n", "several columns"),
        ("a.csv", b"id,body\n1,text\n2,more\n", "only id, body"),
        (
            "a.jsonl",
            b'{"text": "a"}\n' + b'{"instruction": "b", "output": "c"}\n' * 300,
            "line 2 .* only instruction, output",
        ),
        ("a.jsonl", b'{"prompt": "b"}\n{"text": "a"}\n', "line 1 .* only prompt"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"messages": "[{\\"role\\": "}', "line 1 has messages as a string"),
        ("a.jsonl", b'[{"role": "user", "content": [{"type": "image"}]}]', "not a role with text"),
        ("a.jsonl", b'[{"role": "user", "value": "a"}]', "'value' and no 'content'"),
        ("a.jsonl.zst", pa.compress(encoded("jsonl"), "zstd", True)[:-9], "cut off"),
        ("a.csv", b'text\n"cut o', "cut off"),
        ("a.csv", b"id,text\n1,well, now\n", "line 2 has more fields"),
        ("a.jsonl", b'{"text": 5}', "holds 5, not text"),
        ("a.jsonl", encoded("jsonl")[:-9], "line 4 is cut off"),
        ("a.json", encoded("json")[:-9], "cut off"),
        ("a.parquet", encoded("parquet")[:-9], "cut off"),
        ("a.jsonl.gz", gzip.compress(encoded("jsonl"))[:-9], "cut off"),
        ("a.docx", b"PK", "known format"),
        *((f"a.{kind}", encoded(kind, column="body"), "only id, body") for kind in ("parquet", "jsonl", "csv")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_with_the_reason(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_other_csv_delimiters_are_detected(tmp_path, separator):
    assert read(tmp_path / "a.csv", f"id{separator}text\n1{separator}well, now\n".encode()) == ["well, now"]


@pytest.mark.parametrize(
    "content", [b"sep=;\r\nid;text\r\n1;well, now\r\n", b'id, text\n1, "well, now"\n', b"text\nwell, now\n"]
)
def test_a_sep_line_and_a_handwritten_delimiter(tmp_path, content):
    assert read(tmp_path / "a.csv", content) == ["well, now"]


def test_indented_json_and_lone_surrogates(tmp_path):
    assert read(tmp_path / "a.json", json.dumps({"text": "a \ud83d"}, indent=1).encode()) == ["a ?"]


def test_a_small_file_truncated_past_the_budget_is_still_rejected(cli, checkpoint, text_file, tmp_path):
    (tmp_path / "cut.jsonl").write_bytes(text_file.read_bytes()[:-9])
    assert "line 200" in cli.error("measure-sparsity", checkpoint(), "--data", tmp_path / "cut.jsonl", "--tokens", 8)


def test_a_huge_file_is_read_only_as_far_as_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BUFFER_BYTES", PIECE_CHARS)
    (tmp_path / "a.txt").write_bytes(b"word " * PIECE_CHARS + b"\xff")
    assert len(next(read_pieces(Shard(str(tmp_path / "a.txt")))).content) <= PIECE_CHARS


@pytest.mark.parametrize("command", ["convert", "finetune"])
def test_bad_data_is_refused_before_anything_is_written(cli, checkpoint, text_file, tmp_path, command):
    start = [command, checkpoint(), "--out", tmp_path / "out", "--data"]
    assert "gone.jsonl' does not exist" in cli.error(*start, "gone.jsonl")
    assert "no column 'body'" in cli.error(*start, text_file, "--text-column", "body")
    assert "cannot be read from the hub" in cli.error(*start, "refinedweb")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_give_the_clean_files_result(tmp_path, encoding):
    text = "A café: “naïve”, and €5 for the Größe."
    assert read(tmp_path / "a.txt", text.encode(encoding)) == [text]
    assert read(tmp_path / "a.csv", f"id;text\r\n1;{text}\r\n".encode(encoding)) == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("extension", ["txt", "csv", "jsonl", "jsonl.gz"])
def test_the_first_non_ascii_character_may_be_anywhere(tmp_path, extension, encoding):
    texts, notes = 150 * ["a cat " * 10_000 + "sat"] + ["A café, for €5."], []
    line = {"txt": "{}", "csv": '"{}"\n'}.get(extension, '{{"text": "{}"}}\n')
    content = ("text\n" * (extension == "csv") + "".join(map(line.format, texts))).encode(encoding)
    (path := tmp_path / f"a.{extension}").write_bytes(gzip.compress(content) if "gz" in extension else content)
    pieces = read_pieces(*find_source(str(path)).shards, note=lambda remark, _: notes.append(remark))
    assert "".join(piece.content for piece in pieces) == "".join(texts)
    assert len(notes) == (encoding == "cp1252")


@given(st.integers(0, 70), st.sampled_from(["cp1252", "utf-8", "utf-16"]), st.sampled_from(["", " au lait.\nNext"]))
def test_an_accent_at_the_end_of_a_block(tmp_path_factory, before, encoding, after):
    text = ("the cat sat\n" * 6)[:before] + " café" + after
    with patch.object(readers, "BUFFER_BYTES", 37):
        assert read(tmp_path_factory.getbasetemp() / "edge.txt", text.encode(encoding)) == [text]


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")).filter(str.strip))
def test_valid_utf8_is_never_misdetected(tmp_path_factory, text):
    assert read(tmp_path_factory.getbasetemp() / "any.txt", text.encode()) == [text]


@given(
    st.sampled_from(["csv", "tsv", "json", "jsonl"]),
    st.lists(st.text(st.sampled_from('ab ,;\t"\n[é'), min_size=1).filter(str.strip), min_size=1),
)
def test_written_files_round_trip(tmp_path_factory, extension, texts):
    assert read(tmp_path_factory.getbasetemp() / f"any.{extension}", encoded(extension, texts)) == texts


@pytest.mark.parametrize("title", ["Reviews", "Reviews, by shop;;\n;;", "sep=;\nExported;3 May\n"])
def test_a_title_above_the_header(tmp_path, title):
    assert read(tmp_path / "a.csv", f"{title}\nid;text\n1;well, now\n".encode()) == ["well, now"]


def test_an_unquoted_tsv(tmp_path):
    texts = ['"Well," he said', '"and on', "plain"]
    assert read(tmp_path / "a.tsv", "".join(f"{line}\t1\n" for line in ["text", *texts]).encode()) == texts


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_each_row_gives_whichever_of_its_columns_is_filled(tmp_path, extension):
    rows = [{"text": "a", "messages": None}, {"text": None, "messages": CHAT}, {"text": "", "messages": CHAT}]
    assert read(tmp_path / f"a.{extension}", table(extension, rows)) == ["a", Chat(CHAT), Chat(CHAT)]


def test_a_row_may_leave_out_its_null_text(tmp_path):
    rows = [{"url": "x"}, {"url": "y", "text": "a"}, {"id": 3}, {"url": "z"}]
    assert read(tmp_path / "a.jsonl", table("jsonl", rows)) == ["a"]


@pytest.mark.parametrize(
    ("extension", "row"),
    [
        ("jsonl", CHAT),
        ("jsonl", {"messages": json.dumps(CHAT)}),
        ("jsonl", [turn | {"role": turn["role"].title()} for turn in CHAT]),
        ("csv", {"messages": str(CHAT)}),
        ("jsonl", {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]}),
    ],
)
def test_common_chat_layouts_are_read(tmp_path, extension, row):
    assert read(tmp_path / f"a.{extension}", table(extension, [row, row])) == [Chat(CHAT)] * 2


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_a_tool_call_is_given_to_the_template_as_transformers_describes_it(tmp_path, extension):
    def chat(content, arguments):
        return [
            CHAT[0],
            {"role": "assistant", "content": content, "tool_calls": [{"function": {"arguments": arguments}}]},
        ]

    rows = [{"messages": chat(None, '{"n": 1}'), "tools": [{"name": "count"}]}]
    assert read(tmp_path / f"a.{extension}", table(extension, rows)) == [Chat(chat("", {"n": 1}), [{"name": "count"}])]
