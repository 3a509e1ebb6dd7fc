"""The names under which sources appear in models, exports and reports: no directories and no credentials."""

import re

from minigpt.urls import redact_urls

# Format version 1 models can hold the text after a URL's last "/", which has no scheme to identify it:
# "user:password@host", "a.txt?token=x", or the end of a query that contains "/". "part?.txt" is a glob.
_SCHEMELESS_CREDENTIALS = re.compile(r"^[^?]*:[^?]*@|\?(?![.?*]).+|^[^?]*&[\w-]+=.*", re.DOTALL)


def get_source_name(source: str) -> str:
    """The last component of a path, or of a URL without its user information, query and fragment."""
    if "://" in source:
        source = redact_urls(source.replace(" ", "%20")).partition("#")[0]
    return re.split(r"[/\\]", source.rstrip("/\\"))[-1]


def redact_source_name(name: str) -> str:
    """Remove URL credentials from an entry of a stored model's `sources`."""
    if "://" in name:
        return get_source_name(name)
    return _SCHEMELESS_CREDENTIALS.sub("", name) or "(URL)"
