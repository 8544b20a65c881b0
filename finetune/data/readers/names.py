"""Tells from the name of a file or a folder whether it is a split, a part of a download, or a folder of masks."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "validate": "val",
    "dev": "val",
    "eval": "val",
    "test": "test",
    "testing": "test",
}
# What often surrounds a split's name, as in seg_train, test_set or val2017.
_SPLIT_AFFIXES = re.compile(r"^seg[_-]|[ _-]?(set|data|images|imgs|labels|split|\d{4}|1)$")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?|photos?|pictures?)", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(.*[ _-])?(masks?|trimaps?|annotations?|labels?|seg(mentation.*|s)?|gt|ground[ _-]?truths?)", re.IGNORECASE
)
_LABEL_FOLDER = re.compile(r"annotations?|meta(data)?|labels|(train[_-]?test[_-]?)?splits?|lists", re.IGNORECASE)
# These are never the name of a class, unlike photos, masks or labels.
_PART_FOLDER = re.compile(
    r"(jpeg)?images|imgs|annotations|trimaps|.*tfrecords?"
    r"|.*images?[ _-]?(part[ _-]?)?\d+|(.*[ _-])?(part|shard|chunk|batch|fold)[ _-]?0*\d\d?",
    re.IGNORECASE,
)
# Each of these could be a class, but not most of a data set's classes.
_CONTAINER_FOLDER = re.compile(
    r"(data(set)?|input|raw|pred(ict(ion)?s?)?|inference|holdout|jpe?g|png|tiff?|rgb|depth|segmim|thumb(nail)?s)"
    r"([ _-]?\d+)?",
    re.IGNORECASE,
)
_SAMPLE_SUBMISSION = re.compile(
    r"(sample|example).?(submi|sub$|solution)|^submission|submission.?(sample|example|format)"
)


def parse_split_name(name: str) -> str | None:
    """Return train, val or test if `name` is a common spelling of one of them, and None otherwise."""
    bare_name = _SPLIT_AFFIXES.sub("", name.lower())
    return _SPLIT_ALIASES.get(bare_name)


def find_split_word(name: str) -> str | None:
    """Return the one split that is among a name's words, as in instances_val2017 or train-00000-of-00002."""
    words = [word.lower() for word in _WORD.findall(name)]
    if "partition" in words:  # CelebA's list_eval_partition.txt assigns the splits, and is not one of them.
        return None
    if "trainval" in words:
        return "train"
    splits = {_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES}
    if len(splits) != 1:
        return parse_split_name(name)
    return splits.pop()


def find_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of a folder's subfolders that is one.

    Besides the common spellings, these are names that differ in nothing but the split, as cars_train and cars_test do.
    """
    splits = {}
    by_remainder: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        plain_split = parse_split_name(name)
        if plain_split:
            splits[name] = plain_split
            continue
        split = find_split_word(name)
        if split:
            by_remainder[_remove_split_words(name)][name] = split
    for siblings in by_remainder.values():
        if len(set(siblings.values())) > 1:
            splits.update(siblings)
    return splits


def _remove_split_words(name: str) -> str:
    """Remove the words that name a split, so that cars_train and cars_test both become cars_."""
    return _WORD.sub(lambda word: "" if word[0].lower() in _SPLIT_ALIASES else word[0], name)


def find_non_classes(names: list[str]) -> list[str]:
    """Return those of a folder's subfolders whose names show that they are splits or the parts of a download."""
    parts = set(filter(_is_named_like_part, names))
    splits = set(find_split_names(names))
    splits.update(name for name in names if parse_split_name(name.rstrip("0123456789")))
    containers = {name for name in names if _CONTAINER_FOLDER.fullmatch(name) or is_named_like_images(name)}
    masks = set(filter(is_named_like_masks, names))
    structural = splits | containers | masks
    # Masks alone say nothing, since mask and no_mask are well-known classes.
    if containers and len(structural) > max(1, len(names) / 2):
        return [name for name in names if name in structural or name in parts]
    if parts or len(splits) > 1:
        return [name for name in names if name in parts or name in splits]
    return []


def is_named_like_images(name: str) -> bool:
    """Return whether a folder's name says only that it holds images."""
    return bool(_IMAGE_FOLDER.fullmatch(name))


def is_named_like_masks(name: str) -> bool:
    """Return whether a folder's name is a usual one for segmentation masks."""
    return bool(_MASK_FOLDER.fullmatch(name))


def is_named_like_labels(name: str) -> bool:
    """Return whether a folder's name is a usual one for label files and split lists."""
    return bool(_LABEL_FOLDER.fullmatch(name))


def _is_named_like_part(name: str) -> bool:
    """Return whether a folder's name marks it as a part of a download, and so as no class.

    A bare split name does not, since a train is also a vehicle.
    """
    is_bare_split = name.lower() in _SPLIT_ALIASES
    is_split = parse_split_name(name) is not None
    return (is_split and not is_bare_split) or bool(_PART_FOLDER.fullmatch(name))


def is_sample_submission(name: str) -> bool:
    """Return whether a file is named like a competition's example of predictions, whose labels are made up."""
    return bool(_SAMPLE_SUBMISSION.search(name.lower()))
