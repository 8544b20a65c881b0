"""The shapes of requests and answers, for checking the query and for the OpenAPI page.

That page needs no token, so nothing here names the model's classes.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class PredictQuery(BaseModel):
    """The options of one request. Those that it leaves out keep the values that the server was started with."""

    model_config = ConfigDict(extra="forbid")

    top_k: int | None = Field(None, ge=1, description="Also list this many of the most probable classes.")
    tta: bool | None = Field(None, description="Test-time augmentation: average over up to four views.")
    min_confidence: float | None = Field(None, ge=0, le=1, description="Below this, the status is unsure.")
    unknown: bool | None = Field(None, description="Mark out-of-distribution images as unknown.")
    engine: Literal["auto", "fp32"] | None = Field(None, description="fp32 gives exact probabilities under any load.")


class Prediction(BaseModel):
    """One line of `finetune predict --output FILE.jsonl`.

    `top_k` adds `label_1`, `confidence_1` and so on. A multi-label model adds each class's probability, and a
    regression each target's value, under their own names.
    """

    model_config = ConfigDict(extra="allow")

    path: str | None = Field(description="The file's name in a multipart request, and otherwise null.")
    label: str = Field(description="Empty for regression, or if the status is not ok. Several are joined by `;`.")
    confidence: float | None
    status: Literal["ok", "unsure", "unknown", "unreadable"]
    error: str | None = Field(description="Why the image is unreadable.")


class Metadata(BaseModel):
    """What the server predicts, and with which settings."""

    name: str = Field(description="The name of the run folder or of the model's file.")
    version: str = Field(description="The version of finetune.")
    task: str = Field(description="multiclass, multilabel or regression.")
    classes: list[str] = Field(description="The classes, or a regression's targets.")
    image_size: tuple[int, int] | None = Field(description="The height and width to which images are resized.")
    thresholds: list[float] | None = Field(description="A multi-label model's tuned threshold for each class.")
    columns: list[str] = Field(description="The fields of a prediction, with the default options.")
    options: dict[str, Any] = Field(description="The defaults of the query parameters.")
    limits: dict[str, int]


class Health(BaseModel):
    """The answer of a server that is running."""

    status: Literal["ok"] = "ok"


class Error(BaseModel):
    """Why a request was refused."""

    error: str


_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "required": ["files"], "properties": {"files": {"type": "array", "items": _FILE}}}
PREDICT_BODY = {
    "required": True,
    "description": "Several image files under any field names, or one as the whole body with any other Content-Type.",
    "content": {"multipart/form-data": {"schema": _FORM}, "application/octet-stream": {"schema": _FILE}},
}

_PREDICTIONS = Prediction | list[Prediction]
ACCESS_RESPONSES: dict[int | str, dict[str, Any]] = {
    401: {"model": Error, "description": "The server has a token, and the request lacks it."},
    403: {"model": Error, "description": "The Host or the Origin is not allowed."},
}
PREDICT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": _PREDICTIONS, "description": "An object for a body that is one image, and a list for multipart."},
    400: {"model": Error, "description": "An option or the multipart form is wrong."},
    **ACCESS_RESPONSES,
    408: {"model": Error, "description": "The upload stalled."},
    413: {"model": Error | _PREDICTIONS, "description": "There are too many bytes, files or pixels."},
    422: {"model": _PREDICTIONS, "description": "No image could be read. Each one's `error` says why."},
    500: {"model": Error, "description": "The model failed on a batch that held one of these images."},
    503: {"model": Error, "description": "The queue is full. Try again after `Retry-After` seconds."},
}
