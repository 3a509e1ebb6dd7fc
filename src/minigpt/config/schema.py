"""The top-level config and its validation. Settings are named by dotted keys, such as "train.lr"."""

import difflib
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from minigpt.config.data import DataConfig, TokenizerConfig
from minigpt.config.finetune import FinetuneConfig
from minigpt.config.limits import MAX_TOKENS_PER_STEP, Seed, TokenCount, VocabSize
from minigpt.config.model import ModelConfig
from minigpt.config.section import Section
from minigpt.config.train import DEFAULT_MAX_STEPS, TrainConfig
from minigpt.errors import UserError
from minigpt.urls import redact_urls

Values = dict[str, Any]

USER_KEYS = "user_keys"
_MAX_UNKNOWN_KEYS = 20  # in one message; finding the nearest key takes milliseconds for each


class CorpusSize(Section):
    """The size of a preset's corpus, so that `plan` need not download it."""

    vocab_size: VocabSize | None = None
    """For plan: the tokenizer's size."""
    train_tokens: TokenCount | None = None
    """For plan: the size of the training split."""
    val_tokens: TokenCount | None = None
    """For plan: the size of the validation split."""


class Config(Section):
    format_version: Literal[1] = 1
    """The version of this file's format."""
    auto: bool = False
    """Choose what is left unset from the corpus, the machine and train.minutes."""
    seed: Seed = 1337
    """The seed of the weight initialization, the batch order and dropout."""
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    known: CorpusSize = CorpusSize()
    derived: Values = Field(default={})
    """Written by a run: the settings that minigpt chose, as opposed to those it was given."""
    derived_minutes: float | None = None
    """Written by a run: the train.minutes that it chose them for. For other minutes they are chosen anew."""
    user_keys: frozenset[str] = Field(default=frozenset(), exclude=True)
    """Not a setting, and never stored: the keys that the user set, as opposed to a preset or a run."""

    def to_flat_dict(self) -> Values:
        return flatten_sections(self.model_dump())

    def get_given_values(self) -> Values:
        """The settings that are set, by a layer or by minigpt."""
        user_keys = {USER_KEYS: self.user_keys} if self.user_keys else {}
        return flatten_sections(self.model_dump(exclude_unset=True)) | user_keys

    def is_unset(self, key: str) -> bool:
        """Whether no layer and no earlier rule has set `key`, so that minigpt may choose it.

        `auto`, and `null` for train.max_steps, are spellings of unset that `validate_config` removes.
        """
        section, _, name = key.partition(".")
        return name not in getattr(self, section).model_fields_set

    def fill_unset(self, choices: Values) -> "Config":
        """Apply the `choices` whose key is unset, and record them in `derived`."""
        new = {key: value for key, value in choices.items() if self.is_unset(key)}
        provenance = {"derived": self.derived | new, "derived_minutes": self.train.minutes}
        return _construct_config(self.get_given_values() | new | provenance)

    def override_values(self, values: Values) -> "Config":
        """Replace `values`, set or not. A derived key stays derived."""
        derived = {key: values.get(key, value) for key, value in self.derived.items()}
        return _construct_config(self.get_given_values() | values | {"derived": derived})

    def unset_keys(self, keys: Container[str]) -> "Config":
        return _construct_config(
            {key: value for key, value in self.get_given_values().items() if key not in keys}
        )


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default)
    for name, field in Config.model_fields.items()
    if isinstance(field.default, Section)
}
FIELDS: dict[str, FieldInfo] = {
    **{name: field for name, field in Config.model_fields.items() if name not in (*SECTIONS, USER_KEYS)},
    **{f"{name}.{key}": f for name, section in SECTIONS.items() for key, f in section.model_fields.items()},
}
_BOOLEAN = TypeAdapter(bool)


def _construct_config(values: Values) -> Config:
    """Without validation: a config is validated when it is loaded, and again when it is resolved."""
    nested = nest_sections(values)
    sections = {
        name: SECTIONS[name].model_construct(**nested[name]) for name in SECTIONS.keys() & nested.keys()
    }
    return Config.model_construct(None, **nested | sections)


def is_list_key(key: str) -> bool:
    return key in FIELDS and get_origin(FIELDS[key].annotation) is list


def parse_scalar(key: str, value: Any) -> Any:
    """Convert a string to the setting's boolean or decimal number. Failures are left to validation."""
    if key not in FIELDS or not isinstance(value, str):
        return value
    types = _list_leaf_types(FIELDS[key].annotation)
    for parse in () if str in types else (_BOOLEAN.validate_python,) if bool in types else (int, float):
        with suppress(ValueError):
            return parse(value)
    return value


