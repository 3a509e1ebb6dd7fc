"""The files of a run directory, their ownership, and the write lock."""

import json
import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from minigpt import storage
from minigpt.config import Config
from minigpt.config.files import write_config
from minigpt.config.merge import CONFIG_FILE
from minigpt.config.schema import validate_config
from minigpt.errors import UserError
from minigpt.schemas import MetricsRow, RunJson

FORMAT_VERSION = 1
ADAPTER_FILE = "lora_adapter.safetensors"
SKETCH_FILE = "training_ngrams.npz"
EVENT_FILE_SUFFIX = ".minigpt"
_MODEL_FILES = ("model.safetensors", "tokenizer.json", "config.json")  # in the order of deletion
_CHECKPOINT_NAME = re.compile(r"step-([0-9]{9,})(\.minigpt)?\.safetensors")

Row = dict[str, Any]


@dataclass(frozen=True)
class RunMetadata:
    """The config and data that a run was trained with. Separate from config.yaml, which users edit."""

    config: Config
    data_fingerprint: str
    factory_names: dict[str, str] = field(default_factory=dict)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / CONFIG_FILE
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.report = path / "report.html"
        self._metadata_path = self.checkpoints / "run.json"
        self._prepared_marker = path / ".minigpt-run"
        self._lock_file = path / ".lock"

    def get_data_directory(self, config: Config) -> Path:
        return Path(config.data.dir) if config.data.dir else self.path / "data"

    def get_checkpoint_path(self, step: int) -> Path:
        """The path to save `step` to. A second name is used if a file of the user's has the first."""
        path = self.checkpoints / f"step-{step:09d}.safetensors"
        is_taken = path.exists() and self._get_checkpoint_step(path) is None
        return path.with_suffix(".minigpt.safetensors") if is_taken else path

    def list_checkpoints(self) -> list[Path]:
        """Newest first, including damaged ones."""
        steps = {path: self._get_checkpoint_step(path) for path in self.checkpoints.glob("step-*")}
        return sorted((path for path, step in steps.items() if step is not None), reverse=True)

    def _get_checkpoint_step(self, path: Path) -> int | None:
        """None unless training wrote `path`: its name and its header must give the same step."""
        if not (match := _CHECKPOINT_NAME.fullmatch(path.name)) or not path.is_file():
            return None
        try:
            with safe_open(path, "np") as file:
                state = (file.metadata() or {}).get("state")
            is_own = state is not None and json.loads(state)["step"] == int(match[1])
        except (SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError):
            is_own = self._metadata_path.exists()  # damaged, if this directory has been trained in
        return int(match[1]) if is_own else None

    def remove_partial_checkpoints(self) -> None:
        """Remove the staging directories of interrupted writes."""
        for directory in self.checkpoints.glob(f".*{storage.STAGING_SUFFIX}"):
            shutil.rmtree(directory, ignore_errors=True)

    def has_training(self) -> bool:
        """Whether there is a trained checkpoint or a model, which a restart would discard."""
        has_progress = any(map(self._get_checkpoint_step, self.list_checkpoints()))
        return has_progress or (self.model / "model.safetensors").exists()

    def read_metadata(self) -> RunMetadata | None:
        if not self.has_training():
            return None
        if not (self._metadata_path.exists() and self.list_checkpoints()):
            raise UserError(
                f"{self.path} holds a model, but not the checkpoints to resume it. Use another directory "
                f"with -o (-s train.init_from={self.path} fine-tunes that model), or add --overwrite."
            )
        content = storage.read_json(self._metadata_path, version=FORMAT_VERSION, schema=RunJson)
        try:
            config = validate_config(content["config"])
        except UserError as error:
            raise UserError(
                f"{self._metadata_path} is damaged. Restore it, or add --overwrite. {error}"
            ) from error
        return RunMetadata(config, content["data_fingerprint"], content.get("factories", {}))

    def write_metadata(self, metadata: RunMetadata) -> None:
        content = {"config": metadata.config.to_flat_dict(), "data_fingerprint": metadata.data_fingerprint}
        if metadata.factory_names:
            content["factories"] = metadata.factory_names
        storage.write_json(self._metadata_path, content, version=FORMAT_VERSION)
        write_config(self.config, metadata.config, resolved=True)
        self.remove_partial_checkpoints()

    def write_prepared_config(self, config: Config, data_fingerprint: str) -> None:
        """Store the settings and the data of a run that has not started training."""
        content = {"data_fingerprint": data_fingerprint}
        storage.write_json(self._prepared_marker, content, version=FORMAT_VERSION)
        write_config(self.config, config, resolved=False)

    def read_prepared_fingerprint(self) -> str | None:
        """The fingerprint of the data that this run last prepared or trained on."""
        for path in (self._metadata_path, self._prepared_marker):
            with suppress(UserError):
                return str(storage.read_json(path, version=FORMAT_VERSION).get("data_fingerprint"))
        return None

    def discard_training(self) -> None:
        """Remove what training wrote, and nothing else. `require_ownership` has checked the fixed names."""
        model_files = [self.model / name for name in (SKETCH_FILE, ADAPTER_FILE, *_MODEL_FILES)]
        event_files = self.path.glob(f"tensorboard/events.out.tfevents.*{EVENT_FILE_SUFFIX}")
        for path in (*self.list_checkpoints(), *model_files, *event_files, self.metrics, self._metadata_path):
            path.unlink(missing_ok=True)
        if is_report(self.report):
            self.report.unlink()

    def read_metrics(self) -> list[Row]:
        """The rows of metrics.jsonl, without a last line that is still being written or is truncated."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [
            storage.parse_json(line, MetricsRow, f"Line {line_number} of {self.metrics}")
            for line_number, line in enumerate(lines, 1)
        ]

    def require_ownership(self) -> None:
        """Refuse a directory in which a name that a run writes to is taken by a file of the user's."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Name a directory for the run with -o.")
        has_metadata = b'"format_version"' in _read_prefix(self._metadata_path)
        # config.yaml is editable, so its content alone cannot identify it.
        marker_paths = (self._prepared_marker, self._lock_file, self.path / "data" / "manifest.json")
        has_version = self.config.is_file() and b"\nformat_version:" in b"\n" + self.config.read_bytes()
        has_config = has_version and (has_metadata or any(path.exists() for path in marker_paths))
        is_run = has_metadata or has_config
        has_model = b'"tokenizer_fingerprint"' in _read_prefix(self.model / "config.json")
        ownership = {
            self.config: has_config,
            self._metadata_path: has_metadata,
            self.metrics: is_run and self._has_own_metrics(),
            self.report: is_run and is_report(self.report),
            self.model: is_run,
            **{self.model / name: has_model for name in _MODEL_FILES},
            **dict.fromkeys(self.list_checkpoints(), is_run),
        }
        for path, is_own in ownership.items():
            if path.exists() and not is_own:
                remedy = "Rename it and pass it with -c" if path == self.config else "Move it"
                raise UserError(
                    f"{path} was not written by a minigpt run, or is damaged. {remedy}, "
                    "or name another directory with -o."
                )

    def _has_own_metrics(self) -> bool:
        *lines, partial_line = _read_prefix(self.metrics).split(b"\n")
        if not lines:
            return not partial_line or (self._metadata_path.exists() and partial_line.startswith(b"{"))
        return any(all(key in line for key in (b'"step"', b'"tokens"', b'"seconds"')) for line in lines)

    def hold_lock(self) -> AbstractContextManager[None]:
        """Hold the exclusive write lock. The operating system releases it when the process exits."""

        def raise_busy_error() -> None:
            raise UserError(
                f"Another process is writing to {self.path}. Wait for it, or use another directory with -o."
            )

        return storage.hold_lock(self._lock_file, raise_busy_error)


def is_report(path: Path) -> bool:
    """Whether `path` is an HTML page that minigpt rendered."""
    return " · minigpt</title>".encode() in _read_prefix(path)


def _read_prefix(path: Path) -> bytes:
    """The first MiB of a file, or nothing if `path` is not a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(2**20)
