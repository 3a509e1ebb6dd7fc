"""Everything that one `prepare` reads: the text, the validation and test files, and the benchmarks."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from minigpt.config import DataConfig
from minigpt.data.ingest.reader import RecordBatch, batch_texts, read_batches
from minigpt.data.ingest.remote.download import is_url
from minigpt.data.ingest.sources import (
    Source,
    SourceFinder,
    deduplicate_sources,
    get_file_stamps,
    matches_pattern,
)
from minigpt.data.ingest.token_files import is_token_file
from minigpt.data.manifest import Split
from minigpt.errors import UserError
from minigpt.lfs import reject_lfs_pointer_file

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst")


@dataclass
class _HeldOutFiles:
    """data.val_files or data.test_files."""

    split: Split
    patterns: list[str]
    paths: list[str]
    files: list[Source]
    unmatched: set[str]
    resolved_paths: set[Path] = field(default_factory=set)

    def matches_source(self, name: str, file: Source) -> bool:
        matched = {pattern for pattern in self.patterns if matches_pattern(name, [pattern])}
        self.unmatched -= matched
        return bool(matched) or (bool(self.resolved_paths) and file.path.resolve() in self.resolved_paths)


class Inputs:
    """The constructor lists the local files. Only `fetch_files` uses the network."""

    def __init__(self, data: DataConfig, ignore: Sequence[Path]) -> None:
        self.data = data
        self.finder = SourceFinder(data.exclude, ignore)
        self.files = self.finder.list_local_files(data.sources)
        self._held_out = [
            self._list_held_out("val", data.val_files),
            self._list_held_out("test", data.test_files),
        ]
        self.benchmarks = SourceFinder().list_local_files(data.decontaminate)
        self.stamps = get_file_stamps(self._list_text_files() + self.benchmarks)
        self.test_names: set[str] = set()
        """The sources read so far that data.test_files names."""

    def _list_held_out(self, split: Split, entries: Sequence[str]) -> _HeldOutFiles:
        # An entry is a pattern if it matches a source, and otherwise a path if it can be one.
        patterns = [entry for entry in entries if not is_url(entry) and self._is_pattern(entry)]
        paths = [entry for entry in entries if entry not in patterns]
        return _HeldOutFiles(split, patterns, paths, self.finder.list_local_files(paths), set(patterns))

    def _list_text_files(self) -> list[Source]:
        return self.files + [file for group in self._held_out for file in group.files]

    def _is_pattern(self, entry: str) -> bool:
        names = [file.name for file in self.files] + [
            s.partition("#")[0] for s in self.data.sources if is_url(s)
        ]
        path = str(Path(entry).expanduser())
        exists = Path(path).exists() or glob.glob(path, recursive=True)  # noqa: PTH207
        return not exists or any(matches_pattern(name, [entry]) for name in names)

    def fetch_files(self, *, yes: bool) -> None:
        self.files += self.finder.fetch_remote_files(self.data.sources, yes=yes)
        for group in self._held_out:
            group.files += self.finder.fetch_remote_files(group.paths, yes=yes)
            group.resolved_paths = {file.path.resolve() for file in group.files}
        self.benchmarks += SourceFinder().fetch_remote_files(self.data.decontaminate, yes=yes)
        self.files = deduplicate_sources(self._list_text_files())
        for file in filter(is_token_file, self.files):  # other files are checked as they are unpacked
            reject_lfs_pointer_file(file.name, file.path)
        # Fail now rather than after reading, unless an archive or a directory may yet hold a match.
        if not any(suffix in file.name.lower() for file in self.files for suffix in _ARCHIVE_SUFFIXES):
            for file in self.files:
                self.find_named_split(file.name, file)
            self.require_matched_patterns()

    def find_named_split(self, name: str, file: Source) -> Split | None:
        """The held-out split whose files include the source `name`, which is `file` or a member of it."""
        splits = [group.split for group in self._held_out if group.matches_source(name, file)]
        if len(splits) > 1:
            raise UserError(f"{name} is in both data.val_files and data.test_files. Remove it from one.")
        if splits == ["test"]:
            self.test_names.add(name)
        return splits[0] if splits else None

    def iterate_batches(self, texts: Iterable[str] | None) -> Iterator[RecordBatch]:
        if texts is not None:
            yield from batch_texts(texts)
        for batch in read_batches(self.files, self.data, self.finder):
            assert batch.source is not None
            yield replace(batch, held_out=bool(self.find_named_split(batch.name, batch.source)))
        self.require_matched_patterns()

    def require_matched_patterns(self) -> None:
        for group in self._held_out:
            if group.unmatched:
                key = f"data.{group.split}_files"
                examples = ", ".join(file.name for file in self.files[:3]) or "none"
                raise UserError(
                    f"{key} names {', '.join(sorted(group.unmatched))}, which is no path and matches no "
                    f"source file (such as: {examples}). Correct it, or set {key}=[]."
                )
