"""`finetune predict`."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import files
from finetune.cli.outputs import checked_output
from finetune.cli.plain_parser import PlainParser
from finetune.console import Progress, format_table, note, printable, warn
from finetune.errors import InputError, first_line

if TYPE_CHECKING:
    from finetune.inference.classifier import Classifier, Prediction

COLUMNS = ("path", "label", "confidence", "status")
_ROWS_ON_A_PAGE = 10_000


def predict(args: list[str]) -> None:
    parser = PlainParser(prog="finetune predict", description="Label images with a run's model.")
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("paths", nargs="+", help="Image files, folders to search at any depth, or tar shards.")
    parser.add_argument("--output", type=str | None, help="A .csv or .jsonl file. By default a table on screen.")
    parser.add_argument("--batch_size", type=int, default=16, help="Images in each pass.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")
    parser.add_argument(
        "--trust_code", action="store_true", help="Import a custom backbone or head that the model names."
    )
    options = parser.parse_args(args)
    output = checked_output(options.output, (".csv", ".jsonl"))

    from finetune import launchers
    from finetune.data.shards import names_shards
    from finetune.inference.classifier import each_image, load
    from finetune.inference.shared_stream import joining_any_ranks, shared_stream

    if missing := [path for path in options.paths if not os.path.lexists(path) and not names_shards(path)]:
        raise InputError(f"{missing[0]} does not exist. Give image files, or folders of them.")
    place = launchers.launch()
    device = _device(options.device, place.local_rank if place else None)
    classifier = load(options.run, device=device, trust_code=options.trust_code)
    if next(each_image(options.paths), None) is None:
        raise InputError(f"There are no images in {', '.join(options.paths)}.")
    total = None if any(map(names_shards, options.paths)) else sum(1 for _ in each_image(options.paths))
    with joining_any_ranks():
        predictions = shared_stream(classifier, options.paths, options.batch_size)
        if launchers.speaks_for_the_run():
            _write(predictions, _columns(classifier), total, output)
        else:
            deque(predictions, maxlen=0)


def _write(predictions: Iterator["Prediction"], columns: list[str], total: int | None, output: Path | None) -> None:
    statuses: Counter[str] = Counter()
    rows = _rows(predictions, total, len(columns), statuses)
    if output is None:
        _show(columns, rows)
    elif output.suffix.lower() == ".csv":
        files.write_csv(output, columns, rows)
    else:
        with files.replacing(output) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    if output:
        print(printable(f"Wrote {statuses.total():,} predictions to {output}"))
    if statuses["unreadable"]:
        note(f"{statuses['unreadable']:,} of {statuses.total():,} images could not be read.")


def _columns(classifier: "Classifier") -> list[str]:
    """Beyond multi-class, each class or target has a column. One whose name is taken gets an underscore."""
    columns = list(COLUMNS)
    for name in [] if classifier.task.name == "multiclass" else classifier.classes:
        while name in columns:
            name += "_"
        columns.append(name)
    return columns


def _rows(
    predictions: Iterator["Prediction"], total: int | None, width: int, statuses: Counter[str]
) -> Iterator[list[Any]]:
    with Progress("Predicting", total) as progress:
        for each in predictions:
            statuses[each.status] += 1
            if each.error:
                warn(f"{each.path}: {each.error}")
            progress.advance()
            answers = (each.values or each.probabilities).values() if width > len(COLUMNS) else []
            row = [each.path, each.label, _rounded(each.confidence), each.status, *map(_rounded, answers)]
            yield row + [None] * (width - len(row))


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")


def _show(columns: list[str], rows: Iterator[list[Any]]) -> None:
    def shown(cell: Any) -> str:
        return f"{cell:.3f}" if isinstance(cell, float) else cell or ""

    numbers = [2, *range(len(COLUMNS), len(columns))]
    while page := [list(map(shown, row)) for row in islice(rows, _ROWS_ON_A_PAGE)]:
        print(format_table(columns, page, right=numbers))


def _device(name: str, local_rank: int | None) -> Any:
    import torch

    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if name == "cuda" and local_rank is not None:
        name = f"cuda:{local_rank}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: cannot use {name!r} ({first_line(error)}). Try auto or cpu.") from error
