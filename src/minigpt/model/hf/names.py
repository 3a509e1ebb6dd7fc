"""Renaming parameters by a table of module names."""

from torch import Tensor

type Weights = dict[str, Tensor]


def rename_parameter(name: str, module_names: dict[str, str]) -> str:
    """Replace each key of `module_names` by its value. Keys that start with a dot are modules of a block."""
    for old, new in module_names.items():
        name = name.replace(f"{old}.", f"{new}.")
    return name


def invert_names(module_names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in module_names.items()}
