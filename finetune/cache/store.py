"""A memory-mapped store of equal-sized rows under 16-byte keys.

Rows that were made the same way share a folder, named by a digest of that way. The folder holds shards: the rows
end to end, then their keys. A shard is renamed into place whole, under a name that is its checksum, and never
changes after that. So runs can share the cache without locks, and a damaged shard is noticed and made again.
"""

import atexit
import mmap
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from finetune import ranks
from finetune.cache.fingerprints import KEY, digest
from finetune.cache.sharing import from_the_others, own_share
from finetune.console import warn
from finetune.errors import TrainingError
from finetune.files import temporary_sibling
from finetune.machine import allow_many_open_files

FORMAT_VERSION = 1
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
        self._shard[positions], self._row[positions] = len(self._shards), rows
        self._shards.append((path, self._mapped(path)))

    def _mapped(self, path: Path) -> mmap.mmap:
        count = path.stat().st_size // (self.width + KEY.itemsize)
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), count * self.width, access=mmap.ACCESS_READ)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker maps the files again, where pickling would copy their whole content.
        return vars(self) | {"_shards": [path for path, _ in self._shards]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shards = [(path, self._mapped(path)) for path in state["_shards"]]


class Store:
    """The cache folder. The shards that were used longest ago go when it would outgrow `limit` bytes."""

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit = folder, limit
        self._in_use: set[Path] = set()
        self._promised = 0
        allow_many_open_files()  # each mapped shard holds one

    @classmethod
    def shared(cls, limit: int) -> "Store":
        folder = Path(os.environ.get("FINETUNE_CACHE") or user_cache_path("finetune")).expanduser()
        try:
            (folder / f"v{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder / f"v{FORMAT_VERSION}").close()
        except OSError as error:
            warn(f"Cannot write to {folder} ({error.strerror}), so the cache lasts for this run. Set FINETUNE_CACHE.")
            return cls.scratch(limit)
        return cls(folder / f"v{FORMAT_VERSION}", limit)

    @classmethod
    def scratch(cls, limit: float = float("inf")) -> "Store":
        """A store that lasts until the process ends."""
        folder = Path(tempfile.mkdtemp(prefix="finetune-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return cls(folder, limit)

    def promise(self, count: int, width: int) -> bool:
        """Set aside room for that many rows, if the limit and the disk have it beside what this run needs already."""
        needed = self._promised + count * (width + KEY.itemsize)
        room = min(self.limit, 0.9 * shutil.disk_usage(self.folder).free + sum(self._sizes().values()))
        if ranks.anyone(needed > room)[0]:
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
        self._take_all(folder, keys, rows)
        if len(missing := own_share(np.flatnonzero(~rows.present))):
            self._write(folder, keys, make(missing), rows, len(missing) * ranks.count())
        if ranks.count() > 1:
            made = sum(ranks.gathered(rows.made))
            self._take_all(folder, keys, rows)
            self._write(folder, keys, from_the_others(rows, folder), rows, 0)
            ranks.anyone(False)  # until every folder has been written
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
        path.unlink()

    def _write_shard(
        self, folder: Path, keys: np.ndarray, batches: Iterator[tuple[np.ndarray, np.ndarray]], rows: Rows
    ) -> bool:
        """Write batches until the shard is full. Returns whether more may follow."""
        folder.mkdir(parents=True, exist_ok=True)
        temporary = temporary_sibling(folder / "shard")
        written, checksum, started, more = [np.empty(0, dtype=np.int64)], 0, time.monotonic(), False
        try:
            with temporary.open("wb") as file:
                for positions, values in batches:
                    values = np.ascontiguousarray(values).reshape(len(positions) * rows.width)
                    file.write(values.data)
                    checksum = zlib.crc32(values.data, checksum)
                    written.append(positions)
                    if more := file.tell() >= _SHARD_BYTES or time.monotonic() - started > _SECONDS_PER_SHARD:
                        break
                positions = np.concatenate(written)
                tail = keys[positions].astype(KEY).tobytes()
                file.write(tail)
            if len(positions):
                path = folder / f"{digest(tail.hex()).hex()[:16]}-{zlib.crc32(tail, checksum):08x}.rows"
                temporary.replace(path)
                rows.attach(path, positions, np.arange(len(positions)))
                rows.made += len(positions)
                self._in_use.add(path)
        finally:
            temporary.unlink(missing_ok=True)
        return more

    def _sizes(self) -> dict[Path, int]:
        """Every shard's size, the one used longest ago first."""
        stats = {}
        for path in self.folder.glob("*/*.rows"):
            with suppress(FileNotFoundError):
                stats[path] = path.stat()
        return {path: stats[path].st_size for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns)}

    def _make_room(self, needed: int) -> None:
        for path in self.folder.glob("*/.*.tmp"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                    path.unlink()
        sizes = self._sizes()
        excess = max(sum(sizes.values()) + needed - self.limit, needed - 0.9 * shutil.disk_usage(self.folder).free)
        for path, size in sizes.items():
            if excess > 0 and path not in self._in_use:
                with suppress(OSError):
                    path.unlink()
                    excess -= size


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 2**20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
