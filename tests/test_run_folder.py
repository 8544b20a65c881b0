"""Reading a run folder's files."""

import pytest

from finetune import run_folder
from finetune.utils import files


def test_label_issues_are_checked_for_edits_once_until_they_change(tmp_path, monkeypatch):
    header = ",".join(run_folder.LABEL_ISSUE_COLUMNS)
    (tmp_path / run_folder.IMAGES).write_text("path,label\na.png,red\n")
    (tmp_path / run_folder.LABEL_ISSUES).write_text(f"{header}\na.png,red,green,0.9\n")
    read_paths = []
    read_csv = files.read_csv
    monkeypatch.setattr(files, "read_csv", lambda path: read_paths.append(path) or read_csv(path))

    assert not run_folder.has_edited_label_issues(tmp_path)
    assert not run_folder.has_edited_label_issues(tmp_path)
    assert len(read_paths) == 2
    (tmp_path / run_folder.LABEL_ISSUES).write_text(f"{header}\na.png,green,green,0.9\n")
    assert run_folder.has_edited_label_issues(tmp_path)


@pytest.mark.parametrize(
    ("kept", "blocks", "expected"),
    [
        ("epoch 1", [("stem", "no"), ("head", "yes")], False),
        ("epoch 1", [("stem", "LoRA"), ("head", "yes")], True),
        ("epoch 1", [("stem", "no"), ("head", "yes"), ("head", "yes")], True),
        ("epoch 1", [], True),
        (run_folder.INITIAL_PROBE, [("stem", "yes"), ("head", "yes")], False),
    ],
)
def test_a_backbone_counts_as_trained_unless_the_summary_rules_that_out(tmp_path, kept, blocks, expected):
    rows = [{"block": name, "trains": trains} for name, trains in blocks]
    files.write_json(tmp_path / run_folder.SUMMARY, {"kept": kept, "blocks": rows})
    assert run_folder.has_trained_backbone(tmp_path) is expected
