"""The adapter of a LoRA fine-tune, as a directory that `peft` loads onto the base model."""

from pathlib import Path

from minigpt.config import GPTConfig
from minigpt.export.card import render_adapter_card
from minigpt.export.hf import build_tokenizer_documents, write_directory
from minigpt.model.adapter_file import load_adapter
from minigpt.model.hf import gpt2, llama
from minigpt.model.hf.names import Weights, rename_parameter
from minigpt.model.lora import LORA_SCALE
from minigpt.model.store import StoredModel


def write_peft(stored: StoredModel, family: str, directory: Path, dtype: str) -> list[Path]:
    adapter, token_ids = load_adapter(stored)
    config, rank = stored.model.config, stored.facts["lora_rank"]
    module_names = gpt2.MODULE_NAMES if family == "gpt2" else llama.MODULE_NAMES
    a_matrices, b_matrices = _get_matrices(adapter, "lora_a"), _get_matrices(adapter, "lora_b")
    if family != "gpt2":
        a_matrices, b_matrices = _split_fused_layers(a_matrices, b_matrices, config)
    weights = {
        rename_parameter(name, module_names).replace(".weight", f".{kind}.weight"): matrix
        for kind, matrices in (("lora_A", a_matrices), ("lora_B", b_matrices))
        for name, matrix in matrices.items()
    }
    target_modules = sorted({name.split(".")[-3] for name in weights})
    tables = ["token_embedding", *([] if config.tie_weights else ["head"])] if token_ids else []
    for table in tables:  # despite its name, this parameter holds whole rows
        rows = stored.model.get_parameter(f"{table}.weight").detach()[token_ids]
        weights[f"{module_names[table]}.token_adapter.trainable_tokens_delta"] = rows
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": stored.facts["init_from"],
        "r": rank,
        "lora_alpha": round(LORA_SCALE * rank),
        "target_modules": target_modules,
        "fan_in_fan_out": family == "gpt2",
        "trainable_token_indices": {module_names[table].split(".")[-1]: token_ids for table in tables}
        or None,
    }
    return write_directory(
        directory,
        {"adapter_config.json": settings, **build_tokenizer_documents(stored)},
        render_adapter_card(stored, directory.resolve().name, has_new_tokens=bool(token_ids)),
        "adapter_model.safetensors",
        {f"base_model.model.{name}": tensor.clone() for name, tensor in weights.items()},
        dtype,
    )


def _get_matrices(adapter: Weights, kind: str) -> Weights:
    """The matrices of one kind, each under the name of the weight that it updates."""
    return {name.replace(kind, "weight"): matrix for name, matrix in adapter.items() if name.endswith(kind)}


def _split_fused_layers(
    a_matrices: Weights, b_matrices: Weights, config: GPTConfig
) -> tuple[Weights, Weights]:
    """B has the rows of its weight, and is split and permuted as that is. The parts share A."""
    config, a_matrices = config.model_copy(update={"qkv_bias": False}), dict(a_matrices)
    for fused_name, parts in llama.list_fused_projections(config).items():
        a_matrices |= dict.fromkeys(parts, a_matrices.pop(fused_name))
    return a_matrices, llama.permute_rotary_channels(llama.split_projections(b_matrices, config), config)
