"""Saves a review as a new run, by running the very command that the page shows."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.config.serialize import holds_object
from finetune.errors import InputError
from finetune.model.network import require_trust, untrusted_class_paths
from finetune.utils.units import format_metric, name_metric

_SHOWN_LINES = 6


class RunSaver:
    """Fits the run's config again with the review's corrections, in another process, one fit at a time."""

    def __init__(self, run: Path, trust_code: bool = False) -> None:
        self.trust_code = trust_code
        self.run = run.absolute()
        self._starting = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this object)
        self._out = self._name_new_run()

    def start(self) -> None:
        """Start the fit in the background, or raise an `InputError` that says why it cannot be."""
        with self._starting:
            if self._process and self._process.poll() is None:
                raise InputError(f"{self._out.name} is still being fitted.")
            if not (self.run / run_folder.CORRECTIONS).is_file():
                raise InputError("Nothing has been decided yet.")
            stored = run_folder.read_config(self.run)
            if not self.trust_code:
                require_trust(untrusted_class_paths(stored), self.run / run_folder.CONFIG)
            if holds_object(stored):
                raise InputError(
                    "The run was given Python objects, so a command cannot repeat it. In your own code, add "
                    f"corrections={self._list_tables()!r} to the data."
                )
            self._out = self._name_new_run()
            self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
            command = [sys.executable, "-m", *self._build_command(self._out)]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    def stop(self) -> None:
        """End a fit that is under way. It can be resumed."""
        if self._process and self._process.poll() is None:
            self._process.terminate()
            self._process.wait()

    def describe(self) -> dict[str, Any]:
        """Say how the latest fit stands, and give the command of the one under way, or else of the next."""
        status = "none"
        message = ""
        if self._process:
            status = {None: "running", 0: "finished"}.get(self._process.poll(), "failed")
            message = self._describe_result() if status == "finished" else self._read_log()
        out = self._out if status == "running" else self._name_new_run()
        return {"status": status, "message": message, "command": shlex.join(self._build_command(out))}

    def _build_command(self, out: Path) -> list[str]:
        tables = self._list_tables()
        corrections = tables[0] if len(tables) == 1 else json.dumps(tables, ensure_ascii=False)
        command = ["finetune", "fit", "--config", str(self.run / run_folder.CONFIG), "--data.corrections", corrections]
        # These describe the earlier labels, or the fit on them.
        stored = run_folder.read_config(self.run)
        for key in ("ckpt_path", "model.classes", "data.epoch_batches"):
            section, _, name = key.rpartition(".")
            settings = stored.get(section, {}) if section else stored
            if settings.get(name):
                command += [f"--{key}", "null"]
        return [*command, "--out", str(out)]

    def _list_tables(self) -> list[str]:
        """List the corrections for the new run: those that this run applied, and then the review's.

        The run's own record stands in for the tables that it was fitted with, which may have changed since.
        """
        names = [run_folder.CORRECTIONS]
        if (self.run / run_folder.APPLIED_CORRECTIONS).is_file():
            names.insert(0, run_folder.APPLIED_CORRECTIONS)
        return [str(self.run / name) for name in names]

    def _name_new_run(self) -> Path:
        """Return the first free folder beside the run among NAME-reviewed, NAME-reviewed-2 and so on."""
        stem = re.sub(r"-reviewed(-\d+)?$", "", self.run.name)
        folder = self.run.with_name(f"{stem}-reviewed")
        number = 1
        while folder.exists():
            number += 1
            folder = self.run.with_name(f"{stem}-reviewed-{number}")
        return folder

    def _read_log(self) -> str:
        self._log.seek(0)
        return "\n".join(self._log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])

    def _describe_result(self) -> str:
        summary = run_folder.read_summary(self._out)
        lines = [f"Saved in {self._out}."]
        for split in run_folder.list_scored_splits(summary):
            metric = summary["metric"]
            lines.append(f"{split} {name_metric(metric)}: {format_metric(metric, summary[split][metric])}")
        return "\n".join(lines)
