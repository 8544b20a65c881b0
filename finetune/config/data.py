"""The options of the `data` section, which are also the arguments of `ImageDataModule`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from finetune import limits
from finetune.config.model import Spec
from finetune.config.options import convert_groups, option, raise_problems


@dataclass
class SizeStep:
    """One step of progressive resizing."""

    epoch: int | float = option(
        help="Its first epoch, counted from 0. A fraction such as 0.5 is a share of the epochs."
    )
    scale: float = option(1.0, help="The side of the training images, as a multiple of data.image_size.")
    batch_size: int | None = option(None, help="The batch size during this step, if it is not data.batch_size.")


@dataclass
class TableSettings:
    """How to read a table. Give a column by its name, or by its number from 0. What is left out is detected."""

    images: str | None = option(None, help="The folder that the paths or ids start from.", is_path=True)
    path: int | str | None = option(None, help="The column of paths or ids.")
    label: int | list[int | str] | str | None = option(
        None, help="The column of labels, or a list of 0/1 columns or of regression targets."
    )
    group: int | str | None = option(None, help="A column, such as the patient, whose rows must stay in one split.")
    split: Literal[False] | int | str | None = option(
        None, help="A column that says train, val or test, or false to ignore such a column."
    )
    delimiter: str | None = option(None, help="What separates several labels in one cell.")
    encoding: str | None = option(
        None, help="The encoding of a label file that is not UTF-8, UTF-16 or Windows-1252, such as cp1251."
    )
    uncertain: Literal["negative", "positive", "skip"] | None = option(
        None, help="What -1 counts as in 0/1 columns where it means uncertain. skip leaves its row out."
    )
    empty: Literal["negative", "skip"] | None = option(
        None, help="What an empty cell counts as in 0/1 columns. By default it is negative only if there are no 0s."
    )


def list_sources(value: Any) -> list[Any]:
    """Return the sources that a split's setting gives. A list of (image, label) pairs is one source, a Dataset."""
    is_several = isinstance(value, list | tuple) and bool(value) and not isinstance(value[0], list | tuple)
    return list(value) if is_several else [value]


