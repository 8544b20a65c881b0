"""`finetune predict`."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.cli.outputs import checked_output
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.run_folder import run_folder_of
from finetune.utils import files
from finetune.utils.console import Progress, format_table, note, printable, warn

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
    parser.add_argument("--top_k", type=int, default=1, help="Also give this many of the likeliest classes.")
    parser.add_argument("--tta", action="store_true", help="Average over up to four views of each image.")
    parser.add_argument("--min_confidence", type=float, default=0.0, help="Below this, the status is unsure.")
    parser.add_argument("--unknown", action="store_true", help="Mark images unlike the training set as unknown.")
    add_device_option(parser)
    add_trust_option(parser)
    options = parser.parse_args(args)
    output = checked_output(options.output, (".csv", ".jsonl"), run_folder_of(options.run))

    from finetune.data.readers.shards import names_shards
    from finetune.inference.classifier import each_image, load
    from finetune.inference.shared_stream import joining_any_ranks, shared_stream
    from finetune.utils import launcher

    if missing := [path for path in options.paths if not os.path.lexists(path) and not names_shards(path)]:
        raise InputError(f"{missing[0]} does not exist. Give image files, or folders of them.")
    classifier = load(options.run, device=chosen_device(options.device), trust_code=options.trust_code)
    if options.top_k < 1 or (options.top_k > 1 and classifier.task.name != "multiclass"):
        raise InputError("--top_k must be at least 1, and is for multiclass: other tasks show every class or target.")
    layout = _Layout(classifier, options.top_k)
    if next(each_image(options.paths), None) is None:
        raise InputError(f"There are no images in {', '.join(options.paths)}.")
    total = None if any(map(names_shards, options.paths)) else sum(1 for _ in each_image(options.paths))
    asked = {name: options[name] for name in ("tta", "min_confidence", "unknown")}
    with joining_any_ranks():
        predictions = _some_readable(shared_stream(classifier, options.paths, options.batch_size, **asked))
        if launcher.is_main_process():
            _write(predictions, layout, total, output)
        else:
            deque(predictions, maxlen=0)


def _some_readable(predictions: Iterator["Prediction"]) -> Iterator["Prediction"]:
    """Pass predictions on, and fail after the last if no image could be read. An earlier output then stays."""
    readable = 0
    for prediction in predictions:
        readable += prediction.status != "unreadable"
        yield prediction
    if not readable:
        raise InputError("No image could be read, for the reasons above, so there are no predictions.")


def _write(predictions: Iterator["Prediction"], layout: "_Layout", total: int | None, output: Path | None) -> None:
    statuses: Counter[str] = Counter()
    rows, columns = _rows(predictions, total, layout, statuses), layout.columns
    if output is None:
        _show(columns, rows)
    elif output.suffix.lower() == ".csv":
        files.write_csv(output, columns, rows)
    else:
        with files.atomic_write(output) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    if output:
        print(printable(f"Wrote {statuses.total():,} predictions to {output}"))
    for status in sorted(statuses.keys() - {"ok"}):
        note(f"{statuses[status]:,} of {statuses.total():,} images are {status}.")


class _Layout:
    """The usual columns; then the likeliest classes, or beyond multi-class each class or target; then the error."""

    def __init__(self, classifier: "Classifier", top_k: int) -> None:
        self.names = [] if classifier.task.name == "multiclass" else classifier.classes
        self.top_k = min(top_k, len(classifier.classes)) if top_k > 1 else 0
        self.columns = [*COLUMNS, *(f"{kind}_{at + 1}" for at in range(self.top_k) for kind in COLUMNS[1:3])]
        for name in self.names:
            while name in (*self.columns, "error"):
                name += "_"
            self.columns.append(name)
        self.columns.append("error")

    def row(self, each: "Prediction") -> list[Any]:
        answers = each.values or each.probabilities
        likeliest = sorted(answers, key=lambda name: -answers[name])[: self.top_k] if self.top_k else []
        more = [cell for name in likeliest for cell in (name, _rounded(answers[name]))]
        more += [_rounded(answers.get(name)) for name in self.names]
        row = [each.path, each.label, _rounded(each.confidence), each.status, *more]
        return [*row, *[None] * (len(self.columns) - len(row) - 1), each.error]


def _rows(
    predictions: Iterator["Prediction"], total: int | None, layout: _Layout, statuses: Counter[str]
) -> Iterator[list[Any]]:
    with Progress("Predicting", total) as progress:
        for each in predictions:
            statuses[each.status] += 1
            if each.error:
                warn(f"{each.path}: {each.error}")
            progress.advance()
            yield layout.row(each)


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")


def _show(columns: list[str], rows: Iterator[list[Any]]) -> None:
    def shown(cell: Any) -> str:
        return f"{cell:.3f}" if isinstance(cell, float) else cell or ""

    while page := list(islice(rows, _ROWS_ON_A_PAGE)):
        width = len(columns) - (not any(row[-1] for row in page))
        numbers = [at for at in range(width) if any(isinstance(row[at], float) for row in page)]
        print(format_table(columns[:width], [list(map(shown, row[:width])) for row in page], right=numbers))
