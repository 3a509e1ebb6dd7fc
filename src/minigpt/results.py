"""The return types of the training commands. `--json` prints the same fields."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    steps: int
    parameters: int
    initial_loss: float | None  # unknown if metrics.jsonl was deleted
    best_step: int  # of the model that is kept
    val_loss: float  # of that model, over the whole validation split
    val_bits_per_byte: float | None  # None for the methods whose loss is not that of text
    train_seconds: float  # all steps, with compilation and without evaluation
    seconds: float = field(compare=False)  # this command's wall-clock time, which train.minutes budgets
    tokens_per_second: float  # without the first step after each start
    utilisation: float | None  # model FLOPs utilization (MFU), if the device's peak is known
    diagnosis: dict[str, str]
    sample: str | None = None  # this and the report come from `run` only
    report: Path | None = None


@dataclass(frozen=True, kw_only=True)
class FinetuneResult(TrainResult):
    method: str
    lora_rank: int
    examples_per_second: float  # over train_seconds
    initial_val_loss: float | None  # of the starting model, over the whole validation split
    val_accuracy: float | None  # dpo and reward: the share of held-out pairs that are ranked correctly
    initial_val_reward: float | None  # this and the next two are for grpo and ppo
    val_reward: float | None
    kl: float | None  # from the starting model, in nats a reply


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Plan:
    parameters: int
    components: dict[str, int]
    steps: int
    tokens_per_step: int
    tokens: int
    epochs: float | None  # unknown for a corpus that has not been prepared
    tokens_per_parameter: float
    flops: float  # 6 x parameters x tokens
    memory_bytes: int  # on each device
    seconds: float
    hardware: str
