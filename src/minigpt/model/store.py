"""Saving a model directory, and loading any MODEL: a run or model directory, or a Hugging Face checkpoint.

The run's metrics (`facts`) are in the header of model.safetensors, so one rename replaces both.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minigpt import hub, storage
from minigpt.config import GPTConfig
from minigpt.config.factories import ModelFactory, get_factory_name
from minigpt.errors import UserError
from minigpt.model.custom import build_custom_model
from minigpt.model.custom_facts import matches_reference_output
from minigpt.model.gpt import GPT
from minigpt.model.hf import checkpoint
from minigpt.model.score_head import SCORE_WEIGHT
from minigpt.schemas import Facts
from minigpt.tokenizer import Tokenizer, TokenizerSettings

FORMAT_VERSION = 2
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


@dataclass(frozen=True)
class StoredModel:
    """A model in fp32, on the CPU and in eval mode."""

    model: GPT
    tokenizer: Tokenizer
    facts: dict[str, Any]
    directory: Path  # the model directory
    score_weight: Tensor | None = None  # of a reward model

    @property
    def data_directory(self) -> Path | None:
        """The directory of the training data, if it still exists."""
        directory = self.directory / self.facts["data_dir"] if self.facts.get("data_dir") else None
        return directory if directory and directory.is_dir() else None


def save_model(
    directory: str | Path,
    config: GPTConfig,
    weights: dict[str, Tensor],
    tokenizer: Tokenizer,
    facts: dict[str, Any],
) -> None:
    """Write a model directory. An interrupted save leaves an earlier save of the same run loadable."""
    directory = Path(directory)
    description = {
        "model": config.model_dump(),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "tokenizer": asdict(tokenizer.settings),
    }
    is_update = _holds_same_model(directory, config, tokenizer)
    if not is_update:
        # Delete the weights first and write them last, so they are never paired with another model's files.
        (directory / WEIGHTS).unlink(missing_ok=True)
        storage.write_json(directory / CONFIG, description, version=FORMAT_VERSION)
    tokenizer.save(directory / TOKENIZER)  # after config.json, which identifies the directory as a model
    if config.tie_weights:
        weights = {name: tensor for name, tensor in weights.items() if name != "head.weight"}
    if "model_factory" in facts:  # its layers may share tensors, which safetensors refuses
        weights = {name: tensor.clone() for name, tensor in weights.items()}
    header = json.dumps(facts)
    checksum = compute_checksum(header, sorted(weights.items()))
    write_weights(directory / WEIGHTS, weights, {"facts": header, "checksum": checksum})
    if is_update:  # last, because the previous weights may be valid only in the previous format_version
        storage.write_json(directory / CONFIG, description, version=FORMAT_VERSION)


def compute_checksum(header: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    """XXH3 of `header` and of each tensor's name, shape, dtype and bytes."""
    digest = xxhash.xxh3_128(header.encode())
    for name, tensor in tensors:
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_weights(path: Path, weights: dict[str, Tensor], header: dict[str, str]) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in weights.items()}
    with storage.write_atomically(path) as partial:
        partial.touch()
        default_mode = partial.stat().st_mode  # safetensors creates the file with mode 0600
        try:
            safetensors.torch.save_file(tensors, partial, {"format": "pt", **header})
        except SafetensorError as error:  # callers detect a full disk by its errno
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
            raise
        partial.chmod(default_mode)


def _holds_same_model(directory: Path, config: GPTConfig, tokenizer: Tokenizer) -> bool:
    """Whether the weights in `directory` stay valid with `config` and `tokenizer`."""
    try:
        settings = checkpoint.read_settings(directory / CONFIG, dict[str, Any])
        stored_config = _parse_config(directory / CONFIG, settings)
    except (UserError, ValidationError):
        return False
    dropouts = config.model_dump(include={"dropout", "embedding_dropout"})
    is_same_tokenizer = settings.get("tokenizer_fingerprint") == tokenizer.fingerprint
    return is_same_tokenizer and stored_config.model_copy(update=dropouts) == config


