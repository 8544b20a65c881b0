"""Putting the page together."""

import base64
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import Tensor

from finetune import run_folder
from finetune.analysis.calibration import calibration_error
from finetune.analysis.report import charts, pictures
from finetune.analysis.report.cautions import cautions
from finetune.analysis.report.scores import Scores
from finetune.analysis.saliency import saliency_maps
from finetune.data.decoding import UnreadableError, decode
from finetune.data.readers.shards import images_named
from finetune.data.refs import ImageRef, content
from finetune.errors import InputError, first_line, join_names
from finetune.model.network import Network
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION
from finetune.utils import files
from finetune.utils.batching import subsample
from finetune.utils.console import warn
from finetune.utils.units import format_seconds

_MISTAKES, _SUSPECTS, _PAIRS = 9, 12, 6
_MOST_ROWS, _LARGEST_TABLE, _MOST_DOTS, _MOST_TARGETS = 1000, 16, 600, 6

Finder = Callable[[Iterable[str]], Sequence[ImageRef]]


def write_report(folder: Path, network: Network, find: Finder = images_named) -> Path:
    """`find` turns the paths in the run's lists into images. Those that are gone keep any earlier picture."""
    if not (summary := run_folder.read_summary(folder)):
        raise InputError(f"{folder} has no {run_folder.SUMMARY}. Give a run that finished, or `--resume` it.")
    task, metric = network.task, summary.get("metric", network.task.main_metric)
    listed = _read_label_counts(folder)
    scored = _read_scores(folder, summary, network, listed)
    scores = next(iter(scored.values()), None)
    curves = _read_curves(folder, summary)
    suspects: list[dict[str, Any]] = [
        row for row in islice(run_folder.rows(folder, run_folder.SUSPECTS), _SUSPECTS) if float(row["score"]) > 0
    ]
    for row, pixels in zip(suspects, _decoded([row["path"] for row in suspects], network, find), strict=True):
        row["photo"] = _shown(pixels)
    mistakes = _mistakes(scores, network, find) if scores else []
    _restore_missing_pictures([*mistakes, *suspects], folder / run_folder.REPORT)
    batch, config = folder / run_folder.BATCH, folder / run_folder.CONFIG
    shown = {
        "name": folder.resolve().name,
        "summary": summary,
        "task": task.name,
        "metric": metric,
        "size": network.architecture.image_size,
        "verdicts": [
            (split, summary[split], scored[split].interval(metric) if split in scored else None)
            for split in ("test", "val")
            if summary[split]
        ],
        "cautions": list(cautions(summary, curves, _class_counts(listed["train"], network), metric)),
        "curves": _curves(curves, summary, metric),
        "scores": scores,
        **(_by_class(scores) if scores else {}),
        "mistakes": mistakes,
        "suspects": suspects,
        "has_suspects": (folder / run_folder.SUSPECTS).is_file(),
        "batch": base64.b64encode(batch.read_bytes()).decode() if batch.is_file() else None,
        "config": _without_loggers(config.read_text(encoding="utf-8")) if config.is_file() else "",
    }
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"seconds": format_seconds, "file_name": lambda path: Path(path).name}
    templates.filters["label"] = lambda text: text if task is MULTICLASS else ", ".join(json.loads(text)) or "none"
    files.write_text(folder / run_folder.REPORT, templates.get_template("page.html").render(shown, box=charts))
    return folder / run_folder.REPORT


def _restore_missing_pictures(cards: list[dict[str, Any]], earlier_report: Path) -> None:
    """Give each card whose image has gone its pictures from the earlier report, which is about to be replaced."""
    gone = [card for card in cards if card["photo"] is None]
    if not gone:
        return
    earlier = pictures.in_report(earlier_report)
    for card in gone:
        card["photo"], card["heat"] = earlier.get(card["path"], (None, None))
    paths = dict.fromkeys(card["path"] for card in gone)
    restored = sum(path in earlier for path in paths)
    warn(
        f"{len(paths):,} of the report's images have moved or cannot be read: {join_names(paths, 2)}. "
        f"{restored:,} keep their pictures from the earlier report, and {len(paths) - restored:,} are shown by name."
    )


def _read_label_counts(folder: Path) -> dict[str, Counter[str]]:
    """Count the images of each split by their label's text, in one pass over `images.csv`."""
    counts: dict[str, Counter[str]] = {split: Counter() for split in ("train", "val", "test")}
    for row in run_folder.listed_images(folder, *counts):
        counts[row["split"]][row["label"]] += 1
    return counts


def _read_scores(
    folder: Path, summary: dict[str, Any], network: Network, listed: dict[str, Counter[str]]
) -> dict[str, Scores]:
    """Read the held-out predictions of the test and the validation images, where the run kept them."""
    scored: dict[str, Scores] = {}
    if not (folder / run_folder.SCORED).is_file():
        return scored
    for split in ("test", "val"):
        # A split that was only scored in part, as with limit_test_batches, has no predictions.
        if not summary[split] or summary[split]["images"] < listed[split].total():
            continue
        scored[split] = Scores(folder, split, network.architecture)
        count, expected = len(scored[split].paths), summary[split]["images"]
        if count < expected:
            raise run_folder.damaged(folder / run_folder.SCORED, f"it has {count:,} of the {expected:,} {split} images")
    return scored


def _read_curves(folder: Path, summary: dict[str, Any]) -> list[dict[str, float]]:
    """Read the metrics of each epoch. Summaries of the first release do not say how many there should be."""
    path = folder / run_folder.METRICS
    try:
        curves = [
            {name: float(cell) for name, cell in row.items() if cell} for row in run_folder.rows(folder, path.name)
        ]
    except InputError:
        raise
    except ValueError as error:
        raise run_folder.damaged(path, first_line(error)) from error
    if len(curves) < (expected := summary.get("metrics_rows", 0)) and path.is_file():
        raise run_folder.damaged(path, f"it has {len(curves):,} of its {expected:,} rows")
    return curves


