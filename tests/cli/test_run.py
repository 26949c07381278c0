import pytest


def test_a_prompt_is_the_same_from_an_option_a_file_and_stdin(cli, checkpoint, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("\ufeffa café\r\nthen".encode())
    command = ["run", checkpoint("llama", 2), "--max-new-tokens", 9, "--ignore-eos"]
    result = cli(*command, "--prompt", "a café\nthen")
    assert result["backend"] == "cpu" and len(result["token_ids"]) == 9
    assert result["ttft_s"] > 0 and result["decode_tokens_per_s"] > 0
    assert cli(*command, "--prompt-file", tmp_path / "prompt.txt")["token_ids"] == result["token_ids"]
    for option in ("--dense", "--backend=reference"):
        assert cli(*command, option, stdin="a café\nthen")["token_ids"] == result["token_ids"]
    assert cli.raw(*command, stdin="a café\nthen").stdout_bytes.decode() == result["text"] + "\n"


def test_a_prompt_without_an_end_is_refused(cli, checkpoint):
    assert "/dev/zero is over 64" in cli.error("run", checkpoint(), "--prompt-file", "/dev/zero")


def test_a_seed_repeats_a_sample(cli, checkpoint):
    command = ["run", checkpoint(), "--prompt", "a", "--temperature", 1, "--top-p", 0.9, "--top-k", 50, "--seed"]
    assert cli(*command, 1)["token_ids"] == cli(*command, 1)["token_ids"] != cli(*command, 2)["token_ids"]


def test_one_token_has_no_decoding_speed(cli, checkpoint):
    assert cli("run", checkpoint(), "--prompt", "a", "--max-new-tokens", 1)["decode_tokens_per_s"] is None


def test_only_a_bare_swap_is_warned_of(cli, checkpoint, text_file, tmp_path):
    swapped = checkpoint("llama", 1, repair=False)
    cli("export", swapped, "--out", tmp_path / "export")
    cli("finetune", swapped, "--out", tmp_path / "tuned", "--data", text_file, "--tokens", 64)
    paths = [swapped, tmp_path / "export", tmp_path / "tuned", checkpoint("llama", 1), checkpoint("opt", 1, False)]
    warned = ["never repaired or tuned" in cli.raw("run", path, "--prompt", "a").stderr for path in paths]
    assert warned == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prompt", "#" * 97], "97 tokens, past the context of 96"),
        (["--prompt", "#" * 10**6], "1,000,000 characters"),
        (["--prompt", "###", "--max-context", 2], "past the context of 2"),
        (["--prompt", "a", "--max-context", 97], "the model's context is 96"),
        (["--prompt", ""], "empty"),
        (["--prompt-file", "gone.txt"], "gone.txt"),
        (["--prompt", "a", "--prompt-file", "a.txt"], "not both"),
        (["--prompt", "a", "--backend", "tpu"], "no backend 'tpu'"),
        (["--prompt", "a", "--device", "cuda"], "no device 'cuda'"),
        (["--prompt", "a", "--dtype", "int8"], "dtype 'int8'"),
        (["--prompt", "a", "--top-p", 0], "top-p"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(cli, checkpoint, options, cause):
    assert cause in cli.error("run", checkpoint(), *options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_prompt_file_in_another_encoding(cli, checkpoint, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("the café and then", encoding)
    found, expected = (
        cli("run", checkpoint(), *way)
        for way in (["--prompt-file", tmp_path / "prompt.txt"], ["--prompt", "the café and then"])
    )
    assert found["token_ids"] == expected["token_ids"]
