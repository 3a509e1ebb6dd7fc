import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minigpt.data.batches import IGNORE_INDEX
from minigpt.data.conversations.packing import Example, pack_groups, pack_rank_share, select_step_rows
from minigpt.evaluate.conversations import score_examples
from minigpt.train.objectives import LanguageModelingObjective
from tests.small_models import build_random_model


def build_example(ids, prompt_length):
    ids = np.array(ids)
    return Example(ids[:-1], np.where(np.arange(1, len(ids)) >= prompt_length, ids[1:], IGNORE_INDEX))


def pack_examples(examples, *limits, **options):
    return pack_groups([[example] for example in examples], *limits, **options)


def list_predictions(example):
    """Each label with the context from which it is predicted."""
    ids = example.input_ids.tolist()
    return [(ids[: index + 1], int(label)) for index, label in enumerate(example.labels) if label >= 0]


# Two ids make shared prefixes, equal examples, and examples that are a prefix of another.
examples = st.builds(build_example, st.lists(st.integers(0, 1), min_size=2, max_size=9), st.integers(1, 8))


@given(st.lists(examples, min_size=1, max_size=12), st.integers(1, 30), st.integers(1, 12))
def test_each_packed_label_sees_exactly_its_own_context(examples, max_tokens, max_examples):
    actual = []
    for row in pack_examples(examples, max_tokens, max_examples).split_micro_batches(1):
        ids, labels, positions, ends, owners = (array[0] for array in row.list_arrays())
        assert len(ids) <= max_tokens or positions.tolist() == list(range(len(ids)))
        for index in np.flatnonzero(labels != IGNORE_INDEX):
            visible = [other for other in range(index + 1) if index < ends[other]]
            assert positions[visible].tolist() == list(range(len(visible)))
            assert examples[owners[index]].labels[positions[index]] == labels[index]
            actual.append((ids[visible].tolist(), int(labels[index])))
    assert sorted(actual) == sorted(pair for example in examples for pair in list_predictions(example))


def test_a_shared_prefix_is_packed_once():
    examples = [build_example([*range(20), 30 + index, 5, 6], 21) for index in range(4)]
    assert pack_examples(examples, 512, 8).input_ids.shape == (1, 20 + 4 * 2)


@pytest.mark.parametrize("shape", ["gpt2", "modern", "llama"])
def test_a_packed_batch_has_the_loss_and_gradients_of_its_examples_alone(shape):
    rng, model = np.random.default_rng(0), build_random_model(shape).train()
    examples = [build_example([1, 2, 3, *rng.integers(500, size=length)], 5) for length in (4, 60, 70, 9)]
    expected = 0
    for example in examples:
        ids, labels = (torch.from_numpy(array)[None] for array in example)
        expected += model(ids, labels)[1] * (labels != IGNORE_INDEX).sum()
    actual, _ = LanguageModelingObjective(model)(pack_examples(examples, 512, 8).map_arrays(torch.from_numpy))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)
    assert score_examples(model.eval(), examples, np.ones(600)).nats == pytest.approx(
        expected.item(), rel=1e-5
    )


def test_a_micro_batch_without_labels_adds_zero():
    model = build_random_model("llama").train()
    loss, _ = LanguageModelingObjective(model)(
        pack_examples([], 512, 8, min_rows=1).map_arrays(torch.from_numpy)
    )
    loss.backward()
    assert loss.item() == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_ranks_get_each_example_once_an_epoch_in_equally_many_micro_batches():
    examples = [build_example([index] * (2 + index % 7), 1) for index in range(12)]
    seen = []
    for step in range(3):
        groups = [[examples[row]] for row in select_step_rows(12, 4, 0, step)]
        batches = [pack_rank_share(groups, rank, 2, 8, 4) for rank in range(2)]
        assert len(batches[0].micro_batch_ends) == len(batches[1].micro_batch_ends)
        seen += [label for batch in batches for label in set(batch.labels[0]) - {IGNORE_INDEX}]
    assert sorted(seen) == list(range(12))
