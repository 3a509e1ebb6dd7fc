"""The LoRA weights of a model directory. Its model.safetensors has them merged; this file is for `export`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from minigpt.errors import UserError
from minigpt.model.store import StoredModel, compute_checksum, write_weights
from minigpt.run_directory import ADAPTER_FILE


def save_adapter(directory: Path, weights: Mapping[str, Tensor], token_ids: Sequence[int], step: int) -> None:
    # A copy, because safetensors refuses tied weights, which share memory.
    tensors = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
    header = json.dumps({"step": step, "token_ids": list(token_ids)})
    checksum = compute_checksum(header, sorted(tensors.items()))
    write_weights(directory / ADAPTER_FILE, tensors, {"adapter": header, "checksum": checksum})


def load_adapter(stored: StoredModel) -> tuple[dict[str, Tensor], list[int]]:
    """The weights by parameter name, and the ids of the tokens whose embeddings were trained."""
    if not stored.facts.get("lora_rank"):
        raise UserError("This model was not fine-tuned with LoRA, so it has no adapter. Use --to hf.")
    path = stored.directory / ADAPTER_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata, weights = file.metadata(), {name: file.get_tensor(name) for name in sorted(file.keys())}
        header = json.loads(metadata["adapter"])
        if compute_checksum(metadata["adapter"], weights.items()) != metadata["checksum"]:
            raise ValueError("its checksum does not match")
        if header["step"] != stored.facts["step"]:
            raise ValueError("it is from another step than the model")
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot use {path} ({error}). Resume the run, or use --to hf.") from error
    return weights, header["token_ids"]
