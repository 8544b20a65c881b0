"""Splits that do not flatter."""

from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import make_photos, make_scenes, rows, scene, summary
from PIL import Image, ImageEnhance

import finetune
from finetune.data.decoding import decode
from finetune.data.duplicates import compute_thumbnails, duplicate_groups, find_connected_components
from finetune.data.scene_groups import compute_colour_histograms, find_scene_groups
from finetune.data.splits import folds, held_out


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


def scenes(count, shots, classes=4):
    """Several shots of each scene, whose colours say nothing of its class."""
    rng = np.random.default_rng(0)
    palettes = np.repeat(rng.integers(256, size=(count, 1, 6, 3)), shots, axis=1).reshape(-1, 6, 3)
    pixels = np.stack([palette[rng.integers(6, size=(32, 32))] for palette in palettes]).astype(np.uint8)
    shot_of = np.repeat(np.arange(count), shots)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), shot_of, shot_of % classes


def test_shots_of_one_scene_share_a_group():
    images, shot_of, labels = scenes(24, shots=3)
    ids = np.random.default_rng(0).permutation(len(shot_of))
    groups = find_scene_groups(ids, labels, compute_colour_histograms(images).__getitem__)
    assert np.array_equal(groups[:, None] == groups, shot_of[:, None] == shot_of)


def test_classes_too_large_to_compare_whole_are_still_grouped():
    images, shot_of, labels = scenes(2200, shots=2, classes=2)
    ids = np.random.default_rng(0).permutation(len(shot_of))
    groups = find_scene_groups(ids, labels, compute_colour_histograms(images).__getitem__).reshape(-1, 2)
    assert (groups[:, 0] == groups[:, 1]).mean() > 0.9


def test_colours_that_mark_the_class_make_no_groups(photos):
    images = torch.stack([decode(path, (32, 32)) for path in sorted(photos.glob("*/*"))])
    assert (
        len(set(find_scene_groups(np.arange(42), np.arange(42) // 14, compute_colour_histograms(images).__getitem__)))
        == 42
    )


def test_a_run_keeps_the_shots_of_a_scene_on_one_side_with_any_state_of_the_cache(fit, tmp_path):
    for number, (image, shot_of, label) in enumerate(zip(*scenes(24, shots=3), strict=True)):
        (tmp_path / f"shots/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"shots/{label}/{shot_of}-{number}.png")
    for out, cache in [("cold", True), ("warm", True), ("off", False)]:
        assert fit("--data.train=shots", f"--out={out}", "--model.cache", cache).status == 0
    sides = {(Path(row["path"]).name.split("-")[0], row["split"]) for row in rows("cold/images.csv")}
    assert (len(sides), summary("cold")["val"]["images"]) == (24, 12)
    assert rows("cold/images.csv") == rows("warm/images.csv") == rows("off/images.csv")


@given(st.integers(60, 300), st.integers(1, 10), st.integers(0, 99))
def test_adding_images_moves_few_others(count, added, seed):
    ids, labels = np.arange(count + added), np.arange(count + added) % 3
    before, after = held_out(ids[:count], labels[:count], 0.2, seed), held_out(ids, labels, 0.2, seed)
    assert (before != after[:count]).sum() <= added + 2


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4)), min_size=2, max_size=60), st.integers(0, 99))
def test_groups_that_span_classes_leave_each_class_something_to_train_on(pairs, seed):
    groups, labels = np.array(pairs).T
    assert set(labels[~held_out(groups, labels, 0.5, seed)]) == set(labels)


def test_a_few_large_groups_still_give_a_validation_set():
    assert held_out(np.arange(90) // 30, np.arange(90) % 2, 0.1, 0).sum() == 30


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_components_follow_every_chain(pairs):
    expected = list(range(20))
    for one, other in pairs:
        low, high = sorted((expected[one], expected[other]))
        expected = [low if each == high else each for each in expected]
    assert find_connected_components(20, np.array(pairs, dtype=int).reshape(-1, 2)).tolist() == expected


def grouped(pictures):
    rows = compute_thumbnails(torch.stack([decode(each, (64, 64)) for each in pictures]))
    return duplicate_groups(np.arange(len(rows)), rows.__getitem__)


def test_copies_are_found_after_resizing_saving_and_brightening(tmp_path):
    rng = np.random.default_rng(0)
    originals = [scene(rng) for _ in range(300)]
    originals[0].resize((200, 100)).save(tmp_path / "x.jpg", quality=40)
    copies = [tmp_path / "x.jpg", ImageEnhance.Brightness(originals[1]).enhance(1.1), originals[2].resize((32, 24))]
    assert grouped([*originals, *copies]).tolist() == [*range(300), 0, 1, 2]


def test_a_fixed_camera_or_plain_colours_make_no_copies():
    rng = np.random.default_rng(0)
    frames = np.repeat(np.array(scene(rng))[None], 60, axis=0)
    for at, frame in enumerate(frames):
        frame[at % 8 * 6 : at % 8 * 6 + 4, at // 8 * 8 : at // 8 * 8 + 4] = 255
    assert np.bincount(grouped(frames)).max() <= 20
    assert len(set(grouped([Image.new("RGB", (9, 9), (10 * at,) * 3) for at in range(10)]))) == 10


def test_a_run_keeps_copies_and_the_rows_of_a_group_on_one_side(fit, tmp_path):
    folder, lines = make_scenes(tmp_path / "set", 40), ["path,label,patient"]
    for at in range(40):
        Image.open(folder / f"{'ab'[at % 2]}/{at}.png").save(folder / f"{at}.jpg", quality=70)
        lines += [f"{'ab'[at % 2]}/{at}.png,{at % 2},p{at // 4}", f"{at}.jpg,{at % 3 % 2},"]
    (folder / "t.csv").write_text("\n".join(lines))
    assert fit("--data.train", folder / "t.csv", "--data.table.group=patient", "--data.val=0.3").status == 0
    sides = {(int(Path(row["path"]).stem) // 4, row["split"]) for row in rows("run/images.csv")}
    assert (len(sides), summary()["val"]["images"]) == (10, 24)


def test_rare_and_absent_classes_and_leaks_into_val_are_reported(fit, tmp_path):
    train, val = make_scenes(tmp_path / "train", 12), make_scenes(tmp_path / "val", 4, seed=1)
    make_photos(train, {"lone": (9, 9, 9)}, each=1)
    Image.open(train / "a/0.png").save(val / "a/copy.jpg")
    done = fit("--data.train", train, "--data.val", val)
    assert all(
        words in done.err for words in ("one or two images of lone", "No val images of lone", "1 val images have")
    )
    assert (summary()["val"]["leaked"], finetune.load("run").classes) == (1, ["a", "b", "lone"])