def _parse_config(path: Path, settings: dict[str, Any]) -> GPTConfig:
    """The model in `settings`, the content of the config.json at `path`, in any supported format_version."""
    version, fields = settings.get("format_version"), settings.get("model")
    if not (isinstance(version, int) and isinstance(fields, dict)):
        raise UserError(f"{path} is damaged: it needs an integer format_version and a model. Copy it again.")
    storage.check_version(path, version, FORMAT_VERSION)
    if version == 1:
        fields = _migrate_version_1(fields)
    if missing := [name for name in GPTConfig.model_fields if fields.get(name) is None]:
        raise UserError(f"{path} is damaged: its model has no {', '.join(missing)}. Copy the model again.")
    return GPTConfig.model_validate(fields)


def _migrate_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored `arch` and left the fields that it implies to the preset."""
    return GPTConfig.model_validate(fields).model_dump()


def read_facts(directory: str | Path) -> dict[str, Any]:
    """The metrics that were saved with the weights of a run directory or model directory."""
    path = Path(locate_model(directory), WEIGHTS)
    with _open_weights(path) as file:
        return _parse_facts(path, file.metadata() or {})


def _parse_facts(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    facts: dict[str, Any] = storage.parse_json(metadata.get("facts", "{}"), Facts, path)
    return facts


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Copy or train the model again.") from error


def _read_verified_weights(path: Path, format_version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Tensors and facts from one open file, since a run in training can replace it at any time."""
    with _open_weights(path) as file:
        metadata = file.metadata() or {}
        weights = {name: file.get_tensor(name) for name in sorted(file.keys())}
    expected = metadata.get("checksum")
    if not expected and format_version > 1:
        raise UserError(f"{path} is damaged: it has no checksum. Copy or train the model again.")
    if expected and compute_checksum(metadata.get("facts", ""), weights.items()) != expected:
        raise UserError(f"{path} is damaged: its checksum does not match. Copy or train the model again.")
    return weights, _parse_facts(path, metadata)


def read_config(name: str | Path) -> GPTConfig:
    """The config of any MODEL, without reading its weights."""
    return _read_metadata(locate_model(name))[0]


