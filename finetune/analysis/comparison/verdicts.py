"""Judges each run against the first, on the images that they share. The result is what `compare --json` prints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune.analysis.comparison.matching import SharedImages
from finetune.analysis.comparison.runs import ComparedRun
from finetune.analysis.intervals import difference_interval
from finetune.analysis.predictions import Predictions

_MAX_CLASSES = 3  # that gained most, and that lost most
_MIN_CLASS_CHANGE = 0.005


def judge(runs: Sequence[ComparedRun], shared: SharedImages) -> dict[str, Any]:
    """Compare each run with the first, in the metric by which the first selected its model."""
    baseline = runs[0]
    task = baseline.task
    metric = baseline.summary.get("metric", task.main_metric)
    baseline_predictions = shared.predictions[0]
    baseline_rows = baseline_predictions.compute_rows()
    baseline_score = task.metrics(baseline_rows)[metric]

    comparisons = []
    for run, predictions in zip(runs[1:], shared.predictions[1:], strict=True):
        rows = predictions.compute_rows()
        score = task.metrics(rows)[metric]
        interval = difference_interval(
            task, metric, baseline_rows, rows, shared.groups, out_of_fold=shared.split == "cv"
        )
        assert interval is not None
        changes = _list_class_changes(baseline_predictions, predictions)
        comparisons.append(
            {
                **_describe_run(run, score),
                "difference": score - baseline_score,
                "interval": list(interval),
                "verdict": choose_verdict(*interval),
                "settings": _find_differing_settings(baseline, run),
                "gained": [change for change in changes[::-1] if change["difference"] > 0][:_MAX_CLASSES],
                "lost": [change for change in changes if change["difference"] < 0][:_MAX_CLASSES],
            }
        )
    return {
        "metric": metric,
        "split": shared.split,
        "images": len(shared.groups),
        "groups": len(np.unique(shared.groups)),
        "class_metric": "f1" if task.is_classification else "r2",
        "baseline": _describe_run(baseline, baseline_score),
        "comparisons": comparisons,
        "notes": shared.notes + _list_caveats(runs, shared, comparisons),
    }


def choose_verdict(low: float, high: float) -> str:
    """Return better or worse if a difference's whole interval is on one side of 0, and otherwise tie."""
    if low > 0:
        return "better"
    return "worse" if high < 0 else "tie"


def _describe_run(run: ComparedRun, score: float) -> dict[str, Any]:
    return {"run": run.name, "score": score, "seconds": run.seconds, "model_bytes": run.model_bytes}


def _find_differing_settings(baseline: ComparedRun, run: ComparedRun) -> dict[str, list[Any]]:
    """Map each key to its value in the baseline and in the run."""
    if not baseline.settings or not run.settings:
        return {}
    pairs = {key: [baseline.settings.get(key), run.settings.get(key)] for key in baseline.settings | run.settings}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _list_class_changes(baseline: Predictions, predictions: Predictions) -> list[dict[str, Any]]:
    """List how each class's F1, or each target's R², has changed, with the largest loss first."""
    before = _score_classes(baseline)
    after = _score_classes(predictions)
    counts = baseline.task.counts(baseline.targets, len(baseline.classes)).tolist()
    changes: list[dict[str, Any]] = []
    for name, count in zip(baseline.classes, counts, strict=True):
        if count and abs(after[name] - before[name]) >= _MIN_CLASS_CHANGE:
            difference = after[name] - before[name]
            changes.append({"class": name, "images": count, "score": after[name], "difference": difference})
    return sorted(changes, key=lambda change: change["difference"])


def _score_classes(predictions: Predictions) -> dict[str, float]:
    if predictions.task.is_classification:
        return {row.name: row.f1 for row in predictions.compute_class_metrics()}
    return {row.name: row.r2 for row in predictions.compute_target_metrics()}


def _list_caveats(runs: Sequence[ComparedRun], shared: SharedImages, comparisons: list[dict[str, Any]]) -> list[str]:
    """Return sentences that the reader should know before trusting the verdicts."""
    caveats = []
    entries = [run.summary[shared.split] for run in runs]
    related_count = max(entry.get("leaked", 0) - entry.get("seen", 0) for entry in entries)
    if related_count > 0:
        caveats.append(
            f"Images with a near-duplicate or their group in the training data are included ({related_count:,}). "
            "They favour a model that memorises."
        )
    for run, entry in zip(runs, entries, strict=True):
        if entry.get("kind") == "initial_probe":
            caveats.append(f"For {run.name} this is its linear probe, and not {run.summary['kept']}, which it saved.")
    has_tie = any(comparison["verdict"] == "tie" for comparison in comparisons)
    cv_count = min((run.summary.get("cv") or {}).get("images", 0) for run in runs)
    if has_tie and shared.split == "val" and cv_count > len(shared.groups):
        caveats.append(f"`--split cv` compares out-of-fold predictions for {cv_count:,} images, and may break a tie.")
    return caveats
