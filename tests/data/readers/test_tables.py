"""Tables, however they were saved, give what the clean file gives."""

import codecs
import csv
import io
import json
import shutil
import unicodedata
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import rows, summary
from PIL import Image

import finetune
from finetune.utils import files

LABELS = ["010", "NA", "no", "Äpfel", "010", "NA", "no", "Äpfel", "10", "10", "no", "NA"]
NAMES = [f"{at + 1}.jpg" for at in range(len(LABELS))]
CLEAN = [("path", "label"), *((f"images/{name}", label) for name, label in zip(NAMES, LABELS, strict=True))]
EXPECTED = list(zip(NAMES, LABELS, strict=True))


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables") / "set"
    (folder / "images").mkdir(parents=True)
    for at, name in enumerate(NAMES):
        shade = 50 * sorted(set(LABELS)).index(LABELS[at])
        Image.new("RGB", (20, 20), (shade, 250 - shade, 3 * at)).save(folder / "images" / name)
    return folder


@pytest.fixture
def folder(shared_folder, tmp_path):
    return shutil.copytree(shared_folder, tmp_path / "set", ignore=shutil.ignore_patterns("*.csv"))


def text(table=CLEAN, separator=",", end="\n", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\r\n", **dialect).writerows(table)
    return out.getvalue().replace("\r\n", end)


def listing(folder, content, name="labels.csv", split="train", **arguments):
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return finetune.ImageDataModule(folder / name, **arguments).sources.listing(split)


def pairs(found):
    return [(Path(image).name, label) for image, label in zip(found.images, found.labels, strict=True)]


def with_columns(**columns):
    return text([("path", *columns), *zip(NAMES, *columns.values(), strict=False)])


SAVED = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "aligned": "".join(f"{path:<13} {label}\n" for path, label in CLEAN),
    "runs of spaces": text().replace(",", "    "),
    "bom and crlf": codecs.BOM_UTF8 + text(end="\r\n").encode(),
    "old mac": text(end="\r"),
    "utf-16": text(separator="\t").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "title": "Our labels, second round\n\n" + text(),
    "padded title": "Our labels;\n;\n" + text(separator=";"),
    "excel hint": "sep=;\n" + text(separator=";"),
    "comments": "# made by hand\n" + text() + "# the end\n",
    "no header": text(CLEAN[1:]),
    "title and no header": "Our labels\n" + text(CLEAN[1:]),
    "empty rows": text().replace("\n", "\n,\n\n"),
    "stray spaces": text().replace(",", " , ").replace("\n", " \n "),
    "quoted": text(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "capitals": text([("FILE NAME", "LABEL"), *CLEAN[1:]]),
    "label first": text([row[::-1] for row in CLEAN]),
    "windows paths": text().replace("images/", ".\\Images\\").replace(".jpg", ".JPG"),
    "another machine's paths": text().replace("images/", "C:\\Users\\me\\images\\"),
    "file names": text().replace("images/", ""),
    "bare ids": text().replace("images/", "").replace(".jpg", ""),
    "bare ids and no header": text(CLEAN[1:]).replace("images/", "").replace(".jpg", ""),
    "row numbers": text([("", *CLEAN[0]), *((at, *row) for at, row in enumerate(CLEAN[1:]))]),
    "row names from R": text([CLEAN[0][::-1], *((f"r{at}", *row[::-1]) for at, row in enumerate(CLEAN[1:]))]),
    "a note of two lines": text([(*CLEAN[0], "note"), *((*row, "seen,\ntwice") for row in CLEAN[1:])]),
    "header repeated": text([*CLEAN[:5], CLEAN[0], *CLEAN[5:]]),
    "an unnamed column of notes": text([("specimen", "label", ""), *((*row, "seen") for row in CLEAN[1:])]),
    "trailing separators": text(end=",,\n"),
}


@pytest.mark.parametrize("how", SAVED)
def test_each_way_of_saving_gives_the_same(how, folder):
    found = listing(folder, SAVED[how])
    assert (pairs(found), dict(found.skipped)) == (EXPECTED, {})


def test_absolute_paths_and_a_folder_of_images_elsewhere(folder, tmp_path):
    assert pairs(listing(tmp_path, text().replace("images/", f"{folder}/images/"))) == EXPECTED
    far = shutil.move(folder / "images", tmp_path / "a/b/c/d")
    with pytest.raises(finetune.InputError, match=r"data\.table\.images"):
        listing(folder, SAVED["bare ids"])
    assert pairs(listing(folder, SAVED["bare ids"], table={"images": far})) == EXPECTED


def test_other_formats_and_a_dataframe(folder):
    frame = pd.DataFrame(CLEAN[1:], columns=CLEAN[0])
    frame.to_parquet(folder / "t.parquet")
    frame.to_json(folder / "t.jsonl", orient="records", lines=True)
    book = openpyxl.Workbook()
    book.active.append(["Read me first", "please"])
    sheet = book.create_sheet("labels")
    for row in [["Our labels"], [], ["id", "label"], *([at + 1, label] for at, label in enumerate(LABELS))]:
        sheet.append(row)
    sheet["B4"], sheet["B4"].number_format = 10, "000"
    book.save(folder / "t.xlsx")
    for name in ("t.parquet", "t.jsonl", "t.xlsx"):
        assert pairs(listing(folder, None, name)) == EXPECTED
    for each in (frame, frame.set_index("path")):
        assert pairs(finetune.ImageDataModule(each, table={"images": folder}).sources.listing("train")) == EXPECTED


def test_numbers_in_typed_formats_stay_as_written(folder):
    lines = ['{"id": 1, "label": 1.10}', '{"label": 7, "id": 2}', '{"id": 3}']
    assert pairs(listing(folder, "\n".join(lines), "t.jsonl")) == [("1.jpg", "1.10"), ("2.jpg", "7")]
    frame = pd.DataFrame({"id": [1, 2, 3], "label": [4, None, 5]})
    assert finetune.ImageDataModule(frame, table={"images": folder / "images"}).classes == ["4", "5"]


label_text = st.text(st.characters(codec="utf-8", categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=6)


@given(
    labels=st.lists(label_text.map(str.strip).filter(bool), min_size=3, max_size=len(NAMES)),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    header=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_label_survives_any_dialect(labels, separator, encoding, header, quoting, shared_folder):
    table = [CLEAN[0]] * header + list(zip(NAMES, labels, strict=False))
    content = text(table, separator, quoting=quoting).encode(encoding)
    found = listing(shared_folder, content, "any.csv", task="multiclass", table={"label": 1})
    assert found.labels == [files.unescape_cell(label) for label in labels]


@given(st.lists(st.one_of(st.sampled_from(["=1+1", "'=a", "-5", "@x", "'"]), label_text), min_size=2, max_size=6))
def test_what_we_write_is_safe_in_a_spreadsheet_and_reads_back(shared_folder, labels):
    labels = [label.strip() or "x" for label in labels]
    files.write_csv(shared_folder / "ours.csv", CLEAN[0], zip(NAMES, labels, strict=False))
    assert not any(row["label"].startswith(tuple("=+-@")) for row in rows(shared_folder / "ours.csv"))
    assert listing(shared_folder, None, "ours.csv", task="multiclass").labels == labels


@pytest.mark.parametrize("header", [[CLEAN[0]], []])
def test_rows_without_a_file_or_a_label_are_counted_with_their_lines(header, folder):
    table = [*header, ("images/gone.jpg", "no"), *CLEAN[1:-1], (CLEAN[-1][0], ""), ("", "NA")]
    found, first = listing(folder, text(table)), len(header) + 1
    assert pairs(found) == EXPECTED[:-1]
    assert found.skipped["missing"] == [
        ("images/gone.jpg", f"line {first} of labels.csv"),
        ("(an empty cell)", f"line {first + 13} of labels.csv"),
    ]
    assert [Path(name).name for name, _ in found.skipped["no_label"]] == ["12.jpg"]


def test_the_choice_is_printed_and_an_unclear_one_lists_the_columns(folder, capsys):
    content = with_columns(breed=LABELS, colour=LABELS[::-1])
    with pytest.raises(finetune.InputError, match=r"(?s)data\.table\.label.*0 \(path\), 1 \(breed\), 2 \(colour\)"):
        listing(folder, content)
    for label in ("Colour", 2):
        assert listing(folder, content, table={"label": label}).labels == LABELS[::-1]
    assert "Files from 'path', found from" in capsys.readouterr().err
    with pytest.raises(finetune.InputError, match="Did you mean 'colour'"):
        listing(folder, content, table={"label": "color"})


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (text().replace("images/3.jpg,no", "images/3.jpg,no,more"), {}, "line 4 has 3 cells"),
        (text().replace("3.jpg,no", '3.jpg,"no'), {}, "line 4: a quotation mark"),
        (with_columns(mask=NAMES[::-1], label=LABELS).replace("path", "left"), {}, "Set data.table.path"),
        (with_columns(a="0101", b="0121"), {"table": {"label": ["a", "b"]}}, "line 4 has '2' in 'b'"),
        (with_columns(kg=["1", "heavy", "2"]), {"task": "regression"}, "line 3 has 'heavy'"),
        (with_columns(kg=["1,234", "2,500", "3"]), {"task": "regression"}, "decimals or thousands"),
        (with_columns(a="110", b="011"), {"task": "multiclass"}, "line 3 has several labels"),
        (text(), {"table": {"path": "nowhere"}}, "no column 'nowhere'"),
        (text(), {"table": {"group": 5}}, "data.table.group"),
        (with_columns(label="abab", split=["train", "test", "holdout", "train"]), {}, "holds 'holdout'"),
        (with_columns(label="abab", split=["", "test", "", ""]), {}, "in every row"),
        (with_columns(n="123", target=["1", "<0.5", "2"]), {"task": "regression"}, "line 3 has '<0.5'"),
        (with_columns(x="123", y="456"), {"task": "regression"}, "not clear which column"),
        (with_columns(a="0101", b="0110", c="01?0"), {"task": "multilabel"}, r"line 4 has '\?'"),
        ("id;kg\n1;950\n2;1.200\n3;12.500", {"task": "regression"}, "point may mark decimals or thousands"),
        (with_columns(label=["", ""]), {}, "it has no labels"),
        ("", {}, "no rows"),
        ("\n".join(NAMES), {}, "only one column"),
    ],
)
def test_what_could_be_misread_is_refused(content, arguments, words, folder):
    with pytest.raises(finetune.InputError, match=words):
        listing(folder, content, **arguments)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.jsonl"])
def test_a_damaged_table_is_named(name, folder):
    with pytest.raises(finetune.InputError, match=name):
        listing(folder, "junk", name)


def test_ids_that_could_mean_two_files_are_not_guessed(folder):
    shutil.copy(folder / "images/1.jpg", folder / "images/1.png")
    assert "may mean" in listing(folder, SAVED["bare ids"]).skipped["missing"][0][1]
    (folder / "images").rename(folder / "train")
    shutil.copytree(folder / "train", folder / "test")
    with pytest.raises(finetune.InputError, match="all hold files of these names"):
        listing(folder, SAVED["bare ids"])
    assert Path(listing(folder, SAVED["bare ids"], "train_labels.csv").images[0]).parent.name == "train"


def test_files_spread_over_folders_and_names_in_another_unicode_form(folder):
    (folder / "more").mkdir()
    (folder / "images/2.jpg").rename(folder / "more" / unicodedata.normalize("NFD", "ä.jpg"))
    assert listing(folder, SAVED["file names"].replace("\n2.jpg", "\nä.jpg")).labels == LABELS


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1,5", "2", "-0,25"], ";", [1.5, 2, -0.25]),
        (["1,5", "2", "1.234,5"], ",", [1.5, 2, 1234.5]),
        (["1,250", "2,500", "3"], ";", [1.25, 2.5, 3]),
        (["1,250", "2.5", "1e3"], ",", [1250, 2.5, 1000]),
        (["1.250", "NA", "\u22123"], "\t", [1.25, -3]),
    ],
)
@pytest.mark.parametrize("header", [[("id", "kg")], []])
def test_decimal_marks(cells, separator, expected, header, folder):
    content = text([*header, *enumerate(cells, start=1)], separator)
    assert listing(folder, content, task="regression").labels == [(each,) for each in expected]


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        ({"labels": ["a;b", "a", "", "b"]}, {}),
        ({"labels": ["b | a", "a", "", "b"]}, {}),
        ({"labels": ["a, b", "a", "", "b"]}, {}),
        ({"labels": ["a b", "a", "", "b"]}, {"task": "multilabel"}),
        ({"labels": ["a+b", "a", "", "b"]}, {"table": {"delimiter": "+"}}),
        ({"labels": ['["a", "b"]', "['a']", "[]", '["b"]']}, {}),
        ({"labels": ["['a' 'b']", "['a']", "[]", "['b']"]}, {}),
        ({"a": "1100", "b": ["TRUE", "FALSE", "FALSE", "TRUE"]}, {}),
        ({"a": ["x", "x", "", ""], "b": ["x", "", "", "x"]}, {}),
        ({"stress": "0123", "a": "1100", "b": "1001", "severity": "3210"}, {"task": "multilabel"}),
    ],
)
def test_several_labels_in_any_notation(columns, arguments, folder):
    found = listing(folder, with_columns(**columns), **arguments)
    assert (found.task.name, found.labels) == ("multilabel", [("a", "b"), ("a",), (), ("b",)])


