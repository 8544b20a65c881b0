"""The commands, and the run folder that they write and read."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import COLOURS, ROOT, TINY, changed, make_photos, rows, summary, tiny_transformers_folder
from PIL import Image

import finetune
from finetune.config.serialize import from_yaml, to_yaml
from finetune.utils import files


def test_the_run_folder_holds_what_it_promises(run):
    names = {path.relative_to(run.path).as_posix() for path in run.path.rglob("*") if path.is_file()}
    assert names == {
        "out_of_fold.csv",
        *("config.yaml", "model.json", "model.safetensors", "metrics.csv", "summary.json", "images.csv"),
        *("report.html", "scored.csv", "mistakes.csv", "suspect_labels.csv", "training_batch.jpg"),
        *("checkpoints/last.ckpt", "checkpoints/best.ckpt"),
    }
    assert summary(run.path) == run.summary
    assert (run.summary["val"]["images"], run.summary["test"]["images"], run.summary["test"]["accuracy"]) == (
        6,
        15,
        1.0,
    )
    assert "used in the final fit" in run.summary["val"]["method"]
    assert [row["epoch"] for row in rows(run.path / "metrics.csv")] == ["-1", "0", "1", "2"]


def test_the_config_records_each_auto_and_repeats_the_run(cli, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    assert cli("fit", "--data.train=photos", "--model", TINY, "--data.image_scale=0.3", "--out=first").status == 0
    stored = yaml.safe_load(Path("first/config.yaml").read_text())
    assert "out" not in stored
    assert (stored["data"]["image_size"], stored["data"]["augment"], stored["data"]["train"]) == (
        [48, 48],
        "none",
        str(tmp_path / "photos"),
    )
    assert (stored["model"]["head"]["features"], stored["model"]["head"]["solve"], stored["trainer"]["max_epochs"]) == (
        "all",
        True,
        3,
    )

    again = cli("fit", "--config=first/config.yaml")
    (second,) = Path("runs").iterdir()
    assert "warning" not in again.err
    assert not changed(finetune.load(second), finetune.load("first").state_dict())
    assert (second / "config.yaml").read_text() == Path("first/config.yaml").read_text()


def test_flags_win_wherever_they_stand_and_configs_layer(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "data: {batch_size: 4, flip: false}\nmodel:\n  optimizer: {lr: 1e-2, weight_decay: 0.5}"
    )
    (tmp_path / "b.yaml").write_text("data: {batch_size: 5}\nmodel: {head: {hidden: [7]}}")
    shown = cli("fit", "--model.optimizer.lr", "3e-4", "--config", "a.yaml", "--config=b.yaml", "--print_config")
    parsed = from_yaml(shown.out)
    assert (parsed["data"]["batch_size"], parsed["data"]["flip"], parsed["model"]["head"]["hidden"]) == (5, False, [7])
    assert [parsed["model"]["optimizer"]["init_args"][name] for name in ("lr", "weight_decay")] == [3e-4, 0.5]


def test_a_section_that_is_a_file_is_found_beside_its_config(cli):
    Path("configs").mkdir()
    Path("configs/run.yaml").write_text("data: data.yaml")
    Path("configs/data.yaml").write_text("batch_size: 5")
    assert from_yaml(cli("fit", "--config=configs/run.yaml", "--print_config").out)["data"]["batch_size"] == 5


def test_another_optimizer_does_not_inherit_the_default_ones_weight_decay(cli):
    for way in ("--model.optimizer=torch.optim.SGD", "--config={model: {optimizer: {class_path: torch.optim.SGD}}}"):
        shown = from_yaml(cli("fit", way, "--print_config").out)
        assert shown["model"]["optimizer"]["init_args"]["weight_decay"] == 0


def test_callbacks_and_loggers_come_from_yaml_and_nothing_is_written_outside_the_run(fit, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_accuracy", "mode": "max", "patience": 1}}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    done = fit(
        "--trainer", {"callbacks": [stop, {"class_path": "LearningRateMonitor"}], "logger": logger, "max_epochs": 9}
    )
    assert done.status == 0, done.err
    assert len(rows("run/metrics.csv")) == 3
    assert "lr-AdamW/head" in next(Path("logs").rglob("metrics.csv")).read_text()
    assert fit("--trainer.logger=false", "--trainer.enable_checkpointing=false", "--out=bare").status == 0
    assert {path.name for path in tmp_path.iterdir()} == {"config.yaml", "run", "bare", "logs", "cache"}
    assert (Path("config.yaml").read_text(), Path("bare/checkpoints").exists()) == ("mine", False)


def test_a_class_path_finds_a_module_in_the_working_folder(photos, tmp_path):
    (tmp_path / "mine.py").write_text("import torch\nclass Loss(torch.nn.CrossEntropyLoss): ...")
    script = Path(sys.executable).with_name("finetune")
    args = [
        "fit",
        f"--data.train={photos}",
        "--data.image_size=32",
        f"--model={json.dumps(TINY)}",
        "--model.loss=mine.Loss",
    ]
    done = subprocess.run([script, *args], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert "Tip" not in done.stderr
    first_words = [line.split()[0] for line in done.stdout.splitlines() if line[:1].isalpha()]
    assert first_words[:4] == ["Cross-validated", "Validation", "Report:", "Saved"]


def test_the_table_shows_each_block(fit):
    done = fit(
        "--model.freeze.trainable=[layer4,layer3.0.bn1]",
        "--model.rates.layer_decay=0.5",
        "--data.views=1",
        "--trainer.max_epochs=1",
    )
    table = {line.split()[0]: line.split()[2:] for line in done.err.splitlines()}
    assert table["stem"] == table["layer2.0"] == ["no", "-", "yes"]
    assert table["layer3.0"] == ["BatchNorm", "0.0005", "no"]
    assert table["layer4.0"] == ["yes", "0.001", "no"]
    assert "bit-identical" in done.err


@pytest.mark.parametrize("names", [["no", "010", "1.10"], ["1e3", "=cmd()", "Äpfel [b]"]])
def test_class_names_stay_text(names, fit, cli, tmp_path):
    photos = make_photos(tmp_path / "odd", dict(zip(names, COLOURS.values(), strict=True)), each=6)
    assert fit("--data.train", photos).status == 0
    assert finetune.TransferLearningModel.load_from_checkpoint("run/checkpoints/last.ckpt").classes == sorted(names)
    for output in ("out.csv", "out.jsonl"):
        assert cli("predict", "run", photos, "--output", output).status == 0
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert all(each["label"] == Path(each["path"]).parent.name for each in [*lines, *files.read_csv(Path("out.csv"))])
    assert {row["label"] for row in rows("out.csv")} == {f"'{name}" if name[0] == "=" else name for name in names}


@given(st.one_of(st.sampled_from(["no", "010", "1e-3", "1_0", "~", "0x1", "1:30", "'=a", "-"]), st.text(max_size=8)))
def test_text_survives_a_config(text):
    assert from_yaml(to_yaml({"key": text})) == {"key": text}


def test_predict_gives_every_file_a_row(run, cli, other_photos, tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    done = cli("predict", run.path, "bad.jpg", other_photos, "--output=deep/out.csv", "--batch_size=4")
    bad, *good = rows("deep/out.csv")
    assert list(bad.values()) == ["bad.jpg", "", "", "unreadable", "not an image in a known format"]
    assert [(row["label"], row["status"]) for row in good] == [(name, "ok") for name in COLOURS for _ in range(5)]
    assert "bad.jpg: not an image" in done.err
    assert cli("predict", run.path, other_photos / "red/1-0.png").out.split()[:4] == [
        "path",
        "label",
        "confidence",
        "status",
    ]


def test_predict_takes_paths_images_and_arrays_alike(run, other_photos):
    classifier, path = finetune.load(run.path), other_photos / "green/1-0.png"
    array = np.array(Image.open(path))
    results = classifier.predict(
        [path, str(path), Image.open(path), array, array / 255, torch.from_numpy(array).permute(2, 0, 1)]
    )
    assert {each.label for each in results} == {"green"}
    assert [each.confidence for each in results] == pytest.approx([results[0].confidence] * 6)
    assert [len(classifier.predict(each)) for each in (path, array, np.stack([array] * 2), [])] == [1, 1, 2, 0]


def test_predict_takes_bytes_and_binary_files_as_one_image(run, other_photos):
    classifier, path = finetune.load(run.path), other_photos / "green/1-0.png"
    (expected,) = classifier.predict(path)
    content, just_written = path.read_bytes(), io.BytesIO()
    just_written.write(content)
    with path.open("rb") as file:
        for image in (content, bytearray(content), memoryview(content), just_written, file):
            (prediction,) = classifier.predict(image)
            assert prediction.probabilities == expected.probabilities
            assert prediction.path is None
        assert [each.label for each in classifier.predict([content, file, b"no"])] == ["green", "green", ""]


def test_loading_and_predicting_need_no_lightning_and_help_no_torch(run, other_photos):
    code = f"""
