"""The validation metric by which runs of each training method are compared."""

from dataclasses import dataclass

from minigpt.config.finetune import PREFERENCE_METHODS, RL_METHODS


@dataclass(frozen=True)
class Metric:
    key: str  # in metrics.jsonl and in a model's facts
    name: str
    higher_is_better: bool
    description: str

    @property
    def superlative(self) -> str:
        return "highest" if self.higher_is_better else "lowest"

    def get_sort_key(self, score: float) -> float:
        """Lower for a better `score`."""
        return -score if self.higher_is_better else score


BITS_PER_BYTE = Metric(
    "val_bits_per_byte",
    "bits per byte",
    False,
    "The number of bits that a model needs to encode a byte of the validation text. Lower is better. "
    "Unlike the loss, it compares models whose tokenizers differ.",
)
ACCURACY = Metric(
    "val_accuracy",
    "accuracy",
    True,
    "The fraction of the validation pairs whose chosen reply scores above the rejected one. Higher is "
    "better. Unlike the loss, it compares runs whose finetune.beta differs.",
)
REWARD = Metric(
    "val_reward",
    "reward",
    True,
    "The mean reward of replies sampled for the validation prompts. Higher is better.",
)
METRICS = {metric.key: metric for metric in (BITS_PER_BYTE, ACCURACY, REWARD)}


def get_metric(method: str) -> Metric:
    return REWARD if method in RL_METHODS else ACCURACY if method in PREFERENCE_METHODS else BITS_PER_BYTE
