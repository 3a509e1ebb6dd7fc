"""Git's ignore rules, evaluated without running git, which executes programs that a repository configures."""

__lazy_modules__ = ["pathspec.patterns.gitignore.basic"]

import os
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

# pathspec's patterns also match every path below a match, so `!docs` would re-include docs/debug.log. Git
# tests each entry separately. A terminator on both the pattern and the path gives git's result.
_TERMINATOR = "\0"


class _IgnoreFile:
    """The patterns of one file, as two alternations: one for base names and one for relative paths."""

    def __init__(self, path: Path) -> None:
        lines = _expand_bytes(_read_text(path)).split("\n")
        self._is_negated = [line.startswith("!") for line in lines]
        alternatives: dict[bool, list[str]] = {False: [], True: []}
        for index, line in reversed(list(enumerate(lines))):  # the last matching line has precedence
            pattern = re.sub(r"(?<!\\) +$", "", line.removeprefix("!"))
            stem = pattern.removesuffix("/")
            if not stem or line.startswith("#"):
                continue
            anchored = re.sub(r"/\*\*$", "/**/*", "/" + stem.removeprefix("/"))
            with suppress(ValueError, re.error):  # git ignores invalid patterns
                regex = GitIgnoreBasicPattern(anchored + _TERMINATOR + pattern[len(stem) :]).regex
                if regex and not stem.endswith("\\"):
                    alternatives["/" in stem].append(f"{regex.pattern}(?P<line{index}>)")
        self._name_regex, self._path_regex = (
            re.compile("|".join(alternatives[has_slash]) or "(?!)") for has_slash in (False, True)
        )

    def match_entry(self, directory: str, name: str) -> bool | None:
        """True if the entry is ignored, False if it is re-included, and None if no pattern matches it."""
        matches = self._name_regex.match(name), self._path_regex.match(directory + name)
        indices = [int(str(match.lastgroup).removeprefix("line")) for match in matches if match]
        return not self._is_negated[max(indices)] if indices else None


@dataclass(frozen=True)
class IgnoreRules:
    """The ignore files that apply to one directory."""

    files: tuple[tuple[_IgnoreFile, str], ...] = ()
    """Each file with the directory's path relative to it, in descending precedence."""

    def is_ignored(self, name: str, *, is_directory: bool) -> bool:
        name = _expand_bytes(name) + _TERMINATOR + "/" * is_directory
        for file, directory in self.files:
            if (is_ignored := file.match_entry(directory, name)) is not None:
                return is_ignored
        return False

    def enter_directory(self, directory: Path, entry_names: Container[str]) -> "IgnoreRules":
        """The rules of the subdirectory `directory`. A nested repository inherits none."""
        files = tuple((file, f"{prefix}{_expand_bytes(directory.name)}/") for file, prefix in self.files)
        if ".git" in entry_names:
            files = ((_IgnoreFile(_find_git_directory(directory) / "info/exclude"), ""),)
        if ".gitignore" in entry_names:
            files = ((_IgnoreFile(directory / ".gitignore"), ""), *files)
        return IgnoreRules(files)


def load_ignore_rules(directory: Path) -> IgnoreRules:
    """The rules for a `directory` that the user named, without those that ignore the directory itself."""
    directory = directory.resolve()
    ancestors = [directory, *directory.parents]
    root_index = next((index for index, path in enumerate(ancestors) if os.path.lexists(path / ".git")), 0)
    rules = IgnoreRules()
    for path in reversed(ancestors[: root_index + 1]):
        if rules.is_ignored(path.name, is_directory=True):
            rules = IgnoreRules()
        rules = rules.enter_directory(
            path, [name for name in (".git", ".gitignore") if os.path.lexists(path / name)]
        )
    # `data/*`, or `*` in data/.gitignore, also ignores the directory: it matches an arbitrary name.
    if not os.path.lexists(directory / ".git") and rules.is_ignored("\1", is_directory=False):
        return IgnoreRules()
    return rules


def _find_git_directory(root: Path) -> Path:
    """In a submodule or a linked worktree, .git is a file that holds the directory's path."""
    directory = root / (_read_text(root / ".git").removeprefix("gitdir:").strip() or ".git")
    return directory / _read_text(directory / "commondir").strip()


def _expand_bytes(text: str) -> str:
    """One character for each UTF-8 byte of `text`, because git's wildcards match bytes."""
    return text.encode(errors="surrogateescape").decode("latin-1")


def _read_text(path: Path) -> str:
    """The content of `path`. As in git, a missing or unreadable file is empty."""
    with suppress(OSError):
        if path.is_file():
            return path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    return ""
