import json
import math
import random
import statistics

import pytest
import torch
from typer.testing import CliRunner

import minigpt
from minigpt.cli import app
from minigpt.errors import UserError
from minigpt.evaluate import evaluate_model
from minigpt.evaluate.tasks import TaskOptions, TaskRunner, read_tasks, summarize_predictions
from minigpt.evaluate.tasks.answers import matches_answer
from minigpt.sample import LanguageModel
from tests.chat_models import get_chat_model
from tests.small_models import (
    ENGLISH,
    build_random_model,
    compute_logits,
    generate_greedy_ids,
    get_tokenizer,
    get_trained_model,
    require_openai_gpt2,
    save_small_model,
)

WORDS = ENGLISH.split()[:150]


def generate_phrases(count, max_words, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, max_words))) for _ in range(count)]


def compute_log_likelihood(model, context_ids, text):
    ids = get_tokenizer().encode(text)
    log_probs = compute_logits(model, (context_ids + ids)[:-1])[-len(ids) :].log_softmax(1)
    return float(log_probs[range(len(ids)), ids].sum())


@pytest.fixture
def predict_rows(write_task):
    def run_task(model, rows, tokenizer=None, **options):
        (task,) = read_tasks([write_task(rows)])
        tokenizer = tokenizer or get_tokenizer()
        return TaskRunner(task, tokenizer, model.config.block_size, TaskOptions(**options)).predict_rows(
            model
        )

    return run_task


@pytest.mark.parametrize("names", [("query", "choices", "gold"), ("ctx", "endings", "label")])
def test_acc_norm_divides_by_characters_and_for_hellaswag_by_tokens(predict_rows, names):
    model, encode = get_trained_model(), get_tokenizer().encode
    rows = [
        (context, generate_phrases(4, 6, seed), seed % 4)
        for seed, context in enumerate(generate_phrases(40, 4))
    ]
    expected = []
    for context, choices, label in rows:
        scores = torch.tensor(
            [compute_log_likelihood(model, encode(context), f" {each}") for each in choices]
        )
        lengths = torch.tensor([len(encode(f" {each}") if "ctx" in names else each) for each in choices])
        expected.append((int(scores.argmax()) == label, int((scores / lengths).argmax()) == label))
    predictions = predict_rows(model, [dict(zip(names, row, strict=True)) for row in rows])
    assert [(each.correct, each.correct_norm) for each in predictions] == expected
    assert len(set(expected)) == 4


def test_minimal_pairs_by_subset_with_standard_errors(predict_rows):
    model, pairs = (
        get_trained_model(),
        list(zip(generate_phrases(30, 5), generate_phrases(30, 5, 1), strict=True)),
    )
    rows = [{"sentence_good": a, "sentence_bad": b, "UID": index % 3} for index, (a, b) in enumerate(pairs)]
    start = [get_tokenizer().eot_id]
    expected = [
        compute_log_likelihood(model, start, f" {good}") > compute_log_likelihood(model, start, f" {bad}")
        for good, bad in pairs
    ]
    score = summarize_predictions("minimal_pairs", predict_rows(model, rows))
    assert (score.acc_norm, score.chance, list(score.subsets)) == (None, 0.5, ["0", "1", "2"])
    for actual, outcomes in [(score, expected), (score.subsets["1"], expected[1::3])]:
        assert (actual.n, actual.acc) == (len(outcomes), statistics.mean(outcomes))
        assert actual.acc_stderr == pytest.approx(statistics.stdev(outcomes) / math.sqrt(len(outcomes)))


def test_a_tie_is_wrong_unless_the_sentences_are_identical(predict_rows):
    model = build_random_model()
    torch.nn.init.zeros_(model.head.weight)
    rows = [{"sentence_good": "a", "sentence_bad": bad} for bad in ("the", "a")]
    assert [each.correct for each in predict_rows(model, rows)] == [False, True]


