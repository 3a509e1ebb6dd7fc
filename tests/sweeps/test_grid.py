import re
from pathlib import Path

import numpy as np
import pytest

from minigpt import UserError
from minigpt.config.assignments import parse_variations
from minigpt.report.sweeps.index import Group
from minigpt.sweeps.grid import build_grid


def test_variations_are_parsed_like_settings():
    arguments = ["train.lr=1e-3, 3e-3", "model.n_hidden=null,64", "data.quality=[length,symbols],[]"]
    assert parse_variations([*arguments, "data.weights={a: 1, b: 2},{a: 2}", "train.lr=0.01"]) == {
        "train.lr": [1e-3, 3e-3, 0.01],
        "model.n_hidden": [None, 64],
        "data.quality": [["length", "symbols"], []],
        "data.weights": [{"a": "1", "b": "2"}, {"a": "2"}],
    }
    with pytest.raises(UserError, match="KEY=A,B"):
        parse_variations(["train.lr"])


def test_the_grid_is_the_product_and_starts_with_the_first_values():
    grid = build_grid({"train.optimizer": ["muon", "adamw"], "train.lr": np.array([0.1, 0.01])}, {}, 3)
    assert list(grid) == [f"lr={lr},optimizer={name}" for name in ("muon", "adamw") for lr in (0.1, 0.01)]
    assert build_grid({}, {}, 3) == {"baseline": {}}


def test_group_names_are_distinct_portable_and_without_credentials():
    values = [
        "a/model",
        Path("/a/model"),
        "/b/model",
        "Model",
        "model",
        "..",
        "模型",
        "x" * 300,
        None,
        "none",
    ]
    grid = build_grid({"train.init_from": [*values, "https://user:SECRET@host.invalid/m?key=SECRET"]}, {}, 1)
    assert len({name.lower() for name in grid}) == len(values) + 1
    for name in grid:
        assert Group(name=name, settings={}, config={}, data_fingerprint="").name.isascii()
        assert len(name) < 100 and "secret" not in name and not name.endswith(".")


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"seed": [1, 2]}, "--seeds N"),
        ({"data.dir": ["a", "b"]}, "cannot be varied"),
        ({"model.n_layer": [1, 2]}, "both varied and set to 4"),
        ({"train.lr": ["1e-3", 0.001]}, "0.001 twice"),
        ({"train.lr": []}, "no values"),
        ({"train.optimizer": "muon"}, "must be a list"),
        ({"train.lr": [object()]}, "not valid"),
        ({"train.lr": range(100), "model.n_embd": range(100)}, "30,000 runs"),
    ],
)
def test_invalid_grids_raise_user_errors(vary, message):
    with pytest.raises(UserError, match=re.escape(message)):
        build_grid(vary, {"model.n_layer": 4}, 3)
