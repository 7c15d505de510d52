"""Output paths: validation before a job starts, atomic file replacement, and writing result tables."""

import os
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import polars as pl

from nodeloom.config.errors import InputError
from nodeloom.io import table_writers
from nodeloom.io.formats.ogb import list_ogb_files
from nodeloom.io.formats.tu import list_tu_files
from nodeloom.io.locks import create_locked_file, get_temporary_prefix, remove_unlocked_file
from nodeloom.io.schema import is_schema_file, parse_schema
from nodeloom.runtime.concurrency import require_polars

AnyPath = str | os.PathLike[str]

IS_WINDOWS = sys.platform == "win32"
SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_LINES_EXTENSIONS = (".jsonl", ".ndjson")
TABLE_EXTENSIONS = (*SEPARATORS, ".parquet", *JSON_LINES_EXTENSIONS, ".xlsx")
PROJECTOR_EXTENSION = ".projector"  # the only output that is a directory
PROJECTOR_FILES = ("vectors.tsv", "metadata.tsv", "projector_config.pbtxt")

# Polars raises KeyboardInterrupt, and Python raises it again in the next function entered. Around Polars calls, nest
# this inside `atomic_write`, so that the second exception hits a no-op `__exit__` and not the one that cleans up.
POLARS_INTERRUPT_GUARD = nullcontext()


def get_output_format(path: AnyPath | None, extensions: Collection[str]) -> str:
    """Return the extension of `path`. Standard output, pipes and devices have none, and get the first."""
    suffix = "" if path is None else Path(path).suffix.lower()
    if path is None or (not suffix and _is_stream(Path(path))):
        return next(iter(extensions))
    if suffix not in extensions:
        raise InputError(f"Cannot infer the output format from the name {path}. End it in {', '.join(extensions)}.")
    return suffix


def check_writable(path: AnyPath | None, inputs: Iterable[AnyPath | None] = ()) -> None:
    """Raise `InputError` if `path` cannot be written, or would overwrite one of `inputs`."""
    if path is None:
        return
    input_files = [file for source in inputs if source is not None for file in _list_input_files(source)]
    with translate_write_errors(path):
        if _is_stream(Path(path)):
            return
        target = Path(os.path.realpath(path))
        if Path(path).suffix.lower() == PROJECTOR_EXTENSION:
            if target.exists():
                for name in PROJECTOR_FILES:
                    check_writable(Path(path, name), input_files)
                return
        elif target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise InputError(f"Cannot write {path}: it is a directory. Name a file inside it.")
        for directory in filter(_is_partitioned_table, input_files):
            if target.is_relative_to(directory.resolve()):
                problem = f"every file in {directory} is read as a part of the input"
                raise InputError(f"Cannot write {path}: {problem}. Choose a path outside it.")
        if not target.parent.is_dir():
            raise InputError(f"Cannot write {path}: the directory {target.parent} does not exist.")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write {path}: the directory {target.parent} is read-only.")
        tempfile.TemporaryFile(dir=target.parent).close()  # permissions do not cover quotas, network shares or root
        if not target.exists():
            return
        if not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}: the file is read-only.")
        for file in input_files:
            if file.exists() and target.samefile(file):
                raise InputError(f"Cannot write {path}: it would overwrite the input {file}. Choose another name.")


@contextmanager
def atomic_write(path: AnyPath | None) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block succeeds. `None` is standard output."""
    check_writable(path)
    with translate_write_errors("standard output" if path is None else path):
        if path is None:
            sys.stdout.flush()
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif _is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
        else:
            target = Path(os.path.realpath(path))
            prefix = get_temporary_prefix(target)
            for stale_path in target.parent.glob(f"{prefix}*.tmp"):
                remove_unlocked_file(stale_path)
            temporary_path = target.with_name(f"{prefix}{os.urandom(6).hex()}.tmp")
            try:
                with ExitStack() as lock:
                    with create_locked_file(temporary_path, lock) as file:
                        with suppress(OSError):  # the target is new, or the file system has no permissions
                            temporary_path.chmod(stat.S_IMODE(target.stat().st_mode))
                        yield file
                    _replace_file(temporary_path, target)
            finally:
                temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError as error:
        if not IS_WINDOWS:
            raise
        raise InputError(
            f"Cannot write {target}: Windows cannot replace a file that is open or memory-mapped, as it is while a "
            "graph that was read from it exists. Choose another name, or close the file first."
        ) from error


@contextmanager
def translate_write_errors(destination: AnyPath) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the consumer closed the pipe, as `head` does, which is not a user error
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror or error}.") from error


def check_table_path(path: AnyPath | None, rows: int = 0, ids: pl.Series | None = None) -> None:
    """Raise `InputError` for an unknown extension, or for a row count or an id that the format cannot store."""
    if get_output_format(path, TABLE_EXTENSIONS) == ".xlsx":
        table_writers.check_sheet_limits(rows, 1, [] if ids is None else [ids])


def write_table(frame: pl.DataFrame, path: AnyPath | None) -> None:
    """Write a table in the format of the extension, or as CSV to standard output."""
    require_polars()
    suffix = get_output_format(path, TABLE_EXTENSIONS)
    with atomic_write(path) as file, POLARS_INTERRUPT_GUARD:
        if suffix in SEPARATORS:
            table_writers.write_delimited(file, frame.columns, frame.iter_slices(1 << 17), SEPARATORS[suffix])
        elif suffix in JSON_LINES_EXTENSIONS:
            table_writers.write_json_lines(file, frame.iter_slices(1 << 17))
        elif suffix == ".xlsx":
            table_writers.write_sheet(file, frame)
        else:
            table_writers.write_parquet(file, frame.lazy())


def _list_input_files(source: AnyPath) -> list[Path]:
    """Standard input may be redirected from a file. TU, OGB and projector directories are several files."""
    path = Path("/dev/stdin" if source == "-" else source)
    if is_schema_file(path) and path.is_file():
        with suppress(InputError):  # it is a file of options, or reading it will report the error
            return [path, *parse_schema(path).list_files()]
    projector_files = PROJECTOR_FILES if path.suffix.lower() == PROJECTOR_EXTENSION else ()
    return [path, *list_tu_files(path), *list_ogb_files(path), *(path / name for name in projector_files)]


def _is_partitioned_table(path: Path) -> bool:
    return os.path.isdir(path) and _list_input_files(path) == [path]  # noqa: PTH112, as `Path.is_dir` may raise


def _is_stream(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
