"""The `finetune predict` command, which labels images and prints or writes a table of predictions."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from finetune.cli.image_paths import PATHS_HELP, check_paths_exist, count_images
from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.run_folder import run_folder_of
from finetune.utils import files
from finetune.utils.console import Progress, format_table, note, printable, warn
from finetune.utils.system import pausing_garbage_collection

if TYPE_CHECKING:
    from finetune.inference.classifier import Classifier, Prediction

_LEADING_COLUMNS = ("path", "label", "confidence", "status")
_ERROR_COLUMN = "error"
_ROWS_PER_PAGE = 10_000

_Row = list[Any]


def predict(args: list[str]) -> None:
    """Run the command with these command-line arguments."""
    options = _build_parser().parse_args(args)
    output = checked_output(options.output, (".csv", ".jsonl"), run_folder_of(options.run))

    # These import torch, which --help and a mistyped option should not wait for.
    with pausing_garbage_collection():
        from finetune.inference.classifier import load
        from finetune.inference.shared_stream import joining_any_ranks, shared_stream
        from finetune.utils import launcher

    check_paths_exist(options.paths)
    device = chosen_device(options.device)
    classifier = load(options.run, device=device, trust_code=options.trust_code)
    table = _PredictionTable(classifier, options.top_k)
    image_count = count_images(options.paths)

    with joining_any_ranks():
        predictions = shared_stream(
            classifier,
            options.paths,
            options.batch_size,
            tta=options.tta,
            min_confidence=options.min_confidence,
            unknown=options.unknown,
            engine=options.engine,
        )
        predictions = _require_readable_image(predictions)
        if launcher.is_main_process():
            _write_predictions(predictions, table, image_count, output)
        else:
            for _ in predictions:  # the other ranks only compute their share
                pass


def _build_parser() -> PlainParser:
    parser = PlainParser(prog="finetune predict", description="Label images with a run's model.")
    parser.add_argument("run", help="The run folder, or a Lightning checkpoint.")
    parser.add_argument("paths", nargs="+", help=PATHS_HELP)
    parser.add_argument("--output", type=str | None, help="A .csv or .jsonl file. By default a table on screen.")
    parser.add_argument("--batch_size", type=int, default=16, help="The number of images in each forward pass.")
    parser.add_argument("--top_k", type=int, default=1, help="Also list this many of the most probable classes.")
    parser.add_argument("--tta", action="store_true", help="Test-time augmentation: average over up to four views.")
    parser.add_argument("--min_confidence", type=float, default=0.0, help="Below this, the status is unsure.")
    parser.add_argument("--unknown", action="store_true", help="Mark out-of-distribution images as unknown.")
    parser.add_argument(
        "--engine",
        type=Literal["auto", "fp32"],
        default="auto",
        help="auto lets a CPU run many images in bf16 or int8, and runs close decisions again in fp32. "
        "fp32 gives exact probabilities.",
    )
    add_device_option(parser)
    add_trust_option(parser)
    return parser


def _require_readable_image(predictions: Iterator["Prediction"]) -> Iterator["Prediction"]:
    """Pass predictions on, and fail after the last if no image could be read. An earlier output file then stays."""
    has_readable_image = False
    for prediction in predictions:
        if prediction.status != "unreadable":
            has_readable_image = True
        yield prediction
    if not has_readable_image:
        raise InputError("No image could be read, for the reasons above, so there are no predictions.")


class _PredictionTable:
    """Turns predictions into rows: the leading columns, the top-k classes, the task's own columns, and the error."""

    def __init__(self, classifier: "Classifier", top_k: int) -> None:
        task = classifier.task
        if top_k < 1 or (top_k > 1 and not task.supports_top_k):
            raise InputError(
                "--top_k must be at least 1, and is for multiclass: other tasks show every class or target."
            )
        self.top_k = 0  # the top class alone is in the leading columns already
        if top_k > 1:
            self.top_k = min(top_k, len(classifier.classes))
        self.output_names = task.prediction_columns(classifier.classes)
        offsets = classifier.architecture.target_offsets or []
        # A target with an offset has more digits than float32, so it is not rounded.
        self.precise_names = {name for name, offset in zip(classifier.classes, offsets, strict=False) if offset}
        self.precise_columns: set[int] = set()

        self.columns = list(_LEADING_COLUMNS)
        for rank in range(1, self.top_k + 1):
            self.columns += [f"label_{rank}", f"confidence_{rank}"]
        for name in self.output_names:
            if name in self.precise_names:
                self.precise_columns.add(len(self.columns))
            while name in self.columns or name == _ERROR_COLUMN:  # a class may be called "label"
                name += "_"
            self.columns.append(name)
        self.columns.append(_ERROR_COLUMN)

    def make_row(self, prediction: "Prediction") -> _Row:
        """Return one cell for each column, with None where the prediction has no value."""
        outputs = prediction.values or prediction.probabilities
        row: _Row = [prediction.path, prediction.label, _round(prediction.confidence), prediction.status]
        if self.top_k:
            ranked = sorted(outputs, key=outputs.__getitem__, reverse=True)
            for name in ranked[: self.top_k]:
                row += [name, _round(outputs[name])]
        for name in self.output_names:
            value = outputs.get(name)
            row.append(value if name in self.precise_names else _round(value))
        missing_count = len(self.columns) - len(row) - 1  # an unreadable image has no top classes
        row += [None] * missing_count
        row.append(prediction.error)
        return row


