"""Reads WebDataset shards: tar files in which the members that share a name up to its first dot are one sample.

Every version of a shard is indexed once, and an image is then read by its byte range. So the images are split,
shuffled, distributed over ranks and resumed exactly as files are, and are never copied to the disk.
"""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import fsspec
from braceexpand import braceexpand

from finetune.data.listing import Listing
from finetune.data.readers.base import Reader, ReadRequest
from finetune.data.readers.filesystem import has_image_suffix, is_folder, is_path, scan_folder
from finetune.data.readers.label_values import build_listing
from finetune.data.refs import ShardItem
from finetune.errors import InputError, TrainingError, first_line
from finetune.utils import distributed, files
from finetune.utils.console import Progress
from finetune.utils.system import cache_folder

# Both are in order of preference.
_LABEL_EXTENSIONS = ("cls", "class", "label", "json", "txt")
_JSON_LABEL_KEYS = ("label", "labels", "cls", "class", "target", "targets")

_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created", "Last-Modified")  # in fsspec's `info`
_COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_INDEXING_THREADS = 8

# A sample's name, its image and its label. The image or the label is None if the sample lacks it.
Sample = tuple[str, ShardItem | None, Any]
# A sample as the cached index stores it: its key, its image's name, offset and size, and its label.
_IndexEntry = tuple[str, str | None, int, int, Any]


class ShardReader(Reader):
    """Reads uncompressed tar shards, from the disk or from any URL that fsspec can open."""

    name = "shards"
    description = "tar shards"

    def matches(self, source: Any) -> bool:
        return names_shards(source)

    def read(self, source: Any, request: ReadRequest) -> Listing:
        """List the samples of all shards. In a distributed run, every rank must call this."""
        urls = shard_urls(source)
        results = _index_on_all_ranks(urls, request)
        raw = Listing()
        for url in urls:
            result = results.pop(url)
            if isinstance(result, InputError):
                raise InputError(f"{request.key}: {result}")
            for name, image, label in result:
                if image is None:
                    raw.skip("not_an_image", name)
                elif label is None:
                    raw.skip("no_label", name)
                else:
                    raw.add(image, label)
        if not raw.images:
            raise InputError(f"{request.key}: no sample has both an image and a label, as in 001.jpg beside 001.cls.")
        listing = build_listing(raw.images, raw.labels, key=request.key, task=request.task)
        listing.skipped = raw.skipped
        return listing


def names_shards(source: Any) -> bool:
    """Return whether a source is a tar file, a pattern of tar files, a URL, or a folder of tar files."""
    if not is_path(source):
        return False
    path = os.path.expanduser(source)  # noqa: PTH111 (Path would turn a URL's // into /)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a long URL)
        return _is_shard_folder(path)
    is_url = "://" in path
    return is_url or path.endswith((".tar", *_COMPRESSED_SUFFIXES))


def shard_urls(pattern: str | os.PathLike[str]) -> list[str]:
    """Expand a folder, wildcards, or braces as in train-{000..099}.tar, to the distinct URLs of the shards."""
    urls = []
    for expanded in braceexpand(os.fspath(pattern), escape=False):
        urls += _glob_shards(expanded)
    return list(dict.fromkeys(urls))


def samples(url: str, cache_index: bool = False) -> Iterator[Sample]:
    """List a shard's samples. If the cache has an index of this version of the shard, the shard is not opened.

    With `cache_index`, a new index is stored in the cache.
    """
    with _explain_errors(url):
        version = _fetch_version(url)
    index_path = _get_index_path(url)
    entries = _load_index(index_path, version)
    if entries is None:
        entries = _scan_shard(url)
        if cache_index and version:
            entries = list(entries)
            _save_index(index_path, version, entries)
    for key, member, offset, size, label in entries:
        image = None
        if member is not None:
            image = ShardItem(url, member, offset, size, version)
        yield f"{url}#{key}", image, label


def _is_shard_folder(folder: str) -> bool:
    """Return whether a folder holds tar files and no subfolders."""
    has_shards = False
    for entry in scan_folder(folder):
        if entry.name.endswith(".tar"):
            has_shards = True
        elif is_folder(entry):
            return False
    return has_shards


def _glob_shards(pattern: str) -> list[str]:
    """Return the URLs of the shards that a pattern without braces names."""
    if pattern.endswith(_COMPRESSED_SUFFIXES):
        raise InputError(f"{pattern} is compressed, so its images cannot be read one by one. Unpack it to a .tar.")
    try:
        filesystem, path = fsspec.url_to_fs(pattern)
        is_folder_of_shards = not path.endswith(".tar") and "?" not in path
        if is_folder_of_shards:
            path = f"{path.rstrip('/')}/*.tar"
        paths = [path]
        if "*" in path:
            paths = sorted(filesystem.glob(path))
    except (ImportError, ValueError, OSError) as error:
        raise InputError(f"Cannot open {pattern}: {first_line(error)}.") from error
    if not paths:
        raise InputError(f"There are no .tar shards at {pattern}.")
    if "://" in pattern:
        return [filesystem.unstrip_protocol(path) for path in paths]
    return paths


