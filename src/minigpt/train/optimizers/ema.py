"""An exponential moving average (EMA) of the weights, for `train.average_steps`."""

from collections.abc import Iterable

from torch import Tensor


class WeightEMA:
    def __init__(self, weights: Iterable[Tensor], horizon_steps: int) -> None:
        self.horizon_steps = horizon_steps
        self.averages = {weight: weight.detach().clone() for weight in weights}

    def update_averages(self, step: int) -> None:
        # The horizon is shorter early in a run, so that the random initialization decays quickly.
        rate = 1 / min(self.horizon_steps, 1 + step / 8)
        for weight, average in self.averages.items():
            average.lerp_(weight.detach(), rate)
