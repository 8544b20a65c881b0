"""`finetune serve`, through a real server and, where there is one, a real browser."""

import asyncio
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
import uvicorn
from kit import TINY, make_table, tiny_model
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import finetune
from finetune.inference import fast_pass
from finetune.inference.onnx_model import FileMetadata
from finetune.inference.predictor import Predictor
from finetune.serving import batcher, decoder, uploads
from finetune.serving.access import Access
from finetune.serving.server import Server, create_app
from finetune.serving.settings import Limits, Options
from finetune.tasks import MULTICLASS
from finetune.utils.web import configure_uvicorn, listen

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=document.title='run'>"
PATIENCE = 120  # seconds; it is reached only by a test that fails


def encode(colour, size=(8, 8)):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, "png")
    return buffer.getvalue()


RED = encode("red")
BLUE = encode("blue")
GREEN = encode("lime")


class Stub(Predictor):
    """It tells red from blue, fails on green, records its batches, and waits while its `gate` is closed."""

    architecture = SimpleNamespace(pixel_range=None, thresholds=None, target_offsets=None)
    classes = ("red", MARKUP)
    task = MULTICLASS
    image_size = (8, 8)

    def __init__(self):
        self.batches = []
        self.gate = threading.Event()
        self.gate.set()

    def _make_forward(self, tta, unknown, may_speed_up):
        def forward(images):
            self.batches.append(SimpleNamespace(size=len(images), tta=tta, may_speed_up=may_speed_up))
            assert self.gate.wait(PATIENCE)
            if any(image[1].max() == 255 for image in images):
                raise RuntimeError("out of memory")
            return [([0.75, 0.25] if image[0].max() == 255 else [0.25, 0.75], False) for image in images]

        return forward


@dataclass
class Answer:
    status: int
    headers: dict
    body: object


def read_answer(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, json.loads(response.read()))


@dataclass
class Client:
    port: int
    app: object = None

    def send(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return read_answer(self.send(path, body, **headers))

    def post_files(self, files, query=""):
        return self.ask(f"/predict{query}", make_form(files), Content_Type=FORM)

    def begin_upload(self, length):
        """Announce a body, and return once the server has asked for it."""
        connection = self.send("/predict", b"", Content_Length=length, Expect="100-continue")
        expected = b"HTTP/1.1 100 Continue\r\n\r\n"
        assert connection.sock.recv(len(expected), socket.MSG_WAITALL) == expected
        return connection

    @property
    def reader(self):
        return self.app.state.reader


FORM = "multipart/form-data; boundary=BOUNDARY"


def make_form(files):
    head = '--BOUNDARY\r\nContent-Disposition: form-data; name="files"; filename="{}"\r\n\r\n'
    return b"".join(head.format(name).encode() + data + b"\r\n" for name, data in files) + b"--BOUNDARY--\r\n"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def running(app):
    server = uvicorn.Server(configure_uvicorn(app))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield Client(port, app)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def serving(model, access=Access(), **limits):  # noqa: B008
    with running(create_app(model, "pets", Options(), Limits(**limits), access)) as client:
        yield client
    assert client.reader.byte_count == 0
    assert client.reader.image_count == 0


@pytest.fixture
def stub():
    return Stub()


@pytest.fixture
def enqueued(monkeypatch):
    """The jobs whose images have been decoded and queued for the model, once for each image."""
    jobs = []
    enqueue = batcher.Batcher._enqueue

    def record(self, job, decoded):
        result = enqueue(self, job, decoded)
        jobs.append(job)
        return result

    monkeypatch.setattr(batcher.Batcher, "_enqueue", record)
    return jobs


@contextmanager
def busy(client, stub):
    """Keep the model on one image, so that requests inside the block must queue. Forget the batches until then."""
    stub.batches.clear()
    stub.gate.clear()
    first = client.send("/predict", RED)
    wait_until(lambda: stub.batches)
    stub.batches.clear()
    try:
        yield
    finally:
        stub.gate.set()
    assert read_answer(first).status == 200


@pytest.fixture
def command(cli, monkeypatch):
    """Run `finetune serve` as far as starting uvicorn, and return its outcome and its application."""
    monkeypatch.delenv("FINETUNE_TOKEN", raising=False)

    def call(*args):
        apps = []
        with monkeypatch.context() as patch:
            patch.setattr("uvicorn.Server.run", lambda server, _sockets: apps.append(server.config.app))
            outcome = cli("serve", "--port=0", *args)
        return outcome, apps[0] if apps else None

    return call


@pytest.fixture(scope="module")
def runs(tmp_path_factory, run):
    """For each task, a run and an image for it."""
    base = tmp_path_factory.mktemp("served")
    table = make_table(base / "set", 24)
    folders = {"multiclass": run.path}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(base / "cache"))
        for task, columns in {"multilabel": ["red", "blue"], "regression": ["price", "share"]}.items():
            data = {"image_size": 32, "task": task, "table": {"label": columns}}
            folders[task] = finetune.fit(table, model=TINY, data=data, out=base / task, report=False).path
    return SimpleNamespace(folders=folders, images=sorted(table.parent.glob("*.png"))[:3])


