"""The routes of `finetune serve`.

Every route is a coroutine and leaves decoding and the model to other threads, so `/health` answers under any load.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from finetune.errors import InputError, did_you_mean
from finetune.inference.onnx_model import refuse_fp32_if_quantized
from finetune.inference.prediction_table import PredictionTable
from finetune.inference.predictor import Prediction, Predictor
from finetune.serving import schemas
from finetune.serving.access import Access
from finetune.serving.batcher import Batcher, Job, make_predictor
from finetune.serving.decoder import Oversized
from finetune.serving.draining import DrainBody
from finetune.serving.settings import Limits, Options
from finetune.serving.uploads import UploadReader, is_multipart
from finetune.utils import web

_STATIC = Path(__file__).with_name("static")
_BEARER = HTTPBearer(auto_error=False, description="It is needed only if the server was given a token.")
_CACHED_TABLES = 32
_VERSION = version("finetune-vision")


class Server(uvicorn.Server):
    """uvicorn's server, which a second Ctrl-C stops at once."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:
            # uvicorn still waits for these to close, and from Python 3.12 they wait for all their connections.
            self.servers = []


def create_app(model: Predictor, name: str, defaults: Options, limits: Limits, access: Access) -> FastAPI:
    """Return the application, with its model warmed up. Raise an `InputError` for a default that the model lacks."""

    @lru_cache(_CACHED_TABLES)
    def make_table(options: Options) -> PredictionTable:
        make_predictor(model, options)  # it refuses a bad option now, before the body is read
        refuse_fp32_if_quantized(model, options.engine)
        return PredictionTable(model, options.top_k)

    metadata = _describe(model, name, make_table(defaults), defaults, limits)
    reader = UploadReader(limits)
    batcher = Batcher(model, limits)
    batcher.warm_up(defaults)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        batcher.close()

    async def authorize(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> None:
        access.check_site(request.headers)
        access.check_token(bearer.credentials if bearer else "")

    app = FastAPI(
        title="finetune serve",
        version=_VERSION,
        redoc_url=None,
        default_response_class=web.AsciiResponse,
        lifespan=lifespan,
    )
    app.state.reader = reader
    app.add_middleware(DrainBody)
    app.exception_handler(HTTPException)(_answer_refusal)
    app.exception_handler(RequestValidationError)(_answer_bad_query)
    for error_type in (InputError, ClientDisconnect):
        app.add_exception_handler(error_type, web.answer_with(400, "error"))

    @app.post(
        "/predict",
        dependencies=[Depends(authorize)],
        responses=schemas.PREDICT_RESPONSES,
        openapi_extra={"requestBody": schemas.PREDICT_BODY},
    )
    async def predict(request: Request, query: Annotated[schemas.PredictQuery, Query()]) -> Response:
        """Label one image or several."""
        options = replace(defaults, **query.model_dump(exclude_none=True))
        table = make_table(options)
        async with reader.holding(request) as uploads:
            predictions = await _predict_while_connected(batcher, Job(uploads, options), request)
        records = [dict(zip(table.columns, table.make_row(prediction), strict=True)) for prediction in predictions]
        return web.AsciiResponse(records if is_multipart(request) else records[0], _choose_status(predictions))

    @app.get("/health")
    async def health() -> schemas.Health:
        """Tell that the model is loaded and the server is running. This needs no token."""
        return schemas.Health()

    @app.get("/metadata", dependencies=[Depends(authorize)], responses=schemas.ACCESS_RESPONSES)
    async def get_metadata() -> schemas.Metadata:
        """Describe the model, the default options and the limits."""
        return metadata

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response((_STATIC / "index.html").read_bytes(), media_type="text/html", headers=web.PAGE_HEADERS)

    @app.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        return web.read_static_file(_STATIC, name)

    return app


def _describe(
    model: Predictor, name: str, table: PredictionTable, defaults: Options, limits: Limits
) -> schemas.Metadata:
    return schemas.Metadata(
        name=name,
        version=_VERSION,
        task=model.task.name,
        classes=model.classes,
        image_size=model.image_size,
        thresholds=model.architecture.thresholds,
        columns=table.columns,
        options=asdict(defaults),
        limits=asdict(limits),
    )


async def _predict_while_connected(batcher: Batcher, job: Job, request: Request) -> list[Prediction]:
    """Return a job's predictions, and skip what is left of it if its client goes away."""

    async def watch() -> None:
        await request.receive()  # after the body, the only message is that of a disconnection
        job.is_abandoned = True

    watcher = asyncio.create_task(watch())
    try:
        predictions = await batcher.predict(job)
    finally:
        watcher.cancel()
    if job.is_abandoned:
        raise ClientDisconnect
    if job.failure:
        raise HTTPException(500, job.failure)
    return predictions


def _choose_status(predictions: list[Prediction]) -> int:
    """Return the HTTP status. Like `predict`, a request fails only if none of its images could be read."""
    if any(prediction.status != "unreadable" for prediction in predictions):
        return 200
    if all(isinstance(prediction.error, Oversized) for prediction in predictions):
        return 413
    return 422


async def _answer_refusal(_request: Request, error: HTTPException) -> Response:
    return web.AsciiResponse({"error": error.detail}, error.status_code, error.headers)


async def _answer_bad_query(_request: Request, error: RequestValidationError) -> Response:
    return web.AsciiResponse({"error": " ".join(map(_explain_parameter, error.errors()))}, 400)


def _explain_parameter(problem: dict[str, Any]) -> str:
    name = problem["loc"][-1]
    if problem["type"] != "extra_forbidden":
        return f"{name}: {problem['msg']}."
    known = list(schemas.PredictQuery.model_fields)
    return f"{name!r} is not an option. {did_you_mean(name, known)}The options are {', '.join(known)}."
