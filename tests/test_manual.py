"""The manual's own commands and examples, as they are written, with miniature models behind the real names."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import yaml
from fastapi.testclient import TestClient
from kit import ROOT, TINY, make_photos, rows, summary, tiny_transformers_folder

import finetune
from finetune.config.run import flatten
from finetune.runs.arguments import Arguments
from finetune.runs.parser import FinetuneCLI

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for kind, text in fenced if kind == language]


def commands(page, program):
    lines = (line for text in blocks(page, "") for line in text.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith(f"{program} ")]


def parse(*args):
    return FinetuneCLI("fit", Arguments.read(args)).run_config.to_stored()


def pages_with(language):
    return pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, language)], ids=lambda p: p.stem)


@pytest.fixture
def _a_users_folder(photos, other_photos, monkeypatch):
    shutil.copytree(photos, "photos")
    shutil.copytree(other_photos, "new-photos")
    shutil.copy(next(make_photos(Path("more"), each=1, seed=2).glob("red/*")), "cat.jpg")
    tiny_transformers_folder(Path("facebook/dinov2-small"))  # transformers takes a folder before the Hub
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda _name, pretrained=False, **rest: create("test_resnet", **rest))


@pytest.mark.usefixtures("_a_users_folder")
def test_the_readmes_commands_work_in_their_order(cli, monkeypatch):
    monkeypatch.setattr("finetune.analysis.comparison.matching._MIN_IMAGES", 3)  # these photos are only 42
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # a server would wait for its user
    for _, *args in commands(ROOT / "README.md", "finetune"):
        done = cli(*args, *(["--port=0"] if args[0] in ("review", "serve") else []))
        assert (done.status, "warning" in done.err.lower().replace("warnings: 0", "")) == (0, False), (args, done.err)
    assert {row["label"] for row in rows("predictions.csv")} == {"blue", "green", "red"}
    assert (Path("pets.onnx").is_file(), summary("runs/best")["status"]) == (True, "finished")


@pytest.mark.parametrize(
    "weights", ["miniature", pytest.param("real", marks=[pytest.mark.slow, pytest.mark.pretrained])]
)
def test_the_tutorials_commands_work_in_their_order(weights, cli, monkeypatch):
    page = ROOT / "docs/tutorial.md"
    shutil.copytree(ROOT / "data", "data")
    if weights == "miniature":
        create = timm.create_model
        monkeypatch.setattr(timm, "create_model", lambda _name, pretrained=False, **rest: create("test_resnet", **rest))
        # Random weights leave many images near a tie, which another CPU's int8 could tip.
        monkeypatch.setattr("finetune.exporting.quantized_file._enforce_max_drop", lambda *_: None)
    ((_, _, upload, address),) = commands(page, "curl")
    answers = []

    def use_the_server(server, *_):
        with TestClient(server.config.app, base_url="http://localhost") as client:
            if args[0] == "review":
                client.post("/api/decisions?token=ours", json=[{"id": 0, "decision": {"labels": None}}])
            else:
                image = Path(upload.removeprefix("@")).read_bytes()
                answers.append(client.post(f"http://{address}", content=image).json())

    monkeypatch.setattr("uvicorn.Server.run", use_the_server)
    monkeypatch.setattr("secrets.token_urlsafe", lambda _: "ours")
    for _, *args in commands(page, "python"):
        subprocess.run([sys.executable, *args], check=True)
    for _, *args in commands(page, "finetune"):
        done = cli(*args, *(["--port=0"] if args[0] in ("review", "serve") else []))
        assert done.status == (1 if args[0] == "check" else 0), (args, done.err)

    assert len(rows("runs/fixed/images.csv")) == 599
    (row,) = [row for row in rows("predictions.csv") if row["path"].endswith(upload.removeprefix("@"))]
    assert [(answer["label"], answer["confidence"]) for answer in answers] == [(row["label"], float(row["confidence"]))]


@pytest.mark.slow
@pytest.mark.usefixtures("_a_users_folder")
def test_the_commands_for_comparing_work_in_their_order(cli):
    make_photos(Path("new-photos"), each=8, seed=3)
    for _, *args in commands(ROOT / "docs/comparing.md", "finetune"):
        done = cli(*args)
        assert done.status == 0, (args, done.err)
    assert summary("runs/tuned")["cv"]["folds"] == 5


def test_the_make_targets_and_the_options_for_docker_exist():
    asked = {tuple(command) for page in PAGES for command in commands(page, "make")}
    assert {("make", "demo"), ("make", "test")} <= asked
    for command in asked:
        subprocess.run([*command, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    docker = [command for page in PAGES for command in commands(page, "docker")]
    for command in (each for each in docker if "fit" in each):
        assert parse(*command[command.index("fit") + 1 :])["format_version"] == 1
    given = {each[each.index("--build-arg") + 1].partition("=")[0] for each in docker if "--build-arg" in each}
    assert given and given <= set(re.findall(r"^ARG (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))


@pages_with("python")
@pytest.mark.usefixtures("_a_users_folder")
def test_the_python_examples_run(page, cli, run, capsys):
    if page.stem == "export":
        shutil.copytree(run.path, "runs/pets")
        exact = [args for _, *args in commands(page, "finetune") if "--quantize" not in args]  # the tutorial has that
        assert [cli(*args).status for args in exact] == [0, 0]
    for example in blocks(page, "python"):
        exec(compile(example, page.name, "exec"), {"__name__": "__main__"})
    assert "red" in capsys.readouterr().out


@pages_with("yaml")
def test_the_yaml_examples_are_valid_settings(page, monkeypatch):
    monkeypatch.chdir(ROOT)  # where the examples are
    for example in blocks(page, "yaml"):
        parsed = parse(f"--config={example}")
        assert yaml.safe_load(example).keys() <= {*parsed, "out", "trust_code", "restart_epoch", "folds"}


def test_the_config_reference_has_every_setting_with_its_default():
    listed = parse(f"--config={blocks(ROOT / 'docs/config.md', 'yaml')[0]}", "--data.train=null")
    defaults = parse()
    given = flatten(yaml.safe_load(blocks(ROOT / "docs/config.md", "yaml")[0]))
    ours = {key for key in flatten(defaults) if not key.startswith(("trainer.", "model.optimizer."))}
    assert ours - given.keys() == {"format_version"}
    assert listed == defaults


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_manual_names_everything_that_is_exported():
    text = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in finetune.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.slow
def test_the_api_works_in_a_notebooks_kernel(photos):
    import nbclient
    from nbformat.v4 import new_code_cell, new_notebook

    cells = [
        "import finetune",
        f"fit = lambda **more: finetune.fit({str(photos)!r}, model={TINY} | more, trainer={{'max_epochs': 2}},"
        " data={'image_size': 32, 'num_workers': 1})\nrun = fit()",
        "tuned = fit(freeze={'trainable': 'all'})\nprint(tuned.path != run.path, tuned.summary['status'])",
        f"print(finetune.load(run.path).predict({str(photos / 'red')!r})[0].label)",
        "try:\n    fit(freeze={'trainable': ['layer5']})\nexcept finetune.InputError as error:\n    print(error)",
    ]
    notebook = new_notebook(cells=[new_code_cell(each) for each in cells])
    nbclient.NotebookClient(notebook, timeout=180, kernel_name="python3").execute()
    out, err = (
        ["".join(each.text for each in cell.outputs if each.get("name") == name) for cell in notebook.cells]
        for name in ("stdout", "stderr")
    )
    assert (out[2], out[3], "Did you mean" in out[4]) == ("True finished\n", "red\n", True)
    assert "Epoch 1" in err[2]
    assert not re.search("Warning|Tip|GPU available|\x1b", "".join(err + out)), err
