"""A memory-mapped store of equal-sized rows under 16-byte keys.

Rows that were made the same way share a folder, named by a digest of that way. The folder holds shards: the rows
end to end, then their keys. A shard is renamed into place whole, under a name that ends in its checksum, and
never changes after that. So runs can share the cache without locks, and a damaged shard is noticed and made again.
"""

import atexit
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
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakSet

import numpy as np

from finetune.cache.keys import KEY, digest
from finetune.cache.sharing import from_the_others, own_share
from finetune.errors import TrainingError
from finetune.utils import distributed
from finetune.utils.console import warn
from finetune.utils.files import temporary_sibling
from finetune.utils.system import allow_many_open_files, cache_folder

_SHARD_BYTES = 256 * 2**20
_SECONDS_PER_SHARD = 60  # the most work that a killed run loses
_SECONDS_UNTIL_ABANDONED = 86400

# Given positions in the keys, yields batches of (those that could be made, their rows as uint8).
Maker = Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]


class Rows:
    """The rows for a list of keys. Indexing copies them out of the mapped shards."""

    def __init__(self, count: int, width: int) -> None:
        self.width = width
        self.made = 0  # how many were not in the cache
        self._shards: list[tuple[Path, mmap.mmap]] = []
        self._shard = np.full(count, -1, dtype=np.int32)
        self._row = np.zeros(count, dtype=np.int32)

    @property
    def present(self) -> np.ndarray:
        return self._shard >= 0

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        shards = self._shard[positions]
        if (shards < 0).any():
            raise KeyError("a row that was never made was asked for")
        rows = np.empty((len(positions), self.width), dtype=np.uint8)
        for shard in np.unique(shards):
            mapped = self._shards[shard][1]
            stored = np.frombuffer(mapped, np.uint8).reshape(-1, self.width)
            rows[shards == shard] = stored[self._row[positions[shards == shard]]]
            if hasattr(mmap, "MADV_DONTNEED"):  # the pages stay in the system's cache, but are no longer held by us
                mapped.madvise(mmap.MADV_DONTNEED)
        return rows

    def attach(self, path: Path, positions: np.ndarray, rows: np.ndarray) -> None:
        self._shards.append((path, self._mapped(path)))
        self._shard[positions], self._row[positions] = len(self._shards) - 1, rows

    def close(self) -> None:
        """Unmap the shards. Windows cannot delete a file while it is mapped."""
        for _, mapped in self._shards:
            with suppress(BufferError):  # an exception's traceback still holds a view of it
                mapped.close()

    def _mapped(self, path: Path) -> mmap.mmap:
        count = path.stat().st_size // (self.width + KEY.itemsize)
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
        self._shards = [(path, self._mapped(path)) for path in state["_shards"]]


