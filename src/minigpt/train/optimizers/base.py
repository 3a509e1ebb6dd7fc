"""The part of `torch.optim.Optimizer` that the trainer uses.

Constructing one of torch's optimizers imports its compiler, which takes as long as a short run.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

type ParameterGroup = dict[str, Any]


class Optimizer(ABC):
    """Each group has `params`, `lr` and `weight_decay`."""

    def __init__(self, groups: list[ParameterGroup]) -> None:
        self.param_groups = groups
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self.update_group(weights, group)

    @abstractmethod
    def update_group(self, weights: list[Any], group: ParameterGroup) -> None:
        """`weights` are the group's parameters that have a gradient."""
