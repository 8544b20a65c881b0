"""The images that `finetune suggest` chooses against random ones, and the time that choosing takes.

Each trial starts with no label, and labels images from a pool in rounds. The product's linear probe is fitted after
every round, and scored on the test images. The seed draws the pool from the training images, and the probe's folds.

    python benchmarks/suggest.py ../shared accuracy other_tasks speed --keep runs/
"""

import csv
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from harness import TASKS, fit, run_measures
from torch import Tensor

import finetune
from finetune import run_folder
from finetune.analysis.selection import choose_images, list_new_images
from finetune.cache.frozen_pass import FrozenPart
from finetune.cache.store import Store
from finetune.config.model import HeadSettings, ModelConfig
from finetune.data.descriptors import Descriptors
from finetune.inference.cached_features import load_features, open_images
from finetune.inference.classifier import Classifier
from finetune.model.engine import FP32
from finetune.model.head import Head
from finetune.model.linear_probe import ProbeData, fit_probe
from finetune.tasks import MULTICLASS, Task
from finetune.tasks import TASKS as TASK_BY_NAME
from finetune.utils.units import parse_bytes

SEEDS = range(5)
ROUNDS = (25, 50, 100, 150, 200, 300, 400)  # the number of labels after each round
SHOWN = (25, 50, 100, 200, 400)
POOL_FRACTION = 0.9
LEAF_TARGETS = {"multilabel": ["miner", "rust", "phoma", "cercospora"], "regression": ["severity"]}


@dataclass(frozen=True)
class Problem:
    """The training images of a task, followed by its test images."""

    model: Classifier
    task: Task
    paths: list[str]
    features: Tensor
    labels: np.ndarray
    descriptors: Descriptors  # of the training images

    @property
    def train_count(self) -> int:
        return len(self.descriptors.ids)

    def read(self, indices: np.ndarray) -> Tensor:
        return self.features[indices]


def load_problem(tasks: Path, runs: Path, name: str) -> Problem:
    """Take the features of a default run from the cache. It scores its test images in fp32."""
    run = runs / name
    if not run.exists():
        fit(tasks / name, run)
    model = finetune.load(run)
    train = sorted(run_folder.listed_images(run, "train", "val"), key=lambda row: row["path"])
    test = list(run_folder.listed_images(run, "test"))
    train_features = load_features(run, model, [row["path"] for row in train])
    test_images = open_images(run, model, [row["path"] for row in test])
    store = Store.shared(parse_bytes(ModelConfig().cache_limit, "model.cache_limit"))
    test_features = FrozenPart(model, model.fc.taps, model.image_size, FP32).load_or_compute(
        test_images, store, name, 8
    )
    features = torch.cat([train_features.pooled(np.arange(len(train))), test_features.pooled(np.arange(len(test)))])
    labels = MULTICLASS.encode([row["label"] for row in train + test], model.classes)
    paths = [row["path"] for row in train + test]
    return Problem(model, MULTICLASS, paths, features, labels, train_features.descriptors)


def fit_and_score(problem: Problem, labelled: np.ndarray, seed: int) -> tuple[Head, float]:
    """Fit a probe that knows only the classes among the labelled images, and return it with its test metric."""
    task = problem.task
    labels = problem.labels
    if task.is_single_label:
        classes = np.unique(labels[labelled])
        labels = np.where(np.isin(labels, classes), np.searchsorted(classes, labels), -1)
        output_count = len(classes)
    else:
        output_count = labels.shape[1]
    head = Head(HeadSettings(), problem.model.fc.taps, output_count, True, task).eval()
    if head.scale:
        head.scale.fit(torch.from_numpy(labels[labelled]))
    fit_probe(head, ProbeData(problem.read, labels, problem.descriptors.ids, labelled), seed)

    with torch.no_grad():
        outputs = head(problem.features[problem.train_count :])
    targets = torch.from_numpy(labels[problem.train_count :])
    if task.is_single_label:
        return head, float((outputs.argmax(dim=1) == targets).float().mean())
    return head, task.metrics(task.per_image_rows(outputs, targets))[task.main_metric]


def run_trial(problem: Problem, seed: int, is_random: bool) -> list[float]:
    """Return the test metric at each of the `SHOWN` numbers of labels."""
    pool = np.random.default_rng(seed).permutation(problem.train_count)[: int(POOL_FRACTION * problem.train_count)]
    labelled = np.arange(0)
    head = None
    scores = {}
    for total in SHOWN if is_random else ROUNDS:
        if is_random:
            labelled = pool[:total]
        else:
            candidates = list_new_images(problem.descriptors, np.setdiff1d(pool, labelled), labelled)
            count = total - len(labelled)
            chosen = choose_images(problem.model, problem.read, candidates, labelled, count, head=head, seed=seed)
            labelled = np.concatenate([labelled, [index for index, _ in chosen]])
        head, scores[total] = fit_and_score(problem, labelled, seed)
    return [100 * scores[total] for total in SHOWN]


def compare(name: str, problem: Problem) -> None:
    random = np.array([run_trial(problem, seed, is_random=True) for seed in SEEDS])
    suggested = np.array([run_trial(problem, seed, is_random=False) for seed in SEEDS])
    leads = suggested - random
    print(f"{name}, {problem.task.main_metric} in % with {SHOWN} labels")
    print(f"  random          {random.mean(axis=0).round(1)}")
    print(f"  suggested       {suggested.mean(axis=0).round(1)}")
    print(f"  lead            {leads.mean(axis=0).round(1)}")
    print(f"  standard error  {(leads.std(axis=0, ddof=1) / len(SEEDS) ** 0.5).round(1)}")
    print(f"  lead over random with twice the labels {(suggested[:, :-1] - random[:, 1:]).mean(axis=0).round(1)}")


def accuracy(tasks: Path, runs: Path) -> None:
    for name in TASKS:
        compare(name, load_problem(tasks, runs, name))


def other_tasks(tasks: Path, runs: Path) -> None:
    """The same leaves with their authors' table: four stresses that can occur together, and a severity."""
    leaves = load_problem(tasks, runs, "leaves")
    with (tasks / "leaves-table/dataset-full.csv").open() as file:
        row_by_id = {row["id"]: row for row in csv.DictReader(file)}
    rows = [row_by_id[Path(path).stem] for path in leaves.paths]
    for task, columns in LEAF_TARGETS.items():
        labels = np.array([[float(row[column]) for column in columns] for row in rows], np.float32)
        compare(f"leaves as {task}", replace(leaves, task=TASK_BY_NAME[task], labels=labels))


def speed(tasks: Path, runs: Path) -> None:
    """Time the choice alone. The pool is made of mixtures of two images' features, which are computed as it reads."""
    problem = load_problem(tasks, runs, "trash")
    for image_count, count in ((5000, 100), (100_000, 100), (100_000, 5000)):
        pairs = np.random.default_rng(0).integers(len(problem.features), size=(2, image_count + 1000))

        def read(indices: np.ndarray, pairs: np.ndarray = pairs) -> Tensor:
            return problem.read(pairs[0, indices]).lerp_(problem.read(pairs[1, indices]), 0.2)

        started = time.process_time()
        choose_images(problem.model, read, np.arange(image_count), image_count + np.arange(1000), count)
        print(f"{count:,} of {image_count:,} images, 1,000 labelled: {time.process_time() - started:.2f} CPU seconds")


MEASURES: dict[str, Callable[[Path, Path], None]] = {"accuracy": accuracy, "other_tasks": other_tasks, "speed": speed}


if __name__ == "__main__":
    run_measures(__doc__, MEASURES)