def _round(value: float | None) -> float | None:
    """Round to the seven significant digits that float32 has."""
    if value is None:
        return None
    return float(f"{value:.7g}")


def _write_predictions(
    predictions: Iterator["Prediction"],
    table: _PredictionTable,
    image_count: int | None,
    output: Path | None,
) -> None:
    """Stream the predictions to a file or the screen, then say how many have a status other than ok."""
    status_counts: Counter[str] = Counter()

    def generate_rows() -> Iterator[_Row]:
        with Progress("Predicting", image_count) as progress:
            for prediction in predictions:
                status_counts[prediction.status] += 1
                if prediction.error:
                    warn(f"{prediction.path}: {prediction.error}")
                progress.advance()
                yield table.make_row(prediction)

    rows = generate_rows()
    if output is None:
        _print_table(table, rows)
    elif output.suffix.lower() == ".csv":
        files.write_csv(output, table.columns, rows)
    else:
        _write_json_lines(output, table.columns, rows)

    total = status_counts.total()
    if output:
        print(printable(f"Wrote {total:,} predictions to {output}"))
    for status, count in sorted(status_counts.items()):
        if status != "ok":
            note(f"{count:,} of {total:,} images are {status}.")


def _write_json_lines(path: Path, columns: list[str], rows: Iterator[_Row]) -> None:
    with files.atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for row in rows:
            record = dict(zip(columns, row, strict=True))
            file.write(json.dumps(record) + "\n")


def _print_table(table: _PredictionTable, rows: Iterator[_Row]) -> None:
    """Print the rows a page at a time, so that memory does not grow with their number."""
    while page := list(islice(rows, _ROWS_PER_PAGE)):
        _print_page(table, page)


def _print_page(table: _PredictionTable, rows: list[_Row]) -> None:
    """Print rows with numbers aligned to the right, and without the error column if it is empty."""
    columns = table.columns
    has_errors = any(row[-1] for row in rows)
    if not has_errors:
        columns = columns[:-1]
    numeric_columns = []
    for index in range(len(columns)):
        if any(isinstance(row[index], float) for row in rows):
            numeric_columns.append(index)
    lines = []
    for row in rows:
        lines.append([_format_cell(row[index], index in table.precise_columns) for index in range(len(columns))])
    print(format_table(columns, lines, right=numeric_columns))


def _format_cell(cell: Any, is_precise: bool) -> str:
    if isinstance(cell, float):
        return f"{cell:#.15g}" if is_precise else f"{cell:.3f}"
    return cell or ""
