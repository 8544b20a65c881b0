"""`finetune review`, through a real server and, where there is one, a real browser."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import uvicorn
from kit import COLOURS, TINY, make_photos, make_table, rows, summary, tiny_model
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

import finetune
from finetune.errors import InputError, TrainingError
from finetune.review.decisions import Decision, claiming
from finetune.review.saving import RunSaver
from finetune.review.server import create_app
from finetune.review.session import Change, Review
from finetune.utils import files
from finetune.utils.signals import Stopped
from finetune.utils.web import configure_uvicorn

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A run in which `wrong.png` is a red image labelled green, and `copy.png` a blue one's copy labelled green."""
    base = tmp_path_factory.mktemp("noisy")
    photos = make_photos(base / "set", {"green": COLOURS["green"], "red": COLOURS["red"], MARKUP: COLOURS["blue"]})
    (photos / "red/0-0.png").rename(photos / "green/wrong.png")
    shutil.copy(photos / MARKUP / "0-1.png", photos / "green/copy.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINETUNE_CACHE", str(base / "cache"))
        return finetune.fit(photos, model=TINY, data={"image_size": 32}, out=base / "run", seed_everything=0).path


@pytest.fixture
def folder(noisy):
    return shutil.copytree(noisy, Path("run").absolute())


def open_review(folder, *unlabelled):
    return Review(folder, finetune.load(folder), [str(path) for path in unlabelled])


def find(review, ending):
    return next(index for index, name in enumerate(review.names) if name.endswith(ending))


def list_files(review, queue, *cell):
    return [Path(review.names[index]).name for index in review.list_queue(queue, *cell)]


@contextmanager
def serving(review):
    saver = RunSaver(review.run)
    server = uvicorn.Server(configure_uvicorn(create_app(review, saver, "secret")))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
            saver.stop()


