import pytest

import tiny
from relufy.data.questions import CALIBRATION, KINDS, TEST, make_questions
from relufy.evaluation.answers import AnswerTest, chance_of_losing, scores
from relufy.progress import silent


@pytest.mark.parametrize("wording", [CALIBRATION, TEST])
@pytest.mark.parametrize("kind", KINDS)
def test_a_question_takes_its_own_answer_and_not_the_examples(kind, wording):
    example, questions = make_questions(kind, 60, wording, 0)
    assert all(each.is_right(each.answer) and not each.is_right("") for each in questions)
    assert sum(each.is_right(example.answer) for each in questions) <= 5  # Two sums may have one result.


def test_calibration_sees_no_question_of_the_test():
    seen, asked = (
        {q.text for kind in KINDS for q in make_questions(kind, 500, each, 0)[1]} for each in (CALIBRATION, TEST)
    )
    assert not seen & asked


@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, None])
def test_replies_are_marked(template):
    (tokenizer := tiny.make_tokenizer()).chat_template = template

    def add(prompt):
        words = tokenizer.decode(prompt).rpartition("What is ")[2].partition("?")[0].split()
        return f" It is {int(words[0]) + int(words[2])}.\n\nQ: What is 1" if words[1] == "+" else "No."

    marks = AnswerTest(tokenizer, 4, TEST, 0).marks(
        lambda prompts, _: [tokenizer.encode(add(p)) for p in prompts], silent
    )
    assert scores(marks) == {"sums": 1, "copying": 0, "look-up": 0, "json": 0, "format": 0, "all": 0.2}


def test_the_sign_test_by_hand():
    assert chance_of_losing([False] * 5 + [True], [True] * 6) == 1 / 32
    assert chance_of_losing([True, False, False, False], [False, True, True, True]) == 5 / 16
    assert chance_of_losing([True, False], [True, False]) == 1


def test_evaluate_asks_both_models(cli, checkpoint, text_file, tmp_path):
    model, options = (
        tiny.make_model(tmp_path, max_position_embeddings=512),
        ["--answers", "--data", text_file, "--tokens", 64],
    )
    result = cli("evaluate", model, "--baseline", model, "--limit", 1, *options)
    assert result["answers"] == result["baseline_answers"] == dict.fromkeys([*KINDS, "all"], 0)
    assert "needs a context" in cli.error("evaluate", checkpoint(), *options)
