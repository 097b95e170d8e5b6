"""Reads files as people save them, and writes files whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from railsim._base.checks import shown
from railsim._base.errors import InputError

FilePath = str | os.PathLike[str]
MAX_FILE = 256 * 2**20
# Latin-1 has a letter for every byte, so even a damaged file gives a text for its reader to judge.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# For each open `protecting_inputs` block, the device and inode of each file read inside it.
_inputs: list[set[tuple[int, int]]] = []


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{shown('path', path)} is not a file name. Use a string or a Path.")
    # `Path.expanduser` would fail on a name such as "~$cluster.csv", which Excel leaves behind.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: FilePath) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, with plain line ends."""
    try:
        with as_path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            for files_read in _inputs:
                files_read.add(_identity(status))
            too_large = status.st_size > MAX_FILE
            raw = b"" if too_large else file.read(MAX_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large or len(raw) > MAX_FILE:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE >> 20} MiB.")
    text = str(from_bytes(raw, cp_isolation=_ENCODINGS, threshold=10).best())
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def errors_located_at(place: object) -> Iterator[None]:
    """Puts a file name or a line number before any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Inside this block, `write_atomically` refuses to overwrite a file that was read there."""
    _inputs.append(set())
    try:
        yield
    finally:
        _inputs.pop()


def write_atomically(path: FilePath, content: str | bytes) -> Path:
    """Replaces a file whole or not at all. A link is followed; a pipe or a device is written to."""
    target = as_path(path)
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if not target.exists():
            _replace(target.resolve(), raw)
        elif target.is_file() and _was_read(target):
            raise InputError(f"{path} is an input of this command. Write to another file.")
        elif _is_a_stream(target):
            _append(target, raw)
        elif not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Write to another file.")
        else:
            _replace(target.resolve(), raw)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
    return target


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _was_read(path: Path) -> bool:
    return any(_identity(path.stat()) in files_read for files_read in _inputs)


def _is_a_stream(target: Path) -> bool:
    # /dev/stdout may lead to a plain file, which the shell has open and may be adding to.
    return not target.is_file() or target.match("/dev/std*") or target.match("/dev/fd/*")


def _append(stream: Path, raw: bytes) -> None:
    # Without O_NONBLOCK, opening a pipe that no program reads would wait for ever.
    descriptor = os.open(stream, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    with os.fdopen(descriptor, "wb") as file:
        os.set_blocking(descriptor, True)
        file.write(raw)


def _replace(target: Path, raw: bytes) -> None:
    """Writes beside the target and renames, so that a crash leaves the old file as it was."""
    draft = target.parent / f".{uuid.uuid4().hex}.draft"
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(raw)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
