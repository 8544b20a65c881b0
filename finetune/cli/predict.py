"""`finetune predict`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import files
from finetune.cli.plain_parser import PlainParser
from finetune.console import Progress, format_table, note, printable, warn
from finetune.errors import InputError, first_line

if TYPE_CHECKING:
    from finetune.inference.classifier import Prediction

COLUMNS = ("path", "label", "confidence", "status")


def predict(args: list[str]) -> None:
    parser = PlainParser(prog="finetune predict", description="Label images with a run's model.")
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("paths", nargs="+", help="Image files, or folders to search at any depth.")
    parser.add_argument("--output", type=str | None, help="A .csv or .jsonl file. By default a table on screen.")
    parser.add_argument("--batch_size", type=int, default=16, help="Images in each pass.")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps. auto takes a GPU if there is one.")
    parser.add_argument(
        "--trust_code", action="store_true", help="Import a custom backbone or head that the model names."
    )
    options = parser.parse_args(args)
    output = _checked_output(options.output)
    if missing := [path for path in options.paths if not os.path.lexists(path)]:
        raise InputError(f"{missing[0]} does not exist. Give image files, or folders of them.")

    from finetune.inference.classifier import each_image, load

    classifier = load(options.run, device=_device(options.device), trust_code=options.trust_code)
    images = list(each_image(options.paths))
    if not images:
        raise InputError(f"There are no images in {', '.join(options.paths)}.")
    statuses: Counter[str] = Counter()
    rows = _rows(classifier.stream(images, options.batch_size), len(images), statuses)
    if output is None:
        shown = [[path, label, "" if sure is None else f"{sure:.3f}", status] for path, label, sure, status in rows]
        print(format_table(COLUMNS, shown, right=[2]))
    elif output.suffix.lower() == ".csv":
        files.write_csv(output, COLUMNS, rows)
    else:
        with files.replacing(output) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
    if output:
        print(printable(f"Wrote {len(images):,} predictions to {output}"))
    if statuses["unreadable"]:
        note(f"{statuses['unreadable']:,} of {len(images):,} images could not be read.")


def _rows(predictions: Iterator["Prediction"], total: int, statuses: Counter[str]) -> Iterator[list[Any]]:
    with Progress("Predicting", total) as progress:
        for each in predictions:
            statuses[each.status] += 1
            if each.error:
                warn(f"{each.path}: {each.error}")
            progress.advance()
            yield [each.path, each.label, None if each.confidence is None else round(each.confidence, 6), each.status]


def _checked_output(given: str | None) -> Path | None:
    if given is None:
        return None
    output = Path(given).expanduser()
    if output.suffix.lower() not in (".csv", ".jsonl") or output.is_dir():
        raise InputError(f"--output: {given} must be a file that ends in .csv or .jsonl.")
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--output: cannot write in {nearest}. Choose another folder.")
    return output


def _device(name: str) -> Any:
    import torch

    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device: cannot use {name!r} ({first_line(error)}). Try auto or cpu.") from error
