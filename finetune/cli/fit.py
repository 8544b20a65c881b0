"""`finetune fit` and `finetune demo`."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.cli.figures import figures_line
from finetune.utils.shipped_files import shipped
from finetune.utils.units import format_seconds

if TYPE_CHECKING:
    from finetune.runs.folder import Run

COMMON_OPTIONS = """\
Train a classifier. Only --data.train is required.

  --data.train PATH                  a folder of images for each class, or a table of files and labels
  --data.val PATH|FRACTION           validation images (the val split inside train, else 0.15 of it)
  --data.test PATH                   scored at the end, and never used to choose anything
  --data.task TASK                   multiclass, multilabel or regression (auto)
  --config FILE|RECIPE               settings in YAML, or a shipped recipe: finetune, best, classic, ...
  --out DIR                          the run folder (a new one under runs/)
  --resume RUN                       go on with a run that was stopped
  --time_budget 10m                  fit the whole schedule into this time
  --model.backbone NAME              a timm name, torchvision/NAME, hf/NAME or auto (hf/facebook/dinov2-small)
  --model.init_from RUN              start from an earlier run's weights
  --model.freeze.last_blocks N       let the last N blocks learn (0)
  --model.freeze.trainable [A,B]     let these name prefixes learn, or all
  --model.head.hidden [256,32]       hidden layers of the head (none)
  --model.optimizer.lr RATE          the learning rate (0.001)
  --data.image_size N|[H,W]          (the backbone's pixel count, in the data's shape)
  --data.batch_size N                (32)
  --data.augment PRESET              none, flip, light, medium or strong
  --trainer.max_epochs N             (3 for a solved head, 20 for another, 10 when the backbone learns)
  --trainer.devices N                how many GPUs to use (1)
  --print_config                     show every setting and stop

Every option follows.
"""


def fit(args: list[str]) -> None:
    started = time.perf_counter()
    if {"-h", "--help"} & set(args):
        print(COMMON_OPTIONS, flush=True)
    from finetune.runs.fitting import fit_run
    from finetune.utils.launcher import is_main_process

    run = fit_run(args, started=started)
    if is_main_process():
        _show(run)


def demo(args: list[str]) -> None:
    """The demo config, with its images found wherever the package is."""
    images = [f"--data.{split}={shipped('data') / split}" for split in ("train", "test")]
    fit([f"--config={shipped('configs') / 'demo.yaml'}", *images, *args])


def _show(run: "Run") -> None:
    from finetune.run_folder import REPORT, listed_images
    from finetune.utils.console import printable

    for split in ("val", "test"):
        if run.summary[split]:
            print(figures_line(split, run.summary[split]))
    if skipped := sum(run.summary["skipped"].values()):
        print(printable(f"Skipped {skipped:,}: see {run.path / 'skipped.csv'}"))
    if (run.path / REPORT).is_file():
        print(printable(f"Report: {run.path / REPORT}"))
    print(printable(f"Saved in {run.path} after {format_seconds(run.summary['seconds'])}. Next, try:"))
    rows = (row for split in ("test", "val", "train") for row in listed_images(run.path, split))
    example = _example(next(rows)["path"])
    trust = ["--trust_code"] if _names_code(run) else []
    print(printable(f"  {shlex.join([_program(), 'predict', str(run.path), example, *trust])}"))


def _example(image: str) -> str:
    path = Path(image)
    if not path.is_file():
        return "PHOTOS"
    is_near = path.is_relative_to(here := Path.cwd()) and here != here.parent
    return str(path.parent.relative_to(here) if is_near else path.parent)


def _names_code(run: "Run") -> bool:
    from finetune.model.network import Architecture

    return bool(
        Architecture.from_plain(json.loads((run.path / "model.json").read_bytes()), run.path).untrusted_class_paths
    )


def _program() -> str:
    """How to call us again: `make demo` runs us from an environment that is not activated."""
    called = sys.argv[0]
    return called if Path(called).name == "finetune" and not shutil.which("finetune") else "finetune"
