"""Sketches of the text that a model and its ancestors were trained on, and the check that uses them."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
from pydantic import PositiveInt

from minigpt import storage
from minigpt.config import Config, DataConfig
from minigpt.console import log_info
from minigpt.data import Dataset, open_dataset
from minigpt.data.manifest import SPLIT_NAMES, SPLITS
from minigpt.data.overlap import NgramSketch, build_sketch, estimate_overlap, get_ngram_length, merge_sketches
from minigpt.errors import UserError
from minigpt.model.store import locate_model, read_facts
from minigpt.run_directory import SKETCH_FILE, RunDirectory

FORMAT_VERSION = 1
_MAX_OVERLAP = 0.02
_MIN_MATCH_COUNT = 3  # with a large stride, one common passage would extrapolate to a large fraction
_MIN_FULL_MATCH_COUNT = 10


class _SketchEntry(TypedDict):
    data_fingerprint: str
    ngram_length: PositiveInt
    stride: PositiveInt


class _SketchMetadata(TypedDict):
    format_version: int
    is_complete: bool
    sketches: list[_SketchEntry]


@dataclass(frozen=True)
class Lineage:
    sketches: list[NgramSketch]
    """The model's own first, then its ancestors'."""
    is_complete: bool


def write_lineage(model_directory: Path, config: Config, dataset: Dataset) -> None:
    """Store the lineage of the model that `config` trains on `dataset`, unless it is stored already."""
    path = model_directory / SKETCH_FILE
    if _read_sketch_file(path, dataset.fingerprint):
        return
    word_count, parent_name = config.data.leak_words or DataConfig().leak_words, config.train.init_from
    parent = read_lineage(parent_name, word_count) if parent_name else Lineage([], is_complete=True)
    sketches = merge_sketches(
        [build_sketch(dataset, get_ngram_length(dataset, word_count)), *parent.sketches]
    )
    entries = [{key: getattr(sketch, key) for key in _SketchEntry.__annotations__} for sketch in sketches]
    metadata = json.dumps(
        {"format_version": FORMAT_VERSION, "is_complete": parent.is_complete, "sketches": entries}
    )
    with storage.write_atomically(path) as staging_path:
        np.savez(staging_path, *(sketch.hashes for sketch in sketches), metadata=np.array(metadata))


def open_model_dataset(name: str) -> Dataset | None:
    """The data that the MODEL `name` was trained on, if it still exists."""
    with suppress(UserError):
        directory, facts = Path(locate_model(name)).resolve(), read_facts(name)
        if fingerprint := facts.get("data_fingerprint"):
            return open_dataset(directory / (facts.get("data_dir") or ""), fingerprint)
    return None


def read_lineage(name: str, word_count: int, descendants: tuple[Path, ...] = ()) -> Lineage:
    """The lineage of the MODEL `name`: from its sketch file, or else from its data and its run's parent."""
    try:
        directory, facts = Path(locate_model(name)).resolve(), read_facts(name)
    except UserError:
        return Lineage([], is_complete=False)
    if not (fingerprint := facts.get("data_fingerprint")) or directory in descendants:
        return Lineage([], is_complete=False)
    if lineage := _read_sketch_file(directory / SKETCH_FILE, fingerprint):
        return lineage
    sketches, parent = [], Lineage([], is_complete=not facts.get("init_from"))
    if dataset := open_model_dataset(name):
        sketches.append(build_sketch(dataset, get_ngram_length(dataset, word_count)))
    with suppress(UserError):
        metadata = RunDirectory(directory.parent).read_metadata()
        if metadata and metadata.data_fingerprint == fingerprint and metadata.config.train.init_from:
            parent = read_lineage(metadata.config.train.init_from, word_count, (*descendants, directory))
    return Lineage([*sketches, *parent.sketches], is_complete=bool(sketches) and parent.is_complete)


def _read_sketch_file(path: Path, data_fingerprint: str) -> Lineage | None:
    """None if the file is missing, fails its CRC or belongs to a model with other data."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            metadata = storage.parse_json(str(arrays["metadata"]), _SketchMetadata, path)
            sketches = [
                NgramSketch(**entry, hashes=arrays[f"arr_{index}"])
                for index, entry in enumerate(metadata["sketches"])
            ]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, UserError):
        return None
    storage.check_version(path, metadata["format_version"], FORMAT_VERSION)
    is_current = sketches and sketches[0].data_fingerprint == data_fingerprint
    return Lineage(sketches, metadata["is_complete"]) if is_current else None


def require_unseen_validation(name: str, dataset: Dataset, word_count: int) -> None:
    """Held-out text that the split history does not cover may be what the MODEL `name` was trained on."""
    if not word_count:
        return
    lineage = read_lineage(name, word_count)
    sketches = [sketch for sketch in lineage.sketches if sketch.data_fingerprint != dataset.fingerprint]
    passage_length = get_ngram_length(dataset, word_count)
    overlaps = {
        split: [estimate_overlap(sketch, dataset, passage_length, split) for sketch in sketches]
        for split in SPLITS[1:]
    }
    for split, estimates in overlaps.items():
        fraction = max(
            (each.fraction for each in estimates if each.match_count >= _MIN_MATCH_COUNT), default=0
        )
        if fraction > _MAX_OVERLAP:
            raise UserError(
                f"About {fraction:.0%} of the {SPLIT_NAMES[split]} split is text that {name} or its "
                "ancestors were trained on, which would bias the loss. Give only the new text, or hold out "
                f"new files with data.{split}_files. To skip this check, set data.leak_words=0."
            )
    if not lineage.is_complete:
        log_info(
            f"Cannot check the validation split against all of the training text of {name}: for that model "
            f"or an ancestor, neither {SKETCH_FILE} nor the data is available."
        )
    elif any(overlap.full_match_count < _MIN_FULL_MATCH_COUNT for overlap in overlaps["val"]):
        log_info(
            f"Cannot check the validation split against the training text of {name}: it has too few "
            "non-repeating tokens for the sampled n-grams. A larger data.val_fraction gives it more."
        )
