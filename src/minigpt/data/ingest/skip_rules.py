"""Rules for the files of a source tree that are not its authors' text, or that must stay private."""

import fnmatch
import os
import re
from collections.abc import Container
from pathlib import PurePosixPath

HEAD_BYTES = 8192
"""The number of leading bytes that `classify_content` uses."""


def _compile_names(patterns_by_reason: dict[str, str]) -> dict[str, re.Pattern[str]]:
    return {
        reason: re.compile("|".join(map(fnmatch.translate, patterns.split())))
        for reason, patterns in patterns_by_reason.items()
    }


_DIRECTORY_NAMES = _compile_names(
    {
        "version control": "_darcs",
        "dependencies": "node_modules bower_components jspm_packages site-packages dist-packages",
        "generated": "*.egg-info *.dist-info CMakeFiles",
    }
)
# Directories whose name is ambiguous (CVS, env, vendor, target) are identified by their entries.
_DIRECTORY_MARKERS: dict[str, list[tuple[str, ...]]] = {
    "version control": [("HEAD", "objects", "refs"), ("Entries", "Repository", "Root")],
    "dependencies": [("pyvenv.cfg",), ("conda-meta",), ("autoload.php", "composer")],
    "generated": [("CACHEDIR.TAG",), ("CMakeCache.txt",), ("searchindex.js", "objects.inv")],
}
_FILE_NAMES = _compile_names(
    {
        "credentials": """
            id_rsa id_dsa id_ecdsa id_ed25519 id_*.pub *.pem *.ppk *.p12 *.pfx *.jks *.keystore *.kdbx
            *.env *.tfstate *.tfstate.backup *.tfvars _netrc htpasswd kubeconfig master.key credentials
            credentials.json credentials.yaml credentials.yml credentials.toml credentials.ini
            secrets.json secrets.yaml secrets.yml secrets.toml secrets.ini secrets.properties
            client_secret*.json token.json kaggle.json *_accesskeys.csv""",
        "lock file": """
            *.lock *.lockb *.lockfile *-lock.json *.lock.json *-lock.yaml *-lock.yml npm-shrinkwrap.json
            go.sum go.work.sum pylock.toml pylock.*.toml package.resolved""",
        "minified": "*[.-]min.js *[.-]min.mjs *[.-]min.css",
        "generated": "*.js.map *.mjs.map *.css.map *.ts.map *_pb2.py *_pb2_grpc.py *.pb.go *.tsbuildinfo",
    }
)
# Prose and tables are never classified by content: long lines and quoted markers are normal there.
_MINIFIABLE_SUFFIXES = frozenset({".js", ".mjs", ".cjs", ".css", ".svg"})
_INSPECTED_SUFFIX = re.compile(
    r"|\.(?:[mc]?js|jsx|tsx?|css|svg|pyi?|go|rs|[ch](?:pp)?|cc|cs|java|kt|swift|dart|rb|php|sh|in|ya?ml|toml"
    r"|json|key|asc|p8)"
)
_MINIFIED_MEAN_LINE_BYTES = 300
_GENERATED_HEADER_LINES = 20
_GENERATED_COMMENT = re.compile(
    rb"""^[ \t]*(?:\#|//|/?\*|<!--)[^\w\n]*(?:
        @generated\b | auto-?generated> | generated\ by\ (?:cython|gnu\ autoconf|the\ protocol\ buffer)
        | (?:this\ (?:file|code)\ (?:is|was|has\ been)\ )(?:auto-?|automatically\ )?generated\b
        | [^\n]{0,100}generated\b[^\n]{0,200}\bdo\ not\ (?:edit|modify)
        | [^\n]{0,20}\bdo\ not\ (?:edit|modify)[^\n]{0,100}generated\b
        | generator:\ | created\ with\ (?:inkscape|matplotlib)
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_PRIVATE_KEY = re.compile(rb'\s*(?:-----BEGIN |\{[^{}]*"private_key":\s*"-----BEGIN )[A-Z ]*PRIVATE KEY')


def _match_name(name: str, patterns: dict[str, re.Pattern[str]]) -> str | None:
    return next((reason for reason, pattern in patterns.items() if pattern.match(name)), None)


def _get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (pathlib is slower)


def classify_directory(name: str, entry_names: Container[str] = ()) -> str | None:
    """The reason to skip a directory that has the base name `name`, or None."""
    if name == "vendor" and "modules.txt" in entry_names:  # Go
        return "dependencies"
    for reason, markers in _DIRECTORY_MARKERS.items():
        if any(all(entry in entry_names for entry in marker) for marker in markers):
            return reason
    return _match_name(name, _DIRECTORY_NAMES)


def classify_file_name(name: str) -> str | None:
    """The reason to skip a file that has the base name `name`, or None."""
    return _match_name(name.lower(), _FILE_NAMES)


def has_content_rules(name: str) -> bool:
    return bool(_INSPECTED_SUFFIX.fullmatch(_get_suffix(name)))


def classify_content(name: str, head: bytes) -> str | None:
    """The reason to skip the file `name` that starts with the bytes `head`, or None."""
    if not has_content_rules(name):
        return None
    head = head[:HEAD_BYTES]
    if _PRIVATE_KEY.match(head):
        return "credentials"
    line_count = head.rstrip().count(b"\n") + 1
    if _get_suffix(name) in _MINIFIABLE_SUFFIXES and len(head) > _MINIFIED_MEAN_LINE_BYTES * line_count:
        return "minified"
    header = b"\n".join(head.split(b"\n", _GENERATED_HEADER_LINES)[:_GENERATED_HEADER_LINES]).lower()
    # The substring tests avoid the slower regular expression for most files.
    is_candidate = b"generat" in header or b"created with" in header
    return "generated" if is_candidate and _GENERATED_COMMENT.search(header) else None


def classify_path(path: PurePosixPath, head: bytes = b"") -> str | None:
    """The reason to skip an archive member, given its `path` in the archive and its first bytes, or None."""
    reason = next(filter(None, map(classify_directory, path.parts[:-1])), None)
    return reason or classify_file_name(path.name) or classify_content(path.name, head)