def _list_leaf_types(annotation: Any) -> list[Any]:
    return [leaf for argument in get_args(annotation) for leaf in _list_leaf_types(argument)] or [annotation]


def format_value(value: Any) -> str:
    """For an error message. Redact first: a truncated URL is not recognised as one."""
    return redact_urls(repr(value))[:80]


def set_once(values: Values, key: str, value: Any) -> None:
    """Add a setting to one layer, in which it must not already have another value."""
    if key in values and values[key] != value:
        raise UserError(
            f"{key} is set twice, to {format_value(values[key])} and {format_value(value)}. Keep one."
        )
    values[key] = value


def flatten_sections(nested: Mapping[Any, Any]) -> Values:
    values: Values = {}
    for name, value in nested.items():
        if name not in SECTIONS or not isinstance(value, Mapping | None):
            set_once(values, str(name), value)
        else:
            for key, item in (value or {}).items():
                set_once(values, f"{name}.{key}", item)
    return values


def nest_sections(values: Values) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def overlay_values(base: Values, overrides: Values) -> Values:
    """Apply `overrides` to `base`, and remove the values of `base` that they invalidate."""
    if overrides.keys() & {"data.sources", "tokenizer.kind", "tokenizer.vocab_size", "train.init_from"}:
        base = {key: value for key, value in base.items() if not key.startswith("known.")}
    return _cancel_other_length(base) | _cancel_other_length(overrides)


def _cancel_other_length(layer: Values) -> Values:
    """A layer that sets the run's length in one way unsets the other ways in the layers below it."""
    keys = ("train.max_steps", "train.minutes", "train.epochs")
    return dict.fromkeys(keys) | layer if any(layer.get(key) is not None for key in keys) else layer


def _remove_unset(values: Values) -> Values:
    """The known keys that are not spelled as unset, with the default length if none is given."""
    given = {
        key: value
        for key, value in values.items()
        if key == USER_KEYS or (key in FIELDS and not value == FIELDS[key].default == "auto")
    }
    if given.get("train.max_steps") is None:
        given.pop("train.max_steps", None)
        if given.get("train.minutes") is None and given.get("train.epochs") is None:
            given["train.max_steps"] = DEFAULT_MAX_STEPS
    return given


def validate_config(values: Values, *, is_complete: bool = False) -> Config:
    """Build a Config, or report all errors at once. Unless `is_complete`, the model may be partly unset."""
    unknown_keys = [key for key in values if key not in FIELDS and key != USER_KEYS]
    errors = [_describe_unknown_key(redact_urls(key)[:80]) for key in unknown_keys[:_MAX_UNKNOWN_KEYS]]
    is_shape_pending = str(values.get("auto")).lower() == "true" or values.get("train.init_from")
    context = "unfinished" if is_shape_pending and not is_complete else None
    try:
        config = Config.model_validate(nest_sections(_remove_unset(values)), context=context)
    except ValidationError as error:
        errors += _describe_errors(error, values)
    else:
        if (token_count := config.train.batch_size * config.model.block_size) > MAX_TOKENS_PER_STEP:
            errors.append(
                f"train.batch_size x model.block_size: should be at most {MAX_TOKENS_PER_STEP:,} tokens "
                f"(got {token_count:,})"
            )
    if errors:
        raise UserError("\n  ".join(["These settings are not valid:", *errors]))
    return config


def _describe_unknown_key(key: str) -> str:
    if key in SECTIONS:
        return f"{key}: this is a section; set one of its keys, such as {_find_nearest_key(key + '.')}"
    return f"{key}: unknown key; did you mean {_find_nearest_key(key)}?"


def _find_nearest_key(key: str) -> str:
    def compute_similarity(candidate: str) -> float:
        # The last component has double weight, so that a valid name in the wrong section is found.
        pairs = (key, candidate), *[(key.split(".")[-1], candidate.split(".")[-1])] * 2
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return max(FIELDS, key=compute_similarity)


def _describe_errors(error: ValidationError, values: Values) -> list[str]:
    # A union such as `int | "auto"` fails once for each of its members.
    reasons = defaultdict(list)
    for item in error.errors():
        key = ".".join(map(str, item["loc"][: 2 if item["loc"][0] in SECTIONS else 1]))
        message = item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if item["type"] == "less_than_equal":  # pydantic writes 1e30 with all its digits
            message = f"should be at most {item['ctx']['le']:,}".removesuffix(".0")
        reasons[key].append(message)
    return [
        f"{key}: {', or '.join(dict.fromkeys(messages))}"
        + (f" (got {format_value(values[key])})" if key in values else "")
        for key, messages in reasons.items()
    ]
