"""Unpacking a file into byte streams, through nested compression and archives."""

__lazy_modules__ = ["xopen"]

import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any, cast

from xopen import xopen

from minigpt.data.ingest.skip_rules import HEAD_BYTES
from minigpt.data.ingest.sources import Source, SourceFinder, is_hidden
from minigpt.errors import UserError
from minigpt.lfs import reject_lfs_pointer

_COMPRESSIONS: dict[str, Any] = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst"}
_SHORT_FORMS = {".tgz": ".tar.gz", ".tbz2": ".tar.bz2", ".txz": ".tar.xz", ".tzst": ".tar.zst"}
_MAX_DEPTH = 8
_CHUNK_BYTES = 2**16
_ZIP_LOCAL_HEADER, _ZIP_DIRECTORY_ENTRY = b"PK\x03\x04", b"PK\x01\x02"


@dataclass(frozen=True)
class Member:
    name: str
    """The file's name, followed inside an archive by the member's."""
    suffixes: tuple[str, ...]
    """The extensions, in lower case, that are not unpacked yet."""
    stream: IO[bytes]
    named: bool
    head: bytes = b""
    """The leading bytes of `stream`, which are still to be read from it."""

    @property
    def suffix(self) -> str:
        return self.suffixes[-1] if self.suffixes else ""


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O and decompression errors into a UserError that names the file."""
    try:
        yield
    except Exception as error:
        known_errors = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
        libraries = ("pyarrow", "isal", "igzip_lib", "zlib_ng", "backports", "compression", "_zstd")
        if not isinstance(error, known_errors) and not type(error).__module__.startswith(libraries):
            raise
        raise UserError(
            f"Cannot read {name}: {str(error).rstrip('.')}. If it is damaged or incomplete, copy it again "
            "or exclude it with data.exclude."
        ) from error


@contextmanager
def open_seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip and Parquet need random access, so copy a stream that is not a file to a temporary file."""
    if isinstance(getattr(stream, "raw", None), io.FileIO):
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def iterate_members(source: Source, stream: IO[bytes], finder: SourceFinder) -> Iterator[Member]:
    """The plain files in the open `source`. Each must be read before the next is asked for."""
    return _unpack_member(
        Member(source.name, _get_suffixes(source.name), stream, source.named), finder, _MAX_DEPTH
    )


def _unpack_member(member: Member, finder: SourceFinder, remaining_depth: int) -> Iterator[Member]:
    if not remaining_depth:
        raise UserError(f"{member.name} is nested in more than {_MAX_DEPTH} archives. Unpack it first.")
    head = _peek_head(member.stream)
    reject_lfs_pointer(member.name, head)
    # A name such as a.parquet.gz can state the codec that the Parquet file uses internally.
    if member.suffix in _COMPRESSIONS and not head.startswith(b"PAR1"):
        if not head:
            raise EOFError(f"{member.name} is empty")
        with _open_compressed(member) as stream:
            yield from _unpack_member(
                replace(member, suffixes=member.suffixes[:-1], stream=stream), finder, remaining_depth - 1
            )
    elif member.suffix in (".zip", ".tar"):
        for inner, content in (_iterate_zip_files if member.suffix == ".zip" else _iterate_tar_files)(member):
            path = PurePosixPath(inner.lstrip("/"))
            name = f"{member.name}/{path}"
            if any(map(is_hidden, path.parts)):
                finder.record_skipped(name, "hidden")
            elif content is None:
                finder.record_skipped(name, "not a file")
            # An excluded member may be corrupt, so it is not read.
            elif not (
                finder.skip_if_excluded(name) or finder.skip_archive_member(name, path, _peek_head(content))
            ):
                yield from _unpack_member(
                    Member(name, _get_suffixes(name), content, named=False), finder, remaining_depth - 1
                )
    else:
        yield replace(member, head=head)
    # Checksums are verified at the end of a stream, and corruption can make text look binary and be skipped.
    if remaining_depth < _MAX_DEPTH and not member.stream.closed:
        while member.stream.read(_CHUNK_BYTES):
            pass


def _peek_head(stream: IO[bytes]) -> bytes:
    return cast(io.BufferedReader, stream).peek(HEAD_BYTES)[:HEAD_BYTES]


def _open_compressed(member: Member) -> IO[bytes]:
    stream = xopen(member.stream, "rb", threads=0, format=_COMPRESSIONS[member.suffix])
    # The bz2, lzma and zstd modules treat an error at the start of a concatenated stream (as pbzip2 and
    # pzstd write them) as the end of the file. They have no public option to raise it.
    if member.suffix != ".gz":
        file: Any = getattr(stream, "raw", stream)
        file._buffer.raw._trailing_error = ()
    return stream


def _open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Open an archive whose central directory lists all its members, which zipfile does not verify."""
    starts_with_member = file.read(4) == _ZIP_LOCAL_HEADER
    try:
        archive = zipfile.ZipFile(file)
    except (ValueError, NotImplementedError) as error:
        raise zipfile.BadZipFile(f"invalid central directory ({error})") from error
    entries = archive.infolist()
    # In a truncated archive, zipfile may find the directory of a nested one. A corrupt length makes it
    # parse the following entries as part of a field.
    if (starts_with_member and all(info.header_offset for info in entries)) or any(
        _ZIP_DIRECTORY_ENTRY in info.orig_filename.encode() + info.extra + info.comment for info in entries
    ):
        raise zipfile.BadZipFile("the central directory does not list every member")
    return archive


def _iterate_zip_files(member: Member) -> Iterator[tuple[str, IO[bytes] | None]]:
    with open_seekable(member.stream) as file, _open_zip(file) as archive:
        for info in archive.infolist():
            if info.is_dir() and not info.file_size:
                continue
            try:
                stream = archive.open(info)
            except RuntimeError as error:  # a password, or a compression that zipfile lacks
                raise UserError(f"Cannot open {info.filename} in {member.name}. Unpack it first.") from error
            except ValueError as error:
                raise zipfile.BadZipFile(f"invalid header for {info.filename}") from error
            # ZipExtFile.peek returns at most 512 bytes.
            with io.BufferedReader(cast(Any, stream), HEAD_BYTES) as buffered:
                yield info.filename, buffered


def _iterate_tar_files(member: Member) -> Iterator[tuple[str, IO[bytes] | None]]:
    with tarfile.open(fileobj=member.stream, mode="r|", bufsize=2**16, encoding="utf-8") as archive:
        for info in archive:
            if not info.isdir():
                yield info.name, archive.extractfile(info) if info.isfile() else None
        # tarfile stops without an error at a missing or invalid header. A complete archive ends with two
        # zero blocks, of which tarfile has read the first, and then only zero padding.
        trailer_bytes = 0
        while chunk := archive.fileobj.read(_CHUNK_BYTES):
            if any(chunk):
                raise tarfile.ReadError(f"invalid tar header at byte {archive.offset:,}")
            trailer_bytes += len(chunk)
        if trailer_bytes < tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"the tar archive is truncated after byte {archive.offset:,}")


def _get_suffixes(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name.lower())
    return tuple(PurePosixPath(path.stem + _SHORT_FORMS.get(path.suffix, path.suffix)).suffixes)
