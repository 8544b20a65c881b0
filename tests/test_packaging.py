"""The built wheel, away from the checkout and with no extra to be found. `.ci/installs` tries real installs."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from kit import ROOT, summary

from finetune.utils import extras

PROGRAM = """
import json, sys
import finetune
from finetune.cli.main import main
print(finetune.__file__, *(main(args) for args in json.loads(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def bare_libraries(tmp_path):
    """This environment's packages, without the extras and what tests and benchmarks bring."""
    absent = [module for each in extras.EXTRAS.values() for module in each.values()]
    absent += ["finetune", "pandas", "matplotlib", "ipykernel", "pytest"]
    (folder := tmp_path / "libraries").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith(tuple(absent)):
            (folder / entry.name).symlink_to(entry)
    return folder


def test_the_wheel_holds_the_whole_package_and_nothing_beside_it(unpacked):
    def names(folder):
        found = (each for each in folder.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
        return {each.relative_to(folder).as_posix() for each in found}

    shipped = {f"shipped/{part}/{name}" for part in ("configs", "data") for name in names(ROOT / part)}
    assert names(unpacked / "finetune") == names(ROOT / "finetune") | shipped
    assert (unpacked / "finetune/py.typed").is_file()
    assert [each.name for each in unpacked.iterdir() if each.suffix != ".dist-info"] == ["finetune"]


def test_it_works_quietly_without_extras_and_says_how_to_get_each(unpacked, bare_libraries, photos):
    tiny = ["--model.backbone=test_resnet", "--model.pretrained=false", "--data.image_size=32"]
    fit = ["fit", f"--data.train={photos}", *tiny]
    Path("phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    clean = [
        ["demo", *tiny, "--out=demo"],
        [*fit, "--config=finetune", "--out=run"],
        ["check", str(photos)],
        ["validate", "run"],
        ["export", "run", "--format=pt2"],
    ]
    needy = [
        ["predict", "run", "phone.heic"],
        ["export", "run", "--format=onnx"],
        ["review", "run"],
        ["serve", "run"],
        [*fit, "--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=logs"],
        [*fit, "--trainer.logger=MLFlowLogger"],
    ]
    command = [sys.executable, "-S", "-c", PROGRAM, json.dumps(clean + needy)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (unpacked, bare_libraries)))}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.endswith(f"{unpacked / 'finetune/__init__.py'} 0 0 0 0 0 2 2 2 2 2 2\n"), done.stderr
    assert (summary("demo")["classes"], Path("run/report.html").is_file()) == (10, True)
    for name, packages in extras.EXTRAS.items():
        assert f"needs the {name} extra: pip install {' '.join(packages)}\n" in done.stderr
    assert not re.search(r"Warning|Tip|[GT]PU available|Seed set|libraries/", done.stderr), done.stderr


def test_the_advice_names_the_packages_that_each_extra_installs():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for name in declared.keys() - {"test", "dev", "bench"} | extras.EXTRAS.keys():
        assert [each.partition(">")[0] for each in declared[name]] == list(extras.EXTRAS[name])
