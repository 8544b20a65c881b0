"""Reads zip archives in place. A member has an ordinary path that leads through its archive, as in pets.zip/cat/1.jpg.

The functions here accept such a path as well as any other, so a reader does not need to know which one it has.
"""

import errno
import io
import os
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from finetune import limits
from finetune.errors import InputError, first_line
from finetune.utils.units import format_bytes

AnyPath = str | os.PathLike[str]

_ARCHIVE_SUFFIX = re.compile(r"\.zip(?=[/\\]|$)", re.IGNORECASE)
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the member's name and of its extra field
_ENCRYPTED_FLAG = 1
_OPEN_ARCHIVES = 64


class Entry(NamedTuple):
    """A file or a folder inside an archive, with as much of `os.DirEntry`'s interface as the readers use."""

    name: str
    path: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder


class _Archive:
    """The table of contents of one zip file.

    Attributes:
        files: The members by their names, which have forward slashes.
        folders: The names in every folder. The archive's own folder is "".
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.files: dict[str, zipfile.ZipInfo] = {}
        self.folders: dict[str, list[str]] = {"": []}
        members = read_members(path, Path(path).stat().st_size, path)
        for member in members:
            _check_readable(member, path)
            name = member.filename.replace("\\", "/")  # as some Windows programs write it
            parts = [part for part in name.split("/") if part not in ("", ".")]
            if parts and not name.endswith("/"):
                self._add(parts, member)

    def _add(self, parts: list[str], member: zipfile.ZipInfo) -> None:
        """Record a file, and any folders above it that are new."""
        if len(parts) > limits.NESTING:
            raise InputError(f"{self.path} has folders nested more than {limits.NESTING} deep, which is the limit.")
        name = "/".join(parts)
        is_new = name not in self.files
        self.files[name] = member
        while is_new:
            name, _, child = name.rpartition("/")
            is_new = name not in self.folders
            self.folders.setdefault(name, []).append(child)


def read_members(file: str | IO[bytes], size: int, name: str) -> list[zipfile.ZipInfo]:
    """List a zip file of `size` bytes, and refuse it if it is damaged or would unpack to more than the limit."""
    try:
        with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
            members = archive.infolist()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} has file names that are not UTF-8. Unpack it, and give the folder.") from error
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}. It may be cut short, so copy it again.") from error
    unpacked_size = sum(member.file_size for member in members)
    limit = limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * size
    if unpacked_size > limit:
        raise InputError(
            f"{name} unpacks to {format_bytes(unpacked_size)}, and the limit for a file of its size is "
            f"{format_bytes(limit)}. Unpack a zip yourself, or save a workbook as CSV."
        )
    return members


def find_archive(path: AnyPath) -> str | None:
    """Return the zip file that a path names or leads through, or None if there is none."""
    text = os.fspath(path)
    for match in _ARCHIVE_SUFFIX.finditer(text):
        archive_path = text[: match.end()]
        if os.path.isfile(archive_path):  # noqa: PTH113 (Path's own raises on a long name)
            return archive_path
    return None


def is_dir(path: AnyPath) -> bool:
    """Return whether a path names a folder. An archive counts as one."""
    archive, name = _locate(path)
    if archive is None:
        return os.path.isdir(path)  # noqa: PTH112
    return name in archive.folders


def is_file(path: AnyPath) -> bool:
    """Return whether a path names a regular file that is not an archive."""
    archive, name = _locate(path)
    if archive is None:
        return os.path.isfile(path)  # noqa: PTH113
    return name in archive.files


def get_size(path: AnyPath) -> int:
    """Return the size of a file's content in bytes."""
    archive, name = _locate(path)
    if archive is None:
        return Path(path).stat().st_size
    return _get_member(archive, name).file_size


def scan(folder: AnyPath) -> Iterator[os.DirEntry[str] | Entry]:
    """Yield everything in a folder, in any order."""
    archive, name = _locate(folder)
    if archive is None:
        with os.scandir(folder) as entries:
            yield from entries
        return
    if name not in archive.folders:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    path_prefix = os.fspath(Path(folder)) + os.sep
    name_prefix = f"{name}/" if name else ""
    for child in archive.folders[name]:
        yield Entry(child, path_prefix + child, is_folder=name_prefix + child in archive.folders)


@contextmanager
def open_stream(path: AnyPath) -> Iterator[IO[bytes]]:
    """Open a file for reading. A member is unpacked as it is read, so seeking backwards in it is slow."""
    archive, name = _locate(path)
    if archive is None:
        with Path(path).open("rb") as file:
            yield file
        return
    member = _get_member(archive, name)
    # Every read has a file of its own. A shared `ZipFile` would share its position with forked loader workers.
    with Path(archive.path).open("rb") as file:
        file.seek(member.header_offset)
        field_lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        file.seek(sum(field_lengths), io.SEEK_CUR)
        with zipfile.ZipExtFile(file, "r", member) as stream:
            yield stream  # type: ignore[misc]


def read_bytes(path: AnyPath) -> bytes:
    """Return a file's content. Raise an `OSError` if it cannot be read."""
    try:
        with open_stream(path) as stream:
            return stream.read(get_size(path))  # A member's declared size bounds what is unpacked.
    except (OSError, InputError):
        raise
    except Exception as error:  # zipfile, zlib and struct each have their own for a damaged member.
        raise OSError(errno.EIO, "it is damaged inside its archive") from error


def _locate(path: AnyPath) -> tuple[_Archive | None, str]:
    """Return the archive that a path leads through, if any, and the rest of the path."""
    archive_path = find_archive(path)
    if archive_path is None:
        return None, ""
    stat = Path(archive_path).stat()
    archive = _load_archive(archive_path, (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    name = os.fspath(path)[len(archive_path) :]
    return archive, name.replace(os.sep, "/").strip("/")


@lru_cache(_OPEN_ARCHIVES)
def _load_archive(path: str, _version: tuple[int, ...]) -> _Archive:
    return _Archive(path)


def _get_member(archive: _Archive, name: str) -> zipfile.ZipInfo:
    if name not in archive.files:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return archive.files[name]


def _check_readable(member: zipfile.ZipInfo, path: str) -> None:
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise InputError(f"{path} is encrypted. Unpack it, and give the folder.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{path} uses another compression than deflate. Unpack it, and give the folder.")
