"""Decoding a list of images at one size, with their content hashes, descriptors and pixels cached."""

import math
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from finetune.cache.keys import KEY, KEY_BYTES, as_ids, content_digest, stat_digest
from finetune.cache.store import RowBatch, Rows, Store
from finetune.data.decoding import PixelRange, Size, UnreadableError, decode
from finetune.data.descriptors import DESCRIPTOR_BYTES, Descriptors, compute_descriptors
from finetune.data.refs import ImageRef, content, safe_threads
from finetune.errors import InputError
from finetune.utils import distributed
from finetune.utils.batching import batched
from finetune.utils.console import Progress
from finetune.utils.launcher import cores_for_this_process

Result = TypeVar("Result")
# The indices of some images, and their pixels as uint8 of shape (batch, 3, height, width).
PixelBatch = tuple[np.ndarray, Tensor]

_DECODER_VERSION = 3  # part of the cache keys: raise it when the decoder gives different pixels
_DECODE_BATCH_SIZE = 32
_HASH_BATCH_SIZE = 256
_DESCRIPTOR_BATCH_SIZE = 4096


class ImageCache:
    """Serves a list of images as pixels of one size, and finds those that cannot be read.

    Creating one hashes every image. Pixels are decoded on demand, until `store_decoded` puts them in a store.

    Attributes:
        keys: The hash of every image's content.
        problems: Why an image cannot be used, by its index. It grows as the images are read.
        decode_settings: All that the pixels depend on besides the image's content.
    """

    def __init__(self, images: list[ImageRef], size: Size, pixel_range: PixelRange | None, store: Store | None) -> None:
        self.images = images
        self.size = size
        self.pixel_range = pixel_range
        self.decode_settings = [_DECODER_VERSION, size, pixel_range]
        self.problems: dict[int, str] = {}
        # Hashes and descriptors are small, so they are always stored, if only for this run.
        if store is None or not store.reserve(len(images), KEY_BYTES + DESCRIPTOR_BYTES):
            store = Store.scratch()
        self._metadata_store = store
        self.keys = self._hash_images()
        self._stored_pixels: Rows | None = None
        self._recorder: _DescriptorRecorder | None = _DescriptorRecorder(len(images))

    @property
    def is_stored(self) -> bool:
        """Whether pixels are read from a store instead of being decoded."""
        return self._stored_pixels is not None

    @property
    def readable(self) -> np.ndarray:
        """The indices of the images that have shown no problem so far."""
        return np.setdiff1d(np.arange(len(self.images)), list(self.problems)).astype(np.int64)

    @property
    def row_bytes(self) -> int:
        """The size of one decoded image."""
        height, width = self.size
        return 3 * height * width

    def store_decoded(self, store: Store) -> None:
        """Decode the images that the store lacks, and read pixels from the store from now on."""

        def compute(missing: np.ndarray) -> Iterator[RowBatch]:
            for indices, pixels in self.batches(missing, _DECODE_BATCH_SIZE, "Decoding images", in_background=True):
                yield indices, pixels.permute(0, 2, 3, 1).numpy()

        namespace = ["pixels", self.decode_settings]
        self._stored_pixels = store.fill(namespace, self.keys, self.row_bytes, compute)

    def descriptors(self) -> Descriptors:
        """Return the descriptors of the readable images.

        This decodes every image that nothing has decoded yet, so `problems` is complete afterwards, on every rank.
        """
        namespace = ["signatures", self.decode_settings]  # existing caches hold the descriptors under this name
        rows = self._metadata_store.fill(namespace, self.keys, DESCRIPTOR_BYTES, self._compute_descriptors)
        if self._recorder:
            self._recorder.close()
            self._recorder = None
        for problems in distributed.all_gather(self.problems):
            self.problems |= problems
        return Descriptors(as_ids(self.keys), rows.__getitem__)

    def _compute_descriptors(self, missing: np.ndarray) -> Iterator[RowBatch]:
        assert self._recorder is not None
        unseen = missing[self._recorder.is_unseen(missing)]
        for _ in self.batches(unseen, _DECODE_BATCH_SIZE, "Checking images", in_background=True):
            pass  # iterating records the descriptors
        yield from self._recorder.read(missing)

    def batches(self, indices: np.ndarray, count: int, title: str, in_background: bool = False) -> Iterator[PixelBatch]:
        """Yield the readable images among `indices` in ascending order, at most `count` at a time.

        `title` labels the progress bar. With `in_background`, the next batches are decoded while the caller works,
        enough of them to keep every core busy.
        """
        prefetch = 0
        if in_background:
            prefetch = max(2, math.ceil(2 * cores_for_this_process() / count))
        indices = np.setdiff1d(indices, list(self.problems))
        if self.is_stored:
            batches = self._read_batches(indices, count, title)
        else:
            batches = self._decode_batches(indices, count, title, prefetch)
        for batch_indices, pixels in batches:
            if self._recorder:
                self._recorder.record(batch_indices, pixels)
            yield batch_indices, pixels

    def _read_batches(self, indices: np.ndarray, batch_size: int, title: str) -> Iterator[PixelBatch]:
        with Progress(title, len(indices)) as progress:
            for batch_indices in batched(indices, batch_size):
                yield batch_indices, self.pixels(batch_indices)
                progress.advance(len(batch_indices))

    def _decode_batches(self, indices: np.ndarray, batch_size: int, title: str, prefetch: int) -> Iterator[PixelBatch]:
        for batch_indices, images in self._map_in_threads(self._decode, indices, batch_size, title, prefetch):
            yield batch_indices, _stack_channels_last(images)

    def pixels(self, indices: np.ndarray) -> Tensor:
        """Return a uint8 batch of images that are known to be readable."""
        if self._stored_pixels is not None:
            rows = torch.from_numpy(self._stored_pixels[indices])
            return rows.view(-1, *self.size, 3).permute(0, 3, 1, 2)
        images = []
        for index in indices:
            try:
                images.append(self._decode(index))
            except UnreadableError as error:
                raise InputError(f"{self.images[index]} was changed or deleted during the run: {error}.") from error
        return _stack_channels_last(images)

    def _decode(self, index: int) -> Tensor:
        return decode(content(self.images[index]), self.size, self.pixel_range)

    def _hash_images(self) -> np.ndarray:
        """Return the hash of every image's content, or zeros for an image that cannot be read.

        The hashes are cached under the files' metadata, so that an untouched file is not read again.
        """
        count = len(self.images)
        first_image = self.images[0]
        store = self._metadata_store
        if not isinstance(first_image, str) and not getattr(first_image, "version", None):
            # Only reading a Dataset's item, or a tar shard without a version, tells whether it has changed.
            store = Store.scratch()
        stat_keys = np.fromiter(map(stat_digest, self.images), KEY, count)
        rows = store.fill("content digests", stat_keys, KEY_BYTES, self._compute_hashes)
        readable = np.flatnonzero(rows.present)
        keys = np.zeros(count, dtype=KEY)
        keys[readable] = rows[readable].view(KEY)[:, 0]
        return keys

    def _compute_hashes(self, missing: np.ndarray) -> Iterator[RowBatch]:
        def hash_image(index: int) -> bytes:
            return content_digest(self.images[index])

        for indices, hashes in self._map_in_threads(hash_image, missing, _HASH_BATCH_SIZE, "Reading", prefetch=1):
            hash_bytes = np.frombuffer(b"".join(hashes), np.uint8)
            yield indices, hash_bytes.reshape(len(indices), -1)

    def _map_in_threads(
        self,
        function: Callable[[int], Result],
        indices: np.ndarray,
        batch_size: int,
        title: str,
        prefetch: int,
    ) -> Iterator[tuple[np.ndarray, list[Result]]]:
        """Call `function` on every index in threads, and yield batches of (indices, results) for the readable images.

        The threads work up to `prefetch` batches ahead of the caller.
        """
        pending: deque[dict[int, Future[Result]]] = deque()
        # The loop runs `prefetch` empty batches past the end, which drains the queue.
        stop = len(indices) + prefetch * batch_size
        with ThreadPoolExecutor(safe_threads(self.images)) as pool, Progress(title, len(indices)) as progress:
            for start in range(0, stop, batch_size):
                batch_indices = indices[start : start + batch_size].tolist()
                pending.append({index: pool.submit(function, index) for index in batch_indices})
                if len(pending) <= prefetch:
                    continue
                futures = pending.popleft()
                results = self._collect_results(futures)
                if results:
                    yield np.array(list(results)), list(results.values())
                progress.advance(len(futures))

    def _collect_results(self, futures: dict[int, Future[Result]]) -> dict[int, Result]:
        """Wait for the results, by image index. Unreadable images are left out, and added to `problems`."""
        results = {}
        for index, future in futures.items():
            try:
                results[index] = future.result()
            except UnreadableError as error:
                self.problems[index] = str(error)
        return results


