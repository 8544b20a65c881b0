"""Past a limit, input is refused by name and with little memory."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from kit import ROOT
from layouts import images, labelled, read, write

from finetune import InputError, limits

# The cap is set after the imports, at what they have taken plus 400 MB.
UNDER_A_MEMORY_CAP = """
import contextlib, io, json, re, resource, sys
import openpyxl, pyarrow.parquet
import finetune.runs.launch
from finetune.cli.main import main

used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 400_000_000,) * 2)
results = {}
for name, args in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(["fit", "--model.backbone=test_resnet", "--model.pretrained=false", *args])
    results[name] = [status, said.getvalue()]
print(json.dumps(results))
"""


def write_bomb(path):
    """Write a zip of 400 MB of zeros."""
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a/0.png", "w") as file,
    ):
        for _ in range(100):
            file.write(bytes(5_000_000))
    return path


def write_inputs():
    images("photos/{label}/{i}.png", 6)
    images("set/{i}.png", 2)
    start = "file,label\n0.png,ant\n1.png,bee\n"
    names = ",".join(f"c{column}" for column in range(10_000))
    deep = Path("deep/ant")
    for _ in range(limits.NESTING + 5):
        deep /= "a"
    images(f"{deep}/{{i}}.png", 1)
    images("deep/bee/{i}.png", 1)
    with pyarrow.parquet.ParquetWriter("set/rows.parquet", pyarrow.schema({"file": "bool"})) as writer:
        for _ in range(21):
            writer.write_table(pyarrow.table({"file": pyarrow.nulls(1_000_000, "bool")}))
    write_bomb("bomb.zip")
    aliases = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    aliases += [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 10)]
    sources = {
        "rows": write("set/rows.csv", start + "0,a\n" * limits.TABLE_ROWS),
        "parquet rows": "set/rows.parquet",
        "columns": write("set/columns.csv", start + "0.png" + ",1" * limits.TABLE_COLUMNS),
        "json columns": write("set/columns.jsonl", json.dumps(dict.fromkeys(map(str, range(30_000)), 1))),
        "cells": write("set/cells.csv", f"file,{names}\n" + "0.png,1\n1.png,0\n" * 30_000),
        "cell": write("set/cell.csv", start + "0.png," + "a" * (limits.CELL_CHARACTERS + 1)),
        "line": write("set/line.csv", start + "a" * 3 * limits.TABLE_LINE_BYTES),
        "zip": "bomb.zip",
        "workbook": write("set/bomb.xlsx", Path("bomb.zip").read_bytes()),
        "json": write("set/deep.json", "[" * 1_000_000),
        "json lines": write("set/deep.jsonl", '{"file": "0.png", "label": ' + "[" * 200 + "]" * 200 + "}"),
        "xml": write("set/deep.xml", "<annotations>" * 100_000),
        "folders": "deep",
    }
    settings = {
        "yaml aliases": f"--config={write('aliases.yaml', aliases)}",
        "yaml nesting": f"--config={write('deep.yaml', 'data: ' + '[' * 5000 + ']' * 5000)}",
        "head": "--model.head.hidden=[1000000000]",
        "model classes": "--model.classes=1000000000",
        "image size": "--data.image_size=100000",
        "image scale": "--data.image_scale=1000",
    }
    inputs = {name: [str(source)] for name, source in sources.items()}
    return inputs | {name: ["photos", flag] for name, flag in settings.items()}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory")
@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_a_memory_cap():
    inputs = write_inputs()
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_MEMORY_CAP, json.dumps(inputs)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results.keys() == inputs.keys()
    for name, (status, said) in results.items():
        assert status == 2, name
        assert "limit" in said.rpartition("error: ")[2], f"{name}: {said}"
        assert len(said) < 1000, name


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "CLASSES", 3)
    assert len(read(labelled("abc")).classes) == 3
    with pytest.raises(InputError, match="4 classes, and the limit is 3"):
        _ = read(labelled("abcd")).classes


def test_a_long_cell_below_the_limit_is_read():
    table = labelled([f"{name},{'1 ' * 200_000}" for name in ("ant", "bee")], "path,label,mask")
    assert read(table).classes == ["ant", "bee"]


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    for name, value in vars(limits).items():
        if name.isupper():
            assert f"{value:,}" in page, name