# ---- Answers


def roughly(record):
    """The last digits of a number depend on the size of its batch."""
    numbers = {key: value for key, value in record.items() if isinstance(value, float)}
    return record | {key: pytest.approx(value, rel=1e-3, abs=1e-5) for key, value in numbers.items()}


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("multiclass", []),
        ("multiclass", ["--top_k=2", "--tta", "--min_confidence=0.6", "--unknown"]),
        ("multilabel", []),
        ("regression", ["--tta"]),
    ],
)
def test_the_answers_are_those_of_predict(task, flags, runs, cli, command):
    Path("cut.png").write_bytes(runs.images[0].read_bytes()[:200])
    paths = [runs.images[0], Path("cut.png"), *runs.images[1:]]
    assert cli("predict", runs.folders[task], *paths, "--output=out.jsonl", *flags).status == 0
    expected = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    with running(command(runs.folders[task], *flags)[1]) as client:
        several = client.post_files([(path, path.read_bytes()) for path in paths])
        one = client.ask("/predict", paths[0].read_bytes(), Content_Type="application/x-www-form-urlencoded")
        metadata = client.ask("/metadata").body
    assert several.status == 200
    assert several.body == [roughly(record) for record in expected]
    assert one.status == 200
    assert one.body == roughly(expected[0] | {"path": None})
    assert metadata["task"] == task
    assert metadata["columns"] == list(expected[0])


@pytest.mark.slow
def test_an_onnx_file_is_served(runs, cli, command):
    assert cli("export", runs.folders["multiclass"], "--output=model.onnx").status == 0
    assert cli("predict", "model.onnx", runs.images[0], "--output=out.jsonl").status == 0
    with running(command("model.onnx")[1]) as client:
        answer = client.ask("/predict", runs.images[0].read_bytes())
        assert client.ask("/predict?tta=true", RED).status == 400
    assert answer.body == json.loads(Path("out.jsonl").read_text()) | {"path": None}


def test_the_query_overrides_the_command_line(runs, command):
    image = runs.images[0].read_bytes()
    with running(command(runs.folders["multiclass"], "--top_k=2")[1]) as client:
        assert "label_3" in client.ask("/predict?top_k=3", image).body
        assert "label_1" not in client.ask("/predict?top_k=1", image).body
        assert list(client.ask("/predict", image).body)[-2] == "confidence_2"


def test_an_option_that_is_wrong_or_that_the_model_lacks_is_refused(runs):
    reasons = {
        "topk=2": "Did you mean 'top_k'?",
        "tta=perhaps": "tta: ",
        "min_confidence=nan": "min_confidence",
        "engine=int8": "engine: ",
        "top_k=2": "is for multiclass",
        "min_confidence=0.5": "regression has none",
        "unknown=true": "no out-of-distribution detector",
    }
    with serving(finetune.load(runs.folders["regression"])) as client:
        for query, reason in reasons.items():
            answer = client.ask(f"/predict?{query}", RED)
            assert answer.status == 400
            assert reason in answer.body["error"]


def test_a_quantized_file_refuses_fp32(stub):
    stub.architecture = FileMetadata(stub.classes, "multiclass", quantization="int8")
    with serving(stub) as client:
        refused = client.ask("/predict?engine=fp32", RED)
        assert client.ask("/predict", RED).status == 200
    assert refused.status == 400
    assert "is in int8" in refused.body["error"]


