"""The server's throughput beside that of `predict`, its latency, and its memory over many requests.

python benchmarks/serve.py ../shared throughput memory
"""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import median, quantiles

from harness import FINETUNE, RESNET, draw_subset, fit, run_measures, write_table

import finetune
from finetune.utils.system import threads_within_quota

_CLIENTS = 16
_TRAINING_IMAGES = 180
_WARM_UP_IMAGES = 64  # enough for both sides to choose their engine
_LONE_REQUESTS = 12
_ROUNDS = 3
_ROUND_SECONDS = 6
_MEMORY_REQUESTS = 10_000
_MEMORY_READINGS = 10
_DAMAGED_EVERY = 50


@dataclass(frozen=True)
class Answer:
    status: int
    label: str
    seconds: float


@contextmanager
def serving(run: Path, *flags: str) -> Iterator[tuple[int, int]]:
    """Start `finetune serve`, and yield its port and its process id."""
    command = [FINETUNE, "serve", run, "--port=0", "--device=cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2]), process.pid
        finally:
            process.terminate()


def send_all(port: int, bodies: list[bytes], client_count: int = _CLIENTS) -> list[Answer]:
    """Post one image in each request. Every client keeps its connection, and sends as soon as it has an answer."""
    unsent: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
    for item in enumerate(bodies):
        unsent.put(item)
    answers = {}

    def run_client(_number: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            while True:
                try:
                    index, body = unsent.get_nowait()
                except Empty:
                    return
                started = time.perf_counter()
                connection.request("POST", "/predict", body)
                response = connection.getresponse()
                label = json.loads(response.read())["label"]
                answers[index] = Answer(response.status, label, time.perf_counter() - started)

    with ThreadPoolExecutor(client_count) as clients:
        list(clients.map(run_client, range(client_count)))
    return [answers[index] for index in range(len(bodies))]


def compare(run: Path, photos: list[Path], engine: str) -> str:
    """Time `predict`'s stream and the server on the same photos in turns, so that slow spells hit both alike."""
    with threads_within_quota(), serving(run, f"--engine={engine}") as (port, _):
        stream = finetune.load(run).stream(cycle(photos), engine=engine)
        bodies = cycle([path.read_bytes() for path in photos])
        send_all(port, list(islice(bodies, _WARM_UP_IMAGES)))
        list(islice(stream, _WARM_UP_IMAGES))

        labels = []
        answers = []
        predict_seconds = 0.0
        serve_seconds = 0.0
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            while time.perf_counter() - started < _ROUND_SECONDS:
                labels += [prediction.label for prediction in islice(stream, _CLIENTS)]
            predict_seconds += time.perf_counter() - started
            started = time.perf_counter()
            answers += send_all(port, list(islice(bodies, len(labels) - len(answers))))
            serve_seconds += time.perf_counter() - started
        lone_answers = send_all(port, list(islice(bodies, _LONE_REQUESTS)), client_count=1)

    assert {answer.status for answer in answers} == {200}
    same_count = sum(answer.label == label for answer, label in zip(answers, labels, strict=True))
    percentiles = quantiles([1000 * answer.seconds for answer in answers], n=100, method="inclusive")
    lone_median = median(1000 * answer.seconds for answer in lone_answers)
    return (
        f"predict {len(labels) / predict_seconds:.1f} images/s, serve {len(answers) / serve_seconds:.1f}, "
        f"ratio {predict_seconds / serve_seconds:.2f} (target 0.8); "
        f"latency median {percentiles[49]:.0f} ms, p99 {percentiles[98]:.0f} ms, alone {lone_median:.0f} ms; "
        f"same label for {same_count} of {len(answers)}"
    )


def throughput(tasks: Path, scratch: Path) -> None:
    """Compare the server, under 16 clients on the same cores, with `predict` at the same `--engine`."""
    photos = _list_photos(tasks)
    default = _fit(tasks, scratch / "default")
    resnet = _fit(tasks, scratch / "resnet18", RESNET)
    for run, engine in ((default, "auto"), (default, "fp32"), (resnet, "auto")):
        # Each gets a fresh process, as a fast engine changes how its process allocates memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(f"{run.name}, {engine}: {process.submit(compare, run, photos, engine).result()}", flush=True)


def memory(tasks: Path, scratch: Path) -> None:
    """Read the server's resident memory as it answers 10,000 requests, of which some are damaged."""
    run = _fit(tasks, scratch / "small", RESNET, "--data.image_size=48")
    images = [path.read_bytes() for path in _list_photos(tasks)]
    images[::_DAMAGED_EVERY] = [image[: len(image) // 2] for image in images[::_DAMAGED_EVERY]]
    bodies = cycle(images)
    megabytes = []
    with serving(run) as (port, process_id):
        for _ in range(_MEMORY_READINGS):
            answers = send_all(port, list(islice(bodies, _MEMORY_REQUESTS // _MEMORY_READINGS)))
            assert {answer.status for answer in answers} == {200, 422}
            status = Path(f"/proc/{process_id}/status").read_text()
            megabytes.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000)
    readings = ", ".join(f"{reading:.0f}" for reading in megabytes)
    print(f"Resident MB after every {_MEMORY_REQUESTS // _MEMORY_READINGS:,} requests: {readings}")


def _list_photos(tasks: Path) -> list[Path]:
    """Return the test photos with their classes mixed, as a server would meet them."""
    return sorted(draw_subset(tasks / "trash/test", None, seed=0), key=lambda path: path.stem[::-1])


def _fit(tasks: Path, run: Path, *flags: str) -> Path:
    if not (run / "model.json").exists():
        table = write_table(run.with_suffix(".csv"), draw_subset(tasks / "trash/train", _TRAINING_IMAGES, seed=0))
        fit(table, run, "--report=false", *flags)
    return run


if __name__ == "__main__":
    run_measures(__doc__, {"throughput": throughput, "memory": memory})
