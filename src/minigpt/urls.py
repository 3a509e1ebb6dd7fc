"""Redaction of URL credentials. The user information and the query string can both hold secrets."""

import re

_QUALIFIED_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:.]+\])"
_AUTHORITY_END = r"(?::\d+)?(?:[/?#]|[.,:;)\]'\"]*(?:\s|$))"
# "user:password@", where the password was not percent-encoded and may contain any character.
_UNESCAPED_USERINFO = (
    rf"(?!{_QUALIFIED_HOST}:\d+[/?#\s])[^\s/?#:\[]*:"
    r"(?:(?:(?!://)\S){0,2000}?|(?!\d+[/\s])(?:(?!://).){0,200}?)@"
)
_URL = re.compile(
    rf"""
    (?<![a-z0-9+.-])(?P<scheme>[a-z][a-z0-9+.-]*://|https?:/)  # pathlib collapses the two slashes
    (?:
        {_UNESCAPED_USERINFO}(?={_QUALIFIED_HOST}{_AUTHORITY_END})
        | {_UNESCAPED_USERINFO}(?=[\w-]+{_AUTHORITY_END})
        | [^\s/?\#]*@
    )?
    (?P<location>(?:(?![a-z]{{2,5}}://)[^\s?\#])*)
    (?:\?[^\s\#]*?(?=[.,:;)\]'"]*(?:\s|$)|\#))?  # the query, without the punctuation that follows the URL
    """,
    re.IGNORECASE | re.VERBOSE,
)


def redact_urls(text: str) -> str:
    """Remove the user name, password and query string from every URL in `text`."""
    return _URL.sub(r"\g<scheme>\g<location>", text) if ":/" in text else text
