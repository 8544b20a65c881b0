"""A memory-mapped store of equal-sized rows under 16-byte keys.

Rows that were computed the same way share a namespace: a folder named by a hash of all that they depend on besides
their key. The folder holds shards: the rows end to end, then their keys. A shard is renamed into place whole, under a
name that ends in its checksum, and never changes after that. So runs can share the cache without locks, and a damaged
shard is noticed and computed again.
"""

import atexit
import math
import mmap
import os
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakSet

import numpy as np

from finetune.cache.keys import KEY, KEY_BYTES, digest
from finetune.cache.sharing import exchange_rows, select_own_share
from finetune.errors import TrainingError
from finetune.utils import distributed
from finetune.utils.console import warn
from finetune.utils.files import nearest_existing_parent, temporary_sibling
from finetune.utils.system import allow_many_open_files, cache_folder

_SHARD_BYTES = 256 * 2**20
_SECONDS_PER_SHARD = 60  # the most work that a killed run loses
_SECONDS_UNTIL_ABANDONED = 86400  # an older temporary file is taken to be a killed run's
_USABLE_DISK_FRACTION = 0.9
_CHECKSUM_CHUNK_BYTES = 2**20

# Indices into a list of keys, and the rows for them as uint8.
RowBatch = tuple[np.ndarray, np.ndarray]
# Computes the rows for the given indices. It leaves out those that cannot be computed.
ComputeRows = Callable[[np.ndarray], Iterable[RowBatch]]


