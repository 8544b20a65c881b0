"""One review of one run: its decisions, its queues, and refitting. Nothing here knows about HTTP."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune import run_folder
from finetune.data.edits.corrections_table import ACTIONS, ADD, RELABEL
from finetune.data.edits.label_cells import normalize
from finetune.errors import InputError
from finetune.inference.classifier import Classifier
from finetune.review.decisions import Decision, DecisionTable
from finetune.review.images import load_images, read_given_labels
from finetune.review.queues import NONE, Queues
from finetune.review.quick_probe import ProbeFit, fit_quick_probe
from finetune.utils.units import format_metric, name_metric

_NEIGHBOUR_COUNT = 6
_PROBABLE_CLASS_COUNT = 5
_MOST_CONFUSIONS = 400
_LONGEST_CLASS_NAME = 200


class ConflictError(InputError):
    """The page that sent a decision did not know of an earlier one about the same image."""


class Change(NamedTuple):
    """A request to replace the decision about an image. None stands for no decision."""

    id: int
    decision: Decision | None
    expected: Decision | None


class Review:
    """The state of a review: the images, the decisions so far, and the latest probe with its queues.

    Several threads may call its methods. Decisions go on during a refit.
    """

    def __init__(self, run: Path, model: Classifier, unlabelled: Sequence[str] = ()) -> None:
        if not model.task.is_classification:
            raise InputError(
                "A review is for classes, and this run is a regression. Use data.corrections for its labels."
            )
        self.run = run
        self.model = model
        self.task = model.task
        self.pixel_range = model.architecture.pixel_range
        settings = run_folder.read_config(run).get("data", {})
        self._is_balanced = settings.get("balance", "none") != "none"
        self._metric = self.task.balanced_metric if self._is_balanced else self.task.main_metric
        self._removed_classes = {
            normalize(str(name)) for name in [*settings.get("exclude", []), *settings.get("rename", {})]
        }

        given_labels = read_given_labels(run, self.task)
        self.table = DecisionTable(run / run_folder.CORRECTIONS, self.task, model.classes, given_labels)
        self.images = load_images(run, model, given_labels, self.table.decisions, unlabelled)
        self.names = [str(image) for image in self.images.refs]
        self._ids = {name: index for index, name in enumerate(self.names)}
        applied = run_folder.rows(run, run_folder.APPLIED_CORRECTIONS)
        self._checked_earlier = [
            self._ids[row["path"]] for row in applied if row["path"] in self._ids and row["action"] != ADD
        ]

        self._writing = threading.Lock()
        self._refitting = threading.Lock()
        self.last_refit: dict[str, Any] | None = None
        self.queues = self._fit({}, None)
        self._first_fit = self.queues.fit
        if self.table.decisions:
            self.refit()

    # ---- Labels

    @property
    def classes(self) -> list[str]:
        """The run's classes, followed by those that decisions have added."""
        return [*self.table.classes, *self.table.list_new_classes()]

    def find_label(self, index: int) -> Any:
        """Return an image's raw label as it is now, or None if it has none or is dropped."""
        decision = self.table.decisions.get(self.names[index])
        return decision.label if decision else self.table.given_labels.get(self.names[index])

    def make_decision(self, names: list[str] | None) -> Decision:
        """Return the decision to give an image these classes, or with None to drop it."""
        if names is None:
            return Decision(None)
        if not self.task.is_single_label:
            return Decision(tuple(sorted(set(names))))
        if len(names) != 1:
            raise InputError("An image has exactly one class.")
        return Decision(names[0])

    def decide(self, changes: Sequence[Change]) -> None:
        """Save the changes, all or none. They are on the disk when this returns."""
        with self._writing:
            classes = self.classes
            for change in changes:
                if not 0 <= change.id < len(self.names):
                    raise InputError(f"There is no image {change.id}.")
                name = self.names[change.id]
                if self.table.decisions.get(name) not in (change.expected, change.decision):
                    raise ConflictError(f"{Path(name).name} has been decided in another tab.")
                is_writable = name == name.encode(errors="replace").decode().strip()  # UTF-8, with no outer spaces
                if not is_writable:
                    raise InputError(f"A table cannot name {name!a}. Rename the file, and fit again.")
                label = change.decision.label if change.decision else None
                for new_class in set(self._list_names(label) or ()) - set(classes):
                    self._check_new_class(new_class, classes)
                    classes.append(new_class)
            self.table.update({self.names[change.id]: change.decision for change in changes})

    def _check_new_class(self, name: str, classes: list[str]) -> None:
        """Refuse a class name that a corrections table could not hold, or could confuse with another."""
        if not name or name != name.strip() or not name.isprintable() or len(name) > _LONGEST_CLASS_NAME:
            raise InputError(f"A class needs a name of 1 to {_LONGEST_CLASS_NAME} printable characters.")
        alike = [known for known in classes if normalize(known) == normalize(name)]
        if alike:
            raise InputError(f"There is a class {alike[0]!r} already. Use that.")
        if normalize(name) in self._removed_classes:
            raise InputError(f"The run's data.exclude or data.rename takes the class {name!r} away. Use another name.")

    # ---- Refitting

    def refit(self) -> dict[str, Any]:
        """Fit the probe on the labels as they are now, reorder the queues, and return the metric before and after.

        Both probes are scored out of fold, on the run's images that are not dropped, against their present labels.
        """
        with self._refitting:
            started = time.perf_counter()
            decisions = self.table.decisions
            queues = self._fit(decisions, self.queues.fit)
            scored = queues.labelled[queues.labelled < len(self.images.given_labels)]
            held_out = scored[~self.images.is_trainable[scored]]
            scored = held_out if len(held_out) else scored
            if not len(scored):
                raise InputError("All of the run's images are dropped, so there are none to score.")
            scores = [self._score(fit, queues, scored) for fit in (self._first_fit, queues.fit)]
            changed = {
                name for name, decision in decisions.items() if self.table.name_action(name, decision) == RELABEL
            }
            self.queues = queues
            self.last_refit = {
                "metric": name_metric(self._metric),
                "before": scores[0],
                "after": scores[1],
                "shown": [format_metric(self._metric, score) for score in scores],
                "images": len(scored),
                "split": "val" if len(held_out) else "cv",
                "relabelled": int(np.isin([self._ids[name] for name in changed], scored).sum()),
                "seconds": round(time.perf_counter() - started, 2),
            }
            return self.last_refit

    def _fit(self, decisions: dict[str, Decision], earlier: ProbeFit | None) -> Queues:
        """Fit the probe on the labels with these decisions applied, and build its queues."""
        images = self.images
        raw_labels = images.given_labels + [None] * (len(self.names) - len(images.given_labels))
        for name, decision in decisions.items():
            raw_labels[self._ids[name]] = decision.label
        labelled = np.flatnonzero(images.is_readable & [label is not None for label in raw_labels])
        present = [raw_labels[index] for index in labelled]
        names = {name for label in set(present) for name in self.task.names_in(label)}
        classes = [*self.table.classes, *sorted(names.difference(self.table.classes))]
        encoded = self.task.encode(present, classes)
        labels = np.zeros((len(raw_labels), *encoded.shape[1:]), encoded.dtype)
        labels[labelled] = encoded

        train = labelled[images.is_trainable[labelled]]
        if len(np.unique(images.folds[train])) < 2 or len(np.unique(labels[train], axis=0)) < 2:
            raise InputError("There are too few different images or classes to cross-validate a probe.")
        fit = fit_quick_probe(
            images.features, self.task, classes, labels, images.folds, train, self._is_balanced, earlier
        )
        unlabelled = np.setdiff1d(images.unlabelled, [self._ids[name] for name in decisions]).astype(np.int64)
        return Queues(images, self.model, fit, labels, labelled, unlabelled)

    def _score(self, fit: ProbeFit, queues: Queues, indices: np.ndarray) -> float:
        """Return a fit's metric against the labels of `queues`. It never predicts a class that was added after it."""
        logits = fit.logits[indices]
        unknown_class_count = len(queues.fit.classes) - len(fit.classes)
        logits = torch.nn.functional.pad(logits, (0, unknown_class_count), value=float(logits.min()) - 1)
        rows = self.task.per_image_rows(logits, torch.from_numpy(queues.labels[indices]))
        return self.task.metrics(rows)[self._metric]

    # ---- Queues

    def list_queue(self, name: str, cell: tuple[int, int] = (NONE, NONE)) -> np.ndarray:
        """Return the ids of the images that wait in a queue. `decided` has the others, with the latest first."""
        queues = self.queues
        decided = np.array([self._ids[name] for name in reversed(self.table.decisions)], dtype=np.int64)
        if name == "decided":
            return decided
        if name == "issues":
            is_checked = np.isin(queues.label_issues, self._checked_earlier)
            ids = np.concatenate([queues.label_issues[~is_checked], queues.label_issues[is_checked]])
        elif name == "duplicates":
            ids = np.concatenate([np.empty(0, np.int64), *filter(self._has_conflict, queues.copies)])
        elif name == "confusion":
            ids = queues.list_cell(*cell)
        elif name == "unlabelled":
            ids = queues.to_label
        else:
            raise InputError(f"There is no queue {name!r}.")
        return ids[~np.isin(ids, decided)]

    def _has_conflict(self, copies: np.ndarray) -> bool:
        """Tell whether these copies of one picture have different labels now."""
        labels = [self._list_names(self.find_label(index)) for index in copies]
        return len({frozenset(names) for names in labels if names is not None}) > 1

    # ---- What the page shows

    def describe(self) -> dict[str, Any]:
        """Describe the review as a whole."""
        queues = self.queues
        table = self.table
        actions = Counter(table.name_action(name, decision) for name, decision in table.decisions.items())
        counts = {name: len(self.list_queue(name)) for name in ("duplicates", "unlabelled", "decided")}
        waiting = self.list_queue("issues")
        is_doubtful = (queues.issue_scores[waiting] > 0) & ~np.isin(waiting, self._checked_earlier)
        counts["issues"] = int(np.count_nonzero(is_doubtful))
        # The mistakes come before the diagonal, and in each part the largest cell comes first.
        cells = sorted(queues.confusions.items(), key=lambda cell: (cell[0][0] == cell[0][1], -cell[1]))
        return {
            "run": self.run.absolute().name,
            "table": str(table.path),
            "multilabel": not self.task.is_single_label,
            "classes": self.classes,
            "counts": counts,
            "actions": {action: actions[action] for action in ACTIONS},
            "confusion": {
                "classes": queues.fit.classes,
                "cells": [[*cell, count] for cell, count in cells[:_MOST_CONFUSIONS]],
            },
            "refit": self.last_refit,
        }

    def describe_images(self, ids: np.ndarray) -> list[dict[str, Any]]:
        """Describe each image with its label, the probe's prediction, and any decision."""
        fit = self.queues.fit
        descriptions = []
        probabilities = self.task.activate(fit.balanced_logits[ids])
        for index, row in zip(ids.tolist(), probabilities, strict=True):
            name = self.names[index]
            predicted, _ = self.task.predict_label(row.tolist(), fit.classes, None)
            values, columns = row.topk(min(_PROBABLE_CLASS_COUNT, len(row)))
            decision = self.table.decisions.get(name)
            descriptions.append(
                {
                    "id": index,
                    "path": name,
                    "label": self._list_names(self.table.given_labels.get(name)),
                    "predicted": self._list_names(predicted),
                    "probable": [
                        [fit.classes[column], float(value)] for column, value in zip(columns, values, strict=True)
                    ],
                    "decision": decision and {"labels": self._list_names(decision.label)},
                    "held_out": not self.images.is_trainable[index],
                }
            )
        return descriptions

    def describe_neighbours(self, index: int) -> list[dict[str, Any]]:
        """Describe the labelled images that are most like this one."""
        if not 0 <= index < len(self.names):
            raise InputError(f"There is no image {index}.")
        nearest = self.images.features.find_nearest(index, self.queues.labelled, _NEIGHBOUR_COUNT)
        duplicates = self.images.duplicates
        return [
            {
                "id": other,
                "path": self.names[other],
                "label": self._list_names(self.find_label(other)),
                "is_copy": bool(duplicates[other] == duplicates[index]),
            }
            for other in nearest.tolist()
        ]

    def _list_names(self, label: Any) -> list[str] | None:
        return None if label is None else list(self.task.names_in(label))
