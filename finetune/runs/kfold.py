"""`folds`: cross-validating any run, by fitting its config again with each fold of its images as the test set.

Each fold is an ordinary run in a folder inside the main one, with its own validation images to select a model on. So it
resumes like any other. The folders are deleted once their predictions have been gathered.
"""

import hashlib
import json
import math
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from finetune import run_folder
from finetune.analysis.advice import list_next_steps
from finetune.analysis.intervals import metric_interval
from finetune.analysis.predictions import Predictions, read_whole_split
from finetune.analysis.report.page import write_report
from finetune.config.run import RunConfig
from finetune.config.serialize import holds_object, to_yaml
from finetune.data import splits
from finetune.data.listing import Listing
from finetune.data.sources import Sources
from finetune.errors import InputError, join_names
from finetune.inference.classifier import load
from finetune.model.network import Architecture
from finetune.run_folder import Run
from finetune.runs.artifacts import ScoredRow, make_image_finder
from finetune.runs.stored_images import Decoding, describe_inherited_leak
from finetune.runs.summary import choose_headline
from finetune.utils import files
from finetune.utils.console import note, quietly, warn

Launch = Callable[[Sequence[str], Mapping[str, Any]], Run]  # takes a fit's flags, and values that win over them

_SOURCE_KEYS = ("train", "val", "test", "format", "label_pattern", "table", "exclude", "rename", "corrections")


def check_folds(config: RunConfig) -> None:
    """Refuse, before any training, what the folds could not repeat."""
    if config.folds is None:
        return
    if config.folds < 2:
        raise InputError("folds must be at least 2. Five is usual.")
    if "data" in config.user_classes:
        raise InputError("folds needs the built-in DataModule, which says what images it serves. Leave folds out.")
    stored = config.to_stored()
    stored["data"] = {name: value for name, value in stored["data"].items() if name not in _SOURCE_KEYS}
    if holds_object(stored):
        raise InputError("folds repeats the run from its config, which cannot hold Python objects. Use class_path.")


def list_images_to_fold(folder: Path, count: int, has_separate_val: bool, decoding: Decoding) -> list[dict[str, str]]:
    """Return the rows of `images.csv` that the folds divide, or refuse them. A fit calls this before its epochs too."""
    folded_splits = ["train"] if has_separate_val else ["train", "val"]
    rows = list(run_folder.listed_images(folder, *folded_splits))
    if not rows or "group" not in rows[0]:
        raise InputError(f"folds: {folder} recorded no groups. Fit its config.yaml again, with --folds.")
    leak = describe_inherited_leak(folder, folded_splits, decoding)
    if leak:
        raise InputError(f"folds: no fold is sure to be unseen, as {leak}.\nLeave folds out, and give a data.test.")
    group_count = len({row["group"] for row in rows})
    if group_count < count:
        raise InputError(f"folds: the images form only {group_count} groups. Ask for at most as many folds.")
    return rows


def cross_validate_run(run: Run, config: RunConfig, launch: Launch) -> Run:
    """Add `cv` to a finished run's summary, with its out-of-fold predictions and a new report."""
    assert config.folds is not None
    earlier = run.summary.get("cv") or {}
    if earlier.get("kind") == "refits" and earlier["folds"] == config.folds:
        return run
    if earlier.get("kind") == "saved_probe":
        warn("folds has no effect, as the saved model is a linear probe that is cross-validated already.")
        return run

    folds = _Folds(run, config)
    try:
        fold_runs = [folds.fit(number, launch) for number in range(config.folds)]
    except (KeyboardInterrupt, SystemExit):
        command = ["finetune", "fit", "--resume", str(run.path), "--folds", str(config.folds)]
        if config.user_classes:
            command.append("--trust_code")
        note(f"Stopped. To resume: {shlex.join(command)}")
        raise

    summary = run.summary | {"cv": folds.gather(fold_runs)}
    summary.pop("learning_curve", None)  # it was the linear probe's
    summary["headline"] = choose_headline(summary, has_fraction=not isinstance(folds.val, Listing))
    steps = list_next_steps(run.path, summary, folds.task, folds.classes)
    summary["next_steps"] = [step._asdict() for step in steps]
    files.write_json(run.path / run_folder.SUMMARY, summary)
    if (run.path / run_folder.REPORT).is_file():
        network = load(run.path, trust_code=True)  # the folds have just run with that code
        write_report(run.path, network, make_image_finder(folds.listing.images))
    for folder in run.path.glob(f"{run_folder.FOLDS}-*"):
        shutil.rmtree(folder)
    return Run(run.path, summary)


