"""The files in examples/, run by the commands in their own docstrings, on a miniature backbone."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from kit import ROOT, tiny_transformers_folder

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_examples_commands_train_a_model_that_predicts(example, cli, photos, other_photos, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(photos, "data/train")
    shutil.copytree(other_photos, "data/test")
    tiny_transformers_folder(Path("facebook/dinov2-small"))  # transformers takes a folder before the Hub

    docstring = example.read_text(encoding="utf-8").split('"""')[1]
    train, predict = [shlex.split(line) for line in docstring.splitlines() if line.startswith("    ")]
    if train[0] == "python":
        monkeypatch.setattr(sys, "argv", train[1:])
        runpy.run_path(train[1], run_name="__main__")
    else:
        trained = cli(*train[1:])
        assert trained.status == 0, trained.err

    args = [str(next(Path().glob(arg))) if "*" in arg else arg for arg in predict[1:]]
    predicted = cli(*args, "--output=out.csv")
    assert predicted.status == 0, predicted.err
    lines = Path("out.csv").read_text().splitlines()[1:]
    assert len(lines) == 15
    assert sum(Path(line.split(",")[0]).parent.name == line.split(",")[1] for line in lines) >= 9  # by chance, 5
