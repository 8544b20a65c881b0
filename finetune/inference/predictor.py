"""What a run's model and an exported file share: decoding images in batches, and turning outputs into predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Protocol

from torch import Tensor

from finetune.data.decoding import PixelRange, Size, UnreadableError, decode
from finetune.data.refs import content, safe_threads
from finetune.errors import InputError
from finetune.inference.image_inputs import each_image, path_of
from finetune.tasks import Task

# An image as it was given, with its pixels or with the reason why it cannot be read.
Decoded = tuple[Any, Tensor | str]
# Returns each image's probabilities or values, and whether it is out of distribution.
Forward = Callable[[list[Tensor]], list[tuple[list[float], bool]]]


@dataclass(frozen=True)
class Prediction:
    """The prediction for one image.

    `status` is `ok`, `unsure`, `unknown` or `unreadable`, and the label is empty unless it is `ok`. An unreadable
    image has an `error`. `path` is None for an image that was not a file.

    Multi-label joins its `labels` with `;`, and its confidence is that of its least sure yes or no. Regression has no
    label and no confidence, but `values` by target.
    """

    path: str | None
    label: str
    confidence: float | None
    status: str
    error: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict, repr=False)
    labels: tuple[str, ...] = field(default=(), repr=False)
    values: dict[str, float] = field(default_factory=dict)


class ModelDescription(Protocol):
    """The part of an `Architecture` that an exported file's metadata has too."""

    pixel_range: PixelRange | None
    thresholds: list[float] | None
    target_offsets: list[float] | None


class Predictor(ABC):
    """A model that labels images."""

    architecture: ModelDescription

    @property
    @abstractmethod
    def classes(self) -> list[str]:
        """The names of the classes, or of a regression's targets."""

    @property
    @abstractmethod
    def task(self) -> Task:
        """The kind of prediction that the model makes."""

    @property
    @abstractmethod
    def image_size(self) -> Size | None:
        """The height and width to which images are resized as they are decoded, or None if they keep their own."""

    @property
    def _leaves_cores_free(self) -> bool:
        """Whether the model runs on an accelerator, so that the next batch can be decoded meanwhile."""
        return False

    @abstractmethod
    def _make_forward(self, tta: bool, unknown: bool, may_speed_up: bool) -> Forward:
        """Return the function that runs one stream's batches. Refuse an option that this model lacks."""

    def predict(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        tta: bool = False,
        min_confidence: float = 0.0,
        unknown: bool = False,
        engine: Literal["auto", "fp32"] = "auto",
    ) -> list[Prediction]:
        """Return one prediction for each image, in order.

        It takes paths, folders, shards, a file's bytes, binary file objects, PIL images, arrays or tensors.
        The options are those of `stream`.
        """
        return list(
            self.stream(images, batch_size, tta=tta, min_confidence=min_confidence, unknown=unknown, engine=engine)
        )

    def stream(
        self,
        images: Any,
        batch_size: int = 16,
        *,
        tta: bool = False,
        min_confidence: float = 0.0,
        unknown: bool = False,
        engine: Literal["auto", "fp32"] = "auto",
    ) -> Iterator[Prediction]:
        """Yield what `predict` returns, while holding only a batch or two in memory.

        Args:
            images: As for `predict`.
            batch_size: Images in each forward pass.
            tta: Average over the picture and a closer crop of it, each also flipped if training allowed that.
            min_confidence: Below this, the status is `unsure`.
            unknown: Give the status `unknown` to out-of-distribution images.
            engine: auto lets a CPU run many images in bf16 or int8, and runs close decisions again in fp32.
        """
        check_batch_size(batch_size)
        predictor = BatchPredictor(self, tta=tta, min_confidence=min_confidence, unknown=unknown, engine=engine)
        batches = decode_batches(self, each_image(images), batch_size)
        return (prediction for batch in batches for prediction in predictor.predict(batch))


class BatchPredictor:
    """Predicts one stream of decoded batches, with the options of `Predictor.stream`. It is not thread-safe."""

    def __init__(self, model: Predictor, *, tta: bool, min_confidence: float, unknown: bool, engine: str) -> None:
        check_engine(engine)
        if not 0 <= min_confidence <= 1 or (min_confidence and not model.task.is_classification):
            raise InputError("min_confidence is a probability from 0 to 1, such as 0.8, and regression has none.")
        self.model = model
        self.min_confidence = min_confidence
        # These options decide by more than the label, which is all that a fast engine keeps.
        needs_fp32 = engine == "fp32" or tta or min_confidence or unknown
        self._forward = model._make_forward(tta, unknown, may_speed_up=not needs_fp32)

    def predict(self, batch: Sequence[Decoded]) -> list[Prediction]:
        """Return one prediction for each image, in order."""
        readable = [decoded for _, decoded in batch if isinstance(decoded, Tensor)]
        results = iter(self._forward(readable) if readable else ())
        predictions = []
        for source, decoded in batch:
            if isinstance(decoded, str):
                predictions.append(Prediction(path_of(source), "", None, "unreadable", error=decoded))
            else:
                predictions.append(self._to_prediction(path_of(source), *next(results)))
        return predictions

    def _to_prediction(self, path: str | None, outputs: list[float], is_unknown: bool) -> Prediction:
        model = self.model
        by_name = dict(zip(model.classes, outputs, strict=True))
        if not model.task.is_classification:
            if is_unknown:
                return Prediction(path, "", None, "unknown")
            return Prediction(path, "", None, "ok", values=by_name)

        label, confidence = model.task.predict_label(outputs, model.classes, model.architecture.thresholds)
        if is_unknown:
            return Prediction(path, "", confidence, "unknown", probabilities=by_name)
        if confidence < self.min_confidence:
            return Prediction(path, "", confidence, "unsure", probabilities=by_name)
        labels = tuple(model.task.names_in(label))
        return Prediction(path, ";".join(labels), confidence, "ok", probabilities=by_name, labels=labels)


def decode_image(model: Predictor, source: Any) -> Tensor | str:
    """Return an image's pixels as the model takes them, or the reason why it cannot be read."""
    try:
        return decode(content(source), model.image_size, model.architecture.pixel_range)
    except UnreadableError as error:
        return str(error)


def decode_batches(model: Predictor, sources: Iterator[Any], batch_size: int) -> Iterator[list[Decoded]]:
    """Decode images in several threads, while holding only a batch or two in memory."""
    decodes_ahead = model._leaves_cores_free
    with ThreadPoolExecutor(safe_threads()) as pool:

        def submit_batch() -> list[tuple[Any, Future[Tensor | str]]]:
            return [(source, pool.submit(decode_image, model, source)) for source in islice(sources, batch_size)]

        pending = submit_batch()
        while pending:
            batch = [(source, future.result()) for source, future in pending]
            if decodes_ahead:
                pending = submit_batch()
            yield batch
            if not decodes_ahead:
                pending = submit_batch()


def check_engine(engine: str) -> None:
    if engine not in ("auto", "fp32"):
        raise InputError(f"engine must be auto or fp32, not {engine!r}.")


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
