"""Timing whole processes, as a user would meet them."""

import argparse
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FINETUNE = Path(sys.executable).with_name("finetune")
PEERS_SCRIPT = Path(__file__).with_name("peers.py")
RESNET = "--model.backbone=resnet18.a1_in1k"
TASKS = ("grocery", "leaves", "trash")


@dataclass(frozen=True)
class Timed:
    seconds: float
    peak_mb: float
    output: str


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("yardstick", type=Path, help="a folder that holds tasks/<name>/{train,test}/<class>/")
    return made


def run_measures(description: str | None, measures: Mapping[str, Callable[[Path, Path], None]]) -> None:
    """Run the measures that the command line names. Each gets the folder of the tasks, and one for its runs."""
    options = parser(description)
    options.add_argument("measures", nargs="+", choices=measures)
    options.add_argument("--keep", type=Path, help="keep the run folders here")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.measures:
            measures[name](args.yardstick.resolve() / "tasks", args.keep or Path(scratch))
            sys.stdout.flush()


def timed(*command: object) -> Timed:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{err.read()}")
        return Timed(seconds, usage.ru_maxrss / 1000, out.read())


def timed_in_turns(*commands: list[object]) -> list[float]:
    """The seconds that each command takes when they run in turns, so that a machine's slow spells hit all alike."""
    seconds, running = [0.0] * len(commands), {}
    try:
        for at, command in enumerate(commands):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            running[at] = subprocess.Popen(list(map(str, command)), start_new_session=True, **quiet)
            os.killpg(running[at].pid, signal.SIGSTOP)
        while running:
            for at, process in list(running.items()):
                started = time.perf_counter()
                os.killpg(process.pid, signal.SIGCONT)
                with suppress(subprocess.TimeoutExpired):
                    if process.wait(timeout=2):
                        sys.exit(f"{' '.join(map(str, commands[at]))} failed")
                    del running[at]
                seconds[at] += time.perf_counter() - started
                if at in running:
                    os.killpg(process.pid, signal.SIGSTOP)
    finally:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return seconds


@contextmanager
def cold_cache() -> Iterator[Path]:
    """A scratch folder for runs, with an empty cache inside it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FINETUNE_CACHE"] = str(Path(folder, "cache"))
        yield Path(folder)


def fit(train: Path, out: Path, *flags: object) -> Timed:
    return timed(FINETUNE, "fit", f"--data.train={train}", f"--out={out}", *flags)


def draw_subset(folder: Path, count: int | None, seed: int) -> dict[Path, str]:
    """Return the labels of `count` random images in class folders, or of all."""
    paths = sorted(folder.resolve().glob("*/*"))
    if count:
        paths = sorted(random.Random(seed).sample(paths, count))
    return {path: path.parent.name for path in paths}


def write_table(path: Path, labels: dict[Path, str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *labels.items()])
    return path


def accuracy(run: Path, test: Path) -> float:
    """From `finetune predict`, so that the figure is that of the saved model."""
    return score_predictions(predict(run, test))


def predict(run: Path, images: Path, *flags: object) -> list[dict[str, Any]]:
    """Return the rows that `finetune predict` writes."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "predictions.jsonl")
        timed(FINETUNE, "predict", run, images, "--output", output, "--batch_size=8", *flags)
        return [json.loads(line) for line in output.read_text().splitlines()]


def score_predictions(rows: list[dict[str, Any]]) -> float:
    """Return the fraction of the images whose label is the name of their folder."""
    return sum(row["label"] == Path(row["path"]).parent.name for row in rows) / len(rows)


def epochs(run: Path) -> list[dict[str, Any]]:
    with (run / "metrics.csv").open() as file:
        return [row for row in csv.DictReader(file) if row.get("images_per_second")]