def test_a_request_with_no_readable_image_fails_with_the_reasons(stub):
    with serving(stub) as client:
        one = client.ask("/predict", RED[:45])
        several = client.post_files([("a.png", b""), ("ü.txt", b"text")])
    assert one.status == 422
    assert one.body["status"] == "unreadable"
    assert "truncated" in one.body["error"]
    assert several.status == 422
    assert {record["path"]: record["error"] for record in several.body} == {
        "a.png": "the file is empty",
        "ü.txt": "not an image in a known format",
    }


def test_nothing_in_a_request_is_opened_or_unpacked(stub):
    path = Path("red.png").absolute()
    path.write_bytes(RED)
    with zipfile.ZipFile("set.zip", "w") as archive, tarfile.open("set.tar", "w") as shard:
        archive.write(path.name)
        shard.add(path.name)
    bodies = [bytes(path), path.as_uri().encode(), Path("set.zip").read_bytes(), Path("set.tar").read_bytes()]
    with serving(stub) as client:
        for body in bodies:
            assert client.ask("/predict", body).body["error"] == "not an image in a known format"
        assert client.post_files([(path, b"")]).status == 422
        assert client.post_files([(path, BLUE)]).body[0]["label"] == MARKUP


def test_a_malformed_form_is_refused(stub):
    text_field = b'--BOUNDARY\r\nContent-Disposition: form-data; name="top_k"\r\n\r\n3\r\n--BOUNDARY--\r\n'
    reasons = {
        text_field: "'top_k' is not a file",
        make_form([("a", RED), ("b", RED)])[:-30]: "ends before its closing boundary",
        make_form([]): "multipart body",
        RED: "cannot be read",
    }
    with serving(stub) as client:
        for body, reason in reasons.items():
            answer = client.ask("/predict", body, Content_Type=FORM)
            assert answer.status == 400
            assert reason in answer.body["error"]
        assert "boundary" in client.ask("/predict", RED, Content_Type="multipart/form-data").body["error"]


def test_openapi_describes_the_real_bodies(stub):
    with serving(stub) as client:
        schema = client.ask("/openapi.json").body
        prediction = client.ask("/predict", RED).body
    operation = schema["paths"]["/predict"]["post"]
    assert operation["requestBody"]["content"].keys() == {"multipart/form-data", "application/octet-stream"}
    assert [parameter["name"] for parameter in operation["parameters"]] == list(vars(Options()))
    assert schema["components"]["schemas"]["Prediction"]["required"] == list(prediction)
    assert "onerror" not in json.dumps(schema)  # it needs no token, so it must not name the classes


# ---- Batches


def test_concurrent_requests_share_batches_and_get_their_own_answers(stub, enqueued):
    with serving(stub, batch_size=4) as client:
        with busy(client, stub):
            connections = [client.send(f"/predict?top_k={1 + index % 2}", (RED, BLUE)[index % 2]) for index in range(6)]
            damaged = client.ask("/predict", RED[:45])
            wait_until(lambda: len(enqueued) == 7)
            assert client.ask("/health").body == {"status": "ok"}
        labels = [read_answer(connection).body["label"] for connection in connections]
    assert labels == ["red", MARKUP] * 3
    assert damaged.status == 422
    assert [batch.size for batch in stub.batches] == [4, 2]


def test_requests_with_other_options_get_their_own_batch(stub, enqueued):
    with serving(stub) as client:
        with busy(client, stub):
            connections = [client.send(f"/predict?{query}", RED) for query in ("tta=1", "min_confidence=0.9", "tta=1")]
            wait_until(lambda: len(enqueued) == 4)
        statuses = [read_answer(connection).body["status"] for connection in connections]
    assert statuses == ["ok", "unsure", "ok"]
    assert {batch.tta: batch.size for batch in stub.batches} == {True: 2, False: 1}


