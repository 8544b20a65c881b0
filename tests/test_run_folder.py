"""Reading a run folder's files."""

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
