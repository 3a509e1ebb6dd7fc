import numpy as np
import pytest

from minigpt.config.assignments import parse_assignments
from minigpt.config.schema import validate_config
from minigpt.data.batches import WindowBatchSource
from minigpt.data.mixture import MixtureWindows, open_source_streams
from minigpt.errors import UserError

WEIGHTS = {"upper*": 3, "*": 1}


@pytest.fixture
def corpus(write, words):
    """One small file in upper case, among larger ones in lower case."""
    for name in ("a", "b", "z"):
        write(f"text/{name}.txt", words(2000))
    return write("text/upper.txt", words(300).upper()).parent


def test_weights_give_their_share_of_the_tokens_at_any_rank_count(prepare, corpus):
    dataset = prepare(corpus, weights=WEIGHTS).dataset
    batches = WindowBatchSource(MixtureWindows(dataset, WEIGHTS, 16, sampling="sequential", seed=0), 6)
    rows = np.concatenate([batches.get_batch(step, 0, 1).labels for step in range(100)])
    upper_counts = np.cumsum([dataset.tokenizer.decode(row).isupper() for row in rows])
    assert np.abs(upper_counts - 0.75 * np.arange(1, 601)).max() <= 0.5
    for step in (99, 7):
        by_rank = [batches.get_batch(step, rank, 3).labels for rank in range(3)]
        assert np.array_equal(np.concatenate(by_rank), rows[6 * step :][:6])
    lower_rows = [tuple(row) for row in rows if dataset.tokenizer.decode(row).islower()]
    assert len(set(lower_rows)) == len(lower_rows)


def test_each_source_has_held_out_text(prepare, corpus):
    dataset = prepare(corpus, weights=WEIGHTS, test_fraction=0.1).dataset
    for split in ("val", "test"):
        streams = open_source_streams(dataset, split, WEIGHTS)
        assert sum(map(len, streams.values())) == len(dataset.split(split))
        text = dataset.tokenizer.decode(streams["upper*"].read(0, len(streams["upper*"]) - 1))
        assert text.isupper()
        assert len(text) == pytest.approx((corpus / "upper.txt").stat().st_size / 10, rel=0.1)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"*": 1, "typo": 1}, "typo, which selects no"), ({"upper*": 1}, r"no weight to 3 source\(s\)")],
)
def test_patterns_and_sources_must_correspond(prepare, corpus, weights, message):
    with pytest.raises(UserError, match=message):
        prepare(corpus, weights=weights)


@pytest.mark.parametrize(
    "assignments",
    [
        ["data.weights=*.txt=3,code=0.5"],
        ["data.weights={*.txt: 3, code: 0.5}"],
        ['data.weights={"*.txt": 3, "code": 0.5}'],
        ["data.weights.*.txt=3", "data.weights=code:0.5"],
    ],
)
def test_weights_are_parsed_from_the_command_line(assignments):
    assert validate_config(parse_assignments(assignments)).data.weights == {"*.txt": 3, "code": 0.5}


@pytest.mark.parametrize("text", ["books", "books=-1", "books=0", "books=much"])
def test_invalid_weights_are_refused(text):
    with pytest.raises(UserError, match=r"data\.weights"):
        validate_config(parse_assignments([f"data.weights={text}"]))