def test_a_fast_engine_is_used_only_under_load(stub, enqueued):
    def may_speed_up(count, query=""):
        stub.batches.clear()
        assert client.post_files([("a", RED)] * count, query).status == 200
        return {batch.may_speed_up for batch in stub.batches}

    with serving(stub, batch_size=4) as client:
        with busy(client, stub):
            connections = [client.send("/predict", RED) for _ in range(2)]
            wait_until(lambda: len(enqueued) == 3)
        assert [read_answer(connection).status for connection in connections] == [200, 200]
        assert [batch.may_speed_up for batch in stub.batches] == [True]
        assert may_speed_up(1) == {False}
        assert may_speed_up(4) == {False}
        assert may_speed_up(5) == {True}
        assert may_speed_up(5, "?engine=fp32") == {False}


def test_the_engine_is_not_chosen_on_copies_of_one_image(monkeypatch):
    monkeypatch.setattr(fast_pass, "is_large_job", lambda *_: True)
    monkeypatch.setattr(fast_pass, "list_fast_engines", lambda _: [])
    stream = fast_pass.FastPass(tiny_model().eval())
    images = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8)
    with torch.no_grad():
        for batch in (images[[0] * 16], images):
            stream.compute_logits(batch)
        assert stream.engine is None
        stream.compute_logits(images)
    assert stream.engine is not None


def test_a_model_error_fails_only_its_batch(stub, enqueued):
    with serving(stub, batch_size=2) as client:
        with busy(client, stub):
            connections = []
            for image in (GREEN, RED, BLUE):
                connections.append(client.send("/predict", image))
                wait_until(lambda: len(enqueued) == 1 + len(connections))
        answers = [read_answer(connection) for connection in connections]
    assert [answer.status for answer in answers] == [500, 500, 200]
    assert "out of memory" in answers[0].body["error"]


def test_the_work_of_a_client_that_has_gone_is_skipped(stub, enqueued, capfd):
    with serving(stub) as client:
        with busy(client, stub):
            waiting = client.send("/predict", RED)
            uploading = client.begin_upload(len(RED))
            wait_until(lambda: len(enqueued) == 2)
            waiting.close()
            uploading.close()
            wait_until(lambda: enqueued[1].is_abandoned)
        wait_until(lambda: client.reader.image_count == 0)
    assert stub.batches == []
    assert "Traceback" not in capfd.readouterr().err


# ---- Limits


def test_a_large_body_is_refused_however_it_is_sent(stub):
    with serving(stub, max_body=1000) as client:
        answers = [
            client.ask("/predict", b"", Content_Length=10**12, Expect="100-continue"),
            client.ask("/predict", iter([RED, bytes(1000)])),
            client.ask("/predict", iter([make_form([("a", RED)] * 20)]), Content_Type=FORM),
        ]
        assert client.ask("/predict", iter([RED, bytes(1000 - len(RED))])).status == 200
    assert [answer.status for answer in answers] == [413] * 3
    assert all("1 KB" in answer.body["error"] for answer in answers)


def test_a_client_that_sends_everything_before_it_reads_gets_the_refusal(stub, monkeypatch):
    monkeypatch.setattr("finetune.serving.draining._STALLED_SECONDS", PATIENCE)
    with serving(stub, max_body=1000) as client:
        assert client.ask("/predict", bytes(20_000_000), Connection="close").status == 413


def test_too_many_pixels_are_refused_from_the_header(stub):
    many_bands = io.BytesIO()
    tifffile.imwrite(many_bands, np.zeros((8, 8, 40), np.uint16), photometric="minisblack", planarconfig="contig")
    headers_only = [encode("red", (11, 10))[:45], b"P6 20000 20000 255 "]
    with serving(stub, max_pixels=100) as client:
        for body in (*headers_only, many_bands.getvalue()):
            answer = client.ask("/predict", body)
            assert answer.status == 413
            assert "more than 100 pixels" in answer.body["error"]
        mixed = client.post_files([("large", headers_only[0]), ("small", encode("red", (10, 10)))])
    assert mixed.status == 200
    assert [record["status"] for record in mixed.body] == ["unreadable", "ok"]