def test_what_only_looks_like_several_labels_is_one(folder):
    names = ["tench, Tinca tinca", "golden retriever", "retriever", "R&amp;D"]
    assert listing(folder, with_columns(label=names)).labels == names
    assert listing(folder, with_columns(a="100", b="011")).labels == ["a", "b", "b"]


def test_a_flag_called_label_is_one_among_the_others_and_a_list_of_flags_is_no_list_of_names(folder):
    assert listing(folder, with_columns(label="110", logo="011")).columns == ["label", "logo"]
    assert listing(folder, with_columns(label=["[1, 0, 1]", "[0 1 0]"])).labels == [("0", "2"), ("1",)]


@pytest.mark.parametrize(
    "cells",
    [
        ["[True, False]", "[True, True]"],
        ["[true,false]", "[true,true]"],
        ["[ True False]", "[ True  True]"],
        ["[np.True_, np.False_]", "[np.True_, np.True_]"],
    ],
    ids=["python", "json", "numpy", "numpy scalars"],
)
def test_lists_of_booleans_are_multi_hot(cells, folder):
    assert listing(folder, with_columns(label=cells)).labels == [("0",), ("0", "1")]


def test_one_boolean_in_brackets_is_a_class_name(folder):
    assert listing(folder, with_columns(label=["[true]", "[false]"])).labels == ["[true]", "[false]"]


