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

MAX_UNPACKED = 2 * 2**30
"""Of one file."""
MAX_ARCHIVE = 16 * 2**30
MAX_FILES = 100_000
KINETO, CHAKRA, SIMAI, GROUPS = "PyTorch profiler", "Chakra", "SimAI", "groups"
# A folder with several kinds is read as the first of these, which is made from the later ones.
_BY_SUFFIX = {".et": CHAKRA, ".json": KINETO, ".txt": SIMAI}
_GROUP_FILES = "comm_group*.json"
_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_OF_SIMAI = re.compile(r"^\s*\d+\s+\S+\s+-?\d+\s+\d+\s+[A-Za-z_]+\s+\d|_NPU_group:", re.M | re.I)
"""A SimAI workload's header, or its count of layers with the start of the first."""
_GZIP = b"\x1f\x8b"


class Source(NamedTuple):
    """A file of a trace, unpacked."""

    path: PurePath
    kind: str
    content: bytes

    @property
    def named_rank(self) -> int | None:
        """The rank in a file's name such as rank3.json or worker-3.et."""
        named = re.search(r"(?:rank|worker)[-_]?(\d{1,7})", self.path.name, re.IGNORECASE)
        return int(named[1]) if named else None


def sources(path: Path) -> Iterator[Source]:
    """One file at a time, so that only one is in memory. Any file of groups is among them."""
    if path.name.lower().endswith(_ARCHIVES):
        yield from _members(path)
        return
    files = _in_folder(path) if path.is_dir() else [path]
    for file in files:
        yield _read(file)
    if _kind_by_name(files[0]) == CHAKRA:
        yield from map(_read, sorted(files[0].parent.glob(_GROUP_FILES)))


def as_text(content: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    return content.decode(json.detect_encoding(content), errors="replace")


def _in_folder(folder: Path) -> list[Path]:
    with _reading(folder):
        files = bounded_list(str(folder), folder.iterdir(), MAX_FILES)
        if not any(map(_kind_by_name, files)):
            files = bounded_list(str(folder), folder.rglob("*"), MAX_FILES)
    return [folder / name for name in _one_trace(folder, (f.relative_to(folder) for f in files))]


def _one_trace(where: Path, names: Iterable[PurePath]) -> list[PurePath]:
    """The files of the first kind that is there. They must lie side by side."""
    kinds = {name: _kind_by_name(name) for name in sorted(names)}
    for kind in _BY_SUFFIX.values():
        if files := [name for name in kinds if kinds[name] == kind]:
            if len(folders := sorted({str(name.parent) for name in files})) > 1:
                raise InputError(
                    f"{where} holds {len(folders)} traces, such as {folders[0]} and {folders[1]}. "
                    "Name the folder of one, unpacked."
                )
            return files
    raise InputError(f"{where} holds no trace. Use files that end in .json, .et or .txt, or .gz.")


def _members(path: Path) -> Iterator[Source]:
    with _reading(path), tarfile.open(path) as archive:
        members: dict[PurePath, tarfile.TarInfo] = {}
        for count, member in enumerate(archive):
            # Going on to the next member unpacks this one, so its size is judged first.
            _refuse_past(MAX_UNPACKED, member.size, path / member.name)
            _refuse_past(MAX_ARCHIVE, member.offset_data + member.size, path)
            if count >= MAX_FILES:
                raise TooLargeError(f"{path} has more than {MAX_FILES:,} files. Use fewer ranks.")
            if member.isfile():
                members[PurePath(member.name)] = member
        wanted = {*_one_trace(path, members), *(n for n in members if n.match(_GROUP_FILES))}
        for name in (name for name in members if name in wanted):
            file = archive.extractfile(members[name])
            assert file is not None
            yield _source(path / name, io.BytesIO(file.read()))


def _read(path: Path) -> Source:
    with _reading(path), path.open("rb") as file:
        return _source(path, file)


def _source(path: PurePath, file: IO[bytes]) -> Source:
    is_packed = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_packed else file
    # Seeking unpacks in small pieces, so a file past the limit never fills the memory.
    size = stream.seek(MAX_UNPACKED + 1) if is_packed else stream.seek(0, io.SEEK_END)
    _refuse_past(MAX_UNPACKED, size, path)
    stream.seek(0)
    if not (content := stream.read(size)):
        raise InputError(f"{path} is empty. Record the trace again.")
    kind = GROUPS if path.match(_GROUP_FILES) else _kind_by_name(path)
    return Source(path, kind if kind in (GROUPS, CHAKRA) else _kind_of(content, kind), content)


def _kind_by_name(path: PurePath) -> str | None:
    if path.name.startswith(".") or path.match(_GROUP_FILES):
        return None
    return _BY_SUFFIX.get(PurePath(path.name.lower().removesuffix(".gz")).suffix)


def _kind_of(content: bytes, by_name: str | None) -> str:
    head = as_text(content[:4096])
    if re.match(r'\s*[{\[]\s*["{]', head):
        return KINETO
    return by_name or (SIMAI if _OF_SIMAI.search(head) else CHAKRA)


def _refuse_past(limit: int, size: int, path: PurePath) -> None:
    if size > limit:
        raise TooLargeError(
            f"{path} is past the limit of {limit / 2**30:g} GiB, unpacked. Record fewer steps."
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{path} is truncated or damaged ({cause}). Copy it again.") from None
    except OSError as error:
        cause = error.strerror or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None
