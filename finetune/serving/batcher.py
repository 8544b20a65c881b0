"""Predicting the images of concurrent requests in shared batches.

An image is decoded as soon as it arrives, and then waits for the model. The model runs in one thread, and each time
takes all the waiting images that fit in a batch. So batches grow with the load, and a lone request waits for nothing.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from finetune.errors import first_line
from finetune.inference.predictor import BatchPredictor, Decoded, Prediction, Predictor
from finetune.serving.decoder import Decoder
from finetune.serving.settings import Limits, Options
from finetune.serving.uploads import Upload
from finetune.utils.console import warn

_LINGER_SECONDS = 0.05  # the longest that a batch waits for images that are still being decoded
_WARM_UP_SIZE = (224, 224)  # for a model that takes any size
_PLAIN_OPTIONS = Options()  # only these allow a fast engine


@dataclass(eq=False)
class Job:
    """One request's work. The rest of it is skipped once its client has gone or the model has failed on it."""

    uploads: list[Upload]
    options: Options
    is_abandoned: bool = False
    failure: str | None = None

    @property
    def is_wanted(self) -> bool:
        return not self.is_abandoned and self.failure is None


@dataclass(eq=False)
class _WaitingImage:
    """A decoded image. Images share a batch if their `options` are equal."""

    job: Job
    options: Options
    decoded: Decoded
    result: asyncio.Future[Prediction | None]


def make_predictor(model: Predictor, options: Options) -> BatchPredictor:
    """Return a predictor with these options. It raises an `InputError` for one that the model lacks."""
    return BatchPredictor(
        model, tta=options.tta, min_confidence=options.min_confidence, unknown=options.unknown, engine=options.engine
    )


class Batcher:
    """Decodes and predicts jobs. Its coroutines must all run on one event loop."""

    def __init__(self, model: Predictor, limits: Limits) -> None:
        self._model = model
        self._batch_size = limits.batch_size
        self._decoder = Decoder(model, limits)
        self._model_thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._fast_predictor = make_predictor(model, _PLAIN_OPTIONS)  # it keeps its engine from batch to batch
        self._job_count = 0
        self._decoding_count = 0
        self._waiting: list[_WaitingImage] = []
        self._has_decoded = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None

    def warm_up(self, options: Options) -> None:
        """Predict a blank image, so that the first request does not wait for the model's lazy set-up."""
        blank = torch.zeros(3, *(self._model.image_size or _WARM_UP_SIZE), dtype=torch.uint8)
        self._model_thread.submit(make_predictor(self._model, options).predict, [(None, blank)]).result()

    def close(self) -> None:
        """End the threads."""
        self._decoder.close()
        self._model_thread.shutdown(cancel_futures=True)

    async def predict(self, job: Job) -> list[Prediction]:
        """Return one prediction for each of a job's images, in order. Some are missing if it is no longer wanted."""
        self._job_count += 1
        try:
            results = await asyncio.gather(*(self._predict_image(job, upload) for upload in job.uploads))
        finally:
            self._job_count -= 1
        return [prediction for prediction in results if prediction is not None]

    async def _predict_image(self, job: Job, upload: Upload) -> Prediction | None:
        async with AsyncExitStack() as reservation:
            self._decoding_count += 1
            try:
                pixels = await self._decode(job, upload, reservation)
            finally:
                self._decoding_count -= 1
                self._has_decoded.set()
            if pixels is None:
                return None
            if isinstance(pixels, str):
                return Prediction(upload.name, "", None, "unreadable", error=pixels)
            if self._model.image_size is not None:
                await reservation.aclose()  # the image has been resized, so its full size is out of memory
            return await self._enqueue(job, (upload.name, pixels))

    async def _decode(self, job: Job, upload: Upload, reservation: AsyncExitStack) -> Tensor | str | None:
        """Return the pixels, the reason why there are none, or None if the job is no longer wanted."""
        pixel_count = await self._decoder.measure(upload.data)
        if isinstance(pixel_count, str):
            return pixel_count
        await reservation.enter_async_context(self._decoder.reserving(pixel_count))
        if not job.is_wanted:
            return None
        return await self._decoder.decode(upload.data)

    def _enqueue(self, job: Job, decoded: Decoded) -> asyncio.Future[Prediction | None]:
        result = asyncio.get_running_loop().create_future()
        options = replace(job.options, top_k=1)  # top_k changes only what is said of a prediction
        self._waiting.append(_WaitingImage(job, options, decoded, result))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run_batches())
        return result

    async def _run_batches(self) -> None:
        while self._waiting:
            await self._linger()
            if batch := self._take_batch():
                await self._run_batch(batch)

    async def _linger(self) -> None:
        """Wait briefly for images that are being decoded. On a CPU, they and the model would slow each other down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self._decoding_count and len(self._waiting) < self._batch_size:
                    self._has_decoded.clear()
                    await self._has_decoded.wait()

    def _take_batch(self) -> list[_WaitingImage]:
        """Remove from the queue the oldest image, the next ones with its options, and all that are not wanted."""
        batch: list[_WaitingImage] = []
        remaining = []
        for image in self._waiting:
            if not image.job.is_wanted:
                _resolve(image, None)
            elif not batch or (len(batch) < self._batch_size and image.options == batch[0].options):
                batch.append(image)
            else:
                remaining.append(image)
        self._waiting = remaining
        return batch

    async def _run_batch(self, batch: list[_WaitingImage]) -> None:
        try:
            predictor = self._choose_predictor(batch[0])
            work = self._model_thread.submit(predictor.predict, [image.decoded for image in batch])
            predictions = await asyncio.wrap_future(work)
        except Exception as error:  # such as a GPU that is out of memory; the next batch may well succeed
            failure = f"The model failed on a batch of {len(batch)}: {first_line(error)}."
            warn(failure)
            for image in batch:
                image.job.failure = failure
                _resolve(image, None)
        else:
            for image, prediction in zip(batch, predictions, strict=True):
                _resolve(image, prediction)

    def _choose_predictor(self, image: _WaitingImage) -> BatchPredictor:
        """Use a fast engine only under load, as `predict` uses one only for many images."""
        is_small_and_alone = self._job_count == 1 and len(image.job.uploads) <= self._batch_size
        if image.options == _PLAIN_OPTIONS and not is_small_and_alone:
            return self._fast_predictor
        return make_predictor(self._model, replace(image.options, engine="fp32"))


def _resolve(image: _WaitingImage, prediction: Prediction | None) -> None:
    if not image.result.cancelled():  # a forced shutdown cancels the requests
        image.result.set_result(prediction)
