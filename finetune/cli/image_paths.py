"""Checking the image paths that `predict` and `embed` take.

Heavy modules are imported inside the functions that use them, so that `--help` stays quick.
"""

from finetune.errors import InputError

PATHS_HELP = "Image files, folders to search at any depth, or tar shards."


def check_paths_exist(paths: list[str]) -> None:
    """Raise an `InputError` for the first path that is no file, folder, member of a zip or pattern of shards."""
    from finetune.inference.image_inputs import check_path_exists

    for path in paths:
        check_path_exists(path)


def count_images(paths: list[str]) -> int | None:
    """Count the images for the progress bar. Return None for shards, which would have to be read to be counted."""
    from finetune.data.readers.shards import names_shards
    from finetune.inference.image_inputs import each_image

    if next(each_image(paths), None) is None:
        raise InputError(f"There are no images in {', '.join(paths)}.")
    if any(names_shards(path) for path in paths):
        return None
    return sum(1 for _ in each_image(paths))
