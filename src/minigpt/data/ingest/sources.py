"""From the paths, globs and URLs that the user named to a sorted list of files."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from minigpt.console import log_info
from minigpt.data.build.directory import is_own_output
from minigpt.data.ingest import skip_rules
from minigpt.data.ingest.gitignore import IgnoreRules, load_ignore_rules
from minigpt.data.ingest.remote.download import download_files, is_url
from minigpt.data.manifest import Files
from minigpt.errors import UserError

_GITIGNORED = "git-ignored"
_Entries = Mapping[str, os.DirEntry[str]]


class _Directory(NamedTuple):
    entries: _Entries
    rules: IgnoreRules | None
    """None if .gitignore is disabled."""


class MissingSourceError(UserError):
    """A path or glob names no file to read."""


@dataclass(frozen=True)
class Source:
    name: str
    """As the user would write it: for messages, for patterns, and for the extension."""
    path: Path
    named: bool
    """Whether the user named this very file. If not, it may be skipped."""


def matches_pattern(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the whole of `name`, its last parts, or a directory that it lies in."""
    normalized = [pattern.replace(os.sep, "/").removeprefix("./").strip("/") for pattern in patterns]
    return any(fnmatchcase(f"/{name}/", f"*/{pattern}/*") for pattern in normalized)


def is_hidden(name: str) -> bool:
    return name not in (".", "..") and (name.startswith(".") or name in ("__MACOSX", "__pycache__"))


def get_sort_key(name: str) -> list[str]:
    """The same under any locale, platform and working directory."""
    return name.split("/") if is_url(name) else list(Path(os.path.abspath(name)).parts)  # noqa: PTH100


@dataclass
class SourceFinder:
    """Lists files, and records the skipped ones in `report`."""

    exclude: Sequence[str] = ()
    """Patterns to skip. One that starts with "!" exempts its matches from .gitignore and `skip_rules`."""
    ignore: Sequence[Path] = ()
    report: Files = field(default_factory=Files)
    _skipped_by_rule: set[str] = field(default_factory=set, init=False)

    def record_skipped(self, name: str, reason: str) -> None:
        self.report.skipped.setdefault(reason, []).append(name)

    def list_local_files(self, sources: Sequence[str]) -> list[Source]:
        """The files of those `sources` that are on this machine."""
        return _merge_sources([self._expand_source(source) for source in sources if not is_url(source)])

    def fetch_remote_files(self, sources: Sequence[str], *, yes: bool) -> list[Source]:
        """The files of those `sources` that are URLs, downloaded."""
        urls = [source for source in sources if is_url(source)]
        copies = download_files(urls, yes=yes)
        groups = [
            [Source(*copy, named=len(copies[url]) == 1) for copy in copies[url].items()] for url in urls
        ]
        return _merge_sources(
            [
                [file for file in group if file.named or not self.skip_if_excluded(file.name)]
                for group in groups
            ]
        )

    def skip_if_excluded(self, name: str) -> bool:
        patterns = [pattern for pattern in self.exclude if not pattern.startswith("!")]
        if is_hidden(name.rpartition("/")[2]):
            self.record_skipped(name, "hidden")
        elif matches_pattern(name, patterns):
            self.record_skipped(name, "excluded")
        else:
            return False
        return True

    def skip_archive_member(self, name: str, path: PurePosixPath, head: bytes) -> bool:
        """Whether to skip the member `name`, given its `path` in the archive and its first bytes."""
        return self.skip_if_excluded(name) or self._skip_by_rule(name, skip_rules.classify_path(path, head))

    def select_skipped_stamps(self, stamps: Mapping[str, str]) -> dict[str, str]:
        """The entries of `stamps` for the files that .gitignore or `skip_rules` removed from the listing."""
        skipped = {Path(name).resolve() for name in self._skipped_by_rule}
        return {
            path: stamp
            for path, stamp in stamps.items()
            if skipped and not skipped.isdisjoint([Path(path), *Path(path).parents])
        }

    def _skip_by_rule(self, name: str, reason: str | None) -> bool:
        if not reason or matches_pattern(name, [item[1:] for item in self.exclude if item[:1] == "!"]):
            return False
        self.record_skipped(name, reason)
        self._skipped_by_rule.add(name)
        return True

    def _expand_source(self, source: str) -> list[Source]:
        path = Path(os.path.expanduser(source))  # noqa: PTH111 (it never raises)
        if not source:
            raise MissingSourceError(
                "One of the sources is an empty string. Name a file, directory, glob or URL."
            )
        if path.is_file():
            return [Source(path.as_posix(), path, named=True)]
        if path.is_dir() and self._is_output(path):
            raise UserError(
                f"{source} is where minigpt writes its output, so it is not read as text. "
                f"To resume a run, name it with -o {source}; otherwise name the text files."
            )
        if path.exists() and not path.is_dir():
            raise UserError(f"{source} is a pipe or a device. Save the text to a file, and name that.")
        # If .gitignore covers every file of a source, the user meant the ignored files.
        for use_gitignore in (True, False):
            finder = SourceFinder(self.exclude, self.ignore)
            expand = finder._expand_directory if path.is_dir() else finder._expand_glob
            files = list(expand(path, use_gitignore))
            if files or _GITIGNORED not in finder.report.skipped:
                break
        if not files:
            skipped = ", ".join(f"{len(names)} {reason}" for reason, names in finder.report.skipped.items())
            raise MissingSourceError(
                f"There are no files to read in {source}{skipped and f' (skipped: {skipped})'}. "
                + ("To read a skipped file, name it as a source." if skipped else "Name another source.")
            )
        for reason, names in finder.report.skipped.items():
            self.report.skipped.setdefault(reason, []).extend(names)
        self._skipped_by_rule |= finder._skipped_by_rule
        return files

    def _expand_directory(self, directory: Path, use_gitignore: bool) -> Iterator[Source]:
        rules = load_ignore_rules(directory) if use_gitignore else None
        return self._walk_directory(directory, _list_directory(directory), rules, set())

    def _expand_glob(self, pattern: Path, use_gitignore: bool) -> Iterator[Source]:
        found = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
        if not found:
            problem = "No file matches" if glob.has_magic(str(pattern)) else "There is no file or directory"
            raise MissingSourceError(
                f"{problem} {pattern}. Check the path; the working directory is {Path.cwd()}."
            )
        glob_root = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))

        @cache
        def open_directory(directory: Path) -> _Directory | None:
            if directory == glob_root or directory == directory.parent:
                return _Directory({}, load_ignore_rules(directory) if use_gitignore else None)
            parent = open_directory(directory.parent)
            return parent and self._open_directory(directory, parent.rules)

        # A pattern such as *.log selects files explicitly, so .gitignore applies only to directories.
        selects_files = bool(pattern.name.strip("*"))
        resolve_directory = cache(Path.resolve)
        visited: set[Path] = set()
        for path in found:
            if path.is_dir():
                if not self.skip_if_excluded(path.as_posix()) and (directory := open_directory(path)):
                    yield from self._walk_directory(path, *directory, visited)
            elif (parent := open_directory(path.parent)) and resolve_directory(path.parent) not in visited:
                yield from self._visit_file(path, path.is_file(), None if selects_files else parent.rules)

    def _open_directory(self, path: Path, parent_rules: IgnoreRules | None) -> _Directory | None:
        """List the directory `path`, or record why it is skipped and return None."""
        name = path.as_posix()
        if self._is_output(path):
            self.record_skipped(name, "minigpt output")
            return None
        is_ignored = parent_rules and parent_rules.is_ignored(path.name, is_directory=True)
        if self._skip_by_rule(name, _GITIGNORED if is_ignored else None):
            return None
        entries = _list_directory(path)
        if self._skip_by_rule(name, skip_rules.classify_directory(path.name, entries)):
            return None
        return _Directory(entries, parent_rules and parent_rules.enter_directory(path, entries))

    def _walk_directory(
        self, directory: Path, entries: _Entries, rules: IgnoreRules | None, visited: set[Path]
    ) -> Iterator[Source]:
        if directory.resolve() in visited:  # a symlink cycle
            return
        visited.add(directory.resolve())
        for name, entry in sorted(entries.items()):
            path = directory / name
            # DirEntry needs no system call, but raises on a symlink loop.
            status = path if entry.is_symlink() else entry
            if not status.is_dir():
                yield from self._visit_file(path, status.is_file(), rules)
            elif not self.skip_if_excluded(path.as_posix()) and (child := self._open_directory(path, rules)):
                yield from self._walk_directory(path, *child, visited)

    def _visit_file(self, path: Path, is_regular: bool, rules: IgnoreRules | None) -> Iterator[Source]:
        name = path.as_posix()
        if self.skip_if_excluded(name):
            return
        if not is_regular:
            self.record_skipped(name, "not a file")
        elif not self._skip_by_rule(name, _classify_file(path, rules)):
            yield Source(name, path, named=False)

    def _is_output(self, directory: Path) -> bool:
        return any(directory.resolve() == path.resolve() for path in self.ignore) or is_own_output(directory)


