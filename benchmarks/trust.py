"""Whether a run can be trusted: its metrics and their intervals, comparisons, its confidence, and its advice.

python benchmarks/trust.py ../shared spread coverage calibration
"""

import csv
import json
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import selection_bias
import simulation
from harness import FINETUNE, RESNET, TASKS, accuracy, draw_subset, fit, run_measures, timed, write_table

_TRIALS = 600


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def _default_run(tasks: Path, runs: Path, task: str) -> Path:
    if not (runs / task).exists():
        fit(tasks / task, runs / task)
    return runs / task


def _summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def spread(tasks: Path, runs: Path) -> None:
    """The range of the cross-validated and the validation accuracy over four seeds."""
    for task in TASKS:
        subset = write_table(runs / f"{task}-300.csv", draw_subset(tasks / task / "train", 300, seed=0))
        for name, source in ((task, tasks / task / "train"), (subset.stem, subset)):
            summaries = []
            for seed in range(4):
                fit(source, runs / f"{name}-seed-{seed}", f"--seed_everything={seed}", "--report=false")
                summaries.append(_summary(runs / f"{name}-seed-{seed}"))
            for split in ("cv", "val"):
                scores = [100 * summary[split]["accuracy"] for summary in summaries]
                print(f"{name}, {split}: {np.round(scores, 1)}, a spread of {np.ptp(scores):.1f} points", flush=True)


def bias(tasks: Path, runs: Path) -> None:
    selection_bias.print_hyperparameter_bias(tasks, runs)


def backbone_bias(tasks: Path, runs: Path) -> None:
    selection_bias.print_backbone_bias(tasks, runs)


def coverage(tasks: Path, runs: Path) -> None:
    simulation.print_coverage(_TRIALS)


def false_alarms(tasks: Path, runs: Path) -> None:
    simulation.print_false_alarms(_TRIALS)


def compare(tasks: Path, runs: Path) -> None:
    """The default fit against itself with another seed, and against itself at a quarter of the image size."""
    for task in TASKS:
        others = {"seed": "--seed_everything=1", "quarter": "--data.image_scale=0.25"}
        for name, flag in others.items():
            fit(tasks / task, runs / f"{task}-{name}", flag)
        folders = [_default_run(tasks, runs, task), *(runs / f"{task}-{name}" for name in others)]
        for split in ("test", "cv"):
            result = json.loads(timed(FINETUNE, "compare", *folders, "--json", f"--split={split}").output)
            for name, comparison in zip(others, result["comparisons"], strict=True):
                interval = np.round(100 * np.array(comparison["interval"]), 1)
                difference = 100 * comparison["difference"]
                print(f"{task}, {name}, {split}: {comparison['verdict']}, {difference:+.1f} {interval}", flush=True)


def advice(tasks: Path, runs: Path) -> None:
    """The next steps that a fit ends with, on each task as it is and with a tenth of its labels made wrong."""
    for task in TASKS:
        labels = draw_subset(tasks / task / "train", None, seed=0)
        classes = sorted(set(labels.values()))
        rng = random.Random(0)
        for path in rng.sample(sorted(labels), len(labels) // 10):
            labels[path] = rng.choice([name for name in classes if name != labels[path]])
        fit(write_table(runs / f"{task}-noisy.csv", labels), runs / f"{task}-noisy")
        for run in (_default_run(tasks, runs, task), runs / f"{task}-noisy"):
            print(f"{run.name}: {'; '.join(step['title'] for step in _summary(run)['next_steps'])}", flush=True)


def calibration(tasks: Path, runs: Path) -> None:
    """The expected calibration error on the test images, in 15 equal ranges of confidence."""
    for task in TASKS:
        rows = [row for row in _rows(_default_run(tasks, runs, task) / "scored.csv") if row["split"] == "test"]
        confidence = np.array([float(row["confidence"]) for row in rows])
        right = np.array([row["label"] == row["predicted"] for row in rows])
        error = np.abs(np.bincount((confidence * 15).astype(int).clip(max=14), confidence - right)).sum() / len(rows)
        print(f"{task}: calibration error {error:.3f} at accuracy {right.mean():.1%}")


def suspects(tasks: Path, runs: Path) -> None:
    photos, rng = sorted((tasks / "trash/train").glob("*/*")), random.Random(0)
    classes, wrong = sorted({path.parent.name for path in photos}), set(rng.sample(photos, len(photos) // 20))
    for path in photos:
        label = (
            rng.choice([each for each in classes if each != path.parent.name]) if path in wrong else path.parent.name
        )
        (runs / "noisy" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, runs / "noisy" / label)
    fit(runs / "noisy", runs / "noisy-run")
    rows = _rows(runs / "noisy-run/suspect_labels.csv")
    found = {Path(row["path"]).name for row in rows[: len(rows) // 10]} & {path.name for path in wrong}
    print(f"suspects: {len(found)} of {len(wrong)} wrong labels are in the first tenth of {len(rows)} rows")


def unknown(tasks: Path, runs: Path) -> None:
    for task in ("trash", "leaves"):
        output = runs / f"unknown-{task}.csv"
        timed(
            FINETUNE,
            "predict",
            _default_run(tasks, runs, "trash"),
            tasks / task / "test",
            "--unknown",
            "--output",
            output,
        )
        share = np.mean([row["status"] == "unknown" for row in _rows(output)])
        print(f"trash's model finds {share:.1%} of {task} unknown")


def report(tasks: Path, runs: Path) -> None:
    """The run's own account of its phases, with ResNet-18."""
    for task in ("grocery", "leaves"):
        fit(tasks / task, run := runs / f"resnet-{task}", RESNET)
        seconds = _summary(run)["phases"]["the report"]
        print(f"{task}: the report takes {seconds} s and {(run / 'report.html').stat().st_size / 1e6:.2f} MB")


def rank(tasks: Path, runs: Path) -> None:
    """How far the choice's test accuracy is behind the best of the candidates that load. It takes over an hour."""
    for task in TASKS:
        timed(FINETUNE, "rank", tasks / task / "train", "--output", runs / "rank.json")
        entries, scores = json.loads((runs / "rank.json").read_text())["backbones"], []
        for at, entry in enumerate(each for each in entries if not each["note"].startswith("skipped")):
            fit(tasks / task / "train", runs / f"rank-{task}-{at}", f"--model.backbone={entry['backbone']}")
            scores.append(accuracy(runs / f"rank-{task}-{at}", tasks / task / "test"))
        print(f"{task}: {entries[0]['backbone']} is {100 * (max(scores) - scores[0]):.1f} points behind the best")


_ABOUT_METRICS = (spread, bias, backbone_bias, coverage, false_alarms, compare, advice)
MEASURES = {measure.__name__: measure for measure in (*_ABOUT_METRICS, calibration, suspects, unknown, report, rank)}


if __name__ == "__main__":
    run_measures(__doc__, MEASURES)