def test_a_last_word_is_correct_if_greedy_decoding_gives_it(predict_rows):
    model, encode = get_trained_model(), get_tokenizer().encode
    pairs = [(" ".join(WORDS[:n]), word) for n in range(2, 12) for word in (WORDS[n], "other")]
    rows = [
        {"context": context + " " * (index % 3 == 0), "continuation": word}
        for index, (context, word) in enumerate(pairs)
    ]
    expected = [
        generate_greedy_ids(model, encode(a), len(encode(f" {b}"))) == encode(f" {b}") for a, b in pairs
    ]
    predictions = predict_rows(model, rows)
    assert [each.correct for each in predictions] == expected and len(set(expected)) == 2
    loss = -statistics.mean(compute_log_likelihood(model, encode(a), f" {b}") for a, b in pairs)
    assert summarize_predictions("last_word", predictions).perplexity == pytest.approx(
        math.exp(loss), rel=1e-3
    )


def test_a_long_context_is_truncated_on_the_left(predict_rows):
    model, context, choices = build_random_model(block_size=16), ENGLISH[:300].strip(), ["the", "of"]
    (prediction,) = predict_rows(model, [{"query": context, "choices": choices, "gold": 0}])
    expected = [
        compute_log_likelihood(model, get_tokenizer().encode(context)[-16:], f" {each}") for each in choices
    ]
    assert prediction.cropped and prediction.log_likelihoods == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("block_size", [1, 2, 8])
def test_rows_longer_than_the_context_are_still_scored(predict_rows, block_size):
    model = build_random_model(block_size=block_size)
    for row in ({"ctx": "A", "endings": [ENGLISH[:60]] * 4, "label": 0}, {"question": "A", "answer": 1}):
        assert [each.cropped for each in predict_rows(model, [row], max_tokens=9)] == [True]


def test_shots_are_the_first_rows_and_the_limit_is_evenly_spaced(predict_rows):
    model = get_trained_model()
    rows = [{"query": f"Q{index}", "choices": ["no", "yes"], "gold": index % 2} for index in range(8)]
    predictions = predict_rows(model, rows, shots=2, limit=3)
    assert [each.row.line for each in predictions] == [3, 5, 7]
    expected = compute_log_likelihood(model, get_tokenizer().encode("Q0 no\n\nQ1 yes\n\nQ4"), " no")
    assert predictions[1].log_likelihoods[0] == pytest.approx(expected, abs=1e-4)


def test_generated_answers_are_the_greedy_text(predict_rows):
    model, tokenizer, questions = get_trained_model(), get_tokenizer(), generate_phrases(6, 8)
    prompts = [tokenizer.encode(f"Question: {question}\nAnswer:") for question in questions]
    texts = [tokenizer.decode(generate_greedy_ids(model, ids, 6)) for ids in prompts]
    rows = [
        {"question": question, "answer": ["other", text.upper()][: 1 + index % 2]}
        for index, (question, text) in enumerate(zip(questions, texts, strict=True))
    ]
    predictions = predict_rows(model, rows, max_tokens=6)
    assert [each.text for each in predictions] == texts
    assert [each.correct for each in predictions] == [False, True] * 3


def test_generation_stops_at_the_next_question_and_for_short_text_at_a_line_break(predict_rows, monkeypatch):
    model, ids = get_trained_model(), get_tokenizer().encode(" Paris\nor 7\nQuestion: 8")
    for answer, expected in [("paris", " Paris"), ("3 + 4\n#### 7", " Paris\nor 7\n")]:
        monkeypatch.setattr("minigpt.sample.sequence.sample_token", lambda *_, ids=ids[::-1]: ids.pop())
        (prediction,) = predict_rows(model, [{"question": "Q", "answer": answer}])
        assert (prediction.text, prediction.correct) == (expected, True)


