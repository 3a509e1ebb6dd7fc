"""Writing a model in the formats of other programs."""

from dataclasses import dataclass
from pathlib import Path

from minigpt.errors import UserError
from minigpt.export import gguf, hf, peft
from minigpt.export.destination import validate_destination
from minigpt.export.family import select_family
from minigpt.export.reference import require_same_logits
from minigpt.model.store import load_model, read_factory_name

__all__ = ["Export", "export_model"]

# Each format's writer, and its dtype names with the default first.
_FORMATS = {
    "hf": (hf.write_hf, list(hf.EXPORT_DTYPES)),
    "gguf": (gguf.write_gguf, list(gguf.FILE_TYPES)),
    "peft": (peft.write_peft, list(hf.EXPORT_DTYPES)),
}


@dataclass(frozen=True)
class Export:
    format: str
    dtype: str
    path: str
    files: list[str]
    bytes: int


def export_model(model: str | Path, *, to: str, out: str | Path, dtype: str = "auto") -> Export:
    """Write any MODEL as a directory for `transformers` ("hf") or as a file for llama.cpp ("gguf").

    "peft" writes only the adapter of a LoRA fine-tune, which the other formats merge into the weights.
    An earlier export at `out` is replaced. Nothing else is ever overwritten.
    """
    if to not in _FORMATS:
        raise UserError(f"Unknown format '{to}'. Use --to {' or --to '.join(_FORMATS)}.")
    write_export, dtypes = _FORMATS[to]
    dtype = dtypes[0] if dtype == "auto" else dtype.lower()
    if dtype not in dtypes:
        raise UserError(f"--to {to} has no dtype '{dtype}'. Use one of: {', '.join(dtypes)}.")
    if factory_name := read_factory_name(model):
        raise UserError(
            f"Cannot export {model}: it was trained with model_factory={factory_name}, whose code "
            "transformers and llama.cpp do not have. Use it through minigpt.load(..., model_factory=...)."
        )
    stored, out = load_model(model), Path(out).expanduser()
    family = select_family(stored.model.config, to)
    require_same_logits(stored.model.config, family)
    try:
        validate_destination(out, to)
        files = write_export(stored, family, out, dtype)
    except OSError as error:
        raise UserError(f"Cannot write {out} ({error}). Choose another path, or free disk space.") from error
    return Export(
        to, dtype, str(out), [file.name for file in files], sum(file.stat().st_size for file in files)
    )
