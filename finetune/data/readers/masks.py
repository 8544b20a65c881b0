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
    """Return the images under `root` that are masks of other images.

    A mask repeats a photo's name, and either lies in a folder named for masks or has an ending as in 12_mask.png.
    """
    mask_folders = _group_by_mask_folder(paths, root)
    candidates = set(filter(_MASK_ENDING.search, paths))
    for files in mask_folders.values():
        candidates.update(files)
    if not candidates:
        return set()

    photo_stems = {Path(path).stem for path in paths if path not in candidates}
    masks = {path for path in candidates if Path(_MASK_ENDING.sub("", path)).stem in photo_stems}
    # A folder is judged as a whole, by most of its files: masks/ may also hold photos of people who wear one.
    for files in mask_folders.values():
        if 2 * len(masks.intersection(files)) > len(files):
            masks.update(files)
        else:
            masks.difference_update(files)
    return masks


def _group_by_mask_folder(paths: list[str], root: str | Path) -> dict[str, list[str]]:
    """Return the files of every folder that is named for masks, or that lies inside such a folder under `root`."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition(os.sep)[0]].append(path)
    mask_folders = {}
    for folder, files in by_folder.items():
        names = Path(folder).relative_to(root).parts
        if any(map(is_named_like_masks, names)):
            mask_folders[folder] = files
    return mask_folders


def warn_of_masks(masks: set[str], advice: str = "") -> None:
    """Warn that these images are left out as masks, if there are any."""
    if masks:
        examples = join_names(sorted(masks), 2)
        warn(f"Some images look like masks of the others, so they are left out: {examples}. {advice}".strip())
