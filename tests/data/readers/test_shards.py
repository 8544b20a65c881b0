"""WebDataset tar shards."""

import io
import json
import os
import tarfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from kit import COLOURS, changed, rows, summary, tiny_data

import finetune
from finetune.data.readers.stored_names import images_named


def write_shard(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


@pytest.fixture
def shards(photos, tmp_path):
    """The photos, in their order, in shards of unequal length."""
    (tmp_path / "shards").mkdir()
    paths = sorted(photos.glob("*/*"))
    for number, part in enumerate([paths[:5], paths[5:30], paths[30:]]):
        members = []
        for path in part:
            key, label = f"{path.parent.name}/{path.stem}", path.parent.name
            labelled = (f"{key}.json", json.dumps({"label": label})) if number else (f"{key}.cls", label)
            members += [(f"{key}.png", path.read_bytes()), (labelled[0], labelled[1].encode())]
        write_shard(tmp_path / f"shards/part-{number:02}.tar", members)
    return tmp_path / "shards"


def test_shards_train_the_very_model_that_their_files_do(fit, cli, shards):
    flags = ["--model.train_bn=true", "--trainer.max_epochs=1", "--model.head.solve=false", "--model.cache=false"]
    assert fit(*flags, "--out=files").status == 0
    done = fit(*flags, "--data.train=shards/part-{00..02}.tar", "--data.num_workers=2")
    assert done.status == 0, done.err
    assert not changed(finetune.load("run"), finetune.load("files").state_dict())
    assert "on 6 images" in cli("validate", "run").out
    assert cli("predict", "run", shards, "--output=out.csv").status == 0
    assert [row["path"] for row in rows("out.csv")][:1] == [f"{shards}/part-00.tar#blue/0-0.png"]
    assert len({row["path"] for row in rows("out.csv")}) == 42


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_has_each_sample_once(workers, shards):
    loader = tiny_data(shards, val=0, augment="none", num_workers=workers).train_dataloader()
    images, labels = map(torch.cat, zip(*loader, strict=True))
    assert (len(images.unique(dim=0)), Counter(labels.tolist())) == (42, {0: 14, 1: 14, 2: 14})


def test_shards_by_url(fit, shards):
    for path in shards.iterdir():
        fsspec.filesystem("memory").pipe(f"/bucket/{path.name}", path.read_bytes())
    assert finetune.ImageDataModule("memory://bucket/*.tar").classes == list(COLOURS)

    class Ranges(SimpleHTTPRequestHandler):
        def do_GET(self):
            content = Path(self.translate_path(self.path)).read_bytes()
            start, end = map(int, self.headers.get("Range", f"bytes=0-{len(content)}")[6:].split("-"))
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", len(content[start : end + 1]))
            self.end_headers()
            self.wfile.write(content[start : end + 1])

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Ranges, directory=shards)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/part-{{00..02}}.tar"
        done = fit(
            "--data.train",
            url,
            "--data.num_workers=1",
            "--model.train_bn=true",
            "--trainer.max_epochs=1",
            "--model.cache=false",
        )
        server.shutdown()
    assert done.status == 0, done.err
    assert (summary()["train"]["images"], url in Path("run/config.yaml").read_text()) == (36, True)


def test_a_folder_of_shards_may_start_with_a_tilde(shards, monkeypatch):
    monkeypatch.setenv("HOME", str(shards.parent))
    assert finetune.ImageDataModule("~/shards").classes == list(COLOURS)


@pytest.mark.parametrize("name", ["lost+found", "@eaDir", "__MACOSX"])
def test_a_system_folder_beside_the_shards_is_ignored(name, shards):
    (shards / name).mkdir()
    assert finetune.ImageDataModule(shards).classes == list(COLOURS)


def test_a_link_to_itself_beside_the_shards_is_ignored(shards):
    (shards / "loop").symlink_to("loop")
    assert finetune.ImageDataModule(shards).classes == list(COLOURS)


@pytest.mark.parametrize("name", ["part.tar?signature=1", "download?id=1"])
def test_stored_names_lead_back_to_a_shard_whose_url_has_a_query(name, shards):
    fsspec.filesystem("memory").pipe(f"/signed/{name}", (shards / "part-01.tar").read_bytes())
    listed = finetune.ImageDataModule(f"memory://signed/{name}").sources.listing("train").images
    assert len(listed) == 25
    assert images_named(map(str, listed)) == listed


