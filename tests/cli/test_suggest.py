"""`finetune suggest`, from the files that it is given to the table that it writes."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from kit import TINY, make_photos, make_scenes, make_table, rows, scene, summary
from PIL import Image

import finetune
from finetune.analysis import suggestions
from finetune.cache import engine_choice
from finetune.cache.frozen_pass import FrozenPart
from finetune.model.engine import Engine

QUICK = ("--report=false", "--trainer.max_epochs=1")
FIRST_BATCH = ("--model.backbone=test_resnet", "--model.pretrained=false", "--data.image_size=32")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Eighteen images that no run has seen. Shared, so never change it."""
    return make_photos(tmp_path_factory.mktemp("data") / "pool", each=6, seed=7)


def names(path="next.csv"):
    return sorted(Path(row["path"]).name for row in rows(path))


def save_smaller_copy(source, target):
    Image.open(source).resize((48, 36), Image.Resampling.LANCZOS).save(target, quality=90)


def test_the_table_has_absolute_paths_predictions_and_falling_scores(run, cli, pool):
    shutil.copytree(pool, "pool")
    done = cli("suggest", run.path, "pool", "--count=5", "--output=next.csv")
    assert done.status == 0
    assert "Wrote 5 suggestions" in done.out
    assert "--data.corrections next.csv" in done.err
    table = rows("next.csv")
    assert list(table[0]) == ["path", "label", "score"]
    paths = [row["path"] for row in table]
    assert len(set(paths)) == 5
    assert all(Path(path).is_absolute() for path in paths)
    assert [row["label"] for row in table] == [
        prediction.label for prediction in finetune.load(run.path).predict(paths)
    ]
    scores = [float(row["score"]) for row in table]
    assert scores == sorted(scores, reverse=True)
    assert scores[-1] > 0


def test_no_image_of_any_split_is_suggested_under_another_name(run, cli, photos, other_photos, pool):
    shutil.copytree(photos, "pool/train")
    shutil.copytree(other_photos, "pool/test")
    shutil.copy(pool / "red/7-0.png", "pool/new.png")
    done = cli("suggest", run.path, "pool", "--output=next.csv")
    assert names() == ["new.png"]
    assert "57 of 58 images are labelled already" in done.err
    assert "That leaves 1 of the 100" in done.err


def test_near_duplicates_are_left_out_and_moved_images_stand_in_for_themselves(fit, cli):
    make_scenes(Path("scenes"), 16)
    assert fit("--data.train=scenes", *QUICK).status == 0
    Path("pool").mkdir()
    scene(np.random.default_rng(99)).save("pool/new.png")
    shutil.copy("pool/new.png", "pool/same.png")
    save_smaller_copy("pool/new.png", "pool/smaller.jpg")
    save_smaller_copy("scenes/a/0.png", "pool/seen.jpg")
    done = cli("suggest", "run", "pool", "--output=next.csv")
    assert names() == ["new.png"]
    assert "3 of 4 images are duplicates" in done.err
    assert "warning" not in done.err

    Path("scenes").rename("moved")
    assert "16 of the 16 training images" in cli("suggest", "run", "pool", "--output=blind.csv").err
    done = cli("suggest", "run", "pool", "moved", "--output=found.csv")
    assert names("found.csv") == ["new.png"]
    assert "warning" not in done.err


def test_images_that_were_added_or_dropped_as_corrections_do_not_come_back(run, fit, cli, pool):
    cli("suggest", run.path, pool, "--count=5", "--output=first.csv")
    Path("drop.csv").write_text(f"path,label,action\n{rows(run.path / 'images.csv')[0]['path']},,drop\n")
    assert fit("--data.corrections", ["first.csv", "drop.csv"], *QUICK).status == 0
    done = cli("suggest", "run", pool, rows("drop.csv")[0]["path"], "--output=next.csv")
    assert "6 of 19 images are labelled already" in done.err
    assert 'drop.csv", "next.csv"]' in done.err
    suggested = [row["path"] for row in rows("first.csv") + rows("next.csv")]
    assert sorted(suggested) == sorted(map(str, pool.glob("*/*")))


def test_only_new_images_are_run_through_the_backbone(fit, cli, photos, pool, monkeypatch):
    assert fit("--model.head.pooling=avgmax", *QUICK).status == 0
    counts = []
    run_batches = FrozenPart._run_batches

    def count_images(part, images, indices, *args):
        counts.append(len(indices))
        return run_batches(part, images, indices, *args)

    monkeypatch.setattr(FrozenPart, "_run_batches", count_images)
    assert cli("suggest", "run", photos, pool, "--count=4", "--output=next.csv").status == 0
    assert cli("suggest", "run", photos, pool, "--count=4", "--output=again.csv").status == 0
    assert counts == [18]
    assert rows("again.csv") == rows("next.csv")


def test_a_large_pool_gets_a_fast_engine_though_the_fit_was_too_small_for_one(run, cli, pool, monkeypatch):
    monkeypatch.setattr(engine_choice, "is_large_job", lambda *_: True)
    monkeypatch.setattr(engine_choice, "list_fast_engines", lambda _: [Engine("quick", nullcontext, "int8")])
    assert "model.engine: quick" in cli("suggest", run.path, pool, "--output=next.csv").err