def read_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer of any MODEL, without reading its weights."""
    return _read_metadata(locate_model(name))[1]


def read_factory_name(name: str | Path) -> str | None:
    """The name of the `model_factory` that a local MODEL needs, if any."""
    return read_facts(name).get("model_factory") if Path(locate_model(name), WEIGHTS).is_file() else None


def require_model_factory(name: str | Path, stored_name: str | None, factory: ModelFactory | None) -> None:
    if stored_name and factory is None:
        raise UserError(
            f"{name} was trained with model_factory={stored_name}, and minigpt imports no code by itself. "
            f"Pass it in Python, as in: minigpt.load({str(name)!r}, model_factory=...)"
        )


def load_model(
    name: str | Path, *, allows_reward_model: bool = False, model_factory: ModelFactory | None = None
) -> StoredModel:
    """Load any MODEL. No file is run as code, and the global random state is unchanged."""
    source = locate_model(name)
    config, tokenizer, settings = _read_metadata(source)
    directory = hub.fetch_file(source, CONFIG).parent
    if "format_version" in settings:
        weights, facts = _read_verified_weights(hub.fetch_file(source, WEIGHTS), settings["format_version"])
    else:
        weights = checkpoint.import_weights(source, config, settings)
        facts = {"imported_from": Path(source).resolve().name if Path(source).is_dir() else source}
    if (score_weight := weights.pop(SCORE_WEIGHT, None)) is not None and not allows_reward_model:
        raise UserError(
            f"{name} is a reward model, which predicts no text. Use it with minigpt score, or as --reward."
        )
    if config.tie_weights and "token_embedding.weight" in weights:
        weights["head.weight"] = weights["token_embedding.weight"]
    require_model_factory(name, facts.get("model_factory"), model_factory)
    if model_factory is not None:
        model = load_custom_weights(str(name), model_factory, config, weights)
    elif mismatch := _find_config_mismatch(config, weights):
        raise UserError(f"The weights of {name} do not fit its {CONFIG}: {mismatch}. Copy the model again.")
    else:
        model = build_empty_model(config)
        for key, parameter in model.named_parameters():  # each source is freed before the next is copied
            parameter.detach().copy_(weights.pop(key))
    for key, parameter in model.named_parameters():
        # The sum is the fast test; it can also overflow for finite values.
        if not (parameter.detach().sum().isfinite() or parameter.isfinite().all()):
            raise UserError(f"{key} of {name} is not finite (NaN or inf). Copy or train the model again.")
    if model_factory and "model_factory" in facts and not matches_reference_output(model, facts):
        raise UserError(
            f"With the weights of {name}, model_factory={get_factory_name(model_factory)} computes other "
            f"logits than {facts['model_factory']} did when they were saved. Pass the original code."
        )
    return StoredModel(
        model.eval(), tokenizer, facts, directory, None if score_weight is None else score_weight.clone()
    )


def load_custom_weights(
    name: str, factory: ModelFactory, config: GPTConfig, weights: dict[str, Tensor]
) -> GPT:
    """A model from `factory` with `weights`, which are those of the MODEL `name`."""
    model = build_custom_model(factory, config)
    if mismatch := _find_shape_mismatch(model.state_dict(), weights):
        raise UserError(
            f"The weights of {name} do not fit model_factory={get_factory_name(factory)}: {mismatch}."
        )
    model.load_state_dict(weights)
    return model


def _find_config_mismatch(config: GPTConfig, weights: dict[str, Tensor]) -> str | None:
    """Compare `config` with `weights` without allocating a model, whose sizes are not yet trusted."""
    layer_count = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    if layer_count != config.n_layer:
        return f"n_layer is {config.n_layer}, but the weights have {layer_count} blocks"
    try:
        with torch.device("meta"):
            expected_weights = build_empty_model(config).state_dict()
    except (RuntimeError, TypeError):
        return "its tensor sizes overflow int64"
    return _find_shape_mismatch(expected_weights, weights)


def _find_shape_mismatch(expected_weights: dict[str, Tensor], weights: dict[str, Tensor]) -> str | None:
    expected = {name: list(tensor.shape) for name, tensor in expected_weights.items()}
    actual = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | actual.keys()):
        if actual.get(name) != expected.get(name):
            return f"{name} has shape {actual.get(name)}, expected {expected.get(name)}"
    return None


def locate_model(name: str | Path) -> str:
    """The directory or Hugging Face id that holds the files of a MODEL."""
    path = Path(name).expanduser()
    has_config = (path / CONFIG).is_file()
    is_run = (path / "config.yaml").is_file() or (path / "checkpoints" / "run.json").is_file()
    if (path / "model" / CONFIG).is_file() and (is_run or not has_config):
        return str(path / "model")
    if has_config:
        return str(path)
    if (path / "config.yaml").is_file():
        raise UserError(f"The run {name} has no model yet. Train it first: minigpt train -o {name}")
    if path.exists():
        raise UserError(
            f"{name} is not a model. Give a run directory, a directory with a {CONFIG}, or a model id."
        )
    return name.as_posix() if isinstance(name, Path) else name


def _read_metadata(source: str) -> tuple[GPTConfig, Tokenizer, dict[str, Any]]:
    """The config, the tokenizer, and the content of config.json."""
    path = hub.fetch_file(source, CONFIG)
    settings = checkpoint.read_settings(path, checkpoint.Settings)
    try:
        if "format_version" not in settings:
            return *checkpoint.import_metadata(source, settings), settings
        config = _parse_config(path, settings)
        tokenizer_settings = TypeAdapter(TokenizerSettings).validate_python(settings.get("tokenizer", {}))
    except ValidationError as error:
        problems = "; ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        raise UserError(f"{path} does not describe a valid model: {problems}.") from error
    tokenizer = Tokenizer.load(hub.fetch_file(source, TOKENIZER), tokenizer_settings)
    if tokenizer.fingerprint != settings.get("tokenizer_fingerprint"):
        raise UserError(
            f"{source} was trained with another {TOKENIZER} than the one it has. Restore the original file."
        )
    return config, tokenizer, settings


def build_empty_model(config: GPTConfig) -> GPT:
    """A model with uninitialized weights. Random initialization would take longer than loading them.

    The meta device is no substitute: its first `normal_` imports torch's decompositions, in about 0.7 s.
    """
    with _SkipInit():
        return GPT(config)


class _SkipInit(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return func(*args, **(kwargs or {}))
