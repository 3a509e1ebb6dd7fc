"""Document cleaning: normalization, boilerplate removal, and the enabled quality filters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from minigpt.config import DataConfig
from minigpt.data.filters import quality
from minigpt.data.filters.clean import normalize_text, remove_matches, repair_mojibake, strip_gutenberg
from minigpt.data.ingest.reader import RecordBatch, read_batches
from minigpt.data.ingest.sources import SourceFinder, deduplicate_sources
from minigpt.errors import UserError
from minigpt.tokenizer.parallel import parallel_map


@dataclass
class CleanedBatch:
    name: str
    held_out: bool
    lines: list[int] = field(default_factory=list)
    """As in a Record: 0 marks a continuation of the previous document."""
    texts: list[bytes] = field(default_factory=list)
    violations: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """By index, the drop reason and its detail. Filters see only the first part of a long document."""
    boilerplate_bytes: int = 0


def clean_batches(batches: Iterable[RecordBatch], data: DataConfig) -> Iterator[CleanedBatch]:
    quality.require_languages(data.languages)
    if data.quality or data.languages:
        return parallel_map(partial(_clean_batch, data), batches, processes=True)
    # Without filters, sending text to another process costs more than cleaning it.
    return map(partial(_clean_batch, data), batches)


def _clean_batch(data: DataConfig, batch: RecordBatch) -> CleanedBatch:
    cleaned = CleanedBatch(batch.name, batch.held_out)
    rules, languages = ((), ()) if batch.held_out else (data.quality, data.languages)
    patterns = data.remove_patterns
    for index, (line, raw) in enumerate(batch.records):
        normalized = normalize_text(raw if raw.isascii() else repair_mojibake(raw))
        text = strip_gutenberg(normalized)
        if patterns:
            text = remove_matches(text, patterns, f"{batch.name}, line {line}" if line else batch.name)
        if "boilerplate" in rules:
            text = quality.strip_boilerplate(text)
        try:
            encoded = text.encode()
            if len(text) != len(normalized):
                cleaned.boilerplate_bytes += len(normalized.encode()) - len(encoded)
        except UnicodeEncodeError as error:
            raise UserError(
                f"{batch.name}, line {line}: {error.object[error.start]!a} is half of a character "
                "(a lone surrogate). Repair or remove that record."
            ) from error
        cleaned.lines.append(line)
        cleaned.texts.append(encoded)
        if not line:
            continue
        if not text or text.isspace():
            cleaned.violations[index] = "empty", None
        elif (rules or languages) and (violation := quality.find_violation(text, rules, languages)):
            cleaned.violations[index] = violation
    return cleaned


def read_documents(sources: Sequence[str], data: DataConfig, *, yes: bool = False) -> Iterator[str]:
    """The documents of `sources`, read and cleaned as by `prepare`, but none filtered or deduplicated."""
    finder = SourceFinder(data.exclude)
    files = deduplicate_sources(
        finder.list_local_files(sources) + finder.fetch_remote_files(sources, yes=yes)
    )
    parts: list[str] = []
    for batch in read_batches(files, data, finder):
        for line, raw in batch.records:
            if line:
                yield from _omit_blank("".join(parts))
                parts.clear()
            text = strip_gutenberg(normalize_text(repair_mojibake(raw)))
            parts.append(remove_matches(text, data.remove_patterns, batch.name))
    yield from _omit_blank("".join(parts))


def _omit_blank(text: str) -> list[str]:
    return [text] if text.strip() else []
