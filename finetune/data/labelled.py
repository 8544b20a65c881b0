"""Labelled images on their way into a run: one numbering of the classes, what was skipped, and the split."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from finetune.console import note, warn
from finetune.data.lookalikes import Colours, lookalike_groups
from finetune.data.sources import ImageRef, Listing
from finetune.data.splits import held_out
from finetune.errors import InputError, some

_SKIPPED_BECAUSE = {
    "unreadable": "cannot be read",
    "not_an_image": "not an image",
    "no_label": "in no class folder",
    "empty_class_folder": "a class folder with no images",
    "unknown_class": "of a class that the model does not have",
}
_NOTHING = np.empty(0, dtype=np.int64)


class LabelledImages:
    """One list of images from one or more sources. `train`, `val` and `test` are positions in it, after `settle`.

    `groups` has one number for the images that a split keeps together.
    `skipped` holds, for each reason, pairs of a name and what is wrong with it.
    """

    def __init__(self, listings: Mapping[str, Listing], classes: list[str]) -> None:
        self.classes, number = classes, {name: at for at, name in enumerate(classes)}
        self.images: list[ImageRef] = []
        self.skipped: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._sources: dict[str, range] = {}
        labels = []
        for split, listing in listings.items():
            first = len(self.images)
            for reason, names in listing.skipped.items():
                self.skipped[reason] += [(name, "") for name in names]
            for image, label in zip(listing.images, listing.labels, strict=True):
                if label in number:
                    self.images.append(image)
                    labels.append(number[label])
                else:
                    self.skipped["unknown_class"].append((str(image), f"class {label}"))
            self._sources[split] = range(first, len(self.images))
            unknown = sorted(set(listing.labels) - set(classes))
            if not self._sources[split] or (unknown and split == "train"):
                raise InputError(
                    f"data.{split} has the classes {some(unknown)}, but the model has {some(classes)}.\n"
                    "Class folders must have the same names everywhere."
                )
        self.labels = np.array(labels, dtype=np.int64)
        self.train = self.val = self.test = self.groups = _NOTHING

    def settle(
        self, problems: Mapping[int, str], ids: np.ndarray, colours: Colours, fraction: float, seed: int
    ) -> None:
        """Leave out the images with `problems`, say so, and hold out a `fraction` of train as val."""
        self.skipped["unreadable"] += [(str(self.images[at]), why) for at, why in sorted(problems.items())]
        for reason, entries in self.skipped.items():
            if entries:
                named = [f"\n  {name}{f' ({why})' if why else ''}" for name, why in entries[:10]]
                more = f"\n  and {len(entries) - 10:,} more" if len(entries) > 10 else ""
                warn(f"Skipped {len(entries):,}, {_SKIPPED_BECAUSE[reason]}:{''.join(named)}{more}")
        for split, source in self._sources.items():
            positions = np.setdiff1d(source, list(problems)).astype(np.int64)
            failed = len(source) - len(positions)
            if not len(positions) or (failed > 10 and failed > 0.05 * len(source)):
                raise InputError(
                    f"data.{split}: {failed:,} of {len(source):,} images cannot be read, which is too many to go on.\n"
                    "Mend or remove the files named above."
                )
            setattr(self, split, positions)
        if "train" in self._sources:
            train, self.groups = self.train, ids.copy()
            self.groups[train] = lookalike_groups(ids[train], self.labels[train], lambda at: colours(train[at]))
            self._split(fraction, seed)

    def _split(self, fraction: float, seed: int) -> None:
        sizes = np.bincount(self.labels[self.train], minlength=len(self.classes))
        if np.count_nonzero(sizes) < 2:
            raise InputError("data.train: fewer than two classes have a readable image. Mend the files named above.")
        if empty := [name for name, size in zip(self.classes, sizes, strict=True) if not size]:
            warn(f"No training images of {some(empty)}, so the model cannot learn that.")
        if fraction:
            held = held_out(self.groups[self.train], self.labels[self.train], fraction, seed)
            self.train, self.val = self.train[~held], self.train[held]
            if not len(self.val):
                warn("There are too few different images to hold any out, so nothing is validated.")
        note(f"{len(self.classes):,} classes: {len(self.train):,} training and {len(self.val):,} validation images.")
