"""The review's web server. It answers only its own page, and serves only the review's images, by id."""

import io
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from PIL import Image
from pydantic import BaseModel

from finetune.data.decoding import UnreadableError, decode, upright_size
from finetune.data.refs import content
from finetune.errors import InputError, TrainingError
from finetune.review.decisions import Decision
from finetune.review.queues import NONE
from finetune.review.saving import RunSaver
from finetune.review.session import Change, ConflictError, Review
from finetune.utils import web

_STATIC = Path(__file__).with_name("static")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_LARGEST_PAGE = 200
_LARGEST_SIDE = 2048


class _DecisionBody(BaseModel):
    labels: list[str] | None  # None drops the image


class _ChangeBody(BaseModel):
    id: int
    decision: _DecisionBody | None
    expected: _DecisionBody | None = None


def create_app(review: Review, saver: RunSaver, token: str) -> FastAPI:
    """Return the application. Every request needs `token` in its query."""
    app = FastAPI(openapi_url=None, default_response_class=web.AsciiResponse)

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        refusal = _find_refusal(request, token)
        response = Response(refusal, 403, media_type="text/plain") if refusal else await call_next(request)
        response.headers.update(web.PAGE_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    for error_type, status in ((ConflictError, 409), (InputError, 400), (UnreadableError, 404), (TrainingError, 500)):
        app.add_exception_handler(error_type, web.answer_with(status, "detail"))

    @app.get("/")
    def page() -> Response:
        text = (_STATIC / "index.html").read_text(encoding="utf-8")
        return Response(text.replace("{token}", token), media_type="text/html")

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        return web.read_static_file(_STATIC, name)

    @app.get("/images/{index}")
    def image(index: int, side: Annotated[int, Query(ge=16, le=_LARGEST_SIDE)] = 1024) -> Response:
        if not 0 <= index < len(review.names):
            return Response(status_code=404)
        jpeg = _render_jpeg(review, index, side)
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        return review.describe() | {"save": saver.describe()}

    @app.get("/api/queues/{name}")
    def queue(
        name: str,
        given: int = NONE,
        predicted: int = NONE,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=_LARGEST_PAGE)] = 48,
    ) -> dict[str, Any]:
        ids = review.list_queue(name, (given, predicted))
        return {"total": len(ids), "images": review.describe_images(ids[offset : offset + limit])}

    @app.get("/api/neighbours/{index}")
    def neighbours(index: int) -> list[dict[str, Any]]:
        return review.describe_neighbours(index)

    @app.post("/api/decisions")
    def decide(changes: list[_ChangeBody]) -> dict[str, Any]:
        def convert(body: _DecisionBody | None) -> Decision | None:
            return review.make_decision(body.labels) if body else None

        review.decide([Change(change.id, convert(change.decision), convert(change.expected)) for change in changes])
        return state()

    @app.post("/api/refit")
    def refit() -> dict[str, Any]:
        review.refit()
        return state()

    @app.post("/api/save")
    def save() -> dict[str, Any]:
        saver.start()
        return state()

    return app


def _find_refusal(request: Request, token: str) -> str | None:
    """The port is not checked, as a tunnel or Docker may have changed it. Another site's page has another name."""
    host = request.headers.get("host", "")
    if web.strip_port(host) not in _LOOPBACK_NAMES:
        return "This page is served only as localhost or 127.0.0.1. From another machine, use an SSH tunnel."
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "Requests from other pages are refused."
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return "The token is missing or out of date. Open the address that `finetune review` printed."
    return None


def _render_jpeg(review: Review, index: int, side: int) -> bytes:
    """Decode an image as the model does, so that TIFF, HEIC and 16-bit files show too, and shrink it to fit `side`."""
    source = content(review.images.refs[index])
    size = upright_size(source)
    if size:
        scale = min(1, side / max(size))
        size = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
    pixels = decode(source, size, review.pixel_range)
    buffer = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(buffer, "jpeg", quality=88)
    return buffer.getvalue()