@pytest.mark.parametrize(("image_size", "decoded_count"), [((8, 8), 6), (None, 2)])
def test_few_images_are_in_memory_at_their_full_size(stub, enqueued, monkeypatch, image_size, decoded_count):
    stub.image_size = image_size
    measured = []
    measure = decoder.Decoder.measure

    async def record(self, data):
        measured.append(await measure(self, data))
        return measured[-1]

    monkeypatch.setattr(decoder.Decoder, "measure", record)
    with serving(stub, max_pixels=64) as client:
        with busy(client, stub):
            connection = client.send("/predict", make_form([("a", RED)] * 5), Content_Type=FORM)
            wait_until(lambda: len(measured) == 6 and len(enqueued) >= decoded_count)
            assert client.ask("/predict", b"junk").status == 422  # it passes any work left in the decoder's threads
            assert len(enqueued) == decoded_count
        assert [record["label"] for record in read_answer(connection).body] == ["red"] * 5


def test_a_full_queue_answers_503_until_it_has_room(stub):
    with serving(stub, batch_size=2, max_queue=2) as client:
        with busy(client, stub):
            assert client.post_files([("a", RED)] * 2).status == 503
            assert client.post_files([("a", RED)] * 3).status == 413
            second = client.send("/predict", RED)
            wait_until(lambda: client.reader.image_count == 2)
            refused = client.ask("/predict", RED)
            assert client.ask("/health").status == 200
        assert read_answer(second).status == 200
        assert client.post_files([("a", RED)] * 2).status == 200
    assert refused.status == 503
    assert refused.headers["Retry-After"] == "1"


def test_the_bytes_of_all_uploads_are_limited(stub):
    body = RED.ljust(1000, b"\0")
    with serving(stub, max_body=1000) as client:
        connections = [client.begin_upload(1000) for _ in range(8)]
        for connection in connections:
            connection.send(body[:-1])
        wait_until(lambda: client.reader.byte_count == 8 * 999)
        assert client.ask("/predict", RED).status == 503
        for connection in connections:
            connection.send(body[-1:])
            assert read_answer(connection).status == 200


def test_a_stalled_upload_is_given_up(stub, monkeypatch):
    monkeypatch.setattr(uploads, "_STALLED_SECONDS", 0.01)
    with serving(stub) as client:
        assert client.ask("/predict", b"", Content_Length=len(RED)).status == 408


# ---- Access


@pytest.mark.parametrize("flags", [[], ["--token=0123"]])
def test_the_token_guards_the_model_and_not_the_health_check(run, command, monkeypatch, flags):
    monkeypatch.setenv("FINETUNE_TOKEN", "overridden" if flags else "0123")
    with running(command(run.path, *flags)[1]) as client:
        for header in ("", "Bearer 012", "Bearer ü", "Basic 0123", "Bearer overridden"):
            assert client.ask("/predict", RED, Authorization=header).status == 401
        assert client.ask("/metadata").headers["WWW-Authenticate"] == "Bearer"
        assert client.ask("/predict", RED, Authorization="Bearer 0123").status == 200
        assert client.ask("/health").status == 200


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        (Access(), {"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"}, 200),
        (Access(), {"Host": "[::1]"}, 200),
        (Access(), {"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, 403),
        (Access(), {"Origin": "https://other.test"}, 403),
        (Access(), {"Origin": "null"}, 403),
        (Access(token="a"), {"Host": "proxy.test", "Authorization": "Bearer a"}, 200),
        (Access(is_loopback=False), {"Host": "container:8000"}, 200),
        (Access(is_loopback=False, allowed_hosts={"proxy.test"}), {"Host": "rebound.test"}, 403),
        (Access(allowed_hosts={"proxy.test"}), {"Host": "proxy.test"}, 200),
        (Access(allowed_hosts={"proxy.test"}), {"Origin": "https://proxy.test"}, 200),
    ],
)
def test_other_sites_are_refused_with_the_fix(stub, access, headers, status):
    with serving(stub, access) as client:
        answer = client.ask("/predict", RED, **headers)
        assert client.ask("/health", **headers).status == 200
    assert answer.status == status
    assert status == 200 or "--allowed_hosts" in answer.body["error"]


# ---- The command


def test_listening_beyond_loopback_without_a_token_is_warned_of(run, command):
    local, _ = command(run.path)
    assert local.out.startswith("Serving at http://127.0.0.1:")
    assert "warning" not in local.err
    assert "warning: Anyone who can reach" in command(run.path, "--host=0.0.0.0")[0].err
    assert "warning" not in command(run.path, "--host=0.0.0.0", "--token=a")[0].err


