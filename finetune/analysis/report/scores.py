"""A run's held-out predictions, read back, and what they show for each class."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from finetune import metrics, run_folder
from finetune.model.network import Architecture
from finetune.tasks import MULTICLASS, MULTILABEL, TASKS

_MOST_OF_A_KIND = 2  # of one confusion among the worst mistakes, while there are others to show


@dataclass
class ClassRow:
    name: str
    images: int
    precision: float | None
    recall: float | None
    f1: float


class Scores:
    """One split of `scored.csv`. `truth` and `predicted` are encoded labels."""

    def __init__(self, folder: Path, split: str, architecture: Architecture) -> None:
        rows = [row for row in run_folder.rows(folder, run_folder.SCORED) if row["split"] == split]
        self.split, self.classes, self.task = split, architecture.classes, TASKS[architecture.task]
        self.paths = [row["path"] for row in rows]
        self.confidence = np.array([float(row["confidence"] or 0) for row in rows])

        def encoded(column: str) -> np.ndarray:
            cells = [row[column] if self.task is MULTICLASS else json.loads(row[column]) for row in rows]
            return self.task.encode(cells, self.classes)

        self.truth, self.predicted = encoded("label"), encoded("predicted")
        self.answers = self.predicted
        if self.task is MULTILABEL:
            self.answers = np.array([json.loads(row["probabilities"]) for row in rows]).reshape(self.truth.shape)

    @property
    def right(self) -> np.ndarray:
        same = self.truth == self.predicted
        return np.asarray(same if same.ndim == 1 else same.all(axis=1))

    def interval(self, metric: str) -> tuple[float, float]:
        truth = torch.from_numpy(self.truth)
        if self.task is MULTICLASS:  # the outcomes that these two metrics read
            outcomes = torch.stack([truth.float(), torch.from_numpy(self.right).float(), torch.zeros(len(truth))], 1)
        else:
            outcomes = self.task.per_image_rows(torch.from_numpy(self.answers), truth)
        return self.task.interval(outcomes, metric)

    def worst(self, count: int) -> list[int]:
        """The mistakes of which the model was surest, or a regression's largest errors."""
        if self.task is MULTICLASS:
            badness = self.confidence
        else:
            spread = 1 if self.task is MULTILABEL else self.truth.std(axis=0).clip(min=1e-12)
            badness = (np.abs(self.answers - self.truth) / spread * (self.truth != self.predicted)).max(axis=1)
        order = np.argsort(-badness, kind="stable")
        wrong, kinds = order[~self.right[order]][: 50 * count].tolist(), Counter[bytes]()

        def is_repeat(at: int) -> bool:
            kinds.update([kind := self.truth[at].tobytes() + self.predicted[at].tobytes()])
            return kinds[kind] > _MOST_OF_A_KIND

        return sorted(wrong, key=is_repeat)[:count]

    def by_class(self) -> list[ClassRow]:
        """The weakest first, without classes that neither occur nor are predicted."""
        if self.task is MULTICLASS:
            has, said, both = (
                np.bincount(each, minlength=len(self.classes))
                for each in (self.truth, self.predicted, self.truth[self.right])
            )
        else:
            has, said, both = (each.sum(axis=0) for each in (self.truth, self.predicted, self.truth * self.predicted))
        rows = [
            ClassRow(name, int(n), hits / chosen if chosen else None, hits / n if n else None, 2 * hits / (n + chosen))
            for name, n, chosen, hits in zip(self.classes, has.tolist(), said.tolist(), both.tolist(), strict=True)
            if n or chosen
        ]
        return sorted(rows, key=lambda row: (row.f1, -row.images))

    def by_target(self) -> list[tuple[str, float, float, float]]:
        """Each target's name, R², mean absolute error and root-mean-square error."""
        errors = self.predicted - self.truth
        r2 = metrics.r2(torch.from_numpy(self.predicted), torch.from_numpy(self.truth)).tolist()
        return list(zip(self.classes, r2, np.abs(errors).mean(0), np.sqrt(np.square(errors).mean(0)), strict=True))

    def confusions(self) -> Counter[tuple[int, int]]:
        return Counter(zip(self.truth.tolist(), self.predicted.tolist(), strict=True))

    def coverage(self) -> list[tuple[float, float]]:
        """From the surest image on: the share that is answered, and the accuracy among those."""
        order = np.argsort(-self.confidence, kind="stable")
        counts = np.unique(np.linspace(max(1, len(order) // 20), len(order), 96).astype(int))
        accuracy = self.right[order].cumsum()[counts - 1] / counts
        return list(zip(counts / len(order), accuracy, strict=True))
