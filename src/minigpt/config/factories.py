"""The user's own code in a run. It is passed in Python, and a run stores only its name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minigpt.config.schema import Config
from minigpt.errors import UserError

# Their exact types name torch's classes, which this package does not import.
type ModelFactory = Callable[..., Any]
"""(GPTConfig) -> GPT"""
type OptimizerFactory = Callable[..., Any]
"""(GPT, ResolvedTrainConfig) -> an optimizer, or several"""

FACTORY_KEYWORDS = ("model_factory", "optimizer_factory")


@dataclass(frozen=True)
class Factories:
    model_factory: ModelFactory | None = None
    optimizer_factory: OptimizerFactory | None = None

    def __post_init__(self) -> None:
        for keyword, factory in vars(self).items():
            if factory is not None:
                require_factory(keyword, factory)

    @property
    def names(self) -> dict[str, str]:
        """By keyword, for the factories that are given."""
        return {key: get_factory_name(factory) for key, factory in vars(self).items() if factory is not None}

    def require_supported(self, config: Config) -> None:
        if self.optimizer_factory and config.train.parallel == "fsdp":
            raise UserError("The state of an optimizer_factory cannot be sharded. Use train.parallel=ddp.")
        if self.model_factory and config.finetune.get_lora_rank():
            raise UserError("LoRA would replace the layers of a model_factory. Use lora_rank=0.")

    def require_names(
        self, stored_names: Mapping[str, str], keywords: Sequence[str] = FACTORY_KEYWORDS
    ) -> None:
        """Refuse to resume a run that began with other factories."""
        for keyword in keywords:
            stored, given = stored_names.get(keyword), self.names.get(keyword)
            if stored != given:
                raise UserError(
                    f"This directory holds a run with {keyword}={stored}, but this call has {keyword}={given}"
                    ". To resume it, call minigpt in Python with the same factories. "
                    "Otherwise use another directory, or overwrite that run."
                )


def require_factory(keyword: str, factory: object) -> None:
    is_instance = not isinstance(factory, type) and hasattr(factory, "state_dict")
    if is_instance or not callable(factory):
        raise UserError(
            f"{keyword} must be a class or a function, not an instance of {type(factory).__name__}. "
            "minigpt calls it several times, and imports no code by name."
        )


def get_factory_name(factory: Callable[..., Any]) -> str:
    """A name that is the same in every process. A `functools.partial` includes its scalar arguments."""
    if not isinstance(factory, functools.partial):
        return getattr(factory, "__name__", type(factory).__name__)

    def format_value(value: object) -> str:
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(format_value, value))}]"
        if callable(value):
            return get_factory_name(value)
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__

    keywords = [f"{key}={format_value(value)}" for key, value in sorted(factory.keywords.items())]
    return f"{get_factory_name(factory.func)}({', '.join([*map(format_value, factory.args), *keywords])})"