@pytest.mark.parametrize("name", ["x.tar#1/a.png", "x.tar#1.png", "x.tar#1/y.tar#2/a.png"])
def test_a_path_that_only_looks_like_a_shard_member_stays_a_path(name, tmp_path):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert images_named([str(path)]) == [str(path)]


def test_a_deleted_file_in_a_folder_named_like_a_shard_stays_a_path(tmp_path):
    (tmp_path / "x.tar#1").mkdir()
    name = str(tmp_path / "x.tar#1/gone.png")
    assert images_named([name]) == [name]


def test_a_shard_and_its_member_may_be_in_folders_named_like_shards(tmp_path):
    shard = tmp_path / "x.tar#1/part.tar"
    shard.parent.mkdir()
    write_shard(shard, [("y.tar#2/a.png", b"pixels")])
    (image,) = images_named([f"{shard}#y.tar#2/a.png"])
    assert image.load() == b"pixels"


def test_a_stored_name_reports_a_shard_that_is_gone(tmp_path):
    with pytest.raises(finetune.InputError, match=r"gone\.tar does not exist"):
        images_named([f"{tmp_path}/gone.tar#a.png"])


class Bucket(MemoryFileSystem):
    """Object storage that counts its requests."""

    protocol = "bucket"
    requests = Counter()  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def info(self, path, **options):
        self.requests["info"] += 1
        return super().info(path, **options)

    def _open(self, path, *args, **options):
        self.requests["open"] += 1
        return super()._open(path, *args, **options)


@pytest.fixture
def bucket(shards):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    for path in shards.iterdir():
        Bucket().pipe(f"/indexed/{path.name}", path.read_bytes())
    Bucket.requests.clear()
    return "bucket://indexed/part-{00..02}.tar"


def test_a_restart_makes_one_request_for_each_shard(bucket):
    first = finetune.ImageDataModule(bucket).sources.listing("train")
    assert Bucket.requests == {"info": 3, "open": 3}
    Bucket.requests.clear()
    again = finetune.ImageDataModule(bucket).sources.listing("train")
    assert Bucket.requests == {"info": 3}
    assert again == first


def test_a_changed_shard_or_a_damaged_index_is_read_again(bucket, photos, tmp_path):
    assert finetune.ImageDataModule(bucket).classes == list(COLOURS)
    write_shard("new.tar", [("a.png", (photos / "red/0-0.png").read_bytes()), ("a.cls", b"pink")])
    Bucket().pipe("/indexed/part-00.tar", Path("new.tar").read_bytes())
    assert "pink" in finetune.ImageDataModule(bucket).classes
    for index in (tmp_path / "cache").rglob("*.index"):
        os.truncate(index, 20)
    Bucket.requests.clear()
    assert "pink" in finetune.ImageDataModule(bucket).classes
    assert Bucket.requests["open"] == 3


def test_no_index_is_kept_by_check_or_with_the_cache_off(fit, cli, shards, tmp_path):
    assert cli("check", shards).status == 0
    assert fit("--data.train", shards, "--model.cache=false").status == 0
    assert cli("test", "run", "--data.test", shards).status == 0
    assert not (tmp_path / "cache").exists()


def test_gaps_are_counted_and_a_damaged_shard_is_refused(fit, shards, photos):
    picture = (photos / "red/0-0.png").read_bytes()
    write_shard(shards / "odd.tar", [("a.png", picture), ("b.cls", b"red"), ("c.png", picture[:99]), ("c.cls", b"red")])
    assert fit("--data.train", shards).status == 0
    assert summary()["skipped"] == {"no_label": 1, "not_an_image": 1, "unreadable": 1}
    with tarfile.open(shards / "part-01.tar") as tar:
        os.truncate(shards / "part-01.tar", tar.getmembers()[10].offset)
    for source, words in [
        (shards, "part-01.tar: it is cut short"),
        ("x.tar.gz", "compressed"),
        ("x.tar", "does not exist"),
    ]:
        done = fit("--data.train", source, "--out=other")
        assert (done.status, words in done.err) == (2, True), done.err
