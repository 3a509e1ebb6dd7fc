"""The optimizers of `optimizer_factory`: building them, and storing their state without pickle."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from minigpt.config import ResolvedTrainConfig
from minigpt.config.factories import OptimizerFactory, get_factory_name
from minigpt.errors import UserError
from minigpt.model import GPT

TENSOR_PREFIX = "/optimizers/"  # no parameter's name begins with a slash
_TRAINER_KEYS = {"params", "lr", "lr_multiplier"}  # of a parameter group


class CustomOptimizers:
    """The schedule scales the learning rate that the factory gave each group, by its lr over `train.lr`."""

    def __init__(self, factory: OptimizerFactory, model: GPT, config: ResolvedTrainConfig) -> None:
        self.name, result = get_factory_name(factory), factory(model, config)
        self.optimizers: list[Optimizer] = list(result) if isinstance(result, Sequence) else [result]
        if problem := _find_protocol_violation(self.optimizers, model):
            raise UserError(f"optimizer_factory={self.name} {problem}.")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr_multiplier"] = float(group["lr"]) / config.lr
        self._initial_groups = [
            [copy.deepcopy(_get_group_options(group)) for group in optimizer.param_groups]
            for optimizer in self.optimizers
        ]

    def export_state(self) -> tuple[Any, dict[str, Tensor]]:
        """JSON, and the tensors that it names.

        Of a group's options it has only those that the optimizer changed, so that the others follow --extend.
        """
        states, tensors = [], dict[str, Tensor]()
        for optimizer, initial_groups in zip(self.optimizers, self._initial_groups, strict=True):
            state = optimizer.state_dict()
            changed_options = [
                {
                    key: value
                    for key, value in _get_group_options(group).items()
                    if _has_changed(key, value, old)
                }
                for group, old in zip(state["param_groups"], initial_groups, strict=True)
            ]
            states.append(state | {"param_groups": changed_options})
        return {"layout": self._describe_layout(), "states": self._encode_value(states, tensors)}, tensors

    def import_state(self, encoded: Any, read_tensor: Callable[[str], Tensor]) -> None:
        if (encoded or {}).get("layout") != self._describe_layout():
            raise UserError(
                f"optimizer_factory={self.name} builds other optimizers or parameter groups than those in "
                "the checkpoint. Restore its code to resume, or use another directory."
            )
        states = _decode_value(encoded["states"], read_tensor)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            groups = optimizer.state_dict()["param_groups"]
            groups = [group | options for group, options in zip(groups, state["param_groups"], strict=True)]
            # By default, bf16 or integer state would be cast to fp32. torch 2.11 lacks the option.
            with getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)():
                optimizer.load_state_dict(state | {"param_groups": groups})

    def _describe_layout(self) -> list[Any]:
        return [
            [type(optimizer).__name__, *(len(group["params"]) for group in optimizer.param_groups)]
            for optimizer in self.optimizers
        ]

    def _encode_value(self, value: Any, tensors: dict[str, Tensor]) -> Any:
        """A scalar as it is, and anything else as {its kind: its content}. Tensors are added to `tensors`."""
        if isinstance(value, Tensor):
            tensors[name := f"{TENSOR_PREFIX}{len(tensors)}"] = value.detach().to("cpu", copy=True)
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [self._encode_value(item, tensors) for item in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self._encode_value(item, tensors) for item in value]}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float | str | None):
            return value
        raise UserError(
            f"The state of optimizer_factory={self.name} has a {type(value).__name__}. A checkpoint holds "
            "only tensors, numbers, strings and None, in dicts, lists and tuples."
        )


def _decode_value(value: Any, read_tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return read_tensor(content).clone()
    container: Any = {"dict": dict, "list": list, "tuple": tuple}[kind]
    return container(_decode_value(item, read_tensor) for item in content)


def _get_group_options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _TRAINER_KEYS}


def _has_changed(key: str, value: Any, initial_options: dict[str, Any]) -> bool:
    if key not in initial_options or isinstance(value, Tensor | list | dict):
        return True
    return not callable(value) and bool(value != initial_options[key])


def _find_protocol_violation(optimizers: list[Any], model: GPT) -> str | None:
    if wrong_types := [type(each).__name__ for each in optimizers if not isinstance(each, Optimizer)]:
        return f"returned a {wrong_types[0]}. It must return a torch.optim.Optimizer, or a list of them"
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("lr") is None for group in groups):
        return "has a parameter group without `lr`, through which minigpt applies the schedule"
    names = {weight: name for name, weight in model.named_parameters()}
    weights = [weight for group in groups for weight in group["params"]]
    if any(weight not in names for weight in weights):
        return "has a parameter that is not in the model it was called with"
    if len(covered := set(weights)) < len(weights):
        duplicate = next(weight for weight in covered if sum(other is weight for other in weights) > 1)
        return f"has {names[duplicate]} in two optimizers or groups, which would update it twice"
    if missing := [name for weight, name in names.items() if weight.requires_grad and weight not in covered]:
        return (
            f"leaves out {len(missing)} trainable parameter(s), such as {missing[0]}. "
            "Add them to an optimizer, or freeze them with requires_grad_(False)"
        )
    return None
