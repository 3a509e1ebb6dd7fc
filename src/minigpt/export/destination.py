"""Rejection of output paths at which an export would shadow or collide with minigpt's own files."""

from pathlib import Path

from minigpt.errors import UserError

# One of these has a `format_version` key in every run, model, data and checkpoint directory.
_METADATA_FILES = (
    "config.yaml",
    "config.json",
    "manifest.json",
    "run.json",
    "model/config.json",
    "checkpoints/run.json",
)
_RUN_SUBDIRECTORIES = ("model", "data", "checkpoints")
_RUN_FILE_SUFFIXES = (".yaml", ".json", ".jsonl", ".html", ".safetensors", ".npy")


def validate_destination(output_path: Path, export_format: str) -> None:
    path = output_path.resolve()
    is_reserved_name = path.name.lower() in _RUN_SUBDIRECTORIES or path.suffix.lower() in _RUN_FILE_SUFFIXES
    if _is_minigpt_directory(path) or (is_reserved_name and _is_minigpt_directory(path.parent)):
        raise UserError(
            f"{output_path} is a minigpt run, model, data or checkpoint directory, or a reserved name in "
            "one. An export there would shadow or overwrite its files. "
            f"Use a separate path: -o {path}{'.gguf' if export_format == 'gguf' else '-hf'}"
        )


def _is_minigpt_directory(directory: Path) -> bool:
    paths = (directory / name for name in _METADATA_FILES)
    return any(path.is_file() and b"format_version" in path.read_bytes() for path in paths)
