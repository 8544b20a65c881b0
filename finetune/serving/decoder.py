"""Decoding uploads in threads, within the limits on one image's pixels and on those of all images at once."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from torch import Tensor

from finetune.data.decoding import TooManyPixelsError, UnreadableError, count_pixels
from finetune.data.refs import safe_threads
from finetune.inference.predictor import Predictor, decode_image
from finetune.serving.settings import Limits


class Oversized(str):
    """The reason why an image is unreadable, if that is its number of pixels."""


class Decoder:
    """Decodes files as `predict` does. It takes only bytes, so nothing in a request can name a path or an address."""

    def __init__(self, model: Predictor, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._threads = ThreadPoolExecutor(safe_threads(), thread_name_prefix="decode")
        self._free_pixels = limits.total_pixels
        self._turn = asyncio.Lock()  # images wait in order, so that small ones cannot keep a large one out
        self._has_freed = asyncio.Event()

    def close(self) -> None:
        """End the threads."""
        self._threads.shutdown(cancel_futures=True)

    async def measure(self, data: bytes) -> int | str:
        """Return an image's number of pixels, or the reason why it must not be decoded."""
        return await asyncio.wrap_future(self._threads.submit(self._read_header, data))

    @asynccontextmanager
    async def reserving(self, pixel_count: int) -> AsyncIterator[None]:
        """Wait until there is room for an image at its full size, and keep that room until the block ends."""
        async with self._turn:
            while self._free_pixels < pixel_count:
                self._has_freed.clear()
                await self._has_freed.wait()
            self._free_pixels -= pixel_count
        try:
            yield
        finally:
            self._free_pixels += pixel_count
            self._has_freed.set()

    async def decode(self, data: bytes) -> Tensor | str:
        """Return an image's pixels as the model takes them, or the reason why it cannot be read."""
        return await asyncio.wrap_future(self._threads.submit(decode_image, self._model, data))

    def _read_header(self, data: bytes) -> int | str:
        too_large = Oversized(f"it has more than {self._limits.max_pixels:,} pixels (--max_pixels); scale it down")
        try:
            pixel_count = count_pixels(data)
        except TooManyPixelsError:
            return too_large
        except UnreadableError as error:
            return str(error)
        return too_large if pixel_count > self._limits.max_pixels else pixel_count
