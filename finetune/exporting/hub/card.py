"""Writes the model card. It is meant to be published, so it names no file or folder of this computer."""

import json
import string
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import yaml

from finetune import run_folder
from finetune.exporting.hub.licences import find_licence, has_published_weights
from finetune.exporting.hub.scoring import Scores
from finetune.exporting.hub.stock import StockModel
from finetune.utils.units import format_metric, name_metric

_SPLITS = {"train": "Training", "unlabelled": "Labelled by a teacher", "val": "Validation", "test": "Test"}
_MOST_LISTED_CLASSES = 200
_MARKDOWN_ESCAPES = str.maketrans({"\n": " ", "\r": " "} | {mark: f"\\{mark}" for mark in string.punctuation})


def render_card(
    run: Path, stock: StockModel, head_description: str, thresholds: list[float] | None, scores: Scores | None
) -> str:
    """Return the text of `README.md`."""
    model = stock.model
    licence = find_licence(run, model)
    base_model = stock.find_base_model() if has_published_weights(run) else None
    metadata: dict[str, Any] = {"library_name": stock.library, "pipeline_tag": "image-classification"}
    if base_model:
        metadata["base_model"] = base_model
    metadata |= licence.metadata
    metadata["tags"] = ["image-classification", model.task.name, "finetune-vision"]

    image_counts, class_counts = _count_images(run, stock)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["as_text"] = lambda name: name.translate(_MARKDOWN_ESCAPES)
    return environment.get_template("card.md.jinja").render(
        front_matter=yaml.safe_dump(metadata, sort_keys=False),
        stock=stock,
        task=model.task,
        classes=model.classes,
        most_listed=_MOST_LISTED_CLASSES,
        base_model=base_model,
        head_description=head_description,
        thresholds=json.dumps(thresholds or [0.5] * len(model.classes)),
        scores=scores,
        metrics=_format_metrics(scores.metrics) if scores else {},
        caveats=_list_caveats(run, scores.kind) if scores else [],
        splits={split: title for split, title in _SPLITS.items() if image_counts[split]},
        image_counts=image_counts,
        class_counts=class_counts,
        licence=licence,
    )


def _format_metrics(metrics: dict[str, float]) -> dict[str, str]:
    return {name_metric(name): format_metric(name, value) for name, value in metrics.items()}


def _list_caveats(run: Path, kind: str) -> list[str]:
    """Return what the run knows that makes metrics on this kind of images too good. The card travels without it."""
    split = {"test": "test", "validation": "val", "training": "cv"}[kind]
    summary = run_folder.read_summary(run)
    caveats = []
    if split == "val":
        caveats.append("Validation images also serve to choose and calibrate a model, so expect less on new images.")
    scores = summary.get(split) or {}
    leaked_count = max(scores.get("seen", 0), scores.get("leaked", 0))
    if leaked_count:
        caveats.append(
            f"The training data has a duplicate or a member of the same group for {leaked_count:,} of the {kind} "
            "images, which makes the metrics too optimistic."
        )
    corrections = summary.get("label_edits", {}).get("held_out", {}).get(split, {})
    if any(corrections.values()):
        caveats.append(f"Some {kind} images were relabelled or dropped, which can raise the metrics.")
    return caveats


def _count_images(run: Path, stock: StockModel) -> tuple[Counter[str], Counter[tuple[str, str]]]:
    """Count the run's images by split, and by split and class."""
    task = stock.model.task
    image_counts: Counter[str] = Counter()
    class_counts: Counter[tuple[str, str]] = Counter()
    for row in run_folder.listed_images(run, *_SPLITS):
        split = row["split"]
        image_counts[split] += 1
        class_counts.update((split, name) for name in task.names_in(task.parse_label(row["label"])))
    return image_counts, class_counts
