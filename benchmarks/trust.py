"""Whether the default run can be trusted: its confidence, its suspect labels, unknown images, and the report's cost.

python benchmarks/trust.py ../shared calibration suspects unknown report rank
"""

import csv
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import FINETUNE, RESNET, TASKS, accuracy, fit, parser, timed


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def _default_run(tasks: Path, runs: Path, task: str) -> Path:
    if not (runs / task).exists():
        fit(tasks / task, runs / task)
    return runs / task


def calibration(tasks: Path, runs: Path) -> None:
    """The expected calibration error on the test images, in 15 equal ranges of confidence."""
    for task in ("trash", "leaves"):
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
        seconds = json.loads((run / "summary.json").read_text())["phases"]["the report"]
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


MEASURES = {each.__name__: each for each in (calibration, suspects, unknown, report, rank)}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("measures", nargs="+", choices=MEASURES)
    options.add_argument("--keep", type=Path, help="keep the run folders here")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.measures:
            MEASURES[name](args.yardstick / "tasks", args.keep or Path(scratch))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
