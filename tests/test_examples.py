"""The files in examples/, run by the commands in their own docstrings, on a miniature backbone."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from kit import ROOT, summary, tiny_transformers_folder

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


def test_the_search_computes_each_feature_once_and_keeps_the_best_trial(photos, monkeypatch, capsys):
    tiny_transformers_folder(Path("facebook/dinov2-small"))
    monkeypatch.setattr(sys, "argv", ["optuna_search.py", str(photos), "--trials=2", "--out=search"])
    runpy.run_path(str(ROOT / "examples/optuna_search.py"), run_name="__main__")
    out, err = capsys.readouterr()
    assert f"scores {summary('search/best')['cv']['accuracy']:.3f}" in out
    assert "Features: 42 from the cache, 0 computed." in err.rpartition("data.train")[2]
