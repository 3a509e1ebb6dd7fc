"""A batch in which each sequence has different sampling settings, shared by the CPU and the GPU tests."""

import numpy as np
import pytest

from minigpt.sample import SamplingParams
from minigpt.sample.sequence import SequenceState

SETTINGS = [
    {"max_tokens": 110, "frequency_penalty": 0.3, "repetition_penalty": 1.5},  # longer than the context
    {"max_tokens": 60},
    {"temperature": 0},
    {"temperature": 1e-19},
    {"temperature": 0.2, "top_k": 5},
    {"top_k": 10**30},
    {"temperature": 0.1, "top_p": 0.6},
    {"temperature": 0.3, "min_p": 0.4},
    {"temperature": 0.2, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 0, "presence_penalty": -0.5, "repetition_penalty": 0.7},
    {"stop": ["e"]},
    {"max_tokens": 3, "cache": False},
]


def generate_mixed_batch(lm):
    sequences = [
        SequenceState(
            "",
            list(range(100, 101 + 3 * index)),
            SamplingParams(**{"max_tokens": 10 + index, "ignore_eot": True} | settings),
            np.random.default_rng(index),
            alternative_count=(None, 0, 3, 1)[index % 4],
        )
        for index, settings in enumerate(SETTINGS)
    ]
    list(lm.create_engine().generate_tokens(sequences))
    return sequences


def assert_samples_match(actual, expected):
    assert [sequence.sample for sequence in actual] == [sequence.sample for sequence in expected]
    for actual_sequence, expected_sequence in zip(actual, expected, strict=True):
        for entry, expected_entry in zip(actual_sequence.log_probs, expected_sequence.log_probs, strict=True):
            assert entry[:2] == pytest.approx(expected_entry[:2], abs=1e-4)
            assert dict(entry.alternatives) == pytest.approx(dict(expected_entry.alternatives), abs=1e-4)
