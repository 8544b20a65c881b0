"""No command destroys a file, ignores a setting, or hides a failure."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import TINY, Watch, make_photos, make_table, rows, summary

import finetune
from finetune.cache import store
from finetune.utils.units import format_bytes, parse_bytes


@pytest.fixture
def own_run(run):
    """A copy of the finished run, in ./run."""
    return Path(shutil.copytree(run.path, "run"))


def assert_refused_and_kept(cli, args, output, words):
    before = Path(output).read_bytes()
    done = cli(*args, "--output", output)
    assert done.status == 2
    assert words in done.err
    assert Path(output).read_bytes() == before


# ---- outputs


def test_predict_does_not_replace_the_table_that_the_run_was_trained_on(fit, cli):
    table = make_table(Path("set"), 20)
    assert fit("--data.train", table, "--data.table.label=red").status == 0
    Path("link").symlink_to("set", target_is_directory=True)
    for spelling in (table, table.absolute(), "link/table.csv", "set/../set/table.csv"):
        assert_refused_and_kept(cli, ["predict", "run", "set"], spelling, "is not an earlier output")


def test_predictions_that_were_trained_on_are_labels_now(run, fit, cli, photos):
    shutil.copytree(run.path, "project/runs/first")
    labels = Path("project/labels.csv")
    assert cli("predict", "project/runs/first", photos, "--output", labels).status == 0
    assert fit("--data.train", labels, "--out=project/runs/second").status == 0

    trained_on = labels.read_bytes()
    labels.write_bytes(trained_on.replace(b",red,", b",pink,", 1))
    for name in ("first", "second"):
        assert_refused_and_kept(cli, ["predict", f"project/runs/{name}", photos], labels, "holds the labels of the run")

    labels.write_bytes(trained_on)
    Path("project").rename("moved")
    assert_refused_and_kept(cli, ["predict", "moved/runs/first", photos], "moved/labels.csv", "holds the labels")


def test_predict_needs_only_the_model_of_a_run(own_run, cli, photos):
    for name in ("config.yaml", "summary.json"):
        (own_run / name).write_text("{cut")
    for _ in range(2):
        assert cli("predict", "run", photos, "--output=out.csv").status == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "path,label\na.png,cat\n"),
        ("checked.csv", "path,label,confidence,status,error,corrected\r\na.png,cat,0.5,ok,,dog\r\n"),
        ("labels.jsonl", '{"path": "a.png", "label": "cat"}\n'),
    ],
)
def test_predict_does_not_replace_any_other_table(name, content, run, cli, photos):
    Path(name).write_text(content)
    assert_refused_and_kept(cli, ["predict", run.path, photos], name, "is not an earlier output")


@pytest.mark.parametrize("command", ["check", "rank"])
def test_check_and_rank_replace_neither_a_runs_file_nor_annotations(command, own_run, cli, photos):
    for name in ("model.json", "summary.json"):
        assert_refused_and_kept(cli, [command, photos], f"run/{name}", "one of a run's own files")
    Path("annotations.json").write_text(json.dumps({"images": [], "categories": []}, indent=2))
    assert_refused_and_kept(cli, [command, photos], "annotations.json", "is not an earlier output")


def test_predict_writes_no_file_that_belongs_to_a_run(own_run, run, cli, photos):
    for name in ("images.csv", "metrics.csv", "scored.csv", "mistakes.csv", "suspect_labels.csv"):
        assert_refused_and_kept(cli, ["predict", run.path, photos], f"run/{name}", "one of a run's own files")
    assert cli("predict", "run", photos, "--output=run/skipped.csv").status == 2


def test_an_earlier_output_or_an_empty_file_is_written_again(own_run, cli, photos):
    ranking = ["rank", photos, "--backbones=test_resnet", "--model.pretrained=false", "--data.image_size=32"]
    for args, output in [
        (["predict", "run", photos, "--top_k=2"], "run/predictions.csv"),
        (["predict", "run", photos], "images.csv"),
        (["predict", "run", photos], "out.jsonl"),
        (["check", photos], "summary.json"),
        (ranking, "rank.json"),
    ]:
        Path(output).touch()
        for _ in range(2):
            done = cli(*args, "--output", output)
            assert done.status == 0, done.err
        assert Path(output).stat().st_size > 0


def test_predict_fails_when_no_image_can_be_read_and_keeps_the_earlier_output(run, cli, photos):
    Path("bad.jpg").write_text("no")
    assert cli("predict", run.path, "bad.jpg").status == 2
    assert cli("predict", run.path, "bad.jpg", photos, "--output=out.csv").status == 0
    assert_refused_and_kept(cli, ["predict", run.path, "bad.jpg"], "out.csv", "No image could be read")


# ---- the report


def test_a_report_keeps_its_pictures_after_the_photos_have_moved(fit, cli, photos, other_photos):
    shutil.copytree(photos, "photos/train")
    shutil.copytree(other_photos, "photos/test")
    Path("photos/train/red/0-0.png").rename("photos/train/blue/suspect & 'odd'.png")
    Path("photos/test/red/1-0.png").rename("photos/test/blue/mistake.png")
    assert fit("--data.train=photos").status == 0
    assert cli("report", "run").status == 0
    report = Path("run/report.html")
    before = report.read_bytes()
    assert b"Where the model looked" in before

    Path("photos").rename("moved")
    done = cli("report", "run")
    assert done.status == 0
    assert "have moved or cannot be read" in done.err
    assert "and 0 are shown by name" in done.err
    assert report.read_bytes() == before

    report.unlink()
    assert " 0 keep their pictures" in cli("report", "run").err
    assert b"not found" in report.read_bytes()


@pytest.mark.parametrize("name", ["images.csv", "scored.csv", "metrics.csv"])
@pytest.mark.parametrize("cut", ["to nothing", "within a row", "between rows"])
def test_a_cut_off_list_is_named_and_the_report_stays(name, cut, own_run, cli):
    content = (own_run / name).read_bytes()
    second_row = content.index(b"\n", content.index(b"\n") + 1) + 1
    length = {"to nothing": 0, "within a row": second_row + 9, "between rows": second_row}[cut]
    (own_run / name).write_bytes(content[:length])
    before = (own_run / "report.html").read_bytes()
    done = cli("report", "run")
    assert done.status == 2
    assert f"{name} is damaged or cut short" in done.err
    assert (own_run / "report.html").read_bytes() == before


@pytest.mark.parametrize("lost", [3, 1000])
def test_every_command_that_reads_a_cut_off_image_list_says_so(lost, own_run, cli, fit, photos):
    os.truncate(own_run / "images.csv", (own_run / "images.csv").stat().st_size - lost)
    for done in (
        cli("export", "run", "--format=pt2"),
        cli("test", "run", "--data.test", photos),
        fit("--model.init_from=run", "--out=next"),
    ):
        assert done.status == 2
        assert "images.csv is damaged or cut short" in done.err


def test_lists_that_a_spreadsheet_saved_again_still_give_the_report(own_run, cli):
    assert cli("report", "run").status == 0
    before = (own_run / "report.html").read_bytes()
    for name in ("images.csv", "scored.csv", "metrics.csv", "suspect_labels.csv"):
        table = rows(own_run / name)
        with (own_run / name).open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, table[0], quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(table)
        (own_run / name).write_bytes((own_run / name).read_bytes().rstrip())
    assert cli("report", "run").status == 0
    assert (own_run / "report.html").read_bytes() == before


# ---- settings


def parsed(cli, config, *flags):
    Path("config.yaml").write_text(config)
    done = cli("fit", "--config=config.yaml", *flags, "--print_config")
    assert done.status == 0, done.err
    return yaml.safe_load(done.out)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("data:\n  train: a\nout: b\ndata:\n  val: 0.1", "line 4: data repeats data from line 1"),
        ("data:\n  flip: true\n  flip: false", "line 3: data.flip repeats data.flip from line 2"),
        ("data: {train: a}\ndata.train: b", "line 2: data.train repeats data.train from line 1"),
        ("data.batch_size: 4\ndata: {train: a}", "line 2: data repeats data.batch_size from line 1"),
        ("data:\n  progressive:\n  - epoch: 0\n    epoch: 1", "line 4: data.progressive.0.epoch repeats"),
        ('{\n\t"out": "a",\n\t"out": "b"\n}', "line 3: out repeats out from line 2"),
    ],
)
def test_a_repeated_key_is_refused_with_both_lines(config, words, cli):
    Path("config.yaml").write_text(config)
    for given_config in ("config.yaml", config):
        done = cli("fit", "--config", given_config, "--print_config")
        assert done.status == 2
        assert words in done.err


def test_a_repeated_key_is_refused_in_a_sections_own_file_too(cli):
    Path("data.yaml").write_text("train: a\ntrain: b")
    assert "line 2: train repeats train from line 1" in cli("fit", "--data=data.yaml", "--print_config").err


def test_prefixes_that_lie_inside_each_other_are_not_repeats(fit, cli):
    multipliers = {"layer4.0.conv1": 2, "layer4": 0.5}
    assert fit("--model.freeze.last_blocks=1", "--model.rates.multipliers", multipliers).status == 0
    assert cli("fit", "--resume=run", "--trainer.max_epochs=11").status == 0


def test_a_merged_key_may_be_overridden(cli):
    config = "data:\n  progressive:\n  - &first {epoch: 0, scale: 0.5}\n  - {<<: *first, epoch: 2}"
    assert parsed(cli, config)["data"]["progressive"][1] == {"epoch": 2, "scale": 0.5, "batch_size": None}


def test_leading_zeros_are_decimal_in_a_number_and_stay_in_a_name(cli):
    config = "data: {batch_size: 010, image_size: [064, 096], train: 007}\ntrainer: {max_epochs: 020}"
    settings = parsed(cli, config, "--model.head.hidden=[0100]")
    assert settings["data"]["batch_size"] == 10
    assert settings["data"]["image_size"] == [64, 96]
    assert settings["data"]["train"] == "007"
    assert settings["trainer"]["max_epochs"] == 20
    assert settings["model"]["head"]["hidden"] == [100]


def test_a_time_with_a_colon_is_not_taken_for_seconds(fit):
    done = fit("--config", "time_budget: 1:30\n")
    assert done.status == 2
    assert "'1:30' is not a duration" in done.err


@pytest.mark.parametrize(("flags", "images"), [([], 15), (["--data.val=0.15"], 6), (["--data.val=0.3"], 13)])
def test_an_explicit_fraction_wins_over_a_val_folder(flags, images, fit, cli, photos, other_photos):
    shutil.copytree(photos, "root/train")
    shutil.copytree(other_photos, "root/val")
    done = fit("--data.train=root", *flags)
    assert summary()["val"]["images"] == images
    assert ("The val split inside data.train is not used" in done.err) == bool(flags)
    assert f"on {images} images" in cli("validate", "run").out
    assert cli("fit", "--config=run/config.yaml", "--out=again").status == 0
    assert summary("again")["val"] == summary()["val"]


def test_an_explicit_fraction_wins_in_python_too(photos, other_photos):
    shutil.copytree(photos, "root/train")
    shutil.copytree(other_photos, "root/val")
    assert finetune.ImageDataModule("root").sources.given["val"] == str(Path("root/val").absolute())
    assert finetune.ImageDataModule("root", val=0.15).val_fraction == 0.15
    assert finetune.ImageDataModule(photos).val_fraction == 0.15


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (999_400, "999 KB"), (999_900_000, "1 GB"), (2.5e15, "2,500 TB")]
)
def test_sizes_are_shown_in_the_unit_that_they_round_to(count, text):
    assert format_bytes(count) == text


@given(st.integers(1, 9 * 10**14))
def test_a_shown_size_reads_back_to_three_digits(count):
    assert parse_bytes(format_bytes(count), "size") == pytest.approx(count, rel=0.005)


# ---- failures of the machine


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.slow
def test_a_pt2_export_onto_a_full_disk_is_a_short_error(own_run):
    program = """
