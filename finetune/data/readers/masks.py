"""Finds the segmentation masks that a download keeps beside its photos."""

import os
import re
from collections import defaultdict
from pathlib import Path

from finetune.data.readers.names import is_named_like_masks
from finetune.errors import join_names
from finetune.utils.console import warn

_MASK_ENDING = re.compile(r"[ _-](mask|seg|segmentation|gt)(_\d+)?(?=\.\w+$)", re.IGNORECASE)


def find_masks(paths: list[str], root: str | Path) -> set[str]:
    """Return the images under `root` that repeat a photo's name, in a folder named for masks or as in 12_mask.png."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition(os.sep)[0]].append(path)
    mask_folders = []
    for folder in by_folder:
        if any(map(is_named_like_masks, Path(folder).relative_to(root).parts)):
            mask_folders.append(folder)
    suspects = set(filter(_MASK_ENDING.search, paths))
    for folder in mask_folders:
        suspects.update(by_folder[folder])
    if not suspects:
        return set()

    photo_stems = {Path(path).stem for path in paths if path not in suspects}
    masks = {path for path in suspects if Path(_MASK_ENDING.sub("", path)).stem in photo_stems}
    for folder in mask_folders:
        files = by_folder[folder]
        if 2 * len(masks.intersection(files)) > len(files):
            masks.update(files)
        else:
            masks.difference_update(files)
    return masks


def warn_of_masks(masks: set[str], advice: str = "") -> None:
    """Say that these images are left out."""
    if masks:
        examples = join_names(sorted(masks), 2)
        warn(f"Some images look like masks of the others, so they are left out: {examples}. {advice}".strip())