@dataclass
class DataConfig:
    """Where the images are, and how they are split, augmented and batched."""

    # A resumed run may find its images elsewhere. That they are the same images is checked once they have been read.
    train: Any = option(
        None,
        help="A folder, a zip, a label file, tar shards, a DataFrame or a Dataset, or a list of several to join.",
        is_path=True,
        may_change_on_resume=True,
        config_type=lambda: list[str | Spec] | str | Spec | None,
    )
    val: Any = option(
        "auto",
        help="The same for validation, or the fraction of train to hold out. auto is the val split inside train if "
        "there is one, else 0.15.",
        is_path=True,
        may_change_on_resume=True,
        config_type=lambda: float | list[str | Spec] | str | Spec | None,
    )
    test: Any = option(
        None,
        help="The same for testing. Nothing is ever chosen on it.",
        is_path=True,
        may_change_on_resume=True,
        config_type=lambda: list[str | Spec] | str | Spec | None,
    )
    _: KW_ONLY
    format: str = option(
        "auto",
        help="The reader to use where there is doubt, such as folders, table, lists, coco or label_studio.",
        may_change_on_resume=True,
    )
    label_pattern: str | None = option(
        None,
        help="A regular expression whose group is the label in a file's name or path.",
        may_change_on_resume=True,
    )
    task: str = option(
        "auto",
        help="multiclass, multilabel or regression. auto is multilabel where a row can have several labels, else "
        "multiclass.",
    )
    table: TableSettings = option(TableSettings(), help="How to read a table.", may_change_on_resume=True)
    nested: Literal["top", "path"] = option(
        "top",
        help="Whether the class of an image in nested folders is the top folder (top) or the whole path (path).",
        may_change_on_resume=True,
    )
    exclude: Sequence[str | int] = option(
        [],
        help="Classes to leave out, by their names after data.rename.",
        config_type=lambda: list[str | int],
    )
    rename: Mapping[Any, str | int] = option(
        {},
        help="New names for classes, as {old: new}. Several with one new name are merged.",
        config_type=lambda: dict[Any, str | int],
    )
    corrections: Any = option(
        None,
        help="A table of path and label that overrides the source, and can drop or add images. Of several, the last "
        "wins.",
        is_path=True,
        may_change_on_resume=True,
        config_type=lambda: list[str] | str | None,
    )
    balance: Literal["none", "weights", "sampling"] = option(
        "none",
        help="Make small classes count as much as large ones, by class weights (weights) or by sampling (sampling).",
        training_only=True,
    )
    pixel_range: Sequence[float] | Literal["auto"] | None = option(
        "auto",
        help="The [black, white] of 16-bit and float images. null is the type's own range. auto is that too, unless "
        "the data shows another, such as 12 bits.",
        config_type=lambda: Literal["auto"] | list[float] | None,
    )
    image_size: int | Sequence[int] | Literal["auto"] = option(
        "auto",
        help="Pixels a side, or [height, width]. auto is the backbone's own number of pixels in the data's usual "
        "shape. The whole picture is resized, never cropped.",
        config_type=lambda: Literal["auto"] | int | list[int],
    )
    image_scale: float = option(
        1.0,
        help="Scales the automatic size: 0.5 halves each side.",
        may_change_on_resume=True,
        training_only=True,
    )
    batch_size: int | Literal["auto"] = option(
        32,
        help="Images in each step, on each device. auto is 32 on a CPU, and on a GPU what fits and suits the size of "
        "the data.",
        may_change_on_resume=True,
    )
    epoch_batches: list[int] | None = option(
        None,
        help="How many batches each epoch gets, if not one pass. A time budget records its plan here.",
        may_change_on_resume=True,
        training_only=True,
    )
    augment: Any = option(
        "auto",
        help="none, flip, light, medium, strong, or a list of transforms. auto is none for a frozen backbone, else "
        "light.",
        training_only=True,
        config_type=lambda: list[Spec | str] | Spec | str | None,
    )
    flip: bool = option(
        True,
        help="Whether the presets flip images horizontally. Turn it off for text, or where left and right differ.",
        training_only=True,
    )
    views: int | Literal["auto"] | None = option(
        "auto",
        help="How many augmented views of each image the epochs cycle through, so that the frozen blocks can be "
        "cached. null makes new ones every epoch. auto is 4 when some blocks but at most the last half are "
        "trainable, for more than 4 epochs, with no progressive resizing and no time budget. Otherwise it is null.",
        training_only=True,
    )
    mixup: float = option(0.0, help="The alpha of mixup, such as 0.2.", training_only=True)
    cutmix: float = option(
        0.0,
        help="The alpha of cutmix, such as 1.0. With mixup too, each batch gets one of the two.",
        training_only=True,
    )
    progressive: list[SizeStep] = option(
        [],
        help="Progressive resizing, such as [{epoch: 0, scale: 0.5, batch_size: 64}, {epoch: 3}].",
        training_only=True,
    )
    num_workers: int | Literal["auto"] = option(
        "auto",
        help="DataLoader workers. auto uses them only where there is decoding to do.",
        may_change_on_resume=True,
    )
    seed: int | None = option(
        None, help="The seed of the split, the order and the augmentation, if not the global one."
    )

    def __post_init__(self) -> None:
        convert_groups(self, "data")

    @property
    def given_size(self) -> tuple[int, int] | None:
        """The image size as (height, width), or None for auto."""
        size = self.image_size
        if isinstance(size, str):
            return None
        if isinstance(size, Sequence):
            return int(size[0]), int(size[1])
        return int(size), int(size)

    @property
    def mixes_images(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def edits_labels(self) -> bool:
        return bool(self.exclude or self.rename) or self.corrections is not None

    @property
    def excluded_classes(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.exclude)))

    @property
    def renames(self) -> dict[str, str]:
        return {str(old): str(new) for old, new in self.rename.items()}

    def list_reading_settings(self) -> list[str]:
        """Name the settings that are set and that only some readers use, such as `table.label`."""
        names = [f"table.{name}" for name, value in vars(self.table).items() if value is not None]
        return [*names, "label_pattern"] if self.label_pattern else names

    def validate(self) -> None:
        """Refuse whatever can be told to be wrong before any image is read."""
        raise_problems(self._find_problems())

    def _find_problems(self) -> Iterator[str]:
        if isinstance(self.val, int | float) and not 0 <= self.val < 1:
            yield f"data.val: {self.val} is not a fraction. Give one such as 0.15, a folder, or 0 for no validation."
        if self.nested not in ("top", "path"):
            yield "data.nested must be top or path."
        if self.balance not in ("none", "weights", "sampling"):
            yield "data.balance must be none, weights or sampling."
        if not _is_pixel_range(self.pixel_range):
            expected = "auto, null, or [black, white] such as [0, 4095]"
            yield f"data.pixel_range: expected {expected}, but got {self.pixel_range!r}."
        if not _is_image_size(self.image_size):
            yield f"data.image_size: expected auto, pixels a side, or [height, width], but got {self.image_size!r}."
        elif self.given_size and max(self.given_size) > limits.IMAGE_SIDE:
            yield f"data.image_size: {self.image_size} is past the limit of {limits.IMAGE_SIDE:,} pixels a side."
        if not 0 < self.image_scale <= limits.IMAGE_SCALE:
            yield f"data.image_scale must be above 0, and within the limit of {limits.IMAGE_SCALE}."
        if self.batch_size != "auto" and int(self.batch_size) < 1:
            yield "data.batch_size must be auto, or at least 1."
        if any(count < 1 for count in self.epoch_batches or []):
            yield "data.epoch_batches: each count must be at least 1."
        if self.num_workers != "auto" and int(self.num_workers) < 0:
            yield "data.num_workers must be auto, or 0 or more."
        yield from self._find_reading_problems()
        yield from self._find_edit_problems()
        yield from self._find_augmentation_problems()

    def _find_reading_problems(self) -> Iterator[str]:
        try:
            b"a".decode(self.table.encoding or "ascii", errors="replace")
        except (LookupError, ValueError):
            yield f"data.table.encoding: {self.table.encoding!r} is not known. Use a name such as cp1251 or shift_jis."
        if self.label_pattern is None:
            return
        try:
            pattern = re.compile(self.label_pattern)
        except (re.error, RecursionError, OverflowError) as error:
            yield f"data.label_pattern: {self.label_pattern} is not a regular expression: {error}."
            return
        if pattern.groups != 1 and "label" not in pattern.groupindex:
            yield "data.label_pattern needs one group in parentheses around the label, or one named (?P<label>...)."

    def _find_edit_problems(self) -> Iterator[str]:
        if isinstance(self.exclude, str) or not isinstance(self.exclude, Sequence):
            yield f"data.exclude: expected a list such as [other, blurry], but got {self.exclude!r:.80}."
            return
        if not isinstance(self.rename, Mapping):
            yield f"data.rename: expected names such as {{old: new}}, but got {self.rename!r:.80}."
            return
        for key, names in (("exclude", self.exclude), ("rename", [*self.rename, *self.rename.values()])):
            for name in names:
                if name == "" or isinstance(name, bool) or not isinstance(name, str | int):
                    yield f"data.{key}: {name!r:.80} is not a class name. Put quotes around a name such as no or 1.10."
        for name in self.excluded_classes:
            if name in self.renames and name not in self.renames.values():
                yield f"data.exclude: {name!r} is also in data.rename. Keep one, or exclude it by its new name."
        if isinstance(self.corrections, str | list | tuple) and not self.corrections:
            yield "data.corrections is empty. Give a table, or null."

    def _find_augmentation_problems(self) -> Iterator[str]:
        if self.views is not None and self.views != "auto" and int(self.views) < 1:
            yield "data.views must be auto, null, or at least 1."
        if self.mixup < 0 or self.cutmix < 0:
            yield "data.mixup and data.cutmix cannot be negative."
        has_own_transforms = not isinstance(self.augment, str) and bool(self.augment)
        if has_own_transforms and not self.flip:
            yield "data.flip applies to presets. With your own transforms, leave the flip out of the list."
        if self.augment == "flip" and not self.flip:
            yield "data.augment: the flip preset does nothing else, and data.flip is off. Use none."
        for step in self.progressive:
            if not 0 < step.scale <= 1 or (step.batch_size is not None and step.batch_size < 1):
                yield "data.progressive: each scale must be above 0 and at most 1, and each batch_size at least 1."
            if step.epoch < 0 or (step.epoch > 1 and step.epoch % 1):
                yield "data.progressive: each epoch must be a whole number from 0, or a fraction below 1."


def _is_pixel_range(value: Any) -> bool:
    if value is None or isinstance(value, str):
        return value in (None, "auto")
    return len(value) == 2 and value[0] < value[1]


def _is_image_size(value: Any) -> bool:
    if isinstance(value, str):
        return value == "auto"
    sides = value if isinstance(value, list | tuple) else [value, value]
    return len(sides) == 2 and all(not isinstance(side, str) and side >= 1 for side in sides)