def test_a_chat_model_is_prompted_through_its_template(predict_rows):
    model, tokenizer = get_chat_model("bpe")
    rows = [{"question": "one", "answer": "two"}, {"question": "value", "answer": "name"}]
    turns = [("user", "one"), ("assistant", "two"), ("user", "value")]
    lm, options = LanguageModel(model, tokenizer, precision="fp32"), {"temperature": 0, "max_tokens": 8}
    expected = lm.chat([{"role": role, "content": text} for role, text in turns], **options)
    assert predict_rows(model, rows, tokenizer, shots=1, max_tokens=8)[0].text == expected
    expected = lm.generate("Question: one\nAnswer:", stop="\n", **options)
    assert predict_rows(model, rows, tokenizer, chat=False, max_tokens=8)[0].text == expected


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("2 * 600 = $1,200.00.", "Twice 600.\n#### 1200", True),
        ("1200, or 600 each", "#### 1200", False),
        ("It is -3", "3", False),
        ("no number", "3", False),
        (" New  York.", "new york", True),
        ("Apollo 11", "Route 11", False),
        ("Because.\n#### Yes", "It is so.\n#### yes", True),
    ],
)
def test_answer_matching(text, answer, expected):
    assert matches_answer(text, answer) == expected


def test_a_character_outside_the_vocabulary_is_named_by_line(predict_rows):
    rows = [{"context": "a", "continuation": word} for word in ("b", "ж")]
    with pytest.raises(UserError, match=r"task\.jsonl, line 2: "):
        predict_rows(build_random_model(kind="char"), rows, get_tokenizer("char"))


def test_the_command_line(write_task, tmp_path):
    model, output = save_small_model(tmp_path / "model", get_trained_model()), tmp_path / "predictions.jsonl"
    rows = [{"query": "The", "choices": ["a", "b"], "gold": n % 2, "topic": "x\x1b"} for n in range(4)]
    files = [write_task(rows, "choice.jsonl"), write_task([{"question": "Q", "answer": 1}], "sums.jsonl")]
    arguments = [
        "eval",
        str(model),
        "--task",
        *map(str, files),
        "--max-tokens",
        "2",
        "--subset-field",
        "topic",
    ]
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json", "--predictions", str(output)]).stdout)
    assert (result["loss"], result["hellaswag"]) == (None, None)
    assert [(name, each["n"], each["acc_norm"]) for name, each in result["tasks"].items()] == [
        ("choice", 4, 0.5),
        ("sums", 1, None),
    ]
    written = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["line"] for row in written] == [1, 2, 3, 4, 1] and written[-1]["text"]
    table = [line.split() for line in CliRunner().invoke(app, arguments).stdout.splitlines()]
    assert table[-2][:5] == ["x\\x1b", "4", "50.00%", "±", "28.87%"]
    for options, message in [
        ({"predictions": output}, "already exists"),
        ({"shots": 1}, "leaves none"),
        ({"limit": 0}, "at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_model(model, tasks=files, **options)
    with pytest.raises(UserError, match="need --task"):
        evaluate_model(model, limit=5)


def test_tracking_tasks_does_not_change_training(small, prose, metrics, write_task):
    tasks = [
        write_task([{"context": "the", "continuation": "value"}] * 3, "word.jsonl"),
        write_task([{"question": "what", "answer": "it"}], "answer.jsonl"),
    ]
    settings = {"kind": "bpe", "vocab_size": 300, "dropout": 0.1, "max_steps": 4, "eval_interval": 2}
    plain, tracked = small("plain", **settings), small("tracked", tasks=tasks, task_limit=2, **settings)
    minigpt.fit(prose, **plain)
    result = minigpt.fit(prose, **tracked)
    assert metrics(tracked, "loss") == metrics(plain, "loss")
    assert (
        len(metrics(tracked, "word_acc"))
        == len(metrics(tracked, "answer_acc"))
        == len(metrics(plain, "val_loss"))
    )
    minigpt.write_report(result.folder)
    assert "Task accuracy" in (result.folder / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_openai_gpt2_gets_its_known_hellaswag_counts(corpora):
    score = evaluate_model(require_openai_gpt2(), hellaswag=corpora / "hellaswag_200.jsonl", precision="fp32")
    assert (score.hellaswag.n, score.hellaswag.acc, score.hellaswag.acc_norm) == (200, 67 / 200, 61 / 200)
