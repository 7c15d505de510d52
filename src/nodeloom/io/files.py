"""Input streams: decompression and text decoding in blocks, so that a large file is never held in memory whole."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path
from typing import Any, AnyStr, cast
from zipfile import BadZipFile, ZipFile

import numpy as np
import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.runtime.concurrency import require_polars
from nodeloom.runtime.formatting import format_name_list
from nodeloom.runtime.resources import require_memory

BLOCK_BYTES = 1 << 21
STANDARD_INPUT = Path("-")
FULL_READ_COPY_COUNT = 4  # the blocks, their concatenation, and the parsed result
POLARS_READ_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
SKIPPABLE_FRAME_SIGNATURE = rb"[\x50-\x5f]\x2a\x4d\x18"  # of Zstandard, with which pzstd starts a file
ARCHIVE_EXTENSION = ".zip"
# What Spark, Hadoop and macOS put beside the data, and its documentation.
AUXILIARY_FILE_NAME = re.compile(r"(?i)[._].*|(readme|licen[sc]e|manifest)(\.\w+)?|.*\.md")


class ZstandardReader:
    """Decompresses with Polars, as the standard library cannot before Python 3.14. Polars accepts only UTF-8 text."""

    def __init__(self, raw: BufferedReader) -> None:
        self._raw = raw
        self._blocks = self._iter_blocks()

    def read(self, _: int) -> bytes:
        """Return the next lines, of any size, or no bytes at the end."""
        return next(self._blocks, b"")

    def _iter_blocks(self) -> Iterator[bytes]:
        data = self._raw.read()
        while re.match(SKIPPABLE_FRAME_SIGNATURE, data):  # Polars detects the format only by a data frame
            data = data[8 + int.from_bytes(data[4:8], "little") :]
        for batch in pl.scan_lines(data).collect_batches():
            if batch.height:
                yield batch.to_series().str.join("\n").item().encode() + b"\n"


DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": ZstandardReader,
    SKIPPABLE_FRAME_SIGNATURE: ZstandardReader,
}


class InputStream:
    """An open file, decompressed on the fly. It is read once and sequentially, so it may be a pipe."""

    def __init__(self, origin: str, raw: BufferedReader, file_size: int) -> None:
        self.origin = origin
        self._raw = raw
        self._file_size = file_size  # 0 for a pipe
        self._bytes_read = 0
        with self._translate_errors():
            signature = raw.peek(10)
        self._file = next((wrap(raw) for magic, wrap in DECOMPRESSORS.items() if re.match(magic, signature)), raw)
        self.head = self._read_block()

    def check_memory(self, memory_per_byte: float) -> None:
        """Raise `InputError` unless the input, extrapolated at the compression ratio so far, fits in memory."""
        size = self._bytes_read * self._file_size // max(self._raw.tell(), 1) if self._file_size else self._bytes_read
        hint = f"{self.origin} holds about {size / 1e9:,.1f} GB. Check that it is the right file, or use a subset."
        require_memory(int(memory_per_byte * size), hint)

    def read_bytes(self) -> bytes:
        return b"".join(self._guard_memory(self._iter_blocks()))

    def read_text(self, encoding: str) -> str:
        return "".join(self._guard_memory(self.iter_text_blocks(encoding))) or "\n"

    def iter_text_blocks(self, encoding: str) -> Iterator[str]:
        """Yield complete LF-terminated lines, without a byte-order mark. No block ends inside quotes."""
        pending: list[str] = []
        pending_quote_count = 0
        for text in self._decode_blocks(encoding):
            end = text.rfind("\n") + 1
            quote_count = text.count('"', 0, end) if '"' in text else 0
            if end and (pending_quote_count + quote_count) % 2 == 0:
                yield "".join([*pending, text[:end]])
                pending = [text[end:]]
                pending_quote_count = text.count('"', end)
            else:
                self.check_memory(FULL_READ_COPY_COUNT)
                pending.append(text)
                pending_quote_count += text.count('"')
        if rest := "".join(pending):
            yield rest.removesuffix("\n") + "\n"

    def _read_block(self) -> bytes:
        with self._translate_errors():
            block: bytes = self._file.read(BLOCK_BYTES)
        self._bytes_read += len(block)
        return block

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error, lzma.LZMAError, BadZipFile):
            raise InputError(f"{self.origin}: the data is truncated or damaged. Copy or download it again.") from None
        except POLARS_READ_ERRORS:
            problem = "the Zstandard data is damaged, or is not UTF-8 text. Decompress it with `zstd -d`."
            raise InputError(f"{self.origin}: {problem}") from None

    def _iter_blocks(self) -> Iterator[bytes]:
        return chain([self.head], iter(self._read_block, b""))

    def _guard_memory(self, blocks: Iterator[AnyStr]) -> Iterator[AnyStr]:
        for block in blocks:
            self.check_memory(FULL_READ_COPY_COUNT)
            yield block

    def _decode_blocks(self, encoding: str) -> Iterator[str]:
        hint = 'Pass its encoding, such as `encoding="cp1252"` or `encoding="utf-16"`. If it is binary, save it as CSV.'
        try:
            "".encode(encoding)  # fails for non-text codecs such as zlib
            decoder = IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        except (LookupError, ValueError):
            raise InputError(f"{self.origin}: `encoding` {encoding!r} is not a text encoding. {hint}") from None
        line_count = 0
        byte_order_mark = "\ufeff"
        for block in chain(self._iter_blocks(), [b""]):
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                line = line_count + max(1, len(block[: getattr(error, "start", 0) + 1].splitlines()))
                raise InputError(f"{self.origin}, line {line}: this is not {encoding} text. {hint}") from None
            if "\0" in text:
                raise InputError(f"{self.origin}: this is not {encoding} text, as it contains NUL bytes. {hint}")
            yield text.removeprefix(byte_order_mark)
            line_count += count_lines(text)
            byte_order_mark = ""


@contextmanager
def open_input(path: Path) -> Iterator[InputStream]:
    """Open `path`, which may lead into a zip archive, or standard input for `-`."""
    require_polars()  # every reader needs it
    if path == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("- stands for standard input, and nothing is piped in. Pipe a table in, or give a path.")
        yield InputStream("standard input", cast(BufferedReader, sys.stdin.buffer), 0)
        return
    if (archive_path := find_archive(path)) not in (None, path):
        with _open_member(archive_path, path) as stream:
            yield stream
        return
    try:
        raw = path.open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{path}: {reason.lower()}. Give the path of a readable file.") from None
    with raw:
        yield InputStream(str(path), raw, path.stat().st_size if raw.seekable() else 0)


def find_archive(path: Path) -> Path | None:
    """Return the zip archive that `path` is, or that it leads into, as `data.zip/edges.csv` does."""
    archive_paths = (item for item in (path, *path.parents) if item.suffix.lower() == ARCHIVE_EXTENSION)
    return next(filter(os.path.isfile, archive_paths), None)


def list_data_files(path: Path) -> list[Path]:
    """Return the files in a directory or a zip archive, at any depth, in numeric order. A file is its own list."""
    if archive_path := find_archive(path):
        with _open_archive(archive_path) as archive:
            members = [archive_path / member.filename for member in archive.infolist() if not member.is_dir()]
        files = [member for member in members if path in member.parents]
        if not files and path != archive_path:
            return [path]
    elif path != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112, as `Path.is_dir` may raise
        files = [file for file in path.rglob("*") if file.is_file()]
    else:
        return [path]
    if any("_delta_log" in file.relative_to(path).parts for file in files):
        raise InputError(f"{path}: a Delta table also holds the files of deleted rows. Export it as Parquet.")
    files = [file for file in files if not any(map(AUXILIARY_FILE_NAME.fullmatch, file.relative_to(path).parts))]
    if not files:
        raise InputError(f"{path}: it holds no data file. Give the path of a table.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), str(file)))


def _open_archive(path: Path) -> ZipFile:
    try:
        return ZipFile(path)
    except (OSError, BadZipFile, NotImplementedError):
        raise InputError(f"{path}: this is not a zip archive, or it is unreadable or damaged. Copy it again.") from None


@contextmanager
def _open_member(archive_path: Path, path: Path) -> Iterator[InputStream]:
    with _open_archive(archive_path) as archive:
        member = next((item for item in archive.infolist() if archive_path / item.filename == path), None)
        if member is None:
            raise InputError(f"{path}: no such file. The archive holds {format_name_list(archive.namelist())}.")
        try:
            raw = archive.open(member)
        except (OSError, BadZipFile, RuntimeError):
            problem = "it is damaged, password-protected or compressed by an unusual method. Unpack the archive."
            raise InputError(f"{path}: {problem}") from None
        with raw:
            yield InputStream(str(path), cast(BufferedReader, raw), member.file_size)


def read_file_bytes(path: Path) -> bytes:
    with open_input(path) as stream:
        return stream.read_bytes()


def read_file_text(path: Path, encoding: str) -> str:
    with open_input(path) as stream:
        return stream.read_text(encoding)


def read_file_prefix(path: Path, size: int) -> bytes:
    """Return the first bytes of a regular file. A pipe is not consumed, and errors are left to the actual reader."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def get_extension(path: Path) -> str:
    """Return the lowercase extension, ignoring a compression suffix."""
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def count_lines(text: str) -> int:
    """Count line feeds, several times faster than `str.count`."""
    return int(np.count_nonzero(np.frombuffer(text.encode(errors="replace"), np.uint8) == ord("\n")))