class Rows:
    """The rows for a list of keys. Indexing with an array of indices copies them out of the mapped shards.

    Attributes:
        width: The bytes in a row.
        computed_count: How many rows had to be computed, because they were not in the cache.
    """

    def __init__(self, count: int, width: int) -> None:
        self.width = width
        self.computed_count = 0
        self._shards: list[tuple[Path, mmap.mmap]] = []
        self._shard_ids = np.full(count, -1, dtype=np.int32)  # -1 marks a missing row
        self._shard_rows = np.zeros(count, dtype=np.int32)

    @property
    def present(self) -> np.ndarray:
        """A mask of the keys that have a row."""
        return self._shard_ids >= 0

    def find_missing(self) -> np.ndarray:
        """Return the indices of the keys that have no row."""
        return np.flatnonzero(~self.present)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        shard_ids = self._shard_ids[indices]
        if (shard_ids < 0).any():
            raise KeyError("a requested row was never computed")
        rows = np.empty((len(indices), self.width), dtype=np.uint8)
        for shard_id in np.unique(shard_ids):
            _, mapping = self._shards[shard_id]
            shard = np.frombuffer(mapping, np.uint8).reshape(-1, self.width)
            in_shard = shard_ids == shard_id
            shard_rows = self._shard_rows[indices[in_shard]]
            rows[in_shard] = shard[shard_rows]
            if hasattr(mmap, "MADV_DONTNEED"):
                # The pages stay in the system's page cache, but no longer count as this process's memory.
                mapping.madvise(mmap.MADV_DONTNEED)
        return rows

    def attach(self, path: Path, indices: np.ndarray, shard_rows: np.ndarray) -> None:
        """Map a shard, in which the keys at `indices` have the row numbers `shard_rows`."""
        shard_id = len(self._shards)
        self._shards.append((path, self._map_shard(path)))
        self._shard_ids[indices] = shard_id
        self._shard_rows[indices] = shard_rows

    def close(self) -> None:
        """Unmap the shards. Windows cannot delete a file while it is mapped."""
        for _, mapping in self._shards:
            with suppress(BufferError):  # an exception's traceback still holds a view of it
                mapping.close()

    def _map_shard(self, path: Path) -> mmap.mmap:
        """Map the rows of a shard, without the keys that follow them."""
        count = path.stat().st_size // _bytes_on_disk(1, self.width)
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), count * self.width, access=mmap.ACCESS_READ)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker maps the files again, where pickling would copy their whole content.
        paths = [path for path, _ in self._shards]
        if not all(path.exists() for path in paths):
            raise FileNotFoundError("a cache file has been deleted")
        return vars(self) | {"_shards": paths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shards = [(path, self._map_shard(path)) for path in state["_shards"]]


class Store:
    """A cache folder. The least recently used shards are evicted when it would outgrow `limit` bytes."""

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder = folder
        self.limit = limit
        self._is_temporary = False
        self._shards_in_use: set[Path] = set()  # verified, and safe from eviction by this run
        self._reserved_bytes = 0
        self._open_rows: WeakSet[Rows] = WeakSet()
        allow_many_open_files()  # every mapped shard holds a file open

    @classmethod
    def shared(cls, limit: int) -> "Store":
        """Open the user's cache, which all runs share. If it cannot be written, warn and use a temporary one."""
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cause = f"Cannot write to {folder} ({error.strerror})"
            warn(f"{cause}, so the cache lasts for this run. Set FINETUNE_CACHE.", once=True)
            return cls.scratch(limit)
        return cls(folder, limit)

    @classmethod
    def scratch(cls, limit: float = math.inf) -> "Store":
        """Create a temporary store that is deleted when the process ends."""
        folder = Path(tempfile.mkdtemp(prefix="finetune-"))
        store = cls(folder, limit)
        store._is_temporary = True
        atexit.register(store._delete)
        return store

    def _delete(self) -> None:
        for rows in self._open_rows:
            rows.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_rows": ()}  # a loader worker only reads

    def reserve(self, count: int, width: int) -> bool:
        """Reserve space for `count` rows of `width` bytes, beside this run's earlier reservations.

        Returns False, and reserves nothing, if the limit or the disk is too small on any rank.
        """
        needed = self._reserved_bytes + _bytes_on_disk(count, width)
        cached_bytes = sum(self._list_file_sizes().values())
        available = min(self.limit, self._measure_free_bytes() + cached_bytes)
        (is_too_large,) = distributed.any_rank(needed > available)
        if is_too_large:
            return False
        self._reserved_bytes = needed
        return True

    def release(self, count: int, width: int) -> None:
        """Cancel a reservation, and allow the shards with rows of that width to be evicted."""
        self._reserved_bytes -= _bytes_on_disk(count, width)
        suffix = f"-{width}"
        released = {path for path in self._shards_in_use if path.parent.name.endswith(suffix)}
        self._shards_in_use -= released

    def fill(self, namespace: Any, keys: np.ndarray, width: int, compute: ComputeRows) -> Rows:
        """Return the rows for `keys`, computing and storing those that the store lacks.

        All ranks must call this together. Each computes its share, and all end up with every row.

        Args:
            namespace: All that the rows depend on besides their keys, as values that JSON can represent.
            keys: An array of dtype `KEY`.
            width: The bytes in a row.
            compute: Called with the indices of the missing keys, if there are any.
        """
        folder = self.folder / f"{digest(namespace).hex()}-{width}"
        rows = Rows(len(keys), width)
        self._open_rows.add(rows)
        self._attach_shards(folder, keys, rows)
        missing = select_own_share(rows.find_missing())
        if len(missing):
            expected_count = len(missing) * distributed.world_size()
            self._write_shards(folder, keys, compute(missing), rows, expected_count)
        if distributed.world_size() > 1:
            self._collect_from_other_ranks(folder, keys, rows)
        return rows

    def _collect_from_other_ranks(self, folder: Path, keys: np.ndarray, rows: Rows) -> None:
        """Add the rows that other ranks computed: from the folder where it is shared, else over the network."""
        total_computed = sum(distributed.all_gather(rows.computed_count))
        self._attach_shards(folder, keys, rows)
        received = exchange_rows(rows.present, rows.__getitem__, rows.width, folder)
        self._write_shards(folder, keys, received, rows, expected_count=0)
        distributed.barrier()  # until every folder has been written
        self._attach_shards(folder, keys, rows)
        rows.computed_count = total_computed

    def _attach_shards(self, folder: Path, keys: np.ndarray, rows: Rows) -> None:
        for path in sorted(folder.glob("*.rows")):
            with suppress(FileNotFoundError):  # another run evicted it
                self._attach_shard(path, keys, rows)

    def _attach_shard(self, path: Path, keys: np.ndarray, rows: Rows) -> None:
        """Attach a shard to `rows` if it holds any that are missing. A damaged shard is deleted instead."""
        count, leftover_bytes = divmod(path.stat().st_size, _bytes_on_disk(1, rows.width))
        if count == 0 or leftover_bytes:
            _delete_damaged_shard(path)
            return
        shard_keys = np.fromfile(path, KEY, offset=count * rows.width)
        missing = rows.find_missing()
        is_found, shard_rows = _search_keys(shard_keys, keys[missing])
        if not is_found.any():
            return
        if path not in self._shards_in_use and not _has_valid_checksum(path):
            _delete_damaged_shard(path)
            return
        with suppress(PermissionError):
            os.utime(path)  # eviction goes by the modification time
        rows.attach(path, missing[is_found], shard_rows[is_found])
        self._shards_in_use.add(path)

    def _write_shards(
        self,
        folder: Path,
        keys: np.ndarray,
        batches: Iterable[RowBatch],
        rows: Rows,
        expected_count: int,
    ) -> None:
        """Make room for `expected_count` rows, then write all the batches and attach them to `rows`."""
        remaining = iter(batches)
        try:
            self._delete_abandoned_files()
            self._evict(_bytes_on_disk(expected_count, rows.width))
            may_have_more = True
            while may_have_more:
                may_have_more = self._write_shard(folder, keys, remaining, rows)
        except FileNotFoundError as error:
            raise TrainingError(
                f"The cache in {self.folder} was deleted while it was being written.\n"
                "Run the command again, or continue with `finetune fit --resume`."
            ) from error
        except OSError as error:
            advice = "Free some space, point FINETUNE_CACHE elsewhere, or lower model.cache_limit."
            if self._is_temporary:
                advice = "That is a temporary folder. Free some space, or point TMPDIR elsewhere."
            raise TrainingError(
                f"Could not write to the cache in {self.folder}: {error.strerror}.\n{advice}"
            ) from error

    def _write_shard(self, folder: Path, keys: np.ndarray, batches: Iterator[RowBatch], rows: Rows) -> bool:
        """Write batches to one new shard. Returns whether it became full, in which case more batches may follow."""
        folder.mkdir(parents=True, exist_ok=True)
        temporary = temporary_sibling(folder / "shard")
        try:
            with temporary.open("wb") as file:
                indices, checksum, is_full = _write_rows(file, batches, rows.width)
                key_bytes = keys[indices].astype(KEY).tobytes()
                file.write(key_bytes)
            count = len(indices)
            if count:
                checksum = zlib.crc32(key_bytes, checksum)
                # The name is always new, since Windows could not replace an equal shard that another run has mapped.
                path = folder / f"{secrets.token_hex(8)}-{checksum:08x}.rows"
                temporary.replace(path)
                rows.attach(path, indices, np.arange(count))
                rows.computed_count += count
                self._shards_in_use.add(path)
        finally:
            temporary.unlink(missing_ok=True)
        return is_full

    def _measure_free_bytes(self) -> float:
        """Return how much more of the disk the cache may take."""
        folder = self.folder
        if not folder.exists():  # it may have been deleted since the run began
            folder = nearest_existing_parent(folder)
        return _USABLE_DISK_FRACTION * shutil.disk_usage(folder).free

    def _list_file_sizes(self) -> dict[Path, int]:
        """Return the size of every shard and tar index, least recently used first."""
        stats = {}
        for pattern in ("*/*.rows", "*/*.index"):
            for path in self.folder.glob(pattern):
                with suppress(FileNotFoundError):
                    stats[path] = path.stat()
        oldest_first = sorted(stats, key=lambda path: stats[path].st_mtime_ns)
        return {path: stats[path].st_size for path in oldest_first}

    def _delete_abandoned_files(self) -> None:
        for path in self.folder.glob("*/.*.tmp"):
            with suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if age > _SECONDS_UNTIL_ABANDONED:
                    path.unlink()

    def _evict(self, needed_bytes: int) -> None:
        """Delete the least recently used files until `needed_bytes` more fit both the limit and the disk."""
        sizes = self._list_file_sizes()
        over_limit = sum(sizes.values()) + needed_bytes - self.limit
        over_disk = needed_bytes - self._measure_free_bytes()
        excess = max(over_limit, over_disk)
        for path, size in sizes.items():
            if excess > 0 and path not in self._shards_in_use:
                with suppress(OSError):
                    path.unlink()
                    excess -= size


def _bytes_on_disk(count: int, width: int) -> int:
    """Return the size of `count` rows together with their keys."""
    return count * (width + KEY_BYTES)


def _search_keys(shard_keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the wanted keys that a shard holds, and their row numbers, which are valid where it is set."""
    order = shard_keys.argsort()
    sorted_indices = np.searchsorted(shard_keys, wanted, sorter=order)
    shard_rows = order[sorted_indices.clip(max=len(shard_keys) - 1)]
    is_found = shard_keys[shard_rows] == wanted
    return is_found, shard_rows


def _write_rows(file: BinaryIO, batches: Iterator[RowBatch], width: int) -> tuple[np.ndarray, int, bool]:
    """Write batches until they run out or a shard is full. Returns their indices, their checksum, and whether it is.

    A thread writes each batch while the next one is being computed.
    """

    def write(values: np.ndarray, checksum: int) -> int:
        file.write(values.data)
        return zlib.crc32(values.data, checksum)

    written_indices = [np.empty(0, dtype=np.int64)]
    written_bytes = 0
    is_full = False
    start_time = time.monotonic()
    with ThreadPoolExecutor(1) as writer:
        pending_write = writer.submit(write, np.empty(0, np.uint8), 0)
        for indices, values in batches:
            values = np.ascontiguousarray(values).reshape(len(indices) * width)
            checksum = pending_write.result()
            pending_write = writer.submit(write, values, checksum)
            written_indices.append(indices)
            written_bytes += values.nbytes
            elapsed = time.monotonic() - start_time
            is_full = written_bytes >= _SHARD_BYTES or elapsed > _SECONDS_PER_SHARD
            if is_full:
                break
        checksum = pending_write.result()
    return np.concatenate(written_indices), checksum, is_full


def _has_valid_checksum(path: Path) -> bool:
    """Return whether a shard's content matches the checksum in its name."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return path.stem.endswith(f"{checksum:08x}")


def _delete_damaged_shard(path: Path) -> None:
    warn(f"A damaged cache file is being rebuilt: {path}")
    with suppress(PermissionError):  # on Windows, another run may have it mapped
        path.unlink()