class Store:
    """The cache folder. The shards that were used longest ago go when it would outgrow `limit` bytes."""

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit = folder, limit
        self._in_use: set[Path] = set()
        self._promised = 0
        self._handed_out: WeakSet[Rows] = WeakSet()
        allow_many_open_files()  # each mapped shard holds one

    @classmethod
    def shared(cls, limit: int) -> "Store":
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            warn(f"Cannot write to {folder} ({error.strerror}), so the cache lasts for this run. Set FINETUNE_CACHE.")
            return cls.scratch(limit)
        return cls(folder, limit)

    @classmethod
    def scratch(cls, limit: float = float("inf")) -> "Store":
        """A store that lasts until the process ends."""
        store = cls(Path(tempfile.mkdtemp(prefix="finetune-")), limit)
        atexit.register(store._remove)
        return store

    def _remove(self) -> None:
        for rows in self._handed_out:
            rows.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handed_out": ()}  # a loader worker only reads

    def reserve(self, count: int, width: int) -> bool:
        """Set aside room for that many rows, if the limit and the disk have it beside what this run needs already."""
        needed = self._promised + count * (width + KEY.itemsize)
        room = min(self.limit, self._free_bytes() + sum(self._sizes().values()))
        if distributed.any_rank(needed > room)[0]:
            return False
        self._promised = needed
        return True

    def release(self, count: int, width: int) -> None:
        """Give back a promise. What it covered may go to make room."""
        self._promised -= count * (width + KEY.itemsize)
        self._in_use = {path for path in self._in_use if not path.parent.name.endswith(f"-{width}")}

    def fill(self, way: Any, keys: np.ndarray, width: int, make: Maker) -> Rows:
        """The rows for `keys` that were made in this `way`. Those that the store lacks come from `make`.

        Several ranks must call this together. Each makes its share, and all end with every row.
        """
        folder = self.folder / f"{digest(way).hex()}-{width}"
        rows = Rows(len(keys), width)
        self._handed_out.add(rows)
        self._take_all(folder, keys, rows)
        if len(missing := own_share(np.flatnonzero(~rows.present))):
            self._write(folder, keys, make(missing), rows, len(missing) * distributed.world_size())
        if distributed.world_size() > 1:
            made = sum(distributed.all_gather(rows.made))
            self._take_all(folder, keys, rows)
            self._write(folder, keys, from_the_others(rows, folder), rows, 0)
            distributed.any_rank(False)  # until every folder has been written
            self._take_all(folder, keys, rows)
            rows.made = made
        return rows

    def _take_all(self, folder: Path, keys: np.ndarray, rows: Rows) -> None:
        for path in sorted(folder.glob("*.rows")):
            with suppress(FileNotFoundError):  # another run made room
                self._take(path, keys, rows)

    def _write(
        self, folder: Path, keys: np.ndarray, made: Iterable[tuple[np.ndarray, np.ndarray]], rows: Rows, expected: int
    ) -> None:
        batches = iter(made)
        try:
            self._make_room(expected * (rows.width + KEY.itemsize))
            while self._write_shard(folder, keys, batches, rows):
                pass
        except FileNotFoundError as error:
            raise TrainingError(
                f"The cache in {self.folder} was deleted while it was being written.\n"
                "Run the command again, or go on with `finetune fit --resume`."
            ) from error
        except OSError as error:
            raise TrainingError(
                f"Could not write to the cache in {self.folder}: {error.strerror}.\n"
                "Free some space, point FINETUNE_CACHE elsewhere, or lower model.cache_limit."
            ) from error

    def _take(self, path: Path, keys: np.ndarray, rows: Rows) -> None:
        count, leftover = divmod(path.stat().st_size, rows.width + KEY.itemsize)
        if count and not leftover:
            held = np.fromfile(path, KEY, offset=count * rows.width)
            order, wanted = held.argsort(), np.flatnonzero(~rows.present)
            nearest = order[np.searchsorted(held, keys[wanted], sorter=order).clip(max=count - 1)]
            found = held[nearest] == keys[wanted]
            if not found.any():
                return
            if path in self._in_use or path.stem.endswith(_checksum(path)):
                with suppress(PermissionError):
                    os.utime(path)
                rows.attach(path, wanted[found], nearest[found])
                self._in_use.add(path)
                return
        warn(f"A damaged cache file is being made again: {path}")
        with suppress(PermissionError):  # on Windows, another run may have it mapped
            path.unlink()

    def _write_shard(
        self, folder: Path, keys: np.ndarray, batches: Iterator[tuple[np.ndarray, np.ndarray]], rows: Rows
    ) -> bool:
        """Write batches until the shard is full. Returns whether more may follow."""
        folder.mkdir(parents=True, exist_ok=True)
        temporary = temporary_sibling(folder / "shard")
        try:
            with temporary.open("wb") as file:
                positions, checksum, more = _write_rows(file, batches, rows.width)
                tail = keys[positions].astype(KEY).tobytes()
                file.write(tail)
            if len(positions):
                # The name is a new one, since Windows could not replace an equal shard that another run has mapped.
                path = folder / f"{secrets.token_hex(8)}-{zlib.crc32(tail, checksum):08x}.rows"
                temporary.replace(path)
                rows.attach(path, positions, np.arange(len(positions)))
                rows.made += len(positions)
                self._in_use.add(path)
        finally:
            temporary.unlink(missing_ok=True)
        return more

    def _free_bytes(self) -> float:
        """What we may take of the disk. The cache's folder may have been deleted since the run began."""
        nearest = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        return 0.9 * shutil.disk_usage(nearest).free

    def _sizes(self) -> dict[Path, int]:
        """The size of every shard and tar index, the one used longest ago first."""
        stats = {}
        for path in (*self.folder.glob("*/*.rows"), *self.folder.glob("*/*.index")):
            with suppress(FileNotFoundError):
                stats[path] = path.stat()
        return {path: stats[path].st_size for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns)}

    def _make_room(self, needed: int) -> None:
        for path in self.folder.glob("*/.*.tmp"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                    path.unlink()
        sizes = self._sizes()
        excess = max(sum(sizes.values()) + needed - self.limit, needed - self._free_bytes())
        for path, size in sizes.items():
            if excess > 0 and path not in self._in_use:
                with suppress(OSError):
                    path.unlink()
                    excess -= size


def _write_rows(
    file: BinaryIO, batches: Iterator[tuple[np.ndarray, np.ndarray]], width: int
) -> tuple[np.ndarray, int, bool]:
    """Write batches until a shard is full. Returns their positions, their checksum, and whether more may follow.

    Each batch is written in a thread, while the next one is being made.
    """

    def write(values: np.ndarray, checksum: int) -> int:
        file.write(values.data)
        return zlib.crc32(values.data, checksum)

    written = [np.empty(0, dtype=np.int64)]
    size = 0
    is_full = False
    started = time.monotonic()
    with ThreadPoolExecutor(1) as writer:
        pending = writer.submit(write, np.empty(0, np.uint8), 0)
        for positions, values in batches:
            values = np.ascontiguousarray(values).reshape(len(positions) * width)
            pending = writer.submit(write, values, pending.result())
            written.append(positions)
            size += values.nbytes
            is_full = size >= _SHARD_BYTES or time.monotonic() - started > _SECONDS_PER_SHARD
            if is_full:
                break
        return np.concatenate(written), pending.result(), is_full


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
