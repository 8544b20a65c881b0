"""An export in the Hub's layout destroys nothing, and writes all of its files or none."""

from pathlib import Path

import pytest

from finetune.errors import InputError, TrainingError
from finetune.exporting.hub.destination import MANIFEST, check_destination, staged

HUB = Path("hub")


def write(text, names=("README.md", "config.json"), output=HUB):
    check_destination(output)
    with staged(output) as folder:
        for name in names:
            (folder / name).write_text(text)


def read_all():
    return {path.as_posix(): path.read_text() for path in HUB.rglob("*") if path.is_file() and path.name != MANIFEST}


def test_a_second_export_replaces_its_own_files_and_keeps_the_users():
    (HUB / ".git").mkdir(parents=True)
    (HUB / ".git/HEAD").write_text("mine")
    write("old", ["README.md", "preprocessor_config.json"])
    (HUB / "LICENSE").write_text("mine")
    (HUB / ".finetune-export.0123abcd.tmp").mkdir()
    (HUB / ".finetune-export.0123abcd.tmp/left").write_text("by a killed export")
    write("new", ["README.md"])
    assert read_all() == {"hub/.git/HEAD": "mine", "hub/LICENSE": "mine", "hub/README.md": "new"}


@pytest.mark.parametrize("name", ["README.md", "preprocessor_config.json"])
def test_a_file_that_the_user_wrote_is_not_replaced(name):
    write("old")
    (HUB / name).write_text("mine")
    with pytest.raises(InputError, match=f"lose your changes to {name}"):
        write("new")


def test_a_folder_or_a_file_of_the_users_is_refused():
    HUB.mkdir()
    (HUB / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an earlier export"):
        write("new")
    with pytest.raises(InputError, match="is a file"):
        write("new", output=HUB / "notes.txt")
    with pytest.raises(InputError, match="cannot write in"):
        write("new", output=HUB / "notes.txt/inner")


def test_a_run_folder_is_refused(run):
    with pytest.raises(InputError, match="belongs to a run"):
        check_destination(run.path)


def test_a_failure_leaves_no_folder():
    with pytest.raises(TrainingError, match="No space"), staged(Path("deep/hub")):
        raise OSError(28, "No space left on device")
    assert not list(Path().iterdir())


def test_a_failure_midway_restores_the_earlier_export(monkeypatch):
    def fail_for_one_file(source, target):
        if source.parent.name == "new" and source.name == "config.json":
            raise OSError(5, "Input/output error")
        return replace(source, target)

    write("old")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", fail_for_one_file)
    with pytest.raises(TrainingError, match="Input/output error"):
        write("new")
    assert read_all() == {"hub/README.md": "old", "hub/config.json": "old"}
    check_destination(HUB)
