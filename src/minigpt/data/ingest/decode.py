"""From bytes to text: chardet names the encoding, and Python decodes strictly."""

__lazy_modules__ = ["chardet"]

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain

import chardet

from minigpt.data.ingest.archives import Member
from minigpt.data.manifest import Files
from minigpt.errors import UserError

# The encoding is detected from at most this many leading bytes.
SAMPLE_BYTES = 2**23
_CHUNK_BYTES = 2**20
MAX_RECORD_CHARS = 200_000_000
# On sparse non-ASCII bytes the Western code pages nearly tie, and cp1252 is by far the most common.
_PRIOR_WEIGHTS = {"cp1252": 1.01}


class BinaryFileError(UserError):
    """The file is binary."""


def decode_member(member: Member, encoding: str, report: Files) -> Iterator[str]:
    """The text of a file in chunks, with \\n for every kind of line end."""
    head = member.stream.read(SAMPLE_BYTES)
    # An explicit data.encoding must not cause the binary files in a directory to be read as text.
    detected = _detect_encoding(head) if encoding == "auto" or not member.named else encoding
    if detected is None:
        raise BinaryFileError(
            f"{member.name} is a binary file, not text. Convert it to plain text; if it is text in a rare "
            "encoding, set data.encoding; if it is compressed, give it its extension."
        )
    codec = codecs.lookup(detected if encoding == "auto" else encoding).name
    if codec in ("ascii", "utf-8", "utf-8-sig"):
        codec = "utf-8-sig"
    else:
        report.not_utf8[member.name] = codec
    return _decode_chunks(member, head, codec)


def _detect_encoding(sample: bytes) -> str | None:
    candidates = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=SAMPLE_BYTES, compat_names=False, prefer_superset=False
    )
    best = max(
        candidates, key=lambda item: item["confidence"] * _PRIOR_WEIGHTS.get(item["encoding"] or "", 1)
    )
    # chardet rules UTF-8 out at one invalid byte. Strict decoding then reports that byte's offset.
    return (
        "utf-8" if best["encoding"] not in (None, "utf-8") and _is_damaged_utf8(sample) else best["encoding"]
    )


def _is_damaged_utf8(sample: bytes) -> bool:
    """Whether valid multi-byte sequences, which a code page seldom forms, match or outnumber the errors."""
    text = sample.decode(errors="replace")
    return 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", errors="ignore"))


def _decode_chunks(member: Member, head: bytes, codec: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    offset = 0
    for data in chain([head], iter(lambda: member.stream.read(_CHUNK_BYTES), b""), [b""]):
        offset += len(data)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                offset -= len(error.object) - error.start
            raise UserError(
                f"{member.name} is not valid {codec.removesuffix('-sig')} at byte {offset:,}. "
                "Set data.encoding if the whole file has another encoding, such as cp1252. Otherwise delete "
                "the invalid bytes; for UTF-8: iconv -c -f utf-8 -t utf-8 FILE > NEW_FILE"
            ) from error
        if text:
            yield text


def split_chunks(name: str, chunks: Iterable[str], separator: str) -> Iterator[str]:
    """A streaming `"".join(chunks).split(separator)`, with one item in memory at a time."""
    pending: list[str] = []
    size, tail = 0, ""
    for chunk in chunks:
        *complete, rest = (tail + chunk).split(separator)
        if complete:
            complete[0] = "".join([*pending, complete[0]])
            pending, size = [], 0
            yield from complete
        split_index = max(0, len(rest) - len(separator) + 1)  # the next chunk may complete a separator
        pending.append(rest[:split_index])
        size, tail = size + split_index, rest[split_index:]
        require_record_size(name, size, f"text without {separator!r}")
    yield "".join([*pending, tail])


def require_record_size(name: str, size: int, description: str) -> None:
    if size > MAX_RECORD_CHARS:
        raise UserError(
            f"{name} has over {MAX_RECORD_CHARS:,} characters of {description}, which would have to be "
            "held in memory at once. Save it as JSONL, one document a line, or as plain text."
        )
