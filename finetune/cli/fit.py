"""`finetune fit` and `finetune demo`."""

import json
import shlex
import shutil
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.cli import fit_help
from finetune.cli.evaluate import format_split
from finetune.run_folder import Run
from finetune.utils.console import printable
from finetune.utils.shipped_files import shipped
from finetune.utils.system import pausing_garbage_collection
from finetune.utils.units import format_seconds

_WIDTH = 120


def fit(args: list[str]) -> None:
    if fit_help.asks_for_help(args):
        print(fit_help.format_help("fit", fit_help.FIT, args))
        return
    started = time.perf_counter()  # importing torch counts towards a time budget
    with pausing_garbage_collection():
        from finetune.runs.launch import launch_fit
        from finetune.utils.launcher import is_main_process

    run = launch_fit(args, started=started)
    if is_main_process():
        _show_results(run)


def demo(args: list[str]) -> None:
    """Fit the demo config, with its images found wherever the package is."""
    images = [f"--data.{split}={shipped('data') / split}" for split in ("train", "test")]
    fit([f"--config={shipped('configs') / 'demo.yaml'}", *images, *args])


def _show_results(run: Run) -> None:
    from finetune.tasks import TASKS

    summary = run.summary
    for split in run_folder.list_scored_splits(summary):
        task = TASKS[summary["task"]]
        print(format_split(task, split, summary[split], summary["metric"], summary.get("own_metrics", ())))
    skipped = sum(run.summary["skipped"].values())
    if skipped:
        print(printable(f"Skipped {skipped:,}: see {run.path / run_folder.SKIPPED}"))
    if (run.path / run_folder.REPORT).is_file():
        print(printable(f"Report: {run.path / run_folder.REPORT}"))

    command = [_name_program(), "predict", str(run.path), _find_example_folder(run)]
    if _names_custom_code(run):
        command.append("--trust_code")
    print(printable(f"Saved in {run.path} after {format_seconds(run.summary['seconds'])}. To use it:"))
    print(printable(f"  {shlex.join(command)}"))
    _show_next_steps(summary.get("next_steps", []))


def _show_next_steps(steps: list[dict[str, Any]]) -> None:
    if steps:
        print("\nNext steps:")
    for number, step in enumerate(steps, 1):
        text = printable(f"{number}. {step['title']}. {step['text']}")
        print(textwrap.fill(text, _WIDTH, subsequent_indent="   "))
        if step["command"]:
            print(printable(f"     {shlex.quote(_name_program())}{step['command'].removeprefix('finetune')}"))


def _find_example_folder(run: Run) -> str:
    """Name a folder of the run's images, if they are files, and preferably one that it was not trained on."""
    rows = (row for split in ("test", "val", "train") for row in run_folder.listed_images(run.path, split))
    row = next(rows, None)
    if row is None or not Path(row["path"]).is_file():
        return "PHOTOS"
    folder = Path(row["path"]).parent
    here = Path.cwd()
    is_near = folder.is_relative_to(here) and here != here.parent
    return str(folder.relative_to(here) if is_near else folder)


def _names_custom_code(run: Run) -> bool:
    from finetune.model.network import Architecture

    description = json.loads((run.path / run_folder.DESCRIPTION).read_bytes())
    return bool(Architecture.from_plain(description, run.path).untrusted_class_paths)


def _name_program() -> str:
    """Say how to call us again: `make demo` runs us from an environment that is not activated."""
    called = sys.argv[0]
    return called if Path(called).name == "finetune" and not shutil.which("finetune") else "finetune"
