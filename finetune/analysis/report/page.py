"""Reads a run folder, gathers the values that the template `page.html` shows, and writes the result."""

import base64
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from finetune import run_folder
from finetune.analysis.calibration import calibration_error
from finetune.analysis.report import cards, charts, pictures
from finetune.analysis.report.cautions import History, list_cautions
from finetune.analysis.report.predictions import Predictions
from finetune.data.readers.stored_names import images_named
from finetune.errors import InputError, first_line
from finetune.model.network import Network
from finetune.utils import files
from finetune.utils.batching import subsample
from finetune.utils.units import format_seconds

_HELD_OUT_SPLITS = ("test", "val")  # the first that has predictions is shown in detail
_MAX_TABLE_ROWS = 1000
_MAX_MATRIX_CLASSES = 16  # a larger confusion matrix is a picture, and not a table
_TOP_CONFUSION_COUNT = 6
_MAX_SCATTER_PLOTS = 6
_MAX_SCATTER_POINTS = 600
_LOGGER_SETTINGS = re.compile(r"^  logger:.*\n(?:(?:   |  -|$).*\n)*", re.MULTILINE)
# How the first release described the saved model in `summary.json`, and how it is described now.
_OLD_KEPT_WORDING = {
    "the solved head": "the linear probe",
    "the starting model": "the initial model",
    "with its head solved again": "with a refitted linear probe",
}

_LabelCounts = dict[str, Counter[str]]  # the number of images by split, and then by the text of their label


@dataclass
class _Headline:
    """The main metric on one held-out split. There is no interval if the split's predictions were not saved."""

    split: str
    scores: dict[str, Any]
    interval: tuple[float, float] | None


def write_report(folder: Path, network: Network, find: cards.ImageFinder = images_named) -> Path:
    """Write a run's `report.html`, and return its path.

    `find` turns the paths in the run's CSV files into images. An image that is gone keeps any picture that the earlier
    report has of it.
    """
    report_path = folder / run_folder.REPORT
    summary = _read_summary(folder)
    metric = summary.get("metric", network.task.main_metric)
    label_counts = _read_label_counts(folder)
    predictions_by_split = _read_predictions(folder, summary, network, label_counts)
    predictions = next(iter(predictions_by_split.values()), None)
    history = _read_history(folder, summary)
    class_counts = _count_training_classes(label_counts, network)

    label_issues = cards.build_label_issue_cards(folder, network, find)
    mistakes = []
    sections = {}
    if predictions:
        mistakes = cards.build_mistake_cards(predictions, network, find)
        sections = _build_task_sections(predictions, network.architecture.target_offsets)
    cards.restore_missing_pictures(mistakes + label_issues, report_path)

    page = _render(
        name=folder.resolve().name,
        summary=summary,
        task=network.task,
        metric=metric,
        image_size=network.architecture.image_size,
        headlines=_build_headlines(summary, predictions_by_split, metric),
        cautions=list_cautions(summary, history, class_counts, metric),
        predictions=predictions,
        mistakes=mistakes,
        label_issues=label_issues,
        has_label_issues_file=(folder / run_folder.LABEL_ISSUES).is_file(),
        learning_curves=_build_learning_curves(history, summary, metric),
        training_batch=_read_training_batch(folder),
        config=_read_shareable_config(folder),
        **sections,
    )
    files.write_text(report_path, page)
    return report_path


def _render(**values: Any) -> str:
    """Fill in the template. Everything is escaped, since class names and paths come from the data."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["seconds"] = format_seconds
    environment.filters["file_name"] = lambda path: Path(path).name
    return environment.get_template("page.html").render(values, box=charts)


# Reading the run folder


def _read_summary(folder: Path) -> dict[str, Any]:
    """Read `summary.json`, with the saved model described in the present wording."""
    if folder.is_file():
        raise InputError(f"{folder} is a checkpoint. A report needs the run folder that `finetune fit` wrote.")
    summary = run_folder.read_summary(folder)
    if not summary:
        raise InputError(f"{folder} has no {run_folder.SUMMARY}. Give a run that finished, or `--resume` it.")
    if summary["train"]["images"] is None:
        raise InputError(f"{folder} has no report, as its DataModule does not say which images it serves.")
    for old, new in _OLD_KEPT_WORDING.items():
        summary["kept"] = summary["kept"].replace(old, new)
    return summary


def _read_label_counts(folder: Path) -> _LabelCounts:
    """Count the labels of every split, in one pass over `images.csv`."""
    counts: _LabelCounts = {split: Counter() for split in ("train", "val", "test")}
    for row in run_folder.listed_images(folder, *counts):
        counts[row["split"]][row["label"]] += 1
    return counts


def _read_predictions(
    folder: Path,
    summary: dict[str, Any],
    network: Network,
    label_counts: _LabelCounts,
) -> dict[str, Predictions]:
    """Read the predictions for each held-out split that the run saved them for."""
    path = folder / run_folder.SCORED
    if not path.is_file():
        return {}
    predictions_by_split = {}
    for split in _HELD_OUT_SPLITS:
        if not summary[split]:
            continue
        expected_count = summary[split]["images"]
        # A split that was only evaluated in part, as with limit_test_batches, has no predictions.
        if expected_count < label_counts[split].total():
            continue
        predictions = Predictions(folder, split, network.task, network.classes)
        count = len(predictions.paths)
        if count < expected_count:
            raise run_folder.damaged(path, f"it has {count:,} of the {expected_count:,} {split} images")
        predictions_by_split[split] = predictions
    return predictions_by_split


def _read_history(folder: Path, summary: dict[str, Any]) -> History:
    """Read each epoch's metrics from `metrics.csv`."""
    path = folder / run_folder.METRICS
    history = []
    try:
        for row in run_folder.rows(folder, run_folder.METRICS):
            history.append({name: float(cell) for name, cell in row.items() if cell})
    except InputError:  # it is a ValueError too, and already names the file
        raise
    except ValueError as error:
        raise run_folder.damaged(path, first_line(error)) from error
    expected_count = summary.get("metrics_rows", 0)  # the first release did not record it
    if len(history) < expected_count and path.is_file():
        raise run_folder.damaged(path, f"it has {len(history):,} of its {expected_count:,} rows")
    return history