class _DescriptorRecorder:
    """Records the descriptors of images that are decoded for another purpose, so that none is decoded twice.

    They wait in a temporary file, not in memory, until they are asked for.
    """

    def __init__(self, image_count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)  # for a fit that ends before the descriptors are read
        self._write_order = np.full(image_count, -1)  # sorts the images as in the file; -1 marks one that is not in it

    def is_unseen(self, indices: np.ndarray) -> np.ndarray:
        """Return a mask of the images among `indices` that have not been recorded."""
        return self._write_order[indices] < 0

    def record(self, indices: np.ndarray, pixels: Tensor) -> None:
        """Append the descriptors of a batch's images, except those that are recorded already."""
        is_new = self.is_unseen(indices)
        if not is_new.any():
            return
        self._write_order[indices[is_new]] = self._file.tell() + np.arange(is_new.sum())
        descriptors = compute_descriptors(pixels)
        self._file.write(descriptors[is_new].tobytes())

    def read(self, indices: np.ndarray) -> Iterator[RowBatch]:
        """Yield the recorded descriptors of the images among `indices`, in the order of the file."""
        is_wanted = np.zeros(len(self._write_order), dtype=bool)
        is_wanted[indices] = True
        recorded = np.flatnonzero(self._write_order >= 0)
        in_file_order = recorded[self._write_order[recorded].argsort()]
        self._file.seek(0)
        for batch_indices in batched(in_file_order, _DESCRIPTOR_BATCH_SIZE):
            count = len(batch_indices)
            data = self._file.read(count * DESCRIPTOR_BYTES)
            descriptors = np.frombuffer(data, np.uint8).reshape(count, -1)
            keep = is_wanted[batch_indices]
            yield batch_indices[keep], descriptors[keep]

    def close(self) -> None:
        self._file.close()


def _stack_channels_last(images: list[Tensor]) -> Tensor:
    """Stack images with their channels last in memory, as the decoder gives them and the backbone wants them."""
    batch = torch.stack([image.permute(1, 2, 0) for image in images])
    return batch.permute(0, 3, 1, 2)
