"""The options of the `data` section."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class SizeStep:
    """One step of a growing image size.

    Args:
        epoch: Its first epoch, counted from 0; a fraction such as 0.5 is a share of all epochs.
        scale: The training images' side, as a multiple of `data.image_size`.
        batch_size: The batch size during this step, if not `data.batch_size`.
    """

    epoch: int | float
    scale: float = 1.0
    batch_size: int | None = None


@dataclass
class TableSettings:
    """How to read a table. A column is its name, or its number counted from 0. What is left out is found if it can be.

    Args:
        images: The folder that the paths or ids start from.
        path: The column of paths or ids.
        label: The column of labels; or a list of 0/1 columns, or of regression targets.
        group: A column, such as the patient, whose rows must stay on one side of a split.
        split: A column that says train, val or test; or false to ignore one.
        delimiter: What separates several labels in one cell.
    """

    images: str | None = None
    path: int | str | None = None
    label: int | list[int | str] | str | None = None
    group: int | str | None = None
    split: Literal[False] | int | str | None = None
    delimiter: str | None = None
