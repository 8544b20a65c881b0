"""WebDataset shards: tar files in which the members that share a name up to its first dot are one sample.

Each version of a shard is indexed once, and each image is then read by its byte range. So they are split, shuffled,
shared among ranks and resumed exactly as files are, and never copied to the disk.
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
from finetune.data.readers.folders import has_image_suffix
from finetune.data.readers.torch_datasets import from_values
from finetune.data.refs import ImageRef, ShardItem
from finetune.errors import InputError, TrainingError, first_line
from finetune.tasks import Task
from finetune.utils import distributed, files
from finetune.utils.console import Progress
from finetune.utils.system import cache_folder

_LABEL_MEMBERS = ("cls", "class", "label", "json", "txt")  # in order of preference
_LABEL_KEYS = ("label", "labels", "cls", "class", "target", "targets")
_VERSION_MARKS = ("ETag", "etag", "generation", "mtime", "created", "Last-Modified")
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")

Sample = tuple[str, ShardItem | None, Any]  # its name, its image and its label
_Entry = tuple[str, str | None, int, int, Any]  # a sample's key, its image's name, offset and size, and its label


def names_shards(source: Any) -> bool:
    """A tar file, a pattern of them, a URL, or a folder of them."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    if os.path.isdir(text):  # noqa: PTH112
        with os.scandir(text) as entries:
            kinds = {"tar" if each.name.endswith(".tar") else each.is_dir() for each in entries if each.name[0] != "."}
        return "tar" in kinds and True not in kinds
    return "://" in text or text.endswith((".tar", *_COMPRESSED))


def shard_urls(pattern: str | os.PathLike[str]) -> list[str]:
    """Braces, as in train-{000..099}.tar, and wildcards are expanded."""
    urls = []
    for each in braceexpand(os.fspath(pattern), escape=False):
        if each.endswith(_COMPRESSED):
            raise InputError(f"{each} is compressed, so its images cannot be read one by one. Unpack it to a .tar.")
        try:
            system, path = fsspec.url_to_fs(each)
            if not path.endswith(".tar") and "?" not in path:
                path = f"{path.rstrip('/')}/*.tar"
            found = sorted(system.glob(path)) if "*" in path else [path]
        except (ImportError, ValueError, OSError) as error:
            raise InputError(f"Cannot open {each}: {first_line(error)}.") from error
        if not found:
            raise InputError(f"There are no .tar shards at {each}.")
        urls += [system.unstrip_protocol(one) if "://" in each else one for one in found]
    return list(dict.fromkeys(urls))


def samples(url: str, cache_index: bool = False) -> Iterator[Sample]:
    """List a shard's samples. If the cache has an index of this version of the shard, the shard is not opened.

    With `cache_index`, a new index is put into the cache.
    """
    with _explaining(url):
        version = _version(url)
    index_path = cache_folder() / "tar-indexes" / f"{hashlib.sha256(os.fsencode(url)).hexdigest()[:32]}.index"
    entries = _cached_index(index_path, version)
    if entries is None:
        entries = _read_headers(url)
        if cache_index and version:
            entries = list(entries)
            with suppress(TrainingError):  # a cache that cannot be written is reported where features are stored
                files.write_text(index_path, json.dumps({"version": version, "samples": entries}))
    for key, member, offset, size, label in entries:
        yield f"{url}#{key}", None if member is None else ShardItem(url, member, offset, size, version), label


def _cached_index(path: Path, version: str | None) -> Iterable[_Entry] | None:
    try:
        index = json.loads(path.read_bytes())
        entries: list[_Entry] | None = index["samples"] if index["version"] == version else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        os.utime(path)  # what was used longest ago is evicted first
    return entries


def _read_headers(url: str) -> Iterator[_Entry]:
    with _explaining(url), fsspec.open(url) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        # Not by iterating over the archive, which would keep every member.
        members = (
            each
            for each in iter(lambda: _next(tar), None)
            if each.isfile() and not each.name.rpartition("/")[2].startswith(".")
        )
        for key, sample in groupby(members, lambda member: _split(member.name)[0]):
            parts = {_split(member.name)[1].lower(): member for member in sample}
            image = next((each for each in parts.values() if has_image_suffix(each.name)), None)
            member, offset, size = (image.name, image.offset_data, image.size) if image else (None, 0, 0)
            yield key, member, offset, size, _label(tar, parts)
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a damaged header for the end
            raise tarfile.ReadError("it is cut short or damaged")


@contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"The shard {url} does not exist.") from error
    except Exception as error:  # each filesystem has errors of its own
        raise InputError(
            f"Cannot read the shard {url}: {first_line(error)}. Copy it again, or leave it out."
        ) from error


def images_named(names: Iterable[str]) -> list[ImageRef]:
    """The images behind the paths in a run's list, some of which may be inside shards."""
    names = list(names)
    urls = {name.rpartition(".tar#")[0] + ".tar" for name in names if ".tar#" in name}
    in_shards = {str(image): image for url in sorted(urls) for _, image, _ in samples(url) if image}
    return [in_shards.get(name, name) for name in names]


def read_shards(pattern: str | os.PathLike[str], key: str, task: Task | None, cache_indexes: bool) -> Listing:
    urls = shard_urls(pattern)
    own = urls[distributed.rank() :: distributed.world_size()]

    def indexed(url: str) -> list[Sample] | InputError:
        try:
            return list(samples(url, cache_indexes))
        except InputError as error:  # raised below, by every rank
            return error

    found: dict[str, list[Sample] | InputError] = {}
    with ThreadPoolExecutor(8) as pool, Progress(f"Indexing {key}", len(own)) as progress:
        for url, outcome in zip(own, pool.map(indexed, own), strict=True):
            found[url] = outcome
            progress.advance()
    found = {url: outcome for share in distributed.all_gather(found) for url, outcome in share.items()}
    images, labels, gaps = [], [], Listing()
    for outcome in map(found.pop, urls):
        if isinstance(outcome, InputError):
            raise InputError(f"{key}: {outcome}")
        for name, image, label in outcome:
            if image is None or label is None:
                gaps.skip("not_an_image" if image is None else "no_label", name)
            else:
                images.append(image)
                labels.append(label)
    if not images:
        raise InputError(f"{key}: no sample has both an image and a label, as in 001.jpg beside 001.cls.")
    listing = from_values(images, labels, [], key, task)
    listing.skipped = gaps.skipped
    return listing


def _version(url: str) -> str | None:
    system, path = fsspec.url_to_fs(url)
    info = system.info(path)
    marks = [str(info[name]) for name in _VERSION_MARKS if info.get(name)]
    return " ".join([*marks, str(info.get("size"))]) if marks else None


def _next(tar: tarfile.TarFile) -> tarfile.TarInfo | None:
    tar.members = []  # type: ignore[attr-defined]
    return tar.next()


def _split(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, rest = base.partition(".")
    return folder + slash + stem, rest


def _label(tar: tarfile.TarFile, parts: dict[str, tarfile.TarInfo]) -> Any:
    for kind in (kind for kind in _LABEL_MEMBERS if kind in parts):
        file = tar.extractfile(parts[kind])
        label: Any = file.read().decode("utf-8-sig").strip() if file else ""
        if kind == "json":
            label = json.loads(label)
            label = (
                next((label[name] for name in _LABEL_KEYS if name in label), None) if isinstance(label, dict) else label
            )
        if label not in (None, ""):
            return label
    return None
