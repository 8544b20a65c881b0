"""The cache gives what the backbone would, is keyed on all that matters, and keeps to its limit."""

import errno
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from kit import (
    OwnBackbone,
    Watch,
    flat_scores,
    make_photos,
    summary,
    tiny_data,
    tiny_model,
    tiny_transformers_folder,
    trainer,
)

import finetune
from finetune.cache import images as image_cache
from finetune.cache.keys import KEY, digest
from finetune.cache.store import Store
from finetune.data.decoding import decode
from finetune.model.network import CachedBatch


def keys(*names):
    return np.array([digest(name) for name in names], dtype=KEY)


def fill(store, way, wanted, made=None, width=1000):
    def make(missing):
        for at in missing:
            if made is not None:
                made.append(at)
            yield np.array([at]), np.full((1, width), wanted[at][0], np.uint8)

    return store.fill(way, wanted, width, make)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_only_missing_rows_are_made(tmp_path):
    fill(Store(tmp_path, 1e9), "way", keys("a", "b"))
    made, wanted = [], keys("c", "b", "a")
    rows = fill(Store(tmp_path, 1e9), "way", wanted, made)
    assert made == [0]
    assert rows[np.arange(3)][:, 0].tolist() == [key[0] for key in wanted]
    assert len(pickle.dumps(rows)) < 1000, "a spawned worker gets the paths, not the content"
    assert np.array_equal(pickle.loads(pickle.dumps(rows))[np.arange(3)], rows[np.arange(3)])


@pytest.mark.parametrize("damage", [lambda old: old[:-3], lambda old: bytes([old[0] ^ 1]) + old[1:], lambda old: b""])
def test_a_damaged_shard_is_made_again(damage, tmp_path):
    fill(Store(tmp_path, 1e9), "way", keys("a"))
    (shard,) = tmp_path.glob("*/*.rows")
    shard.write_bytes(damage(shard.read_bytes()))
    assert set(fill(Store(tmp_path, 1e9), "way", keys("a"))[np.arange(1)][0]) == {keys("a")[0][0]}


def test_an_interrupted_write_leaves_nothing(tmp_path):
    def make(missing):
        yield missing[:1], np.zeros((1, 10), np.uint8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path, 1e9).fill("way", keys("a", "b"), 10, make)
    assert size_of(tmp_path) == 0


def test_what_was_used_longest_ago_goes_first(tmp_path):
    for age, way in enumerate(["first", "second"]):
        fill(Store(tmp_path, 2500), way, keys("a"))
        os.utime(max(tmp_path.glob("*/*.rows"), key=os.path.getmtime), (age, age))
    for way in ("first", "third"):
        fill(Store(tmp_path, 2500), way, keys("a"))
    assert size_of(tmp_path) <= 2500
    assert [fill(Store(tmp_path, 1e9), way, keys("a")).computed_count for way in ("first", "third", "second")] == [
        0,
        0,
        1,
    ]


def images_through_backbone(photos, net=None, model=None, data=None, **options):
    torch.manual_seed(0)
    model = finetune.TransferLearningModel(OwnBackbone(**net or {}), 3, **model or {})
    datamodule, before = tiny_data(photos, **data or {}), OwnBackbone.images_seen
    trainer(**{"max_epochs": 3, **options}).fit(model, datamodule)
    return OwnBackbone.images_seen - before


PROBES = 4  # a few single images find the shapes and the cache key


def test_each_image_goes_through_once_and_another_head_needs_none(photos):
    assert 42 <= images_through_backbone(photos) <= 42 + PROBES
    for head in ({"hidden": [8]}, {"features": "last"}):
        assert images_through_backbone(photos, model={"head": head}) <= PROBES


@pytest.mark.parametrize(
    "change",
    [
        {"net": {"width": 9}},
        {"net": {"gain": 2.0}},
        {"data": {"image_size": 40}},
        {"model": {"head": {"pooling": "max"}}},
        {"precision": "bf16-mixed"},
    ],
    ids=["weights", "code", "size", "pooling", "precision"],
)
def test_the_key_covers(change, photos):
    images_through_backbone(photos)
    assert images_through_backbone(photos, **change) >= 42


def test_the_key_covers_a_library_backbones_weights(fit):
    assert fit("--seed_everything=1", "--out=a").status == 0
    assert "42 from the cache" in fit("--seed_everything=1", "--out=b").err
    assert "from the cache" not in fit("--seed_everything=2", "--out=c").err


