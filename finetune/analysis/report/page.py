"""Reads a run folder, gathers the values that the template `page.html` shows, and writes the result."""

import base64
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.analysis.advice import list_next_steps
from finetune.analysis.calibration import calibration_error
from finetune.analysis.intervals import metric_interval
from finetune.analysis.predictions import Predictions, read_whole_split
from finetune.analysis.report import cards, charts, pictures
from finetune.analysis.report.cautions import History, list_cautions, list_scoring_cautions
from finetune.analysis.report.rendering import render
from finetune.data.readers.stored_names import images_named
from finetune.errors import InputError, first_line
from finetune.model.network import Network
from finetune.utils import files
from finetune.utils.batching import subsample
from finetune.utils.units import name_metric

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


def write_report(folder: Path, network: Network, find: cards.ImageFinder = images_named) -> Path:
    """Write a run's `report.html`, and return its path.

    `find` turns the paths in the run's CSV files into images. An image that is gone keeps any picture that the earlier
    report has of it.
    """
    report_path = folder / run_folder.REPORT
    summary = {"metric": network.task.main_metric} | _read_summary(folder)
    metric = summary["metric"]
    values = _describe_held_out_images(folder, summary, network, find)
    history = _read_history(folder, summary)
    has_label_issues = next(run_folder.label_issues(folder), None) is not None
    label_issues = cards.build_label_issue_cards(folder, network, find) if has_label_issues else []
    cards.restore_missing_pictures(values["mistakes"] + label_issues, report_path)

    page = render(
        "page.html",
        cautions=list_cautions(summary, history, _count_training_classes(folder, network), metric),
        next_steps=list_next_steps(folder.resolve(), summary, network.task, network.classes),
        label_issues=label_issues,
        has_label_issues_file=has_label_issues,
        learning_curves=_build_training_curves(history, summary, metric) + _build_learning_curve(summary, metric),
        training_batch=_read_training_batch(folder),
        config=_read_shareable_config(folder),
        **values,
    )
    files.write_text(report_path, page)
    return report_path


def write_scoring_report(folder: Path, network: Network, find: cards.ImageFinder) -> None:
    """Write the `report.html` of `finetune test --output`, which has only the sections about held-out images."""
    summary = run_folder.read_summary(folder)
    values = _describe_held_out_images(folder, summary, network, find)
    page = render("scoring.html", cautions=list_scoring_cautions(summary), **values)
    files.write_text(folder / run_folder.REPORT, page)


def _describe_held_out_images(
    folder: Path, summary: dict[str, Any], network: Network, find: cards.ImageFinder
) -> dict[str, Any]:
    """Return the values for `scoring.html`. Its details are those of the first split that has predictions."""
    task = network.task
    metric = summary["metric"]
    headlines = {}
    shown = None
    for split in run_folder.list_scored_splits(summary):
        headlines[split] = {"interval": None} | summary[split]
        rows = read_whole_split(folder, summary, split)
        if not rows:
            continue
        predictions = Predictions(rows, split, task, network.classes)
        shown = shown or predictions
        if "interval" not in summary[split]:  # the first release stored none
            groups = np.array([row["group"] for row in rows])
            headlines[split]["interval"] = metric_interval(task, metric, predictions.compute_rows(), groups)

    values = {
        "name": folder.resolve().name,
        "summary": summary,
        "task": task,
        "metric": metric,
        "image_size": network.architecture.image_size,
        "headlines": headlines,
        "predictions": shown,
        "mistakes": cards.build_mistake_cards(shown, network, find) if shown else [],
        "leaks": cards.build_leak_cards(folder, network, find),
    }
    return values | (_build_task_sections(shown, network.architecture.target_offsets) if shown else {})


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


def _count_training_classes(folder: Path, network: Network) -> dict[str, int]:
    """Count the training images of each class. A task without classes has no counts."""
    task = network.task
    if not task.is_classification:
        return {}
    class_counts = Counter(dict.fromkeys(network.classes, 0))
    label_counts = Counter(row["label"] for row in run_folder.listed_images(folder, "train"))
    for text, image_count in label_counts.items():
        for name in task.names_in(task.parse_label(text)):
            class_counts[name] += image_count
    return class_counts


def _build_learning_curve(summary: dict[str, Any], metric: str) -> list[charts.Chart]:
    """Chart the out-of-fold metric against the share of the images that the probes were fitted on."""
    chart = charts.build_chart(
        title=f"Cross-validated {name_metric(metric)} with fewer labels",
        x_title="share of the training images",
        series={"": [(point["fraction"], point[metric]) for point in summary.get("learning_curve", [])]},
        x_unit="fraction",
        y_unit="fraction" if "accuracy" in metric else "number",
    )
    return [chart] if chart else []


def _build_training_curves(history: History, summary: dict[str, Any], metric: str) -> list[charts.Chart]:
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
        title=f"Validation {name_metric(metric)}",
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
