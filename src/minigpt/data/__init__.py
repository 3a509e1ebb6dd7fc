"""From raw files to token shards, and from shards to batches. `build/stages.py` lists the stages."""

from minigpt.data.batches import Batch, BatchSource
from minigpt.data.build.cache import (
    DataMismatchError,
    find_prepared_dataset,
    list_datasets,
    open_dataset,
    prepare_dataset,
)
from minigpt.data.build.directory import is_own_output, mark_shared
from minigpt.data.build.summary import Summary, summarize_dataset, summarize_tokenizer
from minigpt.data.dataset import Dataset
from minigpt.data.filters.clean import normalize_text
from minigpt.data.ingest.documents import read_documents
from minigpt.data.ingest.reader import read_rows
from minigpt.data.inspection import inspect_dataset
from minigpt.data.manifest import Manifest
from minigpt.data.shards import TokenStream
from minigpt.data.windows import Windows, require_window

__all__ = [
    "Batch",
    "BatchSource",
    "DataMismatchError",
    "Dataset",
    "Manifest",
    "Summary",
    "TokenStream",
    "Windows",
    "find_prepared_dataset",
    "inspect_dataset",
    "is_own_output",
    "list_datasets",
    "mark_shared",
    "normalize_text",
    "open_dataset",
    "prepare_dataset",
    "read_documents",
    "read_rows",
    "require_window",
    "summarize_dataset",
    "summarize_tokenizer",
]
