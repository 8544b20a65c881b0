"""The LightningDataModule."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from finetune.console import note
from finetune.data.augment import Augmenter, mix
from finetune.data.decoding import Size
from finetune.data.folders import split_folders
from finetune.data.labelled import LabelledImages
from finetune.data.preprocessing import median_aspect, shaped
from finetune.data.sources import Listing, existing_folder, read_source
from finetune.errors import InputError
from finetune.settings import SizeStep, as_group
from finetune.training.checks import check_data, check_held_out
from finetune.training.feed import Feed
from finetune.training.image_feed import ImageFeed
from finetune.training.loaders import Unaugmented
from finetune.training.module import TransferLearningModel

_DEFAULT_VAL = 0.15


class ImageDataModule(pl.LightningDataModule):
    """Labelled images. With a `TransferLearningModel` it serves from the cache; any other model gets uint8 images.

    Args:
        train: A folder of class folders, a folder that holds train, val and test, or a torch Dataset.
        val: The same for validation, or the fraction of train to hold out.
        test: The same for testing. Nothing is ever chosen on it.
        task: What is predicted. Only multiclass exists, and auto means that.
        image_size: Pixels a side, or [height, width]. auto gives the backbone's own number of pixels the data's
            usual shape. The whole picture is resized, never cropped.
        image_scale: Makes the automatic size smaller or larger: 0.5 halves each side.
        batch_size: Images in each step.
        augment: none, flip, light, medium, strong, or a list of transforms. auto is none while nothing in the
            backbone learns, else light.
        flip: Whether the presets mirror images. Turn it off for text, or where left and right differ.
        views: How many augmented views of each image the epochs cycle through, so that the frozen part can be
            cached; null for new ones every epoch. auto stores 4 when at most the last half of the blocks learn.
        mixup: The alpha of mixup, such as 0.2.
        cutmix: The alpha of cutmix, such as 1.0. With mixup too, each batch gets one of the two.
        progressive: Smaller images at first, such as [{epoch: 0, scale: 0.5, batch_size: 64}, {epoch: 3}].
        num_workers: Loader processes. auto uses them only where there is decoding to do.
        seed: For the split, the order and the augmentation, if not that of `seed_everything`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = _DEFAULT_VAL,
        test: Any = None,
        *,
        task: str = "auto",
        image_size: int | Sequence[int] | Literal["auto"] = "auto",
        image_scale: float = 1.0,
        batch_size: int = 32,
        augment: Any = "auto",
        flip: bool = True,
        views: int | Literal["auto"] | None = "auto",
        mixup: float = 0.0,
        cutmix: float = 0.0,
        progressive: Sequence[SizeStep | Mapping[str, Any]] = (),
        num_workers: int | Literal["auto"] = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.task = train, val, test, task
        self.image_size, self.image_scale, self.batch_size = image_size, image_scale, batch_size
        self.augment, self.flip, self.views, self.mixup, self.cutmix = augment, flip, views, mixup, cutmix
        self.progressive = [as_group(SizeStep, step, "data.progressive") for step in progressive]
        self.num_workers, self.seed = num_workers, seed
        check_data(self)
        if augment != "auto":
            Augmenter(augment, flip, 0)  # a misspelt preset or transform is refused now
        if isinstance(train, str | os.PathLike):
            self._take_splits(split_folders(existing_folder(train, "data.train")))
        # Says how many batches an epoch gets, from (the epoch, a way to get a sample batch, the batches in one pass).
        self.pace: Callable[[int, Callable[[], Any], int], int] | None = None
        self.feeds: dict[str, ImageFeed] = {}
        self._listings: dict[str, Listing] = {}

    @cached_property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        names = sorted(set(self.listing("train").labels))
        if len(names) < 2:
            raise InputError(
                f"data.train has only one class, {names[0]!r}, and a classifier needs at least two.\n"
                "Give the folder that holds a folder for each class."
            )
        return names

    @property
    def val_fraction(self) -> float:
        return float(self.val) if isinstance(self.val, int | float) else 0.0

    def has(self, split: str) -> bool:
        """Whether the split has a source of its own."""
        return not isinstance(getattr(self, split), int | float | None)

    def listing(self, split: str) -> Listing:
        if not self.has(split):
            raise InputError(f"data.{split} is not set. Give a folder that holds one folder of images for each class.")
        if split not in self._listings:
            self._listings[split] = read_source(getattr(self, split), f"data.{split}")
        return self._listings[split]

    def setup(self, stage: str | None = None) -> None:
        # Scoring waits until its loader is asked for: by then any checkpoint has given the model its size and classes.
        self.feeds.pop(stage or "fit", None)
        if (stage or "fit") == "fit":
            self._feed("fit")
            if self.trainer:  # each epoch has its own order, and may have its own size and route
                self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> DataLoader[Any]:
        return self._feed("fit").train_loader(self._epoch)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        validating = self.trainer is not None and self.trainer.state.fn == "validate"
        loader = self._feed("validate" if validating else "fit").scoring_loader("val", self._epoch)
        return loader if len(loader) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._feed("test").scoring_loader("test", 0)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._feed("predict").scoring_loader("test", 0)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not (self.trainer and self.trainer.training):
            return batch
        (images, labels), feed = batch, self.feeds["fit"]
        if isinstance(images, Unaugmented):
            images = feed.views.augmenter(*images)
        if not feed.views.mixes:
            return images, labels
        step = [feed.seed, self._epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.ready]
        images, mixed = mix(images, labels, self.mixup, self.cutmix, step)
        return images, labels, mixed

    @property
    def _epoch(self) -> int:
        # Not `current_epoch`, which is one behind when a resumed run asks for its first loader.
        return self.trainer.fit_loop.epoch_progress.current.processed if self.trainer else 0  # type: ignore[attr-defined]

    def _feed(self, stage: str) -> ImageFeed:
        if stage not in self.feeds:
            self.feeds[stage] = self._new_feed(stage)
        return self.feeds[stage]

    def _new_feed(self, stage: str) -> ImageFeed:
        splits = ["test"] if stage in ("test", "predict") else ["train", "val"] if self.has("val") else ["train"]
        listings = {split: self.listing(split) for split in (splits[-1:] if stage == "validate" else splits)}
        model = self.trainer.lightning_module if self.trainer else None
        if not isinstance(model, TransferLearningModel):
            size = self._given_size or shaped(
                (224 * self.image_scale) ** 2, median_aspect(self.listing("train").images), 16
            )
            return ImageFeed(self, LabelledImages(listings, self.classes), size, stage)
        if stage == "fit":
            model.name_classes(self.classes)
        size = model.architecture.image_size = self._size_for(model, stage, listings)
        feed = Feed(self, LabelledImages(listings, model.classes), size, stage, model)
        if stage == "validate" and self.val_fraction:
            check_held_out(model, feed)
        return feed

    def _take_splits(self, folders: Mapping[str, os.PathLike[str]]) -> None:
        taken = [split for split in folders if split == "train" or getattr(self, split) in (None, _DEFAULT_VAL)]
        for split in taken:
            setattr(self, split, os.fspath(folders[split]))
            note(f"data.{split}: {folders[split]}")

    @property
    def _given_size(self) -> Size | None:
        size: Any = self.image_size
        if isinstance(size, str):
            return None
        height, width = size if isinstance(size, Sequence) else (size, size)
        return int(height), int(width)

    def _size_for(self, model: TransferLearningModel, stage: str, listings: Mapping[str, Listing]) -> Size:
        """The one place where the size is decided. A trained model owns its size."""
        own, net = model.architecture.image_size, model.feature_extractor
        if self._given_size is None:
            if own and (stage != "fit" or self.image_scale == 1):
                return own
            aspect = median_aspect(next(iter(listings.values())).images)
            return model.structure.automatic_size(net, aspect, self.image_scale)
        size = model.structure.fitted_size(net, self._given_size, "data.image_size")
        if own and size != own and stage != "fit":
            raise InputError(f"data.image_size: the model was trained at {list(own)}, not {list(size)}. Leave it out.")
        if size != self._given_size:
            note(
                f"data.image_size: using {list(size)}, as the backbone takes patches of {model.structure.patch} pixels."
            )
        if self.image_scale != 1:
            note("data.image_scale is not used, as data.image_size is given.")
        return size