def test_the_key_is_an_images_content_and_not_its_name_or_time(photos, tmp_path):
    images_through_backbone(photos)
    moved = shutil.copytree(photos, tmp_path / "moved")
    probes = images_through_backbone(moved)
    assert probes <= PROBES
    path, stat = moved / "red/0-0.png", (moved / "red/0-0.png").stat()
    shutil.copyfile(make_photos(tmp_path / "new", each=1, seed=9) / "red/9-0.png", path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert images_through_backbone(moved) == probes + 1


def test_cached_and_uncached_features_agree(photos):
    model, data = tiny_model(), tiny_data(photos)
    trainer(max_epochs=1).fit(model, data)
    prepared = data.prepare("fit")
    direct = model.eval().features(torch.stack([decode(path, (32, 32)) for path in prepared.dataset.images]))
    cached = prepared.features.extract_features().pooled(np.arange(42))
    torch.testing.assert_close(cached, direct, atol=1e-5, rtol=1e-4)


class Gradients(pl.Callback):
    def __init__(self):
        self.steps, self.inputs = [], set()

    def on_train_batch_start(self, _trainer, _model, batch, _index):
        self.inputs.add(type(batch[0]))

    def on_before_optimizer_step(self, _trainer, model, _optimizer):
        self.steps.append({name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None})


@pytest.mark.parametrize("learning", ["blocks", "lora"])
@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit", "dinov2"])
def test_gradients_are_equal_with_and_without_the_cache(backbone, learning, photos, tmp_path):
    backbone = tiny_transformers_folder(tmp_path / "hub") if backbone == "dinov2" else backbone
    last = tiny_model(backbone).freeze_plan.blocks[-1].name
    settings = {"freeze": {"last_blocks": 2}} if learning == "blocks" else {"lora": {"targets": [last], "rank": 2}}
    settings |= {
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 1e-3}},
        "head": {"solve": False, "features": "all"},
    }
    seen = {True: Gradients(), False: Gradients()}
    for cache, gradients in seen.items():
        trainer(max_epochs=3, callbacks=[gradients]).fit(
            tiny_model(backbone, cache=cache, **settings), tiny_data(photos, views=2, image_size=64)
        )
    assert (seen[True].inputs, seen[False].inputs) == ({CachedBatch}, {torch.Tensor})
    for cached, uncached in zip(seen[True].steps, seen[False].steps, strict=True):
        assert any(not name.startswith("fc.") and each.any() for name, each in cached.items())
        assert cached.keys() == uncached.keys()
        difference = torch.nn.utils.get_total_norm([cached[name] - uncached[name] for name in cached])
        assert difference <= 2e-3 * torch.nn.utils.get_total_norm(uncached.values())


def test_the_frozen_prefix_runs_once_for_each_stored_view(photos):
    model = {"freeze": {"last_blocks": 1}, "head": {"solve": False}}
    seen = images_through_backbone(photos, model=model, data={"views": 2}, max_epochs=6)
    stand_ins = 6 * (3 + 1)  # one blank image for each batch
    assert 2 * 36 + 6 <= seen - stand_ins <= 2 * 36 + 6 + 12


def test_without_augmentation_the_frozen_prefix_runs_once_for_training_and_both_probes(photos, fit):
    (shutil.copytree(photos, Path("photos")) / "red/broken.png").write_bytes(b"no image")
    before = OwnBackbone.images_seen
    flags = ["--model.backbone=kit.OwnBackbone", "--model.freeze.last_blocks=1", "--data.augment=none"]
    done = fit(*flags, "--data.train=photos", "--data.batch_size=42", "--trainer.max_epochs=1")
    assert "with a refitted linear probe" in done.err
    assert 42 <= OwnBackbone.images_seen - before < 2 * 42  # the rest are single images that stand in for a batch


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "dinov2"])
def test_features_that_continue_from_the_frozen_prefix_are_those_of_a_whole_pass(backbone, photos, tmp_path):
    backbone = tiny_transformers_folder(tmp_path / "hub") if backbone == "dinov2" else backbone
    model = tiny_model(backbone, freeze={"last_blocks": 2})
    data = tiny_data(photos, augment="none", image_size=64)
    trainer(max_epochs=1).fit(model, data)
    prepared = data.fit_data
    assert prepared.features.plan.has_plain_view
    direct = model.eval().features(prepared.images.pixels(np.arange(42)))
    cached = prepared.features.extract_features().pooled(np.arange(42))
    torch.testing.assert_close(cached, direct, atol=1e-4, rtol=1e-4)