class _Folds:
    """The images that a run was trained on, with any held-out fraction, divided into folds of whole groups."""

    def __init__(self, run: Run, config: RunConfig) -> None:
        assert config.folds is not None
        self.run = run
        self.count = config.folds
        self.stored = run_folder.read_config(run.path)
        description = json.loads((run.path / run_folder.DESCRIPTION).read_bytes())
        architecture = Architecture.from_plain(description, run.path)
        self.classes = architecture.classes
        with quietly():
            sources = Sources(config.data)
            self.task = sources.task
            self.val = sources.listing("val") if sources.has("val") else sources.given["val"]
            decoding = Decoding.of_model(architecture, config.model)
            rows = list_images_to_fold(run.path, self.count, sources.has("val"), decoding)
            self.listing = _select_images(sources.listing("train"), rows, self.classes)
        self.digests = {row["digest"] for row in rows}
        groups = np.array([int(row["group"], 16) for row in rows], dtype=np.uint64)
        strata = self.task.strata(self.task.encode(self.listing.labels, self.classes))
        seed = self.stored["data"]["seed"]
        if seed is None:
            seed = int(self.stored["seed_everything"])
        self.fold_of_image = splits.folds(groups, strata, self.count, seed)

    def fit(self, number: int, launch: Launch) -> Run:
        """Fit the model that is tested on one fold, or go on from where an earlier call stopped."""
        note(f"\nFold {number + 1} of {self.count}")
        config_text = to_yaml(self._build_config())
        # A fold is only reused while the config is what it was.
        version = hashlib.sha256(f"{self.count}{config_text}".encode()).hexdigest()[:8]
        folder = self.run.path / f"{run_folder.FOLDS}-{version}" / str(number + 1)
        is_tested = self.fold_of_image == number
        data = {
            "train": self.listing.only(np.flatnonzero(~is_tested).tolist(), keep_skipped=False),
            "val": self.val,
            "test": self.listing.only(np.flatnonzero(is_tested).tolist(), keep_skipped=False),
        }
        if (folder / run_folder.CONFIG).is_file():
            return launch(["--trust_code"], {"resume": folder, "data": data})
        return launch([f"--config={config_text}"], {"out": folder, "data": data})

    def _build_config(self) -> dict[str, Any]:
        """Return the run's config without its data sources, for one device, and with no logger."""
        stored = self.stored
        data = {name: value for name, value in stored["data"].items() if name not in _SOURCE_KEYS}
        model = stored["model"]
        if "classes" in model:
            model = model | {"classes": self.classes}
        accumulated = stored["trainer"]["accumulate_grad_batches"] * self.run.summary["hardware"]["processes"]
        devices = stored["trainer"]["devices"]
        trainer = stored["trainer"] | {
            "devices": devices[:1] if isinstance(devices, list) else 1,
            "num_nodes": 1,
            "strategy": "auto",
            "accumulate_grad_batches": accumulated,
            "logger": None,
            "limit_test_batches": None,
        }
        return stored | {"data": data, "model": model, "trainer": trainer, "report": True, "ckpt_path": None}

    def gather(self, fold_runs: Sequence[Run]) -> dict[str, Any]:
        """Write the folds' test predictions as the run's out-of-fold ones, and return the summary's `cv`."""
        rows = [row | {"split": "cv"} for run in fold_runs for row in read_whole_split(run.path, run.summary, "test")]
        changed = [row["path"] for row in rows if row["digest"] not in self.digests]
        if changed:
            warn(f"The folds had other images than the saved model, as these have changed: {join_names(changed, 3)}.")
        table = ([row[name] for name in ScoredRow._fields] for row in rows)
        files.write_csv(self.run.path / run_folder.OUT_OF_FOLD, ScoredRow._fields, table)

        # The main metrics are those of all the predictions together. The others are means over the folds.
        entries = [run.summary["test"] for run in fold_runs]
        weights = [entry["images"] for entry in entries]
        names = [name for name, value in entries[0].items() if isinstance(value, float)]
        scores = {name: float(np.average([entry[name] for entry in entries], weights=weights)) for name in names}
        task = self.task
        per_image = Predictions(rows, "cv", task, self.classes).compute_rows()
        scores |= {name: task.metrics(per_image)[name] for name in (task.main_metric, task.balanced_metric)}
        groups = np.array([row["group"] for row in rows])
        interval = metric_interval(task, self.run.summary["metric"], per_image, groups, out_of_fold=True)
        return {
            "images": len(rows),
            "method": f"each scored by a model that was trained in the same way without it, in {self.count} folds",
            **scores,
            "joined": len(rows) == self.run.summary["train"]["images"] or self.run.summary["val"]["joined"],
            "folds": self.count,
            "kind": "refits",
            "interval": interval and list(interval),
            "groups": len(np.unique(groups)),
            "fit_seconds": round(math.fsum(run.summary["seconds"] for run in fold_runs), 1),
        }


def _select_images(listing: Listing, rows: Sequence[dict[str, str]], classes: list[str]) -> Listing:
    """Return the images of these rows of `images.csv`, with the labels and the groups that the run had."""
    image_by_path = {str(image): image for image in listing.images}
    gone = [row["path"] for row in rows if row["path"] not in image_by_path]
    if gone:
        raise InputError(f"folds: the run's data no longer has {join_names(gone, 3)}. Put it back, or fit again.")
    selected = Listing(task=listing.task, columns=classes, groups=[row["group"] for row in rows])
    for row in rows:
        selected.add(image_by_path[row["path"]], listing.task.parse_label(row["label"]))
    return selected
