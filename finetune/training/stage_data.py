"""One stage's images, as the DataModule prepares them for its loaders, the callbacks and the run."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from finetune.cache.features import FeatureCache
from finetune.cache.images import ImageCache
from finetune.cache.keys import digest, hex_digest
from finetune.cache.store import Store
from finetune.data.dataset import ImageDataset
from finetune.data.descriptors import Descriptors
from finetune.data.listing import list_classes
from finetune.data.sources import Sources
from finetune.model.linear_probe import ProbeData
from finetune.model.network import Network
from finetune.training import target_offsets


@dataclass(frozen=True)
class StageData:
    """The same indices address an image in all the parts."""

    dataset: ImageDataset  # paths, labels and the split
    images: ImageCache  # content hashes and decoded pixels
    features: FeatureCache | None  # None unless the model is a TransferLearningModel
    batch_labels: np.ndarray  # the dataset's labels; a regression's are float32, and relative to the model's offsets
    descriptors: Descriptors | None = None  # None until the data is split
    # These are set once a teacher has labelled the dataset's unlabelled images.
    teacher_outputs: np.ndarray | None = None  # for the unaugmented training images, in the student's columns
    unlabelled_digest: str | None = None  # of those images and of the teacher

    @property
    def feature_cache(self) -> FeatureCache:
        assert self.features is not None
        return self.features

    def labels(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.batch_labels[indices])

    def split(self, val_fraction: float, seed: int, earlier: Mapping[str, bool] | None = None) -> "StageData":
        """Return this data without its unreadable images, and with `val_fraction` of the training images held out."""
        descriptors = self.images.descriptors()  # this finds the problems
        dataset = self.dataset.split(self.images.problems, descriptors, val_fraction, seed, earlier)
        return replace(self, dataset=dataset, descriptors=descriptors)

    def split_digest(self) -> str:
        """Hash which images are for training and for validation, in which order and with which labels."""
        hashes = []
        for indices in (self.dataset.train, self.dataset.val):
            for values in (self.images.keys, self.batch_labels):
                hashes.append(hashlib.sha256(values[indices].tobytes()).hexdigest())
        return digest(hashes).hex()

    def count_among(self, split: str, digests: set[str]) -> int:
        """Count the split's images whose content has one of these digests."""
        keys = self.images.keys[self.dataset.indices(split)]
        return sum(hex_digest(key) in digests for key in keys)

    def probe_data(self, indices: np.ndarray, balanced: bool) -> ProbeData:
        """Gather what a linear probe is fitted on. Features that the cache lacks are computed now."""
        features = self.feature_cache.extract_features()
        dataset = self.dataset
        return ProbeData(features.pooled, self.batch_labels, dataset.groups, indices, balanced, dataset.unlabelled)


def split_without_corrections(
    sources: Sources, data: StageData, store: Store | None, fraction: float, seed: int
) -> dict[str, bool]:
    """Return which training images would be held out without `data.corrections`. `data` is the corrected data.

    A split is stratified, so one changed label can shift many images. The corrected data follows this split instead.
    """
    listing = sources.list_uncorrected()
    if not listing.images:
        return {}
    task = listing.task
    classes = list_classes(listing)
    if set(classes) <= set(data.dataset.classes):  # the split depends on their order, which a model may have its own of
        classes = [name for name in data.dataset.classes if name in classes]
    dataset = ImageDataset.from_listings({"train": listing}, classes, task)
    batch_labels = task.subtract_offsets(dataset.labels, task.choose_offsets(dataset.labels))
    dataset = replace(dataset, strata=task.strata(batch_labels))
    cache = ImageCache(dataset.images, data.images.size, data.images.pixel_range, store)
    descriptors = cache.descriptors()
    return dataset.find_held_out(cache.problems, descriptors, fraction, seed)


def list_splits(stage: str, sources: Sources) -> list[str]:
    """Name the sources that a stage reads."""
    if stage in ("test", "predict"):
        return ["test"]
    if not sources.has("val"):
        return ["train"]
    return ["train", "val"] if stage == "fit" else ["val"]


def list_images(
    stage: str, sources: Sources, classes: list[str], network: Network | None
) -> tuple[ImageDataset, np.ndarray]:
    """Return a stage's dataset, which is not split yet, and the labels that its batches hold."""
    if network:
        sources.expect(network.task, classes)
    listings = {split: sources.listing(split) for split in list_splits(stage, sources)}
    dataset = ImageDataset.from_listings(listings, classes, network.task if network else sources.task)
    offsets = network.architecture.target_offsets if network else None
    batch_labels = dataset.task.subtract_offsets(dataset.labels, offsets)
    # The split follows the labels that the model sees, so a stored run is split as it was when it started.
    dataset = replace(dataset, strata=dataset.task.strata(batch_labels))
    if stage == "fit":
        target_offsets.announce(dataset, offsets)
    return dataset, batch_labels