def test_lists_of_booleans_in_parquet_are_multi_hot(folder):
    pd.DataFrame({"path": NAMES[:2], "label": [[True, False], [True, True]]}).to_parquet(folder / "t.parquet")
    assert listing(folder, None, "t.parquet").labels == [("0",), ("0", "1")]


def test_two_labels_for_one_file_and_empty_groups_are_reported(folder, capsys):
    listing(folder, "path,label,patient\n1.jpg,a,p\n1.jpg,b,\n2.jpg,b,", table={"group": "patient"})
    said = capsys.readouterr().err
    assert ("1 files more than one label" in said, "2 rows of labels.csv have no group" in said) == (True, True)


def test_a_second_sheet_of_images_is_not_dropped_in_silence(folder):
    book = openpyxl.Workbook()
    for sheet, part in ((book.active, CLEAN), (book.create_sheet("more"), CLEAN[:3])):
        for row in part:
            sheet.append(row)
    book.save(folder / "t.xlsx")
    with pytest.raises(finetune.InputError, match="Sheet, more all name images"):
        listing(folder, None, "t.xlsx")


def test_tables_without_a_header_serve_as_train_and_val(folder):
    (folder / "val.txt").write_text("3.jpg 1.5\n4.jpg 2")
    found = listing(folder, "1.jpg 0.5\n2.jpg 7", "train.txt", "val", val=folder / "val.txt", task="regression")
    assert found.labels == [(1.5,), (2.0,)]