def _index_on_all_ranks(urls: list[str], request: ReadRequest) -> dict[str, list[Sample] | InputError]:
    """Index a share of the shards on every rank, and gather the results by URL.

    An error is returned and not raised, so that all ranks reach the gather and can then raise it together.
    """

    def index_shard(url: str) -> list[Sample] | InputError:
        try:
            return list(samples(url, request.cache_indexes))
        except InputError as error:
            return error

    rank = distributed.rank()
    world_size = distributed.world_size()
    local_urls = urls[rank::world_size]
    local_results = {}
    with (
        ThreadPoolExecutor(_INDEXING_THREADS) as pool,
        Progress(f"Indexing {request.key}", len(local_urls)) as progress,
    ):
        indexed = pool.map(index_shard, local_urls)
        for url, result in zip(local_urls, indexed, strict=True):
            local_results[url] = result
            progress.advance()

    results: dict[str, list[Sample] | InputError] = {}
    for rank_results in distributed.all_gather(local_results):
        results.update(rank_results)
    return results


@contextmanager
def _explain_errors(url: str) -> Iterator[None]:
    """Turn any failure inside the block into an `InputError` that names the shard."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"The shard {url} does not exist.") from error
    except Exception as error:  # Every filesystem has its own exceptions.
        raise InputError(
            f"Cannot read the shard {url}: {first_line(error)}. Copy it again, or leave it out."
        ) from error


def _fetch_version(url: str) -> str | None:
    """Return a string that changes whenever the shard does, or None if its filesystem cannot tell."""
    filesystem, path = fsspec.url_to_fs(url)
    info = filesystem.info(path)
    parts = []
    for field in _VERSION_FIELDS:
        value = info.get(field)
        if value:
            parts.append(str(value))
    if not parts:
        return None
    parts.append(str(info.get("size")))
    return " ".join(parts)


def _get_index_path(url: str) -> Path:
    """Return the file in the cache that holds a shard's index."""
    digest = hashlib.sha256(os.fsencode(url)).hexdigest()
    name = f"{digest[:32]}.index"
    return cache_folder() / "tar-indexes" / name


def _load_index(path: Path, version: str | None) -> Iterable[_IndexEntry] | None:
    """Load a cached index. Return None if it is missing or damaged, or is for another version of the shard."""
    try:
        index = json.loads(path.read_bytes())
        if index["version"] != version:
            return None
        entries: list[_IndexEntry] = index["samples"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        os.utime(path)  # The cache evicts the least recently used files first.
    return entries


def _save_index(path: Path, version: str, entries: list[_IndexEntry]) -> None:
    """Store a shard's index in the cache, if the cache can be written."""
    index = {"version": version, "samples": entries}
    # A cache that cannot be written is reported later, when features are stored.
    with suppress(TrainingError):
        files.write_text(path, json.dumps(index))


def _scan_shard(url: str) -> Iterator[_IndexEntry]:
    """Read a shard's tar headers and labels, and yield an index entry for every sample."""
    with (
        _explain_errors(url),
        fsspec.open(url) as file,
        tarfile.open(fileobj=file, mode="r:") as tar,
    ):
        for key, members in groupby(_iterate_files(tar), _get_sample_key):
            by_extension = {_get_extension(member): member for member in members}
            label = _read_label(tar, by_extension)
            image = next((member for member in by_extension.values() if has_image_suffix(member.name)), None)
            if image is None:
                yield key, None, 0, 0, label
            else:
                yield key, image.name, image.offset_data, image.size, label

        # `tarfile` takes a damaged header for the end of the archive. The real end is a block of zeros.
        file.seek(tar.offset)
        last_block = file.read(tarfile.BLOCKSIZE)
        if last_block != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")


def _iterate_files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield an archive's regular files, except hidden ones. Iterating over `tar` would keep them all in memory."""
    while True:
        tar.members = []  # type: ignore[attr-defined]
        member = tar.next()
        if member is None:
            return
        basename = member.name.rpartition("/")[2]
        if member.isfile() and not basename.startswith("."):
            yield member


def _get_sample_key(member: tarfile.TarInfo) -> str:
    """Return a member's path up to the first dot of its file name."""
    folder, slash, basename = member.name.rpartition("/")
    stem = basename.partition(".")[0]
    return folder + slash + stem


def _get_extension(member: tarfile.TarInfo) -> str:
    """Return what follows the first dot of a member's file name, in lower case."""
    basename = member.name.rpartition("/")[2]
    return basename.partition(".")[2].lower()


def _read_label(tar: tarfile.TarFile, by_extension: dict[str, tarfile.TarInfo]) -> Any:
    """Return a sample's label from the first of its members that has one, or None."""
    for extension in _LABEL_EXTENSIONS:
        if extension not in by_extension:
            continue
        file = tar.extractfile(by_extension[extension])
        data = file.read() if file else b""
        label = data.decode("utf-8-sig").strip()
        if extension == "json":
            label = _parse_json_label(label)
        if label not in (None, ""):
            return label
    return None


def _parse_json_label(text: str) -> Any:
    """Return the label in a JSON member, which is the whole value or one field of an object."""
    value = json.loads(text)
    if not isinstance(value, dict):
        return value
    for key in _JSON_LABEL_KEYS:
        if key in value:
            return value[key]
    return None
