"""Checkpoints: one safetensors file of unsharded tensors, the same for any number of ranks.

The data position and the random state are functions of the seed and the step, so only the step is stored.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minigpt import storage
from minigpt.config import Config
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.model.custom import is_custom_model
from minigpt.model.store import compute_checksum, write_weights
from minigpt.run_directory import RunDirectory, RunMetadata
from minigpt.schemas import CheckpointState
from minigpt.train.custom.optimizer import TENSOR_PREFIX
from minigpt.train.distributed.dtensor import distribute_like, gather_full_tensor
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer
from minigpt.urls import redact_urls

FORMAT_VERSION = 1
_EMA_SLOT = "average"


@dataclass(frozen=True)
class Checkpointer:
    """Every rank must call each method."""

    directory: RunDirectory
    trainer: Trainer
    settings: Config
    data_fingerprint: str
    frozen_checksum: str
    """Of the base model, if training needs weights of it that are in no checkpoint. Otherwise empty."""
    factory_names: dict[str, str] = field(default_factory=dict)

    def save_metadata(self, state: TrainState) -> None:
        """Write run.json and config.yaml."""
        metadata = RunMetadata(self._get_current_settings(state), self.data_fingerprint, self.factory_names)
        self.trainer.context.run_on_rank_zero(lambda: self.directory.write_metadata(metadata))

    def save_checkpoint(self, state: TrainState) -> None:
        """Older checkpoints are deleted only after the new one is complete and on disk."""
        trainer, tensors = self.trainer, {}
        for name, tensor in self._collect_tensors().items():
            gathered = gather_full_tensor(tensor.detach())
            if trainer.context.is_rank_zero:
                tensors[name] = gathered.cpu().contiguous()
        config = _redact_values(self._get_current_settings(state).to_flat_dict())
        scaler = trainer.scaler.state_dict()
        optimizer_header = {}
        if trainer.custom_optimizers:
            optimizer_header["optimizers"], optimizer_tensors = trainer.custom_optimizers.export_state()
            tensors |= {name: tensor.contiguous() for name, tensor in optimizer_tensors.items()}
        header = json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "step": state.step,
                "config": config,
                "scaler": scaler,
                "frozen_checksum": self.frozen_checksum,
                **optimizer_header,
            }
        )

        def write_checkpoint() -> None:
            metadata = {"state": header, "checksum": compute_checksum(header, sorted(tensors.items()))}
            write_weights(self.directory.get_checkpoint_path(state.step), tensors, metadata)
            for path in self.directory.list_checkpoints()[trainer.config.keep_checkpoints :]:
                path.unlink()
            self.directory.remove_partial_checkpoints()

        trainer.context.run_on_rank_zero(write_checkpoint)

    @torch.no_grad()
    def load_checkpoint(self, path: Path) -> None:
        """Read one tensor at a time, so that resuming needs no more memory than training."""
        trainer, weights = self.trainer, self._get_stored_weights()
        optimizer_states = {
            weight: optimizer.state
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }
        with safe_open(path, "pt") as file:
            keys, header = set(file.keys()), json.loads(file.metadata()["state"])
            if header.get("frozen_checksum", "") != self.frozen_checksum:
                raise UserError(
                    f"The base model {trainer.config.init_from} has changed since this run began, and its "
                    "checkpoints need it. Restore it to resume, or start a new run with -o or --overwrite."
                )
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys if "/" not in key}
            if shapes != {name: tuple(weight.shape) for name, weight in weights.items()}:
                raise UserError(
                    f"The tensors in {path} do not match this run's model. Move the file elsewhere."
                )
            if trainer.custom_optimizers:
                trainer.custom_optimizers.import_state(header.get("optimizers"), file.get_tensor)
            for key in sorted(key for key in keys if not key.startswith(TENSOR_PREFIX)):
                name, _, slot = key.partition("/")
                if slot == _EMA_SLOT and not trainer.ema:
                    continue
                weight, tensor = weights[name], file.get_tensor(key)
                local = (
                    distribute_like(tensor, weight)
                    if tensor.shape == weight.shape
                    else tensor.to(weight.device)
                )
                if not slot:
                    weight.copy_(local)
                # Without a stored EMA, it starts at the weight.
                if trainer.ema and weight.requires_grad and slot in ("", _EMA_SLOT):
                    trainer.ema.averages[weight].copy_(local)
                elif slot:
                    optimizer_states[weight][weight][slot] = local.clone()
            if scaler := header["scaler"]:
                trainer.scaler.load_state_dict(scaler)

    def _get_stored_weights(self) -> dict[str, Tensor]:
        """The trainable parameters. Of a user's model, also the frozen ones and the persistent buffers."""
        model = self.trainer.objective.model
        if is_custom_model(model):
            persistent_names = model.state_dict().keys()
            tensors = (*model.named_parameters(), *model.named_buffers())
            return {name: tensor for name, tensor in tensors if name in persistent_names}
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def _get_current_settings(self, state: TrainState) -> Config:
        return self.settings.override_values({"train.max_steps": state.total_steps})

    def _collect_tensors(self) -> dict[str, Tensor]:
        """Each weight under its name, and its EMA and optimizer state under "name/slot"."""
        tensors: dict[str, Any] = {}
        for name, weight in self._get_stored_weights().items():
            tensors[name] = weight
            if self.trainer.ema and weight.requires_grad:
                tensors[f"{name}/{_EMA_SLOT}"] = self.trainer.ema.averages[weight]
            for optimizer in [] if self.trainer.custom_optimizers else self.trainer.optimizers:
                tensors |= {
                    f"{name}/{slot}": value for slot, value in optimizer.state.get(weight, {}).items()
                }
        return tensors


def find_latest_checkpoint(directory: RunDirectory) -> tuple[Path, int] | None:
    """The newest intact checkpoint and its step. Newer, damaged ones are renamed to *.damaged."""
    paths = directory.list_checkpoints()
    for index, path in enumerate(paths):
        step = _read_verified_step(path)
        if step is not None:
            for damaged in paths[:index]:
                log_info(f"The checkpoint {damaged} is damaged; falling back to step {step}.")
                damaged.replace(damaged.with_suffix(".damaged"))
            return path, step
    if paths:
        raise UserError(
            f"Every checkpoint in {directory.checkpoints} is damaged. Restore one from a backup, start from "
            f"the best model in another directory with -s train.init_from={directory.path}, "
            "or add --overwrite."
        )
    return None


def _redact_values(value: Any) -> Any:
    """A JSON value without the credentials of its URLs."""
    if isinstance(value, dict):
        return {key: _redact_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_values(item) for item in value]
    return redact_urls(value) if isinstance(value, str) else value


def _read_verified_step(path: Path) -> int | None:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            header = metadata["state"]
            storage.check_version(path, json.loads(header)["format_version"], FORMAT_VERSION)
            tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
            if compute_checksum(header, tensors) != metadata["checksum"]:
                return None
            return int(storage.parse_json(header, CheckpointState, path)["step"])
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        return None
