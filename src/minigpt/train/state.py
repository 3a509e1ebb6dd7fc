"""The progress of a run."""

import time
from dataclasses import dataclass, field


@dataclass
class TrainState:
    """The one owner of the step, the run's length and the elapsed time."""

    total_steps: int
    step: int = 0
    """Completed optimizer steps."""
    train_seconds: float = 0.0
    """The time in steps since the run began, over all resumptions. It excludes evaluation and saving."""
    initial_eval_seconds: float = 0.0
    """Of the evaluation before this process's first step."""
    start_time: float = field(default_factory=time.perf_counter)

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time of this process's training, which is what `train.minutes` budgets."""
        return time.perf_counter() - self.start_time

    def is_due(self, interval: int) -> bool:
        """Whether a periodic action follows the current step. All of them follow the last step."""
        return self.step % interval == 0 or self.step == self.total_steps
