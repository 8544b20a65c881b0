"""A list of images at one size: their fingerprints, their pixels, and which of them cannot be read."""

import math
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeVar

import numpy as np
import torch
from torch import Tensor

from finetune.cache.keys import KEY, as_ids, content_digest, stat_digest
from finetune.cache.store import Rows, Store
from finetune.data.decoding import PixelRange, Size, UnreadableError, decode
from finetune.data.descriptors import DESCRIPTOR_BYTES, Descriptors, compute_descriptors
from finetune.data.refs import ImageRef, content, safe_threads
from finetune.errors import InputError
from finetune.utils import distributed
from finetune.utils.batching import batched
from finetune.utils.console import Progress
from finetune.utils.launcher import cores_for_this_process

Result = TypeVar("Result")

_DECODER_VERSION = 2  # part of each cache key: raise it when the decoder gives other pixels


class ImageCache:
    """`keys` are digests of content. `problems` says, by position, why an image cannot be used."""

    def __init__(self, images: list[ImageRef], size: Size, pixel_range: PixelRange | None, store: Store | None) -> None:
        self.images, self.size, self.pixel_range = images, size, pixel_range
        self.way = [_DECODER_VERSION, size, pixel_range]  # all that the pixels depend on besides the file
        self.problems: dict[int, str] = {}
        # A few bytes for each image are always stored, if only for this run.
        fits = store and store.reserve(len(images), KEY.itemsize + DESCRIPTOR_BYTES)
        self._notes = store if store and fits else Store.scratch()
        self.keys = self._fingerprints()
        self._stored: Rows | None = None
        # Until they are asked for, signatures are noted whenever pixels pass by.
        self._noted: IO[bytes] | None = tempfile.TemporaryFile()  # noqa: SIM115
        self._noted_at = np.full(len(images), -1)

    @property
    def is_stored(self) -> bool:
        return self._stored is not None

    @property
    def row_bytes(self) -> int:
        return 3 * self.size[0] * self.size[1]

    def store_decoded(self, store: Store) -> None:
        """Decode what the store lacks, and read from the store from now on."""

        def make(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for positions, pixels in self.batches(missing, 32, "Decoding images", in_background=True):
                yield positions, pixels.permute(0, 2, 3, 1).numpy()

        self._stored = store.fill(["pixels", self.way], self.keys, self.row_bytes, make)

    def descriptors(self) -> Descriptors:
        """Of each readable image. Getting them decodes what nothing has decoded yet, and so finds bad files."""

        def make(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for _ in self.batches(missing[self._noted_at[missing] < 0], 32, "Checking images", in_background=True):
                pass
            assert self._noted is not None
            self._noted.seek(0)
            in_order = np.flatnonzero(self._noted_at >= 0)
            is_missing = np.isin(np.arange(len(self.keys)), missing)
            for part in batched(in_order[self._noted_at[in_order].argsort()], 4096):
                rows = np.frombuffer(self._noted.read(len(part) * DESCRIPTOR_BYTES), np.uint8).reshape(len(part), -1)
                yield part[is_missing[part]], rows[is_missing[part]]

        rows = self._notes.fill(["signatures", self.way], self.keys, DESCRIPTOR_BYTES, make)
        if self._noted:
            self._noted.close()
        self._noted = None
        for problems in distributed.all_gather(self.problems):
            self.problems |= problems
        return Descriptors(as_ids(self.keys), rows.__getitem__)

    def batches(
        self, positions: np.ndarray, count: int, title: str, in_background: bool = False
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The readable images among `positions`, `count` at a time.

        With `in_background`, the next batches are decoded while the caller works: enough of them for every core.
        """
        ahead = max(2, math.ceil(2 * cores_for_this_process() / count)) if in_background else 0
        positions = np.setdiff1d(positions, list(self.problems))
        batches: Iterator[tuple[np.ndarray, Tensor]]
        if self._stored is None:
            batches = ((at, _stacked(each)) for at, each in self._mapped(self._decoded, positions, count, title, ahead))
        else:
            batches = self._from_store(positions, count, title)
        for found, pixels in batches:
            if self._noted and (new := self._noted_at[found] < 0).any():
                self._noted_at[found[new]] = self._noted.tell() + np.arange(new.sum())
                self._noted.write(compute_descriptors(pixels)[new].tobytes())
            yield found, pixels

    def _from_store(self, positions: np.ndarray, count: int, title: str) -> Iterator[tuple[np.ndarray, Tensor]]:
        with Progress(title, len(positions)) as progress:
            for found in batched(positions, count):
                yield found, self.pixels(found)
                progress.advance(len(found))

    def pixels(self, positions: np.ndarray) -> Tensor:
        """A uint8 batch of images that are known to be readable."""
        if self._stored is not None:
            return torch.from_numpy(self._stored[positions]).view(-1, *self.size, 3).permute(0, 3, 1, 2)
        pixels = []
        for position in positions:
            try:
                pixels.append(self._decoded(position))
            except UnreadableError as error:
                raise InputError(f"{self.images[position]} changed or went during the run: {error}.") from error
        return _stacked(pixels)

    def _decoded(self, position: int) -> Tensor:
        return decode(content(self.images[position]), self.size, self.pixel_range)

    def _fingerprints(self) -> np.ndarray:
        def make(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for found, digests in self._mapped(lambda at: content_digest(self.images[at]), missing, 256, "Reading", 1):
                yield found, np.frombuffer(b"".join(digests), np.uint8).reshape(len(found), -1)

        keys = np.zeros(len(self.images), dtype=KEY)
        # Nothing tells whether a Dataset's item, or a shard without a version, has changed but reading it.
        first = self.images[0]
        store = self._notes if isinstance(first, str) or getattr(first, "version", None) else Store.scratch()
        stats = np.fromiter(map(stat_digest, self.images), KEY, len(self.images))
        rows = store.fill("content digests", stats, KEY.itemsize, make)
        keys[rows.present] = rows[np.flatnonzero(rows.present)].view(KEY)[:, 0]
        return keys

    def _mapped(
        self, work: Callable[[int], Result], positions: np.ndarray, count: int, title: str, ahead: int
    ) -> Iterator[tuple[np.ndarray, list[Result]]]:
        """Do `work` for each position, in threads. Positions where it finds the image unreadable are left out."""
        pending: deque[dict[int, Future[Result]]] = deque()
        with ThreadPoolExecutor(safe_threads(self.images)) as pool, Progress(title, len(positions)) as progress:
            for start in range(0, len(positions) + ahead * count, count):
                pending.append({at: pool.submit(work, at) for at in positions[start : start + count].tolist()})
                if len(pending) <= ahead:
                    continue
                futures, results = pending.popleft(), {}
                for at, future in futures.items():
                    try:
                        results[at] = future.result()
                    except UnreadableError as error:
                        self.problems[at] = str(error)
                if results:
                    yield np.array(list(results)), list(results.values())
                progress.advance(len(futures))


def _stacked(images: list[Tensor]) -> Tensor:
    """Channels last in memory, as the decoder gives them and the backbone wants them."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