def test_a_bad_setting_is_refused_before_serving(run, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        reasons = {
            f"--port={taken.getsockname()[1]}": "cannot listen",
            "--port=70000": "--port must be",
            "--token=": "--token must be",
            "--allowed_hosts=https://proxy.test": "no scheme or port",
            "--max_body=lots": "is not a size",
            "--max_pixels=300000000": "at most 250000000",
            "--max_queue=4": "raise --max_queue",
            "--batch_size=0": "--batch_size must be at least 1",
            "--top_k=0": "--top_k must be",
            "--min_confidence=2": "from 0 to 1",
        }
        for flag, reason in reasons.items():
            outcome, _ = command(run.path, flag)
            assert outcome.status == 2
            assert reason in outcome.err


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def stopping(run, number):
    """Start the command and an upload, and send a signal. Yield the process and the upload once it has been heeded."""
    arguments = [sys.executable, "-m", "finetune", "serve", run.path, "--port=0"]
    env = {name: value for name, value in os.environ.items() if name != "FINETUNE_TOKEN"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            client = Client(int(process.stdout.readline().rpartition(":")[2]))
            with closing(client.begin_upload(len(RED))) as connection:
                process.send_signal(number)
                wait_until(lambda: not is_listening(client.port))
                yield process, connection
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 0, marks=pytest.mark.slow)]
)
def test_a_signal_lets_the_requests_under_way_finish(run, number, status):
    with stopping(run, number) as (process, connection):
        connection.send(RED)
        assert read_answer(connection).body["status"] == "ok"
        assert process.wait(PATIENCE) == status
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_a_second_ctrl_c_drops_the_requests_quietly(run):
    with stopping(run, signal.SIGINT) as (process, connection):
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
        assert b" 408 " not in connection.sock.recv(100)  # it did not wait for the upload to count as stalled
        assert "Traceback" not in process.stderr.read()


def test_a_second_ctrl_c_does_not_wait_for_open_connections():
    server = Server(configure_uvicorn(None))
    server.servers = [Mock(wait_closed=lambda: pytest.fail("From Python 3.12, this waits for every connection."))]
    for _ in range(2):
        server.handle_exit(signal.SIGINT, None)
    asyncio.run(server.shutdown())


# ---- In a browser


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def browsing(browser, client):
    """Open the page. It must raise no error, and a request to anywhere else is blocked and fails the test."""
    address = f"http://127.0.0.1:{client.port}/"
    problems = []

    def block(route):
        problems.append(route.request.url)
        route.abort()

    with browser.new_context() as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.route(lambda url: not url.startswith(address), block)
        page.goto(address)
        yield page
    assert problems == []


def choose(page, files):
    expect(page.locator("#drop")).to_be_visible()
    page.set_input_files("#files", [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files])


def test_the_page_asks_for_the_token_and_shows_names_as_text(browser, stub):
    with serving(stub, Access(token="secret")) as client, browsing(browser, client) as page:
        page.fill("#token", "wrong")
        page.press("#token", "Enter")
        expect(page.locator("#error")).to_have_text("That is not the server's token.")
        page.fill("#token", "secret")
        page.press("#token", "Enter")
        choose(page, [(MARKUP, BLUE), ("notes.txt", b"text")])
        expect(page.locator("article h2")).to_have_text([MARKUP, "Unreadable: not an image in a known format"])
        assert page.locator(".file").all_inner_texts() == [MARKUP, "notes.txt"]
        assert page.locator("td").all_inner_texts() == [MARKUP, "", "75.0%", "red", "", "25.0%"]
        assert page.locator("img").count() == 0


@pytest.mark.parametrize(("task", "names"), [("multilabel", {"red", "blue"}), ("regression", {"price", "share"})])
def test_the_page_shows_every_label_or_target(browser, runs, task, names):
    with serving(finetune.load(runs.folders[task])) as client, browsing(browser, client) as page:
        choose(page, [("photo.png", runs.images[0].read_bytes())])
        expect(page.locator("tr")).to_have_count(2)
        assert set(page.locator("td:first-child").all_inner_texts()) == names
