"""`finetune embed` and `Classifier.embed`."""

import os
import shutil
import sys
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import finetune
from finetune.data.decoding import decode
from finetune.inference import classifier as classifier_module
from finetune.inference import embeddings
from finetune.model.engine import Engine


@pytest.fixture(scope="module")
def classifier(run):
    return finetune.load(run.path)


def read(path="out.parquet"):
    return pyarrow.parquet.read_table(path).to_pydict()


def stack(results):
    return np.stack([result.vector for result in results])


def test_the_file_holds_the_backbones_output_for_each_image(run, classifier, cli, other_photos):
    done = cli("embed", run.path, other_photos, "--output=deep/out.parquet", "--batch_size=4")
    assert done.status == 0
    assert "Wrote 15 embeddings" in done.out
    table = read("deep/out.parquet")
    assert list(table) == ["path", "embedding"]
    assert table["path"] == sorted(map(str, other_photos.glob("*/*")))
    pixels = torch.stack([decode(path, classifier.image_size) for path in table["path"]])
    with torch.no_grad():
        expected = classifier.feature_extractor(classifier.normalize(pixels))
    torch.testing.assert_close(torch.tensor(table["embedding"]), expected)


def test_all_features_are_what_the_head_takes(run, classifier, cli, other_photos):
    assert cli("embed", run.path, other_photos, "--output=out.parquet", "--features=all").status == 0
    with torch.no_grad():
        probabilities = classifier.probabilities(classifier.fc(torch.tensor(read()["embedding"])))
    expected = [list(prediction.probabilities.values()) for prediction in classifier.predict(other_photos)]
    torch.testing.assert_close(probabilities, torch.tensor(expected))


def test_an_unreadable_image_keeps_its_row(run, classifier, cli, other_photos):
    Path("bad.jpg").write_text("no")
    good = other_photos / "red/1-0.png"
    done = cli("embed", run.path, "bad.jpg", good, "--output=out.parquet")
    assert done.status == 0
    assert "warning: bad.jpg" in done.err
    assert "1 of 2 images are unreadable" in done.err
    table = read()
    assert table["path"] == ["bad.jpg", str(good)]
    assert table["embedding"][0] is None
    np.testing.assert_allclose(table["embedding"][1], next(classifier.embed(good)).vector)


def test_an_earlier_output_is_replaced_unless_no_image_can_be_read(run, cli, other_photos):
    Path("bad.jpg").write_text("no")
    assert cli("embed", run.path, other_photos, "--output=out.parquet").status == 0
    assert cli("embed", run.path, other_photos / "red", "--output=out.parquet").status == 0
    done = cli("embed", run.path, "bad.jpg", "--output=out.parquet")
    assert done.status == 2
    assert "No image could be read" in done.err
    assert len(read()["path"]) == 5


@pytest.mark.parametrize("kind", ["same columns", "ours with labels added", "not Parquet"])
def test_a_users_file_is_not_replaced(kind, run, cli, other_photos):
    args = ["embed", run.path, other_photos / "red", "--output=out.parquet"]
    if kind == "same columns":
        pyarrow.parquet.write_table(pyarrow.table({"path": ["a"], "embedding": [[1.0]]}), "out.parquet")
    elif kind == "ours with labels added":
        cli(*args)
        table = pyarrow.parquet.read_table("out.parquet").append_column("label", [["red"] * 5])
        pyarrow.parquet.write_table(table, "out.parquet")
    else:
        Path("out.parquet").write_text("notes")
    before = Path("out.parquet").read_bytes()
    done = cli(*args)
    assert done.status == 2
    assert "is not an earlier output" in done.err
    assert Path("out.parquet").read_bytes() == before


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "output"),
        (["--output=out.csv"], "ends in .parquet"),
        (["--output=out.parquet", "--batch_size=0"], "batch_size must be at least 1"),
        (["missing", "--output=out.parquet"], "missing does not exist"),
    ],
)
def test_bad_options_are_explained(args, words, run, cli, other_photos):
    done = cli("embed", run.path, other_photos, *args)
    assert done.status == 2
    assert words in done.err
    assert not Path("out.parquet").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_escaped(run, cli, other_photos):
    name = os.fsdecode(b"caf\xe9.png")
    shutil.copy(other_photos / "red/1-0.png", name)
    assert cli("embed", run.path, name, "--output=out.parquet").status == 0
    assert read()["path"] == [r"caf\xe9.png"]