def ask(port, path, body=None, token="secret", **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    headers["Content-Type"] = "application/json"
    connection.request("GET" if body is None else "POST", f"{path}?token={token}", body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_the_queues_hold_what_they_say(folder):
    review = open_review(folder)
    assert "wrong.png" in list_files(review, "issues")[:3]
    assert sorted(list_files(review, "duplicates")) == ["0-1.png", "copy.png"]
    assert "wrong.png" in list_files(review, "confusion", (review.classes.index("green"), review.classes.index("red")))
    nearest = review.describe_neighbours(find(review, "copy.png"))[0]
    assert nearest["is_copy"]
    assert nearest["label"] == [MARKUP]

    review.decide([Change(find(review, "copy.png"), Decision(None), None)])
    assert list_files(review, "duplicates") == []
    assert list_files(review, "decided") == ["copy.png"]
    assert "copy.png" not in list_files(review, "issues")


def test_the_review_computes_no_feature_again(fit, monkeypatch):
    assert fit().status == 0
    monkeypatch.setattr("finetune.cache.frozen_pass.FrozenPart._run", lambda *_: pytest.fail("The backbone ran."))
    assert len(open_review(Path("run")).names) == 42


def test_a_fine_tuned_run_is_reviewed_with_its_first_weights(fit, capsys):
    save_file(
        {name: value.contiguous() for name, value in tiny_model().feature_extractor.state_dict().items()},
        "w.safetensors",
    )
    flags = [
        "--model.pretrained=w.safetensors",
        "--model.freeze.last_blocks=1",
        "--trainer.max_epochs=1",
        "--keep=last",
    ]
    assert fit(*flags).status == 0
    open_review(Path("run"))
    assert "uses its pretrained weights" in capsys.readouterr().err


def test_unlabelled_images_leave_out_copies_of_labelled_and_test_images(run, photos, other_photos, tmp_path):
    pool = make_photos(tmp_path / "pool", each=2, seed=5)
    shutil.copy(photos / "red/0-0.png", pool / "trained.png")
    shutil.copy(other_photos / "red/1-0.png", pool / "tested.png")
    review = open_review(shutil.copytree(run.path, Path("run")), pool)
    assert sorted(list_files(review, "unlabelled")) == ["5-0.png"] * 3 + ["5-1.png"] * 3


def test_a_refit_scores_both_probes_on_the_same_images(folder):
    review = open_review(folder)
    unchanged = review.refit()
    assert unchanged["before"] == unchanged["after"]
    # A class that the first probe cannot predict shows that it is scored against the present labels.
    review.decide(
        [Change(index, Decision("crimson"), None) for index, name in enumerate(review.names) if "/red/" in name]
    )
    review.decide([Change(find(review, "copy.png"), Decision(None), None)])
    result = review.refit()
    assert result["images"] == 42
    assert result["relabelled"] == 13
    assert result["before"] < 0.7
    assert result["after"] > 0.85


def test_decisions_are_a_corrections_table_and_are_read_again(folder, noisy, other_photos):
    review = open_review(folder, other_photos)
    decisions = {"wrong.png": "=new", "copy.png": None, "red/0-3.png": "red", "red/1-0.png": "red"}
    review.decide([Change(find(review, name), Decision(label), None) for name, label in decisions.items()])
    assert [row["action"] for row in rows(folder / "corrections.csv")] == ["relabel", "drop", "keep", "add"]
    assert open_review(folder).table.decisions == review.table.decisions
    data = finetune.ImageDataModule(noisy.parent / "set", corrections=folder / "corrections.csv")
    assert data.sources.listing("train").class_counts == {"green": 14, "red": 14, MARKUP: 14, "=new": 1}


def test_a_table_with_short_paths_is_taken_up(folder):
    (folder / "corrections.csv").write_text("path;label\ngreen/wrong.png;red\n")
    review = open_review(folder)
    assert review.find_label(find(review, "wrong.png")) == "red"
    assert len(review.names) == 43


def test_what_would_lose_a_decision_is_refused(folder):
    review = open_review(folder)
    review.decide([Change(0, Decision("red"), None)])
    with pytest.raises(InputError, match="another tab"):
        review.decide([Change(1, Decision("red"), None), Change(0, Decision("green"), None)])
    with pytest.raises(InputError, match="a class 'red' already"):
        review.decide([Change(1, Decision("Red"), None)])
    with claiming(review.table.path), pytest.raises(InputError, match="reviewed already"), claiming(review.table.path):
        pass
    assert len(rows(review.table.path)) == 1
    review.table.path.write_text("path,label,my notes\n")
    with pytest.raises(TrainingError, match="Another program"):
        review.decide([Change(1, Decision("red"), None)])
    with pytest.raises(InputError, match="columns of your own"):
        open_review(folder)


def test_the_server_answers_only_its_own_page(folder):
    change = [{"id": 0, "decision": {"labels": None}}]
    with serving(open_review(folder)) as port:
        for path in ("/", "/api/state", "/images/0", "/static/app.js"):
            assert ask(port, path)[0] == 200
            assert ask(port, path, token="wrong")[0] == 403
            assert ask(port, path, Host="example.com")[0] == 403
        assert ask(port, "/api/state", Host="localhost:9000")[0] == 200
        assert ask(port, "/api/decisions", change, Origin="http://example.com")[0] == 403
        assert ask(port, "/api/decisions", change, Origin="http://127.0.0.1:1")[0] == 403
        assert ask(port, "/api/decisions", [{"id": -1, "decision": None}])[0] == 400
        for path in ("/images/43", "/images/-1", "/static/index.html", "/static/..%2Fserver.py"):
            assert ask(port, path)[0] == 404
    assert not (folder / "corrections.csv").exists()


@pytest.mark.slow
def test_a_killed_review_has_lost_nothing(folder):
    command = [sys.executable, "-m", "finetune", "review", str(folder), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = urlsplit(process.stdout.readline().split()[-1])
            change = [{"id": 0, "decision": {"labels": ["red"]}}]
            assert ask(address.port, "/api/decisions", change, address.query.removeprefix("token="))[0] == 200
        finally:
            process.kill()
    with claiming(folder / "corrections.csv"):
        assert list(open_review(folder).table.decisions.values()) == [Decision("red")]


@pytest.mark.parametrize(("stop", "status"), [(KeyboardInterrupt(), 0), (Stopped(signal.SIGTERM), 143)])
def test_a_stopped_review_says_how_to_fit_with_its_decisions(stop, status, folder, cli, monkeypatch):
    open_review(folder).decide([Change(0, Decision(None), None)])
    monkeypatch.setattr("uvicorn.Server.run", Mock(side_effect=stop))
    done = cli("review", folder, "--port=0")
    assert done.status == status
    assert "--data.corrections" in done.out


def test_the_command_of_a_second_review_keeps_the_first_ones_decisions(folder, cli):
    for name, label in (("wrong.png", "crimson"), ("copy.png", None)):
        review = open_review(folder)
        review.decide([Change(find(review, name), Decision(label), None)])
        command = shlex.split(RunSaver(folder).describe()["command"])
        assert cli(*command[1:]).status == 0
        shutil.rmtree(folder)
        folder = Path(command[-1])
    assert summary(folder)["label_edits"]["corrections"] == {"relabelled": 1, "added": 0, "dropped": 1, "confirmed": 0}


def test_a_dropped_image_is_counted_and_not_offered_again(folder, cli, other_photos):
    review = open_review(folder, other_photos)
    review.decide([Change(find(review, name), Decision(None), None) for name in ("red/1-0.png", "copy.png")])
    assert cli(*shlex.split(RunSaver(folder).describe()["command"])[1:]).status == 0
    assert "Validation images: 1 dropped before the split." in Path("run-reviewed/report.html").read_text()
    assert len(open_review(Path("run-reviewed"), other_photos).list_queue("unlabelled")) == 14


def test_what_cannot_be_reviewed_is_refused(cli, folder):
    assert "nowhere does not exist" in cli("review", "nowhere").err
    assert "holds no saved model" in cli("review", ".").err
    assert "--unlabelled: gone does not exist" in cli("review", folder, "--unlabelled", "gone", "--port=0").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli("review", folder, "--port", taken.getsockname()[1]).err


# ---- In a browser


@contextmanager
def browsing(review):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with serving(review) as port, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_context().new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
        page.goto(f"http://127.0.0.1:{port}/?token=secret")
        settle(page)
        yield page
        assert problems == []


def settle(page):
    page.locator("body[aria-busy=false]").wait_for()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def list_saved(folder):
    return [(row["action"], row["label"]) for row in rows(folder / "corrections.csv")]


def test_keys_decide_and_a_reload_keeps_the_undo(folder):
    with browsing(open_review(folder)) as page:
        predicted = page.inner_text("#prediction")
        expect(page.locator("#neighbours img")).to_have_count(6)
        press(page, "a")
        label = page.inner_text("#label")
        press(page, "k", "d", "l")
        page.keyboard.type("teal")
        press(page, "Enter")
        assert len(list_saved(folder)) == 3
        press(page, "ArrowDown", "Enter")
        assert list_saved(folder) == [("relabel", predicted), ("keep", label), ("drop", ""), ("relabel", "teal")]

        page.reload()
        settle(page)
        press(page, "u", "r")
        assert len(list_saved(folder)) == 3
        expect(page.locator("#metric")).to_contain_text("the same 42 images")

        page.click("#queue-confusion")
        expect(page.locator("#cells")).to_contain_text(MARKUP)
        assert page.locator("img[src=x]").count() == 0
        page.click("#queue-issues")
        settle(page)
        press(page, "g", "s", "k")
        assert len(list_saved(folder)) == 43


def test_a_failed_save_and_another_tabs_decision_are_shown(folder, monkeypatch):
    def fail(*_):
        raise TrainingError("The disk is full.")

    review = open_review(folder)
    with browsing(review) as page:
        first = page.get_attribute("#path", "title")
        with monkeypatch.context() as patch:
            patch.setattr(files, "write_csv", fail)
            press(page, "d")
        expect(page.locator("#error")).to_have_text("Not saved. The disk is full.")
        assert page.get_attribute("#path", "title") == first

        review.decide([Change(review.names.index(first), Decision("teal"), None)])
        press(page, "d")
        expect(page.locator("#error")).to_contain_text("another tab")
        assert list_saved(folder) == [("relabel", "teal")]


def test_multilabel_in_a_browser(tmp_path):
    data = {"image_size": 32, "table": {"label": ["red", "blue"]}}
    folder = finetune.fit(make_table(tmp_path / "set", 30), model=TINY, data=data, out="run").path
    with browsing(open_review(folder)) as page:
        before = set(page.inner_text("#label").split(", ")) - {"no labels"}
        press(page, "l", "r", "Enter", "x", "ArrowDown", "Enter", "Enter", "r")
        assert json.loads(list_saved(folder)[0][1]) == sorted(before ^ {"red", "x"})
        expect(page.locator("#metric")).to_contain_text("mean average precision")


@pytest.mark.slow
def test_the_page_saves_a_new_run(folder):
    with browsing(open_review(folder)) as page:
        press(page, "d")
        page.click("#open-save")
        expect(page.locator("#command")).to_contain_text("--data.corrections")
        page.click("#save")
        expect(page.locator("#save-message")).to_contain_text("Saved in", timeout=180_000)
    assert summary("run-reviewed")["label_edits"]["corrections"]["dropped"] == 1
