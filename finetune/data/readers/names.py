"""What the names of files and folders say about them: a split, a part of a download, or masks."""

import re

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
    r"|.*images?[ _-]?(part[ _-]?)?\d+|(.*[ _-])?(part|shard|chunk|batch|fold)[ _-]?\d+",
    re.IGNORECASE,
)
_SAMPLE_SUBMISSION = re.compile(r"(sample|example).?(submi|solution)|^submission|submission.?(sample|example|format)")


def parse_split_name(name: str) -> str | None:
    """Return train, val or test if `name` is a common spelling of one of them, and None otherwise."""
    bare_name = _SPLIT_AFFIXES.sub("", name.lower())
    return _SPLIT_ALIASES.get(bare_name)


def find_split_word(name: str) -> str | None:
    """Return the one split that is among a name's words, as in instances_val2017 or train-00000-of-00002."""
    words = [word.lower() for word in _WORD.findall(name)]
    if "trainval" in words:
        return "train"
    splits = {_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES}
    if len(splits) != 1:
        return parse_split_name(name)
    return splits.pop()


def is_named_like_images(name: str) -> bool:
    """Return whether a folder's name says only that it holds images."""
    return bool(_IMAGE_FOLDER.fullmatch(name))


def is_named_like_masks(name: str) -> bool:
    """Return whether a folder's name is a usual one for segmentation masks."""
    return bool(_MASK_FOLDER.fullmatch(name))


def is_named_like_labels(name: str) -> bool:
    """Return whether a folder's name is a usual one for label files and split lists."""
    return bool(_LABEL_FOLDER.fullmatch(name))


def is_named_like_part(name: str) -> bool:
    """Return whether a folder's name marks it as a part of a download, and so as no class.

    A bare split name does not, since a train is also a vehicle.
    """
    is_bare_split = name.lower() in _SPLIT_ALIASES
    is_split = parse_split_name(name) is not None
    return (is_split and not is_bare_split) or bool(_PART_FOLDER.fullmatch(name))


def is_sample_submission(name: str) -> bool:
    """Return whether a file is named like a competition's example of predictions, whose labels are made up."""
    return bool(_SAMPLE_SUBMISSION.search(name.lower()))