def test_a_first_batch_is_varied_and_can_be_fitted_once_it_is_labelled(cli, fit, pool):
    done = cli("suggest", pool, "--count=12", "--output=first.csv", *FIRST_BATCH)
    assert done.status == 0
    assert "No run is given" in done.err
    table = rows("first.csv")
    assert {row["label"] for row in table} == {""}
    assert {Path(row["path"]).parent.name for row in table[:4]} == {"blue", "green", "red"}

    lines = [f"{row['path']},{Path(row['path']).parent.name},{row['score']}" for row in table]
    Path("first.csv").write_text("\n".join(["path,label,score", *lines]))
    assert fit("--data.train=first.csv", "--data.table.label=label", *QUICK).status == 0
    assert finetune.load("run").classes == ["blue", "green", "red"]
    assert summary()["task"] == "multiclass"


@pytest.mark.parametrize(("task", "columns"), [("multilabel", ["red", "blue"]), ("regression", ["price", "share"])])
def test_other_tasks_get_their_labels_as_json(task, columns, cli):
    data = {"task": task, "table": {"label": columns}, "image_size": 32}
    finetune.fit(make_table(Path("set"), 24), model=TINY, data=data, out="run", report=False)
    make_table(Path("pool"), 8, seed=1)
    assert cli("suggest", "run", "pool", "--count=3", "--output=next.csv").status == 0
    table = rows("next.csv")
    assert len(table) == 3
    for row, prediction in zip(table, finetune.load("run").predict([row["path"] for row in table]), strict=True):
        if task == "multilabel":
            assert json.loads(row["label"]) == list(prediction.labels)
        else:
            assert json.loads(row["label"]) == pytest.approx(list(prediction.values.values()), rel=1e-3, abs=1e-5)


def test_a_checkpoint_knows_its_runs_images_only_inside_the_run(run, cli, photos, pool):
    checkpoint = run.path / "checkpoints/last.ckpt"
    assert "42 of 60 images are labelled" in cli("suggest", checkpoint, photos, pool, "--output=inside.csv").err
    done = cli("suggest", shutil.copy(checkpoint, "bare.ckpt"), pool, "--count=2", "--output=next.csv")
    assert "does not list its training images" in done.err
    assert len(names()) == 2


def test_unreadable_images_are_named_and_left_out(run, cli, pool):
    Path("bad.jpg").write_text("no")
    done = cli("suggest", run.path, "bad.jpg", pool / "red", "--output=next.csv")
    assert "bad.jpg: " in done.err
    assert "1 of 7 images are unreadable" in done.err
    assert len(names()) == 6
    assert "No image could be read" in cli("suggest", run.path, "bad.jpg", "--output=other.csv").err


@pytest.mark.parametrize(
    "content",
    [
        "path,label,score\na.png,,1\nb.png,cat,1\n",
        "path,label,score,notes\na.png,,1,blurred\n",
        "path,label,score\na.png,,1,cat\n",
        "path;label;score\na.png;cat;1\n",
        "path,label,confidence,status,error\na.png,cat,1,ok,\n",
    ],
)
def test_a_file_that_may_hold_labels_is_not_replaced(content, run, cli, pool):
    Path("next.csv").write_text(content)
    done = cli("suggest", run.path, pool, "--output=next.csv")
    assert done.status == 2
    assert "may hold your labels" in done.err
    assert Path("next.csv").read_text() == content


def test_a_list_without_labels_is_replaced_and_then_kept_from_predict(run, cli, pool):
    Path("next.csv").write_text("path,label,score\na.png,,1\n")
    assert cli("suggest", run.path, pool, "--count=2", "--output=next.csv").status == 0
    assert cli("predict", run.path, pool, "--output=next.csv").status == 2
    assert len(names()) == 2


def test_labels_that_are_saved_while_it_works_are_kept(run, cli, pool, monkeypatch):
    labelled = "path,label,score\na.png,cat,1\n"
    suggest_images = suggestions.suggest_images

    def label_meanwhile(*args):
        Path("next.csv").write_text(labelled)
        return suggest_images(*args)

    monkeypatch.setattr(suggestions, "suggest_images", label_meanwhile)
    assert cli("suggest", run.path, pool, "--output=next.csv").status == 2
    assert Path("next.csv").read_text() == labelled


def test_mistakes_are_explained(run, cli, photos, pool):
    Path("empty").mkdir()
    mistakes = {
        "Give the unlabelled images after it": [run.path],
        "runs/pest does not exist": ["runs/pest", pool],
        "is not a run, but holds runs": [run.path.parent, pool],
        "empty holds no images": ["empty", pool],
        "no new image to suggest": [run.path, photos],
        "--count must be at least 1": [run.path, pool, "--count=0"],
        "--model.backbone is for a first batch": [run.path, pool, "--model.backbone=resnet18"],
    }
    for words, args in mistakes.items():
        done = cli("suggest", *args, "--output=next.csv")
        assert done.status == 2
        assert words in done.err
    assert not Path("next.csv").exists()


def test_excluded_and_reviewed_images_are_not_suggested(fit, cli, photos, pool):
    assert fit("--data.exclude=[blue]", *QUICK).status == 0
    Path("run/corrections.csv").write_text(f"path,label\n{pool / 'red/7-0.png'},red")
    done = cli("suggest", "run", photos, pool / "red", "--output=next.csv")
    assert names() == [f"7-{number}.png" for number in range(1, 6)]
    assert "run/corrections.csv" in done.err
    assert "Give one run, before the images" in cli("suggest", pool, "run", "--output=other.csv").err


def test_an_exported_file_is_not_taken_for_an_image(cli, photos):
    Path("model.onnx").write_bytes(b"a graph")
    done = cli("suggest", "model.onnx", photos, "--output=next.csv")
    assert done.status == 2
    assert "is an exported file" in done.err
