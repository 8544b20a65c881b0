"""Reading the images out of requests, within the limits on one body and on all requests under way."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from finetune.errors import first_line
from finetune.serving.settings import Limits
from finetune.utils.units import format_bytes

_STALLED_SECONDS = 30
_RETRY_AFTER = {"Retry-After": "1"}


@dataclass(frozen=True)
class Upload:
    """One image's file. Its `name` is only repeated in the answer, and is None if the file was the whole body."""

    name: str | None
    data: bytes = field(repr=False)


class UploadReader:
    """Reads requests, and counts the bytes and the images that they hold. It is used only on the event loop."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.byte_count = 0
        self.image_count = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Read a request's images, which count towards the limits until the block ends."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        self._check_queue(1)
        received = 0

        async def count_chunks() -> AsyncGenerator[bytes, None]:
            nonlocal received
            async for chunk in _stream_body(request):
                received += len(chunk)
                self.byte_count += len(chunk)
                self._check_body_size(received)
                self._check_total_bytes()
                yield chunk

        uploads: list[Upload] = []
        queued_count = 0
        try:
            if is_multipart(request):
                uploads += await _FileParser(request.headers, count_chunks(), self.limits).read_files()
            else:
                uploads.append(Upload(None, await _join(count_chunks())))
            self._check_queue(len(uploads))
            queued_count = len(uploads)
            self.image_count += queued_count
            yield uploads
        finally:
            uploads.clear()  # an exception's traceback would keep them in memory, uncounted
            self.byte_count -= received
            self.image_count -= queued_count

    def _check_body_size(self, size: int) -> None:
        if size > self.limits.max_body:
            largest = format_bytes(self.limits.max_body)
            raise HTTPException(413, f"The body is larger than {largest}. Send less at once, or raise --max_body.")

    def _check_total_bytes(self) -> None:
        if self.byte_count > self.limits.total_bytes:
            total = format_bytes(self.limits.total_bytes)
            raise HTTPException(503, f"The server already holds {total} of uploads. Try again.", _RETRY_AFTER)

    def _check_queue(self, added_count: int) -> None:
        if self.image_count + added_count > self.limits.max_queue:
            message = f"The queue has {self.image_count:,} of its {self.limits.max_queue:,} images. Try again."
            raise HTTPException(503, message, _RETRY_AFTER)


def is_multipart(request: Request) -> bool:
    """Tell whether the body is a form of files. With any other Content-Type, it is one image."""
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def _stream_body(request: Request) -> AsyncIterator[bytes]:
    """Yield the body as it arrives, and give up on a client that has stopped sending."""
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout(_STALLED_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"Nothing more of the body arrived for {_STALLED_SECONDS} seconds."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        if chunk is None:
            return
        yield chunk


async def _join(chunks: AsyncIterator[bytes]) -> bytes:
    parts = []
    try:
        async for chunk in chunks:
            parts.append(chunk)
        return b"".join(parts)
    finally:
        parts.clear()  # as in `holding`


class _FileParser(MultiPartParser):
    """Starlette's parser, kept in memory, which also refuses text fields and a form that is cut short."""

    def __init__(self, headers: Headers, chunks: AsyncGenerator[bytes, None], limits: Limits) -> None:
        super().__init__(headers, chunks, max_files=limits.max_queue)
        self.spool_max_size = limits.max_body
        self._part_count = 0
        self._is_complete = False

    def on_part_begin(self) -> None:
        self._part_count += 1
        if self._part_count > self.max_files:
            raise HTTPException(413, f"There are over {self.max_files:,} files. Send fewer, or raise --max_queue.")
        super().on_part_begin()

    def on_end(self) -> None:
        self._is_complete = True

    async def read_files(self) -> list[Upload]:
        """Return the form's files in order, whatever their fields are called."""
        try:
            await self.parse()
            return await self._collect_uploads()
        except (MultiPartException, ValueError) as error:  # older versions pass on python-multipart's ValueError
            raise HTTPException(400, f"The multipart body cannot be read: {first_line(error)}.") from error
        finally:
            for _, part in self.items:
                if isinstance(part, UploadFile):
                    part.file.close()

    async def _collect_uploads(self) -> list[Upload]:
        if not self._is_complete:
            raise HTTPException(400, "The multipart body ends before its closing boundary.")
        if not self.items:
            raise HTTPException(400, "The multipart body has no files.")
        for name, part in self.items:
            if not isinstance(part, UploadFile):
                raise HTTPException(
                    400,
                    f"The field {name!r} is not a file. Send images as files, as `curl -F files=@photo.jpg` does, "
                    "and options in the query, as in /predict?top_k=3.",
                )
        return [
            Upload(part.filename or "", await part.read()) for _, part in self.items if isinstance(part, UploadFile)
        ]