def _list_directory(directory: Path) -> _Entries:
    try:
        return {entry.name: entry for entry in os.scandir(directory)}
    except OSError as error:
        raise UserError(f"Cannot list {directory} ({error.strerror}). Fix that, or exclude it.") from error


def _classify_file(path: Path, rules: IgnoreRules | None) -> str | None:
    """The reason to skip the file `path`, or None."""
    name = path.name
    if rules and rules.is_ignored(name, is_directory=False):
        return _GITIGNORED
    reason = skip_rules.classify_file_name(name)
    if not reason and skip_rules.has_content_rules(name):
        with suppress(OSError), path.open("rb", buffering=0) as file:  # the reader reports the error
            reason = skip_rules.classify_content(name, file.read(skip_rules.HEAD_BYTES))
    return reason


def deduplicate_sources(files: Sequence[Source]) -> list[Source]:
    """Sort `files`, and keep one entry for each absolute path."""
    by_path = {_get_absolute_path(file): file for file in sorted(files, key=lambda file: file.named)}
    return sorted(by_path.values(), key=lambda file: get_sort_key(file.name))


def _merge_sources(groups: Sequence[Sequence[Source]]) -> list[Source]:
    """The union of `groups`, one for each source, with a warning if a file is in more than one."""
    files = deduplicate_sources([file for group in groups for file in group])
    if len(files) < sum(map(len, groups)):
        counts = Counter(path for group in groups for path in set(map(_get_absolute_path, group)))
        if repeated := [file.name for file in files if counts[_get_absolute_path(file)] > 1]:
            _warn_repeated_files(repeated[0], len(repeated))
    return files


@cache  # one command lists its sources several times
def _warn_repeated_files(first_name: str, file_count: int) -> None:
    subject = f"{first_name} is" if file_count == 1 else f"{file_count:,} files, such as {first_name}, are"
    log_info(
        f"{subject} named more than once and read once. Repeating a source does not increase its weight."
    )


def _get_absolute_path(file: Source) -> str:
    return os.path.abspath(file.path)  # noqa: PTH100


def get_file_stamps(files: Sequence[Source]) -> dict[str, str]:
    """Each file's size, mtime and ctime. The ctime reveals an edit that preserves the other two."""
    stats = {str(file.path.resolve()): file.path.stat() for file in files}
    return {path: f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for path, stat in stats.items()}