def test_embed_takes_images_in_memory(classifier, other_photos):
    path = other_photos / "red/1-0.png"
    from_path, from_bytes, from_pil, broken = classifier.embed([path, path.read_bytes(), Image.open(path), b"no"])
    assert from_path.path == str(path)
    assert from_pil.path is None
    np.testing.assert_allclose(stack([from_bytes, from_pil]), stack([from_path, from_path]), atol=1e-6)
    assert broken.vector is None
    assert broken.error


def test_embed_reads_only_one_batch_ahead(classifier):
    taken = count()
    endless = (np.zeros((32, 32, 3), np.uint8) for _ in taken)
    assert len(list(islice(classifier.embed(endless, batch_size=4), 6))) == 6
    assert next(taken) == 8


def test_rows_reach_the_file_while_later_ones_are_computed(tmp_path):
    sizes = []

    def generate():
        for number in range(3000):
            if number % 1100 == 0:
                sizes.append(sum(path.stat().st_size for path in tmp_path.glob(".out.parquet*")))
            yield classifier_module.Embedding(str(number), np.random.default_rng(number).random(64, np.float32))

    embeddings.write_embeddings(tmp_path / "out.parquet", generate())
    assert sizes[0] < sizes[1] < sizes[2]
    assert len(read()["path"]) == 3000


def offer_engine(monkeypatch, gain):
    class Scaled(Engine):
        def run(self, *args):
            batch = super().run(*args)
            return batch._replace(pooled=batch.pooled * gain)

    monkeypatch.setattr(classifier_module, "list_fast_engines", lambda _: [Scaled("scaled", nullcontext)])


@pytest.mark.parametrize(("gain", "is_used"), [(1.0001, True), (5.0, False)])
def test_a_fast_engine_computes_all_vectors_or_none(gain, is_used, classifier, photos, monkeypatch, capsys):
    offer_engine(monkeypatch, gain)
    exact = stack(classifier.embed(photos))
    assert "engine" not in capsys.readouterr().err
    np.testing.assert_allclose(stack(classifier.embed(photos, engine="auto")), exact * gain if is_used else exact, 1e-6)
    assert ("engine: scaled" if is_used else "engine: fp32") in capsys.readouterr().err


@pytest.mark.parametrize(("of_other_rank", "gain"), [("scaled", 1.0001), ("fp32", 1.0)])
def test_ranks_use_a_fast_engine_only_if_all_chose_it(of_other_rank, gain, classifier, photos, monkeypatch):
    offer_engine(monkeypatch, 1.0001)
    exact = stack(classifier.embed(photos))
    monkeypatch.setattr(embeddings.distributed, "all_gather", lambda own: [own, of_other_rank])
    results = embeddings.embed_on_all_ranks(classifier, photos, 16, features="last", engine="auto")
    np.testing.assert_allclose(stack(results), exact * gain, 1e-6)


def test_ranks_give_the_order_of_one_process(classifier, other_photos, monkeypatch):
    expected = list(classifier.embed(other_photos))
    of_first_rank = iter(expected[::2])
    monkeypatch.setattr(embeddings, "_IMAGES_PER_GATHER", 7)  # so that the last exchange has rows of one rank only
    monkeypatch.setattr(embeddings.distributed, "world_size", lambda: 2)
    monkeypatch.setattr(embeddings.distributed, "rank", lambda: 1)
    monkeypatch.setattr(embeddings.distributed, "all_gather", lambda own: [list(islice(of_first_rank, 7)), own])
    gathered = list(embeddings.embed_on_all_ranks(classifier, other_photos, 4, features="last", engine="fp32"))
    assert [result.path for result in gathered] == [result.path for result in expected]