def _read_training_batch(folder: Path) -> str | None:
    """Return the picture of a training batch in base64, if the run has one."""
    path = folder / run_folder.BATCH
    if not path.is_file():
        return None
    return base64.b64encode(path.read_bytes()).decode()


def _read_shareable_config(folder: Path) -> str:
    """Read the config without its loggers. A report is passed around, and a logger's arguments may hold a password."""
    path = folder / run_folder.CONFIG
    if not path.is_file():
        return ""
    return _LOGGER_SETTINGS.sub("", path.read_text(encoding="utf-8"))


# Building the sections


def _count_training_classes(label_counts: _LabelCounts, network: Network) -> dict[str, int]:
    """Count the training images of each class. A task without classes has no counts."""
    task = network.task
    if not task.is_classification:
        return {}
    class_counts = Counter(dict.fromkeys(network.classes, 0))
    for text, image_count in label_counts["train"].items():
        for name in task.names_in(task.parse_label(text)):
            class_counts[name] += image_count
    return class_counts


def _build_headlines(
    summary: dict[str, Any],
    predictions_by_split: dict[str, Predictions],
    metric: str,
) -> list[_Headline]:
    """Return a headline for each split that was evaluated, with the test split first."""
    headlines = []
    for split in _HELD_OUT_SPLITS:
        if not summary[split]:
            continue
        interval = None
        if split in predictions_by_split:
            interval = predictions_by_split[split].compute_interval(metric)
        headlines.append(_Headline(split, summary[split], interval))
    return headlines


def _build_learning_curves(history: History, summary: dict[str, Any], metric: str) -> list[charts.Chart]:
    """Chart the losses and the main metric by epoch, with a mark before each epoch that unfreezes layers."""

    def list_points(column: str) -> list[charts.Point]:
        return [(row["epoch"], row[column]) for row in history if column in row]

    marks = {epoch - 0.5: "unfreeze" for epoch in summary.get("unfreezes", [])}
    loss_chart = charts.build_chart(
        title="Loss",
        x_title="epoch",
        series={"training": list_points("train_loss"), "validation": list_points("val_loss")},
        x_unit="epoch",
        marks=marks,
    )
    metric_chart = charts.build_chart(
        title=f"Validation {metric.replace('_', ' ')}",
        x_title="epoch",
        series={"validation": list_points(f"val_{metric}")},
        x_unit="epoch",
        y_unit="fraction" if "accuracy" in metric else "number",
        marks=marks,
    )
    return [chart for chart in (loss_chart, metric_chart) if chart]


def _build_task_sections(predictions: Predictions, target_offsets: list[float] | None) -> dict[str, Any]:
    """Return the template's values for the sections that the task asks for."""
    sections = predictions.task.report_sections
    values: dict[str, Any] = {}
    if "per_target" in sections:
        values["target_metrics"] = predictions.compute_target_metrics()[:_MAX_TABLE_ROWS]
        values["scatter_plots"] = _build_scatter_plots(predictions, target_offsets)
    if "per_class" in sections:
        values["class_metrics"] = predictions.compute_class_metrics()[:_MAX_TABLE_ROWS]
    if "confusion_matrix" in sections:
        values["top_confusions"] = predictions.find_top_confusions(_TOP_CONFUSION_COUNT)
        class_count = len(predictions.classes)
        if class_count <= _MAX_MATRIX_CLASSES:
            values["matrix_table"] = predictions.compute_confusion_matrix()
        else:
            values["matrix_picture"] = pictures.render_confusion_matrix(predictions.count_confusions(), class_count)
    if "coverage" in sections:
        values["cutoffs"] = predictions.compute_cutoffs()
        values["coverage_chart"] = charts.build_chart(
            title="Accuracy against coverage",
            x_title="coverage",
            series={"": predictions.compute_coverage_curve()},
            x_unit="fraction",
            y_unit="fraction",
        )
    if "calibration" in sections:
        values["calibration_error"] = calibration_error(predictions.confidence, predictions.is_correct)
    return values


def _build_scatter_plots(predictions: Predictions, target_offsets: list[float] | None) -> list[charts.Chart]:
    """Plot the predicted against the true values of a regression's first few targets, relative to any offsets."""
    targets = subsample(predictions.targets, _MAX_SCATTER_POINTS)
    predicted = subsample(predictions.predicted, _MAX_SCATTER_POINTS)
    plots = []
    for column, name in enumerate(predictions.classes[:_MAX_SCATTER_PLOTS]):
        offset = target_offsets[column] if target_offsets else 0.0
        true_values = targets[:, column] - offset
        predicted_values = predicted[:, column] - offset
        points = list(zip(true_values, predicted_values, strict=True))
        plot = charts.build_chart(
            title=f"{name}: predicted against true",
            x_title=f"true value (both axes are relative to {offset:.15g})" if offset else "true value",
            series={name: points},
            scatter=True,
        )
        if plot:
            plots.append(plot)
    return plots