def test_the_cache_moves_and_then_drops_as_stages_unfreeze(photos, capsys):
    stages = [
        {"epoch": 1, "trainable": ["layer4"]},
        {"epoch": 2, "trainable": ["layer3"]},
        {"epoch": 3, "trainable": "all"},
    ]
    watch = Watch(lambda _trainer, _model, batch: batch[0].cut if isinstance(batch[0], CachedBatch) else "images")
    trainer(max_epochs=4, callbacks=[watch]).fit(tiny_model(freeze={"stages": stages}), tiny_data(photos, views=2))
    assert watch.seen[::3] == [None, "layer3.0", "layer2.0", "images"]
    assert "Not cached from here on" in capsys.readouterr().err


class LateShortcut(OwnBackbone):
    """Uses the batch's size after the cut, which a stand-in image gets wrong."""

    def forward(self, x):
        return super().forward(x) / len(x)


def test_a_backbone_that_cannot_be_joined_midway_is_not_cached(photos, capsys):
    trainer().fit(tiny_model(LateShortcut(), freeze={"last_blocks": 1}), tiny_data(photos, views=1))
    assert "cannot be joined after blocks.2" in capsys.readouterr().err


def test_each_photo_is_decoded_once_in_fine_tuning(photos, monkeypatch):
    decoded = []
    monkeypatch.setattr(image_cache, "decode", lambda path, *how: decoded.append(path) or decode(path, *how))
    for _ in range(2):
        trainer(max_epochs=3).fit(tiny_model(freeze={"trainable": "all"}), tiny_data(photos))
    assert len(decoded) == len(set(decoded)) == 42


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("--model.train_bn=true", "train_bn"),
        ("--data.augment=light", "random augmentation"),
        ("--model.cache=off", "model.cache is off"),
    ],
)
def test_the_ordinary_path_says_why_in_one_line(flag, why, fit):
    done = fit(flag, "--trainer.max_epochs=1")
    assert [why in line for line in done.err.splitlines() if line.startswith("Not cached")] == [True]


def test_with_the_cache_off_nothing_is_kept_and_the_result_is_the_same(fit, tmp_path):
    assert fit("--model.cache=false", "--out=off").status == 0
    assert not (tmp_path / "cache").exists()
    assert fit().status == 0
    assert flat_scores("val", "off") == pytest.approx(flat_scores("val"), abs=1e-4)


@pytest.mark.parametrize("flags", [[], ["--model.freeze.last_blocks=1", "--data.views=2"]])
def test_a_run_keeps_within_a_small_limit_and_says_so(flags, fit, tmp_path):
    done = fit("--model.cache_limit=10KB", "--trainer.max_epochs=1", *flags)
    assert (done.status, "model.cache_limit" in done.err) == (0, True)
    assert size_of(tmp_path / "cache") <= 10_000


def test_the_features_after_fine_tuning_may_take_the_space_of_those_before(fit, tmp_path):
    flags = ["--model.freeze.trainable=all", "--trainer.max_epochs=1", "--keep=last"]
    assert fit(*flags, "--out=roomy").status == 0
    limit = size_of(tmp_path / "cache") - 1000  # less than it took to keep both
    shutil.rmtree(tmp_path / "cache")
    done = fit(*flags, f"--model.cache_limit={limit}B")
    assert (done.status, "outgrow" in done.err) == (0, False)
    assert size_of(tmp_path / "cache") <= limit
    assert summary()["val"] == summary("roomy")["val"]


def test_an_unusable_cache_folder_is_a_warning(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.utils.console._warned", set())
    (tmp_path / "cache").write_text("a file")
    done = fit()
    assert done.status == 0
    assert done.err.count("Set FINETUNE_CACHE") == 1


@pytest.mark.parametrize(("limit", "views"), [("1GB", 4), ("10KB", None)])
def test_fresh_views_are_given_up_only_for_a_cache_that_is_used(limit, views, fit):
    assert fit("--model.freeze.last_blocks=1", "--trainer.max_epochs=5", "--model.cache_limit", limit).status == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["views"] == views


def test_a_full_temporary_folder_is_not_blamed_on_the_caches_settings():
    def fail(_missing):
        raise OSError(errno.ENOSPC, "No space left on device")
        yield

    keys = np.zeros(1, KEY)
    with pytest.raises(finetune.TrainingError, match="point TMPDIR elsewhere"):
        Store.scratch().fill("features", keys, 4, fail)