def test_an_images_labels_may_take_a_row_each(folder):
    content = text([CLEAN[0], ("1.jpg", "b"), ("2.jpg", "a"), ("1.jpg", "a")])
    assert pairs(listing(folder, content, task="multilabel")) == [("1.jpg", ("a", "b")), ("2.jpg", ("a",))]


def test_labels_that_differ_only_in_spelling_are_reported(folder, capsys):
    labels = ["Cat", "cat", "sea lion", "sea  lion", "é", "e\u0301"]
    (folder / "t.csv").write_text(with_columns(label=labels))
    assert finetune.ImageDataModule(folder / "t.csv").classes == sorted(labels)
    said = capsys.readouterr().err
    assert all(pair in said for pair in ("'Cat' and 'cat'", "'sea  lion' and 'sea lion'", r"'e\u0301' and '\xe9'"))


def test_a_split_column_is_honoured(folder, fit, cli):
    sides = ["train"] * 8 + ["Valid", "test", "test", "Valid"]
    (folder / "t.csv").write_text(with_columns(label=list("ab") * 6, split=sides))
    assert fit("--data.train", folder / "t.csv").status == 0
    assert [summary()[split]["images"] for split in ("train", "val", "test")] == [8, 2, 2]
    assert "on 2 images" in cli("test", "run").out
    assert len(listing(folder, None, "t.csv", table={"split": False, "label": 1}).images) == 12


def test_a_folder_is_read_by_its_table(folder):
    (folder / "labels.csv").write_text(text())
    assert pairs(finetune.ImageDataModule(folder).sources.listing("train")) == EXPECTED
    (folder / "labels.csv").rename(folder / "train.csv")
    (folder / "valid.csv").write_text(text(CLEAN[:3]))
    assert pairs(finetune.ImageDataModule(folder).sources.listing("val")) == EXPECTED[:2]


def test_labels_reach_the_predictions_as_text_and_gaps_reach_the_summary(folder, fit, cli):
    (folder / "t.csv").write_text(text([*CLEAN, ("images/gone.jpg", "no")]))
    assert fit("--data.train", folder / "t.csv", "--data.val=0").status == 0
    assert summary()["skipped"] == {"missing": 1}
    assert rows("run/skipped.csv") == [{"path": "images/gone.jpg", "reason": "missing", "detail": "line 14 of t.csv"}]
    assert cli("predict", "run", folder / "images", "--output=out.jsonl").status == 0
    predicted = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert {Path(each["path"]).name: each["label"] for each in predicted} == dict(EXPECTED)


def test_table_settings_without_a_table_are_refused(photos):
    with pytest.raises(finetune.InputError, match="not a table"):
        finetune.ImageDataModule(photos, table={"label": "x"})
