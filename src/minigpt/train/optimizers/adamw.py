"""AdamW, by torch's fused kernel."""

from typing import Any

import torch
from torch.optim.adamw import adamw

from minigpt.train.optimizers.base import Optimizer, ParameterGroup


class AdamW(Optimizer):
    def __init__(self, groups: list[ParameterGroup], betas: tuple[float, float]) -> None:
        super().__init__(groups)
        self.betas = betas

    def update_group(self, weights: list[Any], group: ParameterGroup) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        adamw(
            weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