import sys, finetune
from finetune.cli.main import main
assert main(["--help"]) == 0 and "torch" not in sys.modules
assert main(["predict", {str(run.path)!r}, {str(other_photos)!r}]) == 0
assert not any("lightning" in name for name in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_test_scores_the_saved_model_at_its_own_size(run, cli, other_photos):
    ways = [
        [run.path],
        [run.path, "--data.test", other_photos],
        ["--config", run.path / "config.yaml", "--ckpt_path", run.path / "checkpoints/best.ckpt"],
    ]
    for way in ways:
        done = cli("test", *way)
        assert "100.0%) on 15 images" in done.out, done.err
    for flag, named in [
        ("--data.image_size=64", "trained at [32, 32]"),
        ("--model.head.hidden=[4]", "model.head.hidden"),
    ]:
        for way in ways:
            refused = cli("test", *way, flag)
            assert (refused.status, named in refused.err) == (2, True)


def test_validate_does_not_score_images_that_the_model_has_seen(run, cli, other_photos):
    for way in ([run.path], ["--ckpt_path", run.path / "checkpoints/best.ckpt"]):
        assert "cannot be scored again" in cli("validate", *way).err
    assert (
        "on 6 images: a held-out fraction of the training data\n"
        in cli("validate", "--ckpt_path", run.path / "checkpoints/last.ckpt").out
    )
    assert "on 15 images: separate" in cli("validate", run.path, "--data.val", other_photos).out


def test_test_images_that_were_learnt_from_are_reported(run, cli, photos):
    assert "42 were also trained on" in cli("test", run.path, "--data.test", photos).out


def test_neither_val_nor_test_images_shape_a_solved_head(fit, other_photos, tmp_path):
    swapped = make_photos(
        tmp_path / "swapped", dict(zip(COLOURS, reversed(COLOURS.values()), strict=True)), each=3, seed=3
    )
    assert fit("--data.val=0", "--trainer.max_epochs=0", "--out=alone").status == 0
    assert fit("--data.val", swapped, "--data.test", other_photos, "--trainer.max_epochs=0").status == 0
    assert not changed(finetune.load("run"), finetune.load("alone").state_dict())
    assert (summary("alone")["val"], summary()["val"]["joined"]) == (None, False)
    assert summary()["val"]["accuracy"] < 0.5


def test_layers_lists_the_prefixes(cli):
    table = [line.split() for line in cli("layers", "test_vit").out.splitlines()]
    assert ["cls_token", "64", "stem", "7"] in table
    assert table[-1] == ["norm", "128", "blocks.5", "1"]
    assert "blocks.0.attn.qkv.weight" in cli("layers", "test_vit", "--all").out


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_runs(path, cli, photos, run):
    given = yaml.safe_load(path.read_text()).get("model", {})
    flags = [
        "--model.backbone",
        "test_vit" if "dinov2" in given.get("backbone", "") else "test_resnet",
        "--model.pretrained=false",
    ]
    if "lora" in given:
        flags = ["--model.backbone", tiny_transformers_folder(Path("hub"), layers=12)]
    flags += ["--model.distill.teacher", run.path] if "distill" in given else []
    done = cli(
        "fit",
        "--config",
        path.stem,
        "--data.train",
        photos,
        "--data.test=null",
        "--data.image_size=64",
        *flags,
        "--out=run",
    )
    assert done.status == 0, done.err
    assert "warning" not in done.err
    assert finetune.load("run").classes == list(COLOURS)


def test_the_classic_head_is_the_textbooks():
    model = yaml.safe_load((ROOT / "configs/classic.yaml").read_text())["model"]
    head = finetune.TransferLearningModel(classes=10, pretrained=False, **model).fc
    assert [tuple(each.shape) for each in head.state_dict().values() if each.ndim == 2] == [
        (256, 2048),
        (32, 256),
        (10, 32),
    ]
    assert head.standardize is None


@pytest.mark.pretrained
def test_the_demo_reaches_its_accuracy_and_its_next_command_works(cli):
    done = cli("demo", "--out=demo")
    if "could not get the weights" in done.err:
        pytest.skip("the weights of resnet18.a1_in1k cannot be downloaded")
    assert summary("demo")["test"]["accuracy"] >= 0.7
    assert "ankle-boot" in cli(*done.out.splitlines()[-1].split()[1:]).out
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*.*")) < 1_000_000


def test_a_loss_that_the_kept_head_never_saw_is_reported(fit):
    assert "model.loss shaped only the epochs" in fit("--model.loss=torch.nn.MultiMarginLoss").err


def test_a_figure_from_some_of_the_validation_images_is_not_reported(fit):
    assert fit("--model.head.solve=false", "--trainer.limit_val_batches=1", "--data.batch_size=2").status == 0
    assert summary()["val"]["images"] == 6


def test_monitoring_a_metric_that_does_not_exist_lists_those_that_do(fit):
    done = fit("--trainer.callbacks", {"class_path": "EarlyStopping", "init_args": {"monitor": "val_acc"}})
    assert (done.status, "val_accuracy" in done.err.partition("error:")[2]) == (2, True)
