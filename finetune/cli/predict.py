"""The `finetune predict` command, which labels images and prints or writes a table of predictions."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.image_paths import PATHS_HELP, check_paths_exist, count_images
from finetune.cli.options import PlainParser
from finetune.cli.prediction_options import MODEL_HELP, add_prediction_options, load_predictor
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.run_folder import run_folder_of
from finetune.utils import files
from finetune.utils.console import Progress, format_table, note, printable, warn
from finetune.utils.system import pausing_garbage_collection
from finetune.utils.units import format_count

if TYPE_CHECKING:
    from finetune.inference.prediction_table import PredictionTable, Row
    from finetune.inference.predictor import Prediction

_ROWS_PER_PAGE = 10_000


def predict(args: list[str]) -> None:
    """Run the command with these command-line arguments."""
    options = _build_parser().parse_args(args)
    output = checked_output(options.output, (".csv", ".jsonl"), run_folder_of(options.run))

    # These import torch, which --help and a mistyped option should not wait for.
    with pausing_garbage_collection():
        from finetune.inference.prediction_table import PredictionTable
        from finetune.inference.shared_stream import joining_any_ranks, shared_stream
        from finetune.utils import launcher

    check_paths_exist(options.paths)
    classifier = load_predictor(options)
    table = PredictionTable(classifier, options.top_k)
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
    parser.add_argument("run", help=MODEL_HELP)
    parser.add_argument("paths", nargs="+", help=PATHS_HELP)
    parser.add_argument("--output", type=str | None, help="A .csv or .jsonl file. By default a table on screen.")
    add_prediction_options(parser)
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


def _write_predictions(
    predictions: Iterator["Prediction"],
    table: "PredictionTable",
    image_count: int | None,
    output: Path | None,
) -> None:
    """Stream the predictions to a file or the screen, then say how many have a status other than ok."""
    status_counts: Counter[str] = Counter()

    def generate_rows() -> Iterator["Row"]:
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
        print(printable(f"Wrote {format_count(total, 'prediction')} to {output}"))
    for status, count in sorted(status_counts.items()):
        if status != "ok":
            note(f"{count:,} of {total:,} images are {status}.")


def _write_json_lines(path: Path, columns: list[str], rows: Iterator["Row"]) -> None:
    with files.atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for row in rows:
            record = dict(zip(columns, row, strict=True))
            file.write(json.dumps(record) + "\n")


def _print_table(table: "PredictionTable", rows: Iterator["Row"]) -> None:
    """Print the rows a page at a time, so that memory does not grow with their number."""
    while page := list(islice(rows, _ROWS_PER_PAGE)):
        _print_page(table, page)


def _print_page(table: "PredictionTable", rows: list["Row"]) -> None:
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
