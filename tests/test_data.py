"""Decoding, class folders, splits and the order of batches."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import COLOURS, SHARED, make_photos, rows, summary, tiny_data
from PIL import Image, ImageOps

import finetune
from finetune.data.decoding import UnreadableError, decode, upright_size
from finetune.data.lookalikes import colours, lookalike_groups
from finetune.data.splits import folds, held_out
from finetune.training.loaders import Shuffled


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(orientation, suffix, tmp_path):
    upright = np.zeros((80, 160, 3), np.uint8)
    upright[:40, :80, 0] = upright[40:, :80, 1] = 255
    stored = Image.fromarray(upright)
    stored.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    stored, exif = ImageOps.exif_transpose(stored), Image.Exif()
    exif[274] = orientation
    stored.save(tmp_path / f"x.{suffix}", exif=exif)
    assert upright_size(tmp_path / f"x.{suffix}") == (80, 160)
    assert (decode(tmp_path / f"x.{suffix}", (8, 16)).float() - decode(upright, (8, 16))).abs().mean() < 6


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.fromarray(np.full((4, 4), 32896, np.uint16)), "png", [128] * 3),
        (Image.fromarray(np.full((4, 4), 0.2, np.float32)), "tif", [51] * 3),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "png", [255] * 3),
        (Image.new("LA", (4, 4), (0, 255)), "png", [0] * 3),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tif", [255, 0, 0]),
        (Image.new("RGB", (4, 4), (0, 0, 255)), "gif", [0, 0, 255]),
        (Image.new("1", (4, 4), 1), "bmp", [255] * 3),
    ],
)
def test_each_mode_keeps_its_brightness_and_colour(image, suffix, expected, tmp_path):
    image.save(tmp_path / f"x.{suffix}")
    assert decode(tmp_path / f"x.{suffix}", (2, 2))[:, 0, 0].tolist() == expected


def test_floats_out_of_range_are_refused_rather_than_clipped():
    with pytest.raises(UnreadableError, match="outside 0 to 1"):
        decode(np.full((4, 4, 3), 200.0), (2, 2))


@pytest.mark.skipif(not (SHARED / "formats").is_dir(), reason="needs the photos in ../shared/formats")
def test_real_rotated_photos_agree():
    pictures = [decode(path, (12, 18)).float() for path in (SHARED / "formats/exif-orientation").glob("*.jpg")]
    assert len(pictures) == 9
    assert all((each - pictures[0]).abs().mean() < 3 for each in pictures)


def test_clutter_is_ignored_and_everything_else_is_used_or_named(fit, photos, tmp_path):
    messy = shutil.copytree(photos, tmp_path / "messy")
    for clutter in (".ipynb_checkpoints/a.png", "__MACOSX/a.png", "red/._a.png", "red/Thumbs.db"):
        (messy / clutter).parent.mkdir(exist_ok=True)
        (messy / clutter).write_bytes(b"clutter")
    (messy / "red/deeper").mkdir()
    for number, (name, kind) in enumerate(
        {"a.GIF": "GIF", "b.jfif": "JPEG", "bare": "PNG", "deeper/c.bmp": "BMP"}.items()
    ):
        Image.new("RGB", (40, 30), (200, 50, 10 * number)).save(messy / "red" / name, kind)
    Image.effect_noise((200, 200), 50).save(messy / "red/cut.jpg")
    os.truncate(messy / "red/cut.jpg", 4000)
    (messy / "red/empty.png").touch()
    (messy / "red/dangling.png").symlink_to("nowhere")
    (messy / "red/loop").symlink_to(messy)
    (messy / "red/notes.txt").write_text("not an image")
    shutil.copy(photos / "red/0-0.png", messy / "loose.png")

    done = fit("--data.train", messy)
    assert done.status == 0, done.err
    assert summary()["skipped"] == {"unreadable": 3, "not_an_image": 1, "no_label": 1}
    assert summary()["train"]["images"] + summary()["val"]["images"] == 42 + 4
    assert finetune.load("run").classes == list(COLOURS)
    for name in ("cut.jpg", "empty.png", "dangling.png", "notes.txt", "loose.png"):
        assert name in done.err
        assert any(row["path"].endswith(name) for row in rows("run/skipped.csv"))


@pytest.mark.parametrize("how", ["--model.cache=false", "--model.train_bn=true"])
def test_broken_files_are_skipped_on_the_ordinary_path_too(how, fit, photos, tmp_path):
    messy = shutil.copytree(photos, tmp_path / "messy")
    os.truncate(messy / "red/0-0.png", 200)
    assert fit("--data.train", messy, how, "--model.head.solve=false", "--trainer.max_epochs=1").status == 0
    assert summary()["skipped"] == {"unreadable": 1}


def test_too_many_broken_files_stop_the_run_and_free_its_folder(fit, photos, tmp_path):
    messy = shutil.copytree(photos, tmp_path / "messy")
    for number in range(11):
        (messy / f"red/bad{number}.jpg").write_text(str(number))
    done = fit("--data.train", messy)
    assert (done.status, "11 of 53" in done.err, (tmp_path / "run").exists()) == (2, True, False)


def test_a_class_missing_from_val_does_not_shift_the_labels(fit, tmp_path):
    val = make_photos(tmp_path / "val", {"red": COLOURS["red"], "purple": (99, 0, 99)}, each=4, seed=5)
    assert fit("--data.val", val).status == 0
    assert (summary()["val"]["images"], summary()["val"]["accuracy"]) == (4, 1.0)
    assert summary()["skipped"] == {"unknown_class": 4}


def test_a_folder_of_splits_is_not_read_as_classes(tmp_path):
    for seed, split in enumerate(["Train", "valid", "test"]):
        make_photos(tmp_path / "set" / split, each=2, seed=seed)
    data = finetune.ImageDataModule(tmp_path / "set")
    assert (data.classes, data.val, data.test) == (
        list(COLOURS),
        str(tmp_path / "set/valid"),
        str(tmp_path / "set/test"),
    )
    assert finetune.ImageDataModule(
        make_photos(tmp_path / "vehicles", {"train": (0, 0, 0), "bus": (9, 9, 9)})
    ).classes == ["bus", "train"]


def test_a_class_called_train_may_have_subfolders(tmp_path):
    make_photos(tmp_path / "set", {"train/steam": (0, 0, 0), "train/diesel": (0, 0, 0), "bus": (9, 9, 9)}, each=1)
    assert finetune.ImageDataModule(tmp_path / "set").classes == ["bus", "train"]


def test_a_dataset_can_come_from_yaml(fit):
    spec = {
        "class_path": "torchvision.datasets.FakeData",
        "init_args": {"size": 20, "num_classes": 2, "image_size": [3, 20, 20]},
    }
    done = fit("--data.train", spec)
    assert done.status == 0, done.err
    assert (finetune.load("run").classes, summary()["train"]["images"]) == (["0", "1"], 17)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=8), st.floats(0.05, 0.6), st.integers(0, 99))
def test_the_split_is_stratified_and_leaves_every_class_something_to_train_on(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    held = np.bincount(labels, held_out(np.arange(len(labels)), labels, fraction, seed))
    assert (held < sizes).all()
    assert (abs(held - fraction * np.array(sizes)) <= 1.5).all()


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=2, max_size=80), st.integers(0, 99))
def test_copies_stay_on_one_side_and_in_one_fold(pairs, seed):
    groups, labels = np.array(pairs).T
    for side in (held_out(groups, labels, 0.3, seed), folds(groups, labels, 5, seed)):
        assert all(len(set(side[groups == group])) == 1 for group in groups)


def test_the_split_follows_the_seed_and_not_the_order():
    ids, labels, order = np.arange(200), np.arange(200) % 4, np.random.default_rng(0).permutation(200)
    first = held_out(ids, labels, 0.15, 0)
    assert first.sum() == 30
    assert (held_out(ids[order], labels[order], 0.15, 0) == first[order]).all()
    assert (held_out(ids, labels, 0.15, 1) != first).any()


@pytest.mark.parametrize(("count", "sizes"), [(9, [4, 4]), (10, [4, 4, 2]), (3, [3]), (1, [1])])
def test_only_a_lone_last_image_is_dropped(count, sizes):
    assert [len(job.positions) for job in Shuffled(np.arange(count), 4, 0, 0)] == sizes


def test_the_datamodule_alone_gives_uint8_in_a_new_order_each_epoch_with_any_workers(photos):
    def two_epochs(workers):
        loader = tiny_data(photos, num_workers=workers).train_dataloader()
        return [torch.cat([images for images, _ in loader]) for _ in range(2)]

    alone, with_workers = two_epochs(0), two_epochs(1)
    assert (alone[0].dtype, alone[0].shape) == (torch.uint8, (36, 3, 32, 32))
    assert not torch.equal(*alone)
    assert all(map(torch.equal, alone, with_workers))


def scenes(count, shots, classes=4):
    """Several shots of each scene, whose colours say nothing of its class."""
    rng = np.random.default_rng(0)
    palettes = np.repeat(rng.integers(256, size=(count, 1, 6, 3)), shots, axis=1).reshape(-1, 6, 3)
    pixels = np.stack([palette[rng.integers(6, size=(32, 32))] for palette in palettes]).astype(np.uint8)
    scene = np.repeat(np.arange(count), shots)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), scene, scene % classes


def test_shots_of_one_scene_share_a_group():
    images, scene, labels = scenes(24, shots=3)
    ids = np.random.default_rng(0).permutation(len(scene))
    groups = lookalike_groups(ids, labels, colours(images).__getitem__)
    assert np.array_equal(groups[:, None] == groups, scene[:, None] == scene)


def test_classes_too_large_to_compare_whole_are_still_grouped():
    images, scene, labels = scenes(2200, shots=2, classes=2)
    ids = np.random.default_rng(0).permutation(len(scene))
    groups = lookalike_groups(ids, labels, colours(images).__getitem__).reshape(-1, 2)
    assert (groups[:, 0] == groups[:, 1]).mean() > 0.9


def test_colours_that_mark_the_class_make_no_groups(photos):
    images = torch.stack([decode(path, (32, 32)) for path in sorted(photos.glob("*/*"))])
    assert len(set(lookalike_groups(np.arange(42), np.arange(42) // 14, colours(images).__getitem__))) == 42


def test_a_run_keeps_the_shots_of_a_scene_on_one_side_with_any_state_of_the_cache(fit, tmp_path):
    for number, (image, scene, label) in enumerate(zip(*scenes(24, shots=3), strict=True)):
        (tmp_path / f"shots/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"shots/{label}/{scene}-{number}.png")
    for out, cache in [("cold", True), ("warm", True), ("off", False)]:
        assert fit("--data.train=shots", f"--out={out}", "--model.cache", cache).status == 0
    sides = {(Path(row["path"]).name.split("-")[0], row["split"]) for row in rows("cold/images.csv")}
    assert (len(sides), summary("cold")["val"]["images"]) == (24, 12)
    assert rows("cold/images.csv") == rows("warm/images.csv") == rows("off/images.csv")
