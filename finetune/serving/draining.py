"""Making sure that a client which is still uploading gets to read why it was refused."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_SECONDS = 30
_STALLED_SECONDS = 5


class DrainBody:
    """Middleware that discards the unread rest of a body before the answer is sent.

    A connection that is closed on unread data is reset. A client such as urllib, which asks for it to be closed and
    reads nothing until it has sent everything, would then report a broken pipe and not the 401, 413 or 503.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        # A client that expects 100 Continue sends nothing until the body is first read.
        is_sending = Headers(scope=scope).get("expect", "").lower() != "100-continue"

        async def receive_and_track() -> Message:
            nonlocal is_sending
            is_sending = False  # it stays so if the wait is given up, as for a stalled upload
            message = await receive()
            is_sending = message.get("more_body", False)
            return message

        async def drain_and_send(message: Message) -> None:
            if is_sending:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        while is_sending:
                            await asyncio.wait_for(receive_and_track(), _STALLED_SECONDS)
            await send(message)

        await self.app(scope, receive_and_track, drain_and_send)
