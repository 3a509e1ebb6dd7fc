import pytest

from minigpt import UserError
from minigpt.config import DataConfig
from minigpt.data.conversations.layouts import parse_preference, parse_prompt
from minigpt.data.conversations.reader import detect_method
from minigpt.data.conversations.summary import summarize_conversations
from tests.chat_models import build_messages
from tests.data.conversations.test_conversations import prepare_file, write_rows

CHOSEN, REJECTED = build_messages("Q or R", "A"), build_messages("Q or R", "B")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q or R", "chosen": "A", "rejected": "B"},
        {"instruction": "Q or R", "input": "", "output": "C", "chosen": "A", "rejected": "B"},
        {"prompt": CHOSEN[:1], "chosen": CHOSEN[1:], "rejected": REJECTED[1:]},
        {"chosen": CHOSEN, "rejected": REJECTED},
        {"prompt": "Q or R", "messages": CHOSEN, "chosen": CHOSEN, "rejected": REJECTED},
        {
            "conversations": [{"from": "human", "value": "Q or R"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": "B",
        },
        {"chosen": "\n\nHuman: Q or R\n\nAssistant: A", "rejected": "\n\nHuman: Q or R\n\nAssistant: B"},
        {"chosen": "Q or R A", "rejected": "Q or R B"},
    ],
)
def test_every_preference_layout_gives_the_same_pair(row):
    assert parse_preference(row) == (CHOSEN, REJECTED)


@pytest.mark.parametrize(
    "row", [{"chosen": "A", "rejected": "B"}, {"chosen": CHOSEN, "rejected": build_messages("R", "B")}]
)
def test_a_pair_without_one_prompt_is_refused(row):
    with pytest.raises(UserError, match="same prompt"):
        parse_preference(row)


def test_a_prompt_omits_the_reply():
    assert parse_prompt({"messages": CHOSEN}) == (CHOSEN[:1], False)
    assert parse_prompt({"Question": "Q or R", "answer": 4}) == (CHOSEN[:1], True)


def test_pairs_get_dpo_unless_they_are_also_conversations(tmp_path):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    paths = [
        write_rows(tmp_path / "a.jsonl", [row]),
        write_rows(tmp_path / "b.jsonl", [row | {"completion": "A"}]),
    ]
    assert [detect_method(DataConfig(sources=[str(path)]), yes=False) for path in paths] == ["dpo", "sft"]


def test_only_the_last_replies_are_targets_and_useless_pairs_are_dropped(tmp_path):
    rows = [
        {"prompt": build_messages(f"Q{index}", "C", "Why"), "chosen": "A", "rejected": "B"}
        for index in range(4)
    ]
    rows += [
        {"prompt": "Q", "chosen": "A", "rejected": "A"},
        {"prompt": "Q", "chosen": "the " * 200 + "A", "rejected": "the " * 200 + "B"},
        {"prompt": "Q", "chosen": "A", "rejected": ""},
        {"prompt": "the " * 200, "chosen": "A", "rejected": "B"},
    ]
    dataset = prepare_file(write_rows(tmp_path / "a.jsonl", rows), 100, "dpo")
    assert dataset.metadata.dropped_counts == {
        "identical_replies": 2,
        "no_reply": 1,
        "reply_beyond_max_length": 1,
    }
    assert dataset.count_rows("train") + dataset.count_rows("val") == 4
    examples = summarize_conversations(dataset, 100).data["examples"][:2]
    assert [[part["text"] for part in each if part["trained"]] for each in examples] == [
        ["A<|turn|>"],
        ["B<|turn|>"],
    ]
