"""`finetune.compare`: the `compare` command as a function."""

import os
from typing import Any, Literal

from finetune.analysis.comparison.matching import SPLIT_NAMES, find_shared_images
from finetune.analysis.comparison.page import write_page
from finetune.analysis.comparison.runs import ComparedRun
from finetune.analysis.comparison.verdicts import judge
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.run_folder import Run

_RunLike = Run | str | os.PathLike[str]


def compare(
    *runs: _RunLike | list[_RunLike],
    split: Literal["auto", "test", "val", "cv"] = "auto",
    output: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Compare each run with the first, on the images that they all held out. Return what `compare --json` prints.

    Args:
        runs: Two or more run folders, results of `fit`, or folders that `finetune test --output` wrote.
        split: Which held-out images to use. auto is the first of test, val and cv that the runs share.
        output: An .html file to write, which shows the images on which the runs disagree.
    """
    given = [run for item in runs for run in (item if isinstance(item, list | tuple) else [item])]
    if len(given) < 2:
        raise InputError("Give two or more runs to compare. Each is compared with the first.")
    if split not in ("auto", *SPLIT_NAMES):
        raise InputError(f"split: {split!r} is not known. Use auto, {', '.join(SPLIT_NAMES)}.")
    page = checked_output(None if output is None else os.fspath(output), (".html",))

    compared = [ComparedRun(run.path if isinstance(run, Run) else run) for run in given]
    shared = find_shared_images(compared, split)
    result = judge(compared, shared)
    if page:
        write_page(page, compared, shared, result)
    return result
