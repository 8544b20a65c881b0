"""Checks the folder that an export goes to, and writes all of its files or none.

A manifest lists the checksums of the files that an export wrote. A later export replaces only those, and only while
they are unchanged.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from finetune import run_folder
from finetune.errors import InputError, TrainingError, first_line, join_names
from finetune.utils import files

MANIFEST = ".finetune-export.json"
_OWN_NAMES = ("README.md", "config.json", "model.safetensors", "preprocessor_config.json")
_EMPTY_REPOSITORY = {".git", ".gitattributes"}
_STAGING_NAME = "finetune-export"


def check_destination(output: Path) -> None:
    """Refuse a folder that cannot be written, or in which writing would destroy something."""
    is_run = (output / run_folder.DESCRIPTION).exists() or (output / run_folder.CONFIG).exists()
    if run_folder.is_run_file(output) or (is_run and not (output / MANIFEST).exists()):
        raise InputError(f"--output: {output} belongs to a run. Choose a new folder, such as RUN/hub.")
    if os.path.lexists(output) and not output.is_dir():
        raise InputError(f"--output: {output} is a file, and --format hub writes a folder. Choose another name.")
    parent = _find_staging_parent(output)
    if not parent.is_dir() or not os.access(parent, os.R_OK | os.W_OK):
        raise InputError(f"--output: cannot write in {parent}. Choose another folder.")
    if not output.is_dir():
        return

    checksums = _read_manifest(output)
    names = {path.name for path in output.iterdir() if not _is_staging_folder(path)}
    if not checksums and names - _EMPTY_REPOSITORY:
        raise InputError(f"--output: {output} is not empty, and is not an earlier export. Choose another folder.")
    replaced = sorted(names & {*_OWN_NAMES, *checksums})
    changed = [name for name in replaced if not _has_checksum(output / name, checksums.get(name))]
    if changed:
        raise InputError(
            f"--output: exporting again would lose your changes to {join_names(changed)} in {output}.\n"
            "Move what you changed out of the folder, or choose another."
        )


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `output` once the block has succeeded."""
    staging = files.temporary_sibling(_find_staging_parent(output) / _STAGING_NAME)
    new = staging / "new"
    try:
        new.mkdir(parents=True)
        yield new
        checksums = {path.name: _compute_checksum(path) for path in sorted(new.iterdir())}
        files.write_json(new / MANIFEST, {"generator": "finetune export", "sha256": checksums})
        for name in checksums:
            shutil.copymode(new / MANIFEST, new / name)  # safetensors makes its file readable by the owner alone
            with (new / name).open("rb+") as file:
                os.fsync(file.fileno())
        check_destination(output)  # again, as the export may have taken minutes
        if output.is_dir():
            _replace_files(new, output, staging / "old")
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            new.rename(output)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise TrainingError(
            f"Could not write {output}: {reason}. Check the folder's free space and permissions."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_files(new: Path, output: Path, old: Path) -> None:
    """Swap the earlier export's files for the new ones, and swap them back if that fails midway."""
    old.mkdir()
    earlier_names = {*_read_manifest(output), MANIFEST}
    earlier = [path for path in output.iterdir() if path.name in earlier_names]
    moves = [(path, old / path.name) for path in earlier] + [(path, output / path.name) for path in new.iterdir()]
    done = []
    try:
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
    for path in output.iterdir():
        if _is_staging_folder(path):  # a killed export may have left one, which `hf upload` would publish
            shutil.rmtree(path, ignore_errors=True)


def _find_staging_parent(output: Path) -> Path:
    """Return a folder on the same filesystem as the output, which may itself be a mounted volume."""
    return output if output.is_dir() else files.nearest_existing_parent(output)


def _is_staging_folder(path: Path) -> bool:
    return path.match(f".{_STAGING_NAME}.*.tmp")


def _read_manifest(output: Path) -> dict[str, str]:
    """Return the checksums of an earlier export's files by name. There are none if the folder holds no export."""
    try:
        return dict(json.loads((output / MANIFEST).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _has_checksum(path: Path, checksum: str | None) -> bool:
    try:
        return _compute_checksum(path) == checksum
    except OSError:
        return False


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
