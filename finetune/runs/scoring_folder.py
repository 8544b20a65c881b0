"""The folder that `finetune test --output` writes. Its files have the names and columns of a run's."""

import os
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.analysis.leaks import Leak
from finetune.analysis.predictions import ClassMetrics, Predictions, TargetMetrics, read_predictions
from finetune.analysis.report.page import write_scoring_report
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.model.network import Network
from finetune.runs import artifacts
from finetune.runs.edit_record import record_label_edits
from finetune.runs.held_out import HeldOut
from finetune.runs.summary import FORMAT_VERSION
from finetune.utils import files

_WRITTEN = (
    run_folder.IMAGES,
    run_folder.SKIPPED,
    run_folder.SCORED,
    run_folder.MISTAKES,
    run_folder.PER_CLASS,
    run_folder.LEAKS,
    run_folder.APPLIED_CORRECTIONS,
    run_folder.EXCLUDED,
    run_folder.REPORT,
)


def check_scoring_folder(folder: Path) -> Path:
    """Refuse a folder that cannot be written, or in which anything but an earlier result would be replaced."""
    existing = folder if folder.exists() else files.nearest_existing_parent(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"--output: cannot write a folder at {folder}. Choose another.")
    taken = [name for name in (run_folder.SUMMARY, run_folder.WEIGHTS, *_WRITTEN) if (folder / name).exists()]
    if taken and not _is_earlier_result(folder):
        raise InputError(f"--output: {folder} holds a {taken[0]} that is not an earlier result. Choose another folder.")
    return folder


def _is_earlier_result(folder: Path) -> bool:
    try:
        return run_folder.find_scored_model(run_folder.read_summary(folder)) is not None
    except InputError:
        return False


def write_scoring_folder(
    folder: Path,
    model_path: Path,
    network: Network,
    metric: str,
    split: str,
    entry: dict[str, Any],
    held_out: HeldOut,
    leaks: Sequence[Leak],
    sources: Sources,
) -> None:
    """Write the results for one split. `model_path` is the run folder or the checkpoint that was scored."""
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "status": "testing",
        "run": str(model_path.resolve()),
        "weights_sha256": run_folder.read_weights_checksum(run_folder.run_behind(model_path)),
        "task": network.task.name,
        "metric": metric,
        "backbone": network.architecture.backbone.name,
        "classes": len(network.classes),
        "class_names": network.classes,
        "headline": split,
    }
    # The summary comes first, so that the folder is known as ours if the writing is cut short.
    files.write_json(folder / run_folder.SUMMARY, summary)
    for name in _WRITTEN:
        (folder / name).unlink(missing_ok=True)

    skipped = artifacts.write_image_lists(folder, [held_out.stage_data])
    label_edits = record_label_edits(folder, sources)
    if label_edits:
        summary["label_edits"] = label_edits
    artifacts.write_predictions(folder, network, {split: held_out})
    artifacts.write_leaks(folder, held_out, leaks)
    _write_per_class(folder, Predictions(read_predictions(folder, split), split, network.task, network.classes))
    files.write_json(folder / run_folder.SUMMARY, summary | {"status": "finished", split: entry, "skipped": skipped})
    write_scoring_report(folder, network, artifacts.make_image_finder(held_out.stage_data.dataset.images))


def _write_per_class(folder: Path, predictions: Predictions) -> None:
    """Write `per_class.csv`, with a row of metrics for each class or regression target."""
    rows: Sequence[Any]
    if predictions.task.is_classification:
        row_type: Any = ClassMetrics
        rows = predictions.compute_class_metrics()
    else:
        row_type = TargetMetrics
        rows = predictions.compute_target_metrics()
    files.write_csv(folder / run_folder.PER_CLASS, [field.name for field in fields(row_type)], map(astuple, rows))
