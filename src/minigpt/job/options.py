"""From the arguments of a command to its run directory and config."""

__lazy_modules__ = [
    "minigpt.data.conversations.reader",
    "minigpt.model.store",
    "minigpt.train.planning.init_from",
]

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from minigpt.config import Config
from minigpt.config.changes import inherit_derived
from minigpt.config.factories import Factories, ModelFactory, OptimizerFactory
from minigpt.config.finetune import RL_METHODS
from minigpt.config.merge import get_default_directory, load_config
from minigpt.config.schema import flatten_sections, set_once
from minigpt.console import log_info
from minigpt.data.conversations.reader import detect_method
from minigpt.errors import UserError
from minigpt.model.store import read_factory_name, require_model_factory
from minigpt.run_directory import RunDirectory, RunMetadata
from minigpt.train.planning.init_from import apply_source_config

Sources = str | Path | Iterable[str | Path]


_METHOD_REASONS = {
    "text": "the data is text",
    "sft": "the data is conversations",
    "dpo": "the data is pairs of chosen and rejected replies",
    "grpo": "there is a reward",
}


class Options(TypedDict, total=False):
    config: str | Path | None  # a YAML file or a preset; by default RUN/config.yaml, else the preset auto
    out: str | Path | None  # the run directory
    settings: Mapping[str, Any]  # on top of the config, such as {"train.lr": 3e-4}
    minutes: float | None
    texts: Iterable[str] | None  # documents, in place of sources
    yes: bool  # do not ask before a large download or a long run
    extend: bool  # allow a resumed run to change its length or learning rates
    overwrite: bool  # discard the run that is in the directory
    model_factory: ModelFactory | None  # builds the user's own model from a GPTConfig
    optimizer_factory: OptimizerFactory | None  # builds the optimizers from the model and the train config


def parse_arguments(sources: Sources, options: Options) -> tuple[RunDirectory, dict[str, Any]]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown keywords {sorted(unknown)}; settings go in settings={{'train.lr': ...}}")
    settings = flatten_sections(options.get("settings", {}))
    sources = [sources] if isinstance(sources, str | Path) else list(sources)
    if sources or options.get("texts") is not None:
        settings["data.sources"] = sources
    if options.get("minutes") is not None:
        set_once(settings, "train.minutes", options["minutes"])
    out = options.get("out") or get_default_directory(options.get("config"), settings)
    return RunDirectory(Path(out).expanduser()), settings


def get_factories(options: Options) -> Factories:
    return Factories(options.get("model_factory"), options.get("optimizer_factory"))


def _adapt_config(config: Config, factories: Factories, *, is_finetune: bool) -> Config:
    """Choose the defaults that suit the user's code, and refuse the settings that cannot work with it."""
    factories.require_supported(config)
    if factories.optimizer_factory:  # Muon's initialization assumes a learning rate for each kind of weight
        config = config.fill_unset({"train.optimizer": "adamw"})
    if factories.model_factory and is_finetune:
        config = config.fill_unset({"finetune.lora_rank": 0})
    return config


def load_run_config(
    directory: RunDirectory, settings: dict[str, Any], options: Options, *, is_finetune: bool = False
) -> tuple[Config, RunMetadata | None]:
    previous = None if options.get("overwrite") else directory.read_metadata()
    config = load_config(options.get("config"), directory.path, settings, is_new_run=previous is None)
    if not options.get("config") and directory.config.is_file():
        log_info(f"The settings are from {directory.config}; -c auto or another preset replaces them.")
    if previous:
        config = inherit_derived(config, previous.config)
    config = _adapt_config(config, get_factories(options), is_finetune=is_finetune)
    if is_finetune and config.is_unset("finetune.method"):
        method: str = (
            "grpo" if config.finetune.reward else detect_method(config.data, yes=options.get("yes", False))
        )
        log_info(f"Method: {method}, as {_METHOD_REASONS[method]}.")
        config = config.fill_unset({"finetune.method": method})
    if not config.train.init_from and (config.finetune.has_conversations or config.finetune.get_lora_rank()):
        raise UserError("finetune.method and finetune.lora_rank need a model: minigpt finetune MODEL DATA")
    if config.finetune.reward and config.finetune.method not in RL_METHODS:
        raise UserError(
            f"A reward is for --method grpo or ppo, not {config.finetune.method}. Omit one of them."
        )
    if previous:
        return config, previous
    if config.train.init_from:
        name = config.train.init_from
        require_model_factory(name, read_factory_name(name), options.get("model_factory"))
        config = apply_source_config(config, directory)
    return config, None


def add_finetune_settings(
    settings: Mapping[str, Any],
    model: str | Path | None,
    method: str | None,
    lora_rank: int | None,
    reward: Any,
) -> dict[str, Any]:
    """`settings` with the arguments of `finetune` that are not None. A reward function is stored by name."""
    reward_name = f"{getattr(reward, '__name__', type(reward).__name__)}()" if callable(reward) else reward
    settings = flatten_sections(settings)
    for key, value in (
        ("train.init_from", model),
        ("finetune.method", method),
        ("finetune.lora_rank", lora_rank),
        ("finetune.reward", reward_name),
    ):
        if value is not None:
            set_once(settings, key, value)
    return settings
