"""Finds the files of a trace in a folder or an archive, and unpacks them within limits."""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from railsim._base.checks import bounded_list
from railsim._base.errors import InputError, TooLargeError

MAX_UNPACKED_BYTES = 2 * 2**30
"""The limit on the bytes of one file, after unpacking."""
MAX_ARCHIVE_BYTES = 16 * 2**30
MAX_FILES = 100_000

# The kinds of file. A file of groups lists the process groups of a Chakra trace.
KINETO = "PyTorch profiler"
CHAKRA = "Chakra"
SIMAI = "SimAI"
GROUPS = "groups"

# If a folder holds several kinds, the first kind in this table is read. A Chakra trace comes first
# because it is often kept beside the JSON files that it was converted from.
_KIND_BY_SUFFIX = {".et": CHAKRA, ".json": KINETO, ".txt": SIMAI}
_GROUP_FILES = "comm_group*.json"
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_SIMAI_START = re.compile(r"^\s*\d+\s+\S+\s+-?\d+\s+\d+\s+[A-Za-z_]+\s+\d|_NPU_group:", re.M | re.I)
"""Matches a SimAI workload's header, or its layer count followed by the start of a layer."""
_GZIP_MAGIC = b"\x1f\x8b"


class TraceFile(NamedTuple):
    """A file of a trace, unpacked."""

    path: PurePath
    kind: str
    content: bytes

    @property
    def rank_in_name(self) -> int | None:
        """The rank in a file name such as rank3.json or worker-3.et, if there is one."""
        found = re.search(r"(?:rank|worker)[-_]?(?P<rank>\d{1,7})", self.path.name, re.IGNORECASE)
        return int(found["rank"]) if found else None


def trace_files(path: Path) -> Iterator[TraceFile]:
    """Yields the files of a trace, including any file that lists its process groups.

    The files are read one at a time, so that only one needs to be in memory.
    """
    if path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        yield from _archive_members(path)
        return
    files = _files_in_folder(path) if path.is_dir() else [path]
    for file in files:
        yield _read(file)
    if _kind_by_name(files[0]) == CHAKRA:
        yield from map(_read, sorted(files[0].parent.glob(_GROUP_FILES)))


def as_text(content: bytes) -> str:
    """Decodes UTF-8 or UTF-16, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors="replace")


def _files_in_folder(folder: Path) -> list[Path]:
    """Lists a trace's files. Subfolders are searched only if the folder itself has none."""
    with _explaining_read_errors(folder):
        files = bounded_list(str(folder), folder.iterdir(), MAX_FILES)
        if not any(map(_kind_by_name, files)):
            files = bounded_list(str(folder), folder.rglob("*"), MAX_FILES)
    names = (file.relative_to(folder) for file in files)
    return [folder / name for name in _files_of_one_trace(folder, names)]


def _files_of_one_trace(where: Path, names: Iterable[PurePath]) -> list[PurePath]:
    """Picks the files of the first kind that is present. They must all be in one folder."""
    kinds = {name: _kind_by_name(name) for name in sorted(names)}
    for kind in _KIND_BY_SUFFIX.values():
        if files := [name for name in kinds if kinds[name] == kind]:
            if len(folders := sorted({str(name.parent) for name in files})) > 1:
                raise InputError(
                    f"{where} holds {len(folders)} traces, such as {folders[0]} and {folders[1]}. "
                    "Give the folder of a single trace. Unpack an archive first."
                )
            return files
    raise InputError(f"{where} holds no trace. Use files that end in .json, .et or .txt, or .gz.")


def _archive_members(path: Path) -> Iterator[TraceFile]:
    with _explaining_read_errors(path), tarfile.open(path) as archive:
        members: dict[PurePath, tarfile.TarInfo] = {}
        for count, member in enumerate(archive):
            # Moving to the next member unpacks this member, so its size is checked first.
            _check_size(MAX_UNPACKED_BYTES, member.size, path / member.name)
            _check_size(MAX_ARCHIVE_BYTES, member.offset_data + member.size, path)
            if count >= MAX_FILES:
                raise TooLargeError(f"{path} has more than {MAX_FILES:,} files. Use fewer ranks.")
            if member.isfile():
                members[PurePath(member.name)] = member
        group_files = [name for name in members if name.match(_GROUP_FILES)]
        wanted = {*_files_of_one_trace(path, members), *group_files}
        for name in (name for name in members if name in wanted):
            file = archive.extractfile(members[name])
            assert file is not None
            yield _unpack(path / name, io.BytesIO(file.read()))


def _read(path: Path) -> TraceFile:
    with _explaining_read_errors(path), path.open("rb") as file:
        return _unpack(path, file)


def _unpack(path: PurePath, file: IO[bytes]) -> TraceFile:
    is_gzipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
    # Seeking unpacks in small pieces, so a file past the limit never fills the memory.
    size = stream.seek(MAX_UNPACKED_BYTES + 1) if is_gzipped else stream.seek(0, io.SEEK_END)
    _check_size(MAX_UNPACKED_BYTES, size, path)
    stream.seek(0)
    if not (content := stream.read(size)):
        raise InputError(f"{path} is empty. Record the trace again.")
    kind = GROUPS if path.match(_GROUP_FILES) else _kind_by_name(path)
    if kind not in (GROUPS, CHAKRA):
        kind = _kind_by_content(content, kind)
    return TraceFile(path, kind, content)


def _kind_by_name(path: PurePath) -> str | None:
    if path.name.startswith(".") or path.match(_GROUP_FILES):
        return None
    return _KIND_BY_SUFFIX.get(PurePath(path.name.lower().removesuffix(".gz")).suffix)


def _kind_by_content(content: bytes, kind_by_name: str | None) -> str:
    """Takes any JSON for a profiler trace. Otherwise the name decides, and then the content."""
    head = as_text(content[:4096])
    if re.match(r'\s*[{\[]\s*["{]', head):
        return KINETO
    return kind_by_name or (SIMAI if _SIMAI_START.search(head) else CHAKRA)


def _check_size(limit: int, size: int, path: PurePath) -> None:
    if size > limit:
        raise TooLargeError(
            f"{path} is past the limit of {limit / 2**30:g} GiB, unpacked. Record fewer steps."
        )


@contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{path} is truncated or damaged ({cause}). Copy it again.") from None
    except OSError as error:
        cause = error.strerror or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None
