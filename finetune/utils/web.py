"""What the web servers of `review` and `serve` share. Importing this module needs FastAPI and uvicorn."""

import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from finetune.errors import InputError

# With these, a browser loads nothing from another site and runs no inline script.
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATIC_MEDIA_TYPES = {"app.js": "text/javascript", "style.css": "text/css"}
_LARGEST_PORT = 65535


class AsciiResponse(JSONResponse):
    """A JSON response in ASCII, because a file name that is not UTF-8 can be sent only with escapes."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def answer_with(status: int, key: str) -> Callable[[Request, Exception], Response]:
    """Return an exception handler that answers with this status, and with the exception's message under `key`."""
    return lambda _request, error: AsciiResponse({key: str(error)}, status)


def read_static_file(folder: Path, name: str) -> Response:
    """Answer with a page's script or style sheet. No other name is looked up in the folder."""
    if name not in _STATIC_MEDIA_TYPES:
        return Response(status_code=404)
    return Response((folder / name).read_bytes(), media_type=_STATIC_MEDIA_TYPES[name], headers=PAGE_HEADERS)


def strip_port(host: str) -> str:
    """Return the name in a Host header, in lower case. An IPv6 address keeps its brackets."""
    name, _, port = host.rpartition(":")
    return (name if port.isdigit() else host).lower()


def configure_uvicorn(app: Any, **options: Any) -> uvicorn.Config:
    """Return uvicorn's settings for a server that logs only warnings and errors."""
    # Applying uvicorn's own logging config would close every handler in the process, and absl's closes its stream too.
    return uvicorn.Config(app, log_config=None, log_level="warning", access_log=False, **options)


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on this address. Port 0 takes any free one."""
    if not 0 <= port <= _LARGEST_PORT:
        raise InputError(f"--port must be from 0 to {_LARGEST_PORT}, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # a name that cannot be encoded is a TypeError
        raise InputError(f"--host, --port: cannot listen on {host}:{port}: {error}. Choose another.") from error
    # asyncio sets this only on sockets of its own making. Without it, a reused connection's answers wait for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
