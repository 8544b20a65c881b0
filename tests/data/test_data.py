"""Class folders, Datasets and the order of batches."""

import os
import shutil

import numpy as np
import pytest
import torch
from kit import COLOURS, make_photos, rows, summary, tiny_data
from PIL import Image

import finetune
from finetune.training.samplers import TrainBatchSampler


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


@pytest.mark.parametrize(("count", "sizes"), [(9, [4, 4]), (10, [4, 4, 2]), (3, [3]), (1, [1])])
def test_only_a_lone_last_image_is_dropped(count, sizes):
    assert [len(batch.indices) for batch in TrainBatchSampler(np.arange(count), 4, 0, 0)] == sizes


def test_the_datamodule_alone_gives_uint8_in_a_new_order_each_epoch_with_any_workers(photos):
    def two_epochs(workers):
        loader = tiny_data(photos, num_workers=workers).train_dataloader()
        return [torch.cat([images for images, _ in loader]) for _ in range(2)]

    alone, with_workers = two_epochs(0), two_epochs(1)
    assert (alone[0].dtype, alone[0].shape) == (torch.uint8, (36, 3, 32, 32))
    assert not torch.equal(*alone)
    assert all(map(torch.equal, alone, with_workers))


def test_nested_folders_belong_to_the_top_one_or_are_classes_of_their_own(tmp_path):
    make_photos(tmp_path / "zip/inner", dict.fromkeys(["fruit/apple", "fruit/pear", "milk"], (9, 9, 9)), each=1)
    assert finetune.ImageDataModule("zip").classes == ["fruit", "milk"]
    assert finetune.ImageDataModule("zip", nested="path").classes == ["fruit/apple", "fruit/pear", "milk"]


def test_a_test_folder_without_labels_is_left_out_and_named(tmp_path, capsys):
    make_photos(tmp_path / "set/training_set", each=1)
    make_photos(tmp_path / "set", {"test_set": (9, 9, 9)}, each=1)
    data = finetune.ImageDataModule("set")
    assert (data.classes, data.test, "test_set is not used" in capsys.readouterr().err) == (list(COLOURS), None, True)


@pytest.mark.parametrize("names", [["train", "test"], ["scans_images_part_1", "scans_images_part_2"]])
def test_folders_that_are_plainly_no_classes_are_refused(names, tmp_path):
    make_photos(tmp_path / "set", dict.fromkeys(names, (9, 9, 9)), each=1)
    with pytest.raises(finetune.InputError, match="named like splits or parts"):
        finetune.ImageDataModule("set").sources.listing("train")


def test_splits_that_were_unpacked_into_folders_of_their_own_name(tmp_path):
    for split in ("seg_train", "seg_test"):
        make_photos(tmp_path / "set" / split / split, each=1)
    assert set(finetune.ImageDataModule("set").sources.listing("test").labels) == set(COLOURS)
