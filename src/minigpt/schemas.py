"""The types of the JSON that runs and models store. Unknown keys are allowed."""

from typing import Annotated, Any, Literal, NotRequired, Required, TypedDict

from pydantic import AfterValidator, Field

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Quantity = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RunJson(TypedDict):
    """checkpoints/run.json."""

    config: dict[str, Any]
    data_fingerprint: str
    factories: NotRequired[dict[str, str]]


class _MetricsRow(TypedDict, total=False):
    step: Required[_Count]
    tokens: Required[_Quantity]
    seconds: Required[_Quantity]
    loss: float | None
    lr: float
    grad_norm: float | None
    tokens_per_second: _Quantity | None
    train_loss: float | None
    val_loss: float | None
    val_bits_per_byte: float | None
    val_loss_by_source: dict[str, float | None]
    initial_val_loss: float | None
    sample: str
    replies: list[str]
    diagnosis: dict[str, str]


_DEPENDENT_KEYS = {
    "loss": {"grad_norm"},
    "val_loss": {"train_loss", "val_bits_per_byte"},
    "sample": {"val_loss"},
}


def _require_dependent_keys(row: _MetricsRow) -> _MetricsRow:
    for key, required in _DEPENDENT_KEYS.items():
        if key in row and not required <= row.keys():
            raise ValueError(f"{key} requires {' and '.join(sorted(required))}")
    return row


MetricsRow = Annotated[_MetricsRow, AfterValidator(_require_dependent_keys)]


class LossScalerState(TypedDict):
    scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    _growth_tracker: int


class CheckpointState(TypedDict):
    """`state` in a checkpoint's header."""

    format_version: int
    step: _Count
    frozen_checksum: NotRequired[str]
    scaler: LossScalerState | Annotated[dict[str, Any], Field(max_length=0)]


class Facts(TypedDict, total=False):
    """`facts` in the header of model.safetensors."""

    step: _Count
    tokens_seen: _Count
    train_seconds: float
    val_loss: float
    val_bits_per_byte: float | None
    val_accuracy: float
    val_reward: float
    val_kl: float
    selection_loss: float
    whole_split: bool
    method: str
    lora_rank: _Count
    optimizer: Literal["adamw", "muon"]
    sources: list[str]
    data_dir: str | None
    data_fingerprint: str | None
    init_from: str | None
    imported_from: str | None
    model_factory: str
    optimizer_factory: str
    parameters: dict[str, _Count]
    reference_log_probs: list[float]


EVALUATION_FACTS = {"step", "val_loss", "val_bits_per_byte", "whole_split"}