def _class_counts(label_counts: Counter[str], network: Network) -> dict[str, int]:
    if network.task is REGRESSION:
        return {}
    counts = Counter(dict.fromkeys(network.classes, 0))
    for label, count in label_counts.items():
        counts.update(dict.fromkeys([label] if network.task is MULTICLASS else json.loads(label), count))
    return counts


def _curves(rows: list[dict[str, float]], summary: dict[str, Any], metric: str) -> list[charts.Chart]:
    def points(name: str) -> list[charts.Point]:
        return [(row["epoch"], row[name]) for row in rows if name in row]

    marks = {epoch - 0.5: "unfreeze" for epoch in summary.get("unfreezes", [])}
    losses = {"training": points("train_loss"), "validation": points("val_loss")}
    title, percent = f"Validation {metric.replace('_', ' ')}", "y" if "accuracy" in metric else ""
    drawn = [
        charts.chart("Loss", "epoch", losses, marks=marks),
        charts.chart(title, "epoch", {"validation": points(f"val_{metric}")}, marks=marks, percent=percent),
    ]
    return [each for each in drawn if each]


def _without_loggers(config: str) -> str:
    """A report is passed around, and a logger's arguments may hold a password."""
    return re.sub(r"^  logger:.*\n(?:(?:   |  -|$).*\n)*", "", config, flags=re.MULTILINE)


def _by_class(scores: Scores) -> dict[str, Any]:
    if scores.task is REGRESSION:
        truth, predicted = subsample(scores.truth, _MOST_DOTS), subsample(scores.predicted, _MOST_DOTS)
        dots = (list(zip(truth[:, at], predicted[:, at], strict=True)) for at in range(len(scores.classes)))
        drawn = [
            charts.chart(f"{name}: predicted against true", "true value", {name: points}, scatter=True)
            for name, points in zip(scores.classes[:_MOST_TARGETS], dots, strict=False)
        ]
        return {"targets": scores.by_target()[:_MOST_ROWS], "scatters": drawn}
    shown: dict[str, Any] = {
        "classes": scores.by_class()[:_MOST_ROWS],
        "coverage": charts.chart(
            "Accuracy against coverage", "share of images answered", {"": scores.coverage()}, percent="xy"
        ),
        "cutoffs": [
            (least, float(sure.mean()), float(scores.right[sure].mean()))
            for least in (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)
            if (sure := scores.confidence >= least).any()
        ],
    }
    if scores.task is MULTILABEL:
        return shown | {"calibration_error": None}
    confusions, names = scores.confusions(), scores.classes
    sizes = Counter(scores.truth.tolist())
    pairs = [(names[a], names[b], count, count / sizes[a]) for (a, b), count in confusions.most_common() if a != b]
    is_small = len(names) <= _LARGEST_TABLE
    table = [
        [(confusions[a, b], confusions[a, b] / max(1, sizes[a])) for b in range(len(names))]
        for a in range(len(names) * is_small)
    ]
    return shown | {
        "calibration_error": calibration_error(scores.confidence, scores.right),
        "pairs": pairs[:_PAIRS],
        "matrix": table,
        "matrix_picture": None if is_small else pictures.matrix(confusions, len(names)),
    }


def _decoded(paths: list[str], network: Network, find: Finder) -> list[Tensor | None]:
    architecture = network.architecture
    found: list[Tensor | None] = [None] * len(paths)
    with suppress(InputError):  # a shard that is gone
        for at, image in enumerate(find(paths)):
            with suppress(UnreadableError):
                found[at] = decode(content(image), architecture.image_size, architecture.pixel_range)
    return found


def _shown(pixels: Tensor | None, heat: Tensor | None = None) -> str | None:
    return None if pixels is None else pictures.photo(pixels, heat)


def _mistakes(scores: Scores, network: Network, find: Finder) -> list[dict[str, Any]]:
    worst, task = scores.worst(_MISTAKES), scores.task
    decoded = dict(zip(worst, _decoded([scores.paths[at] for at in worst], network, find), strict=True))
    readable = {at: pixels for at, pixels in decoded.items() if pixels is not None}
    heat: dict[int, Tensor] = {}
    if readable:
        # What speaks for the model's answer, against the label.
        truth, predicted = (torch.from_numpy(each[list(readable)]) for each in (scores.truth, scores.predicted))
        if task is MULTICLASS:
            truth, predicted = (torch.nn.functional.one_hot(each, len(scores.classes)) for each in (truth, predicted))
        try:
            maps = saliency_maps(network, torch.stack(list(readable.values())), (predicted - truth).float())
            heat = {} if maps is None else dict(zip(readable, maps, strict=True))
        except Exception as error:  # a custom backbone may do anything, and the page is worth having without them
            warn(f"The report has no heatmaps: {first_line(error)}.")

    def text(label: np.ndarray) -> str:
        value = task.decode(label, scores.classes)
        if task is REGRESSION:
            return ", ".join(f"{each:.4g}" for each in value)
        return value if task is MULTICLASS else ", ".join(value) or "none"

    return [
        {
            "path": scores.paths[at],
            "label": text(scores.truth[at]),
            "predicted": text(scores.predicted[at]),
            "confidence": scores.confidence[at] if task is MULTICLASS else None,
            "photo": _shown(decoded[at]),
            "heat": _shown(decoded[at], heat[at]) if at in heat else None,
        }
        for at in worst
    ]
