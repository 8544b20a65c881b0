"""The LightningDataModule."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from finetune.config.data import SizeStep, TableSettings
from finetune.config.options import to_dataclass
from finetune.data.augment import Augmenter, mix
from finetune.data.dataset import ImageDataset
from finetune.data.decoding import PixelRange, Size
from finetune.data.listing import Listing
from finetune.data.pixel_range import automatic_range
from finetune.data.preprocessing import median_aspect, shaped
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.training.checks import check_data, check_held_out
from finetune.training.feed import Feed
from finetune.training.image_feed import ImageFeed
from finetune.training.module import TransferLearningModel
from finetune.utils import distributed
from finetune.utils.console import note


class ImageDataModule(pl.LightningDataModule):
    """Labelled images. With a `TransferLearningModel` it serves from the cache; any other model gets uint8 images.

    Args:
        train: Class folders, a folder that holds train, val and test, a table, a DataFrame, or a torch Dataset.
        val: The same for validation, or the fraction of train to hold out. auto is the val split inside train if
            there is one, else 0.15.
        test: The same for testing. Nothing is ever chosen on it.
        task: multiclass, multilabel or regression. auto is multilabel where a row can have several labels, else
            multiclass.
        table: How to read a table.
        nested: Whether the class of an image in nested folders is the top folder, or the whole path.
        balance: Make small classes count as much as large ones, by weights in the loss or by sampling.
        pixel_range: The [black, white] of 16-bit and float images. null is the type's own range; auto is that too,
            unless the data shows another, such as 12 bits.
        image_size: Pixels a side, or [height, width]. auto gives the backbone's own number of pixels the data's
            usual shape. The whole picture is resized, never cropped.
        image_scale: Makes the automatic size smaller or larger: 0.5 halves each side.
        batch_size: Images in each step, on each device. auto is 32 on a CPU, and on a GPU what fits and suits the
            size of the data.
        epoch_batches: How many batches each epoch gets, if not one pass. A time budget records its plan here.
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
        val: Any = "auto",
        test: Any = None,
        *,
        task: str = "auto",
        table: TableSettings | Mapping[str, Any] | None = None,
        nested: Literal["top", "path"] = "top",
        balance: Literal["none", "weights", "sampling"] = "none",
        pixel_range: Sequence[float] | Literal["auto"] | None = "auto",
        image_size: int | Sequence[int] | Literal["auto"] = "auto",
        image_scale: float = 1.0,
        batch_size: int | Literal["auto"] = 32,
        epoch_batches: list[int] | None = None,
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
        self.balance, self.pixel_range, self.epoch_batches = balance, pixel_range, epoch_batches
        self.image_size, self.image_scale, self.batch_size = image_size, image_scale, batch_size
        self.augment, self.flip, self.views, self.mixup, self.cutmix = augment, flip, views, mixup, cutmix
        self.progressive = [to_dataclass(SizeStep, step, "data.progressive") for step in progressive]
        self.num_workers, self.seed = num_workers, seed
        check_data(self, val, task, nested)
        if augment != "auto":
            Augmenter(augment, flip, 0)  # a misspelt preset or transform is refused now
        given = {"train": train, "val": val, "test": test}
        self.sources = Sources(given, task, to_dataclass(TableSettings, table, "data.table"), nested)
        self.train, self.val, self.test = (self.sources.given[split] for split in given)
        # Plans `epoch_batches` anew before an epoch, from (the epoch, a source of a sample, the batches in a pass).
        self.pace: Callable[[int, Callable[[], Any], int], None] | None = None
        self.feeds: dict[str, ImageFeed] = {}

    @property
    def classes(self) -> list[str]:
        """The names of the classes or targets, in the order of the model's outputs."""
        return self.sources.classes

    @property
    def task(self) -> str:
        return self.sources.task.name

    @property
    def chosen_seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    @property
    def val_fraction(self) -> float:
        return float(self.val) if isinstance(self.val, int | float) else 0.0

    def has(self, split: str) -> bool:
        """Whether the split has a source of its own."""
        return self.sources.has(split)

    def setup(self, stage: str | None = None) -> None:
        # Scoring waits until its loader is asked for: by then any checkpoint has given the model its size and classes.
        self.feeds.pop(stage or "fit", None)
        distributed.use_process_group(self.trainer is not None and self.trainer.world_size > 1)
        if (stage or "fit") == "fit":
            self._feed("fit")
            if self.trainer:  # each epoch has its own order, and may have its own size and route
                self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> DataLoader[Any]:
        return self._feed("fit").train_loader(self._epoch, self._batches_done)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        validating = self.trainer is not None and self.trainer.state.fn == "validate"
        loader = self._feed("validate" if validating else "fit").scoring_loader("val", self._epoch)
        return loader if len(loader) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._feed("test").scoring_loader("test", 0)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._feed("predict").scoring_loader("test", 0)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not self.trainer or not (feed := self.feeds.get(str(self.trainer.state.fn.value))):  # type: ignore[union-attr]
            return batch
        images, labels = feed.on_device(batch[0]), batch[1]
        if not (self.trainer.training and feed.views.mixes):
            return images, labels
        step = [
            feed.seed,
            self._epoch,
            self.trainer.fit_loop.epoch_loop.batch_progress.current.ready,
            distributed.rank(),
        ]
        images, mixed = mix(images, labels, self.mixup, self.cutmix, step)
        return images, labels, mixed

    @property
    def _epoch(self) -> int:
        # Not `current_epoch`, which is one behind when a resumed run asks for its first loader.
        return self.trainer.fit_loop.epoch_progress.current.processed if self.trainer else 0  # type: ignore[attr-defined]

    @property
    def _batches_done(self) -> int:
        """Where a checkpoint was written within an epoch."""
        loop = self.trainer.fit_loop if self.trainer else None
        if not (loop and loop.is_resuming and loop.epoch_progress.total.started > loop.epoch_progress.total.processed):  # type: ignore[attr-defined]
            return 0
        return int(loop.epoch_loop.batch_progress.current.processed)  # type: ignore[attr-defined]

    def _feed(self, stage: str) -> ImageFeed:
        if stage not in self.feeds:
            self.feeds[stage] = self._new_feed(stage)
        return self.feeds[stage]

    def _new_feed(self, stage: str) -> ImageFeed:
        splits = ["test"] if stage in ("test", "predict") else ["train", "val"] if self.has("val") else ["train"]
        model = self.trainer.lightning_module if self.trainer else None
        if isinstance(model, TransferLearningModel):
            self.sources.expect(model.task)
        listings = {split: self.sources.listing(split) for split in (splits[-1:] if stage == "validate" else splits)}
        if not isinstance(model, TransferLearningModel):
            images = self.sources.listing("train").images
            size = self.given_size or shaped((224 * self.image_scale) ** 2, median_aspect(images), 16)
            labelled = ImageDataset.from_listings(listings, self.classes, self.sources.task)
            return ImageFeed(self, labelled, size, self.range_for(None, "fit"), stage)
        if stage == "fit":
            model.name_classes(self.classes)
            model.architecture.may_mirror = self.flip and isinstance(self.augment, str)
        labelled, architecture = ImageDataset.from_listings(listings, model.classes, model.task), model.architecture
        architecture.image_size = self._size_for(model, stage, listings)
        architecture.pixel_range = self.range_for(architecture.pixel_range, stage)
        feed = Feed(self, labelled, architecture.image_size, stage, model)
        if stage == "validate" and self.val_fraction:
            check_held_out(model, feed)
        return feed

    def range_for(self, own: PixelRange | None, stage: str) -> PixelRange | None:
        """A trained model owns its range, and one that starts from it keeps that."""
        if isinstance(self.pixel_range, str):
            return own if own or stage != "fit" else automatic_range(self.sources.listing("train").images)
        given = (float(self.pixel_range[0]), float(self.pixel_range[1])) if self.pixel_range else None
        if given != own and stage != "fit":
            raise InputError(f"data.pixel_range: the model was trained with {own and list(own)}. Leave it out.")
        return given

    @property
    def given_size(self) -> Size | None:
        size: Any = self.image_size
        if isinstance(size, str):
            return None
        height, width = size if isinstance(size, Sequence) else (size, size)
        return int(height), int(width)

    def _size_for(self, model: TransferLearningModel, stage: str, listings: Mapping[str, Listing]) -> Size:
        """The one place where the size is decided. A trained model owns its size."""
        own, net = model.architecture.image_size, model.feature_extractor
        if self.given_size is None:
            if own and (stage != "fit" or self.image_scale == 1):
                return own
            aspect = median_aspect(next(iter(listings.values())).images)
            return model.structure.automatic_size(net, aspect, self.image_scale)
        size = model.structure.fitted_size(net, self.given_size, "data.image_size")
        if own and size != own and stage != "fit":
            raise InputError(f"data.image_size: the model was trained at {list(own)}, not {list(size)}. Leave it out.")
        if size != self.given_size:
            note(
                f"data.image_size: using {list(size)}, as the backbone takes patches of {model.structure.patch} pixels."
            )
        if self.image_scale != 1:
            note("data.image_scale is not used, as data.image_size is given.")
        return size