import resource, sys
from finetune.cli.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.exit(main(["export", "run", "--output=out/model.pt2"]))
"""
    done = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("error: Could not write out/model.pt2")
    assert list(Path("out").iterdir()) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete the files of a cache that is in use")
def test_a_run_outlives_the_deletion_of_its_cache(photos, other_photos, tmp_path):
    def fit(out, callbacks):
        model = TINY | {"freeze": {"last_blocks": 1, "stages": [{"epoch": 1, "last_blocks": 2}]}}
        data = {"image_size": 32, "views": 2, "test": other_photos}
        return finetune.fit(photos, model=model, data=data, trainer={"max_epochs": 3, "callbacks": callbacks}, out=out)

    deleting = Watch(lambda *_: shutil.rmtree(tmp_path / "cache", ignore_errors=True))
    disturbed, calm = fit("disturbed", [deleting]), fit("calm", [])
    assert (disturbed.path / "model.safetensors").read_bytes() == (calm.path / "model.safetensors").read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot delete the files of a cache that is in use")
def test_deleting_the_cache_while_it_is_written_is_a_short_error_and_the_run_resumes(fit, cli, tmp_path, monkeypatch):
    write_rows = store._write_rows
    with monkeypatch.context() as patch:
        patch.setattr(store, "_write_rows", lambda *args: (write_rows(*args), shutil.rmtree(tmp_path / "cache"))[0])
        done = fit()
    assert done.status == 1
    assert "was deleted while it was being written" in done.err
    assert cli("fit", "--resume=run").status == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep file names in Unicode")
def test_a_data_folder_whose_name_is_not_utf_8_is_refused_with_a_fix_that_works(fit, cli, monkeypatch):
    folder = make_photos(Path(os.fsdecode(b"ph\xf6tos")))
    done = fit("--data.train", folder)
    assert done.status == 2
    assert r"ph\udcf6tos is not UTF-8" in done.err
    with pytest.raises(finetune.InputError, match="is not UTF-8"):
        finetune.fit(folder, model=TINY)

    Path("photos").symlink_to(folder)
    assert fit("--data.train=photos").status == 0
    assert cli("predict", "run", folder, "--output", folder / "out.csv").status == 0
    assert cli("check", folder).status == 0
    assert cli("test", "run", "--data.test", folder).status == 0
    assert fit("--out", os.fsdecode(b"r\xfcn")).status == 0

    monkeypatch.chdir(folder)
    assert "is not UTF-8" in fit("--data.train=.").err
    assert not Path("run").exists()
