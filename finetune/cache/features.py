"""The frozen part's output for every image, computed once and then read from the store.

`StoredOutputs` holds either of two kinds of output.
*Pooled features* are what the head takes. They come from the whole backbone and from unaugmented images, and serve the
linear probe, validation, and training while the whole backbone is frozen.
*Activations* are the output of the last frozen block for one view. They serve training when only the last blocks are
trainable. If that view is the plain image, the pooled features are computed from them too.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from finetune.cache.engine_choice import choose_engine, find_engine
from finetune.cache.frozen_pass import FrozenPart, StoredOutputs, to_device
from finetune.cache.images import ImageCache
from finetune.cache.keys import as_ids, tensor_digest
from finetune.cache.store import Store
from finetune.config.serialize import to_plain
from finetune.data.augment import Augmenter
from finetune.data.decoding import Size
from finetune.model.blocks import Block
from finetune.model.engine import Engine
from finetune.model.freeze_plan import FreezePlan
from finetune.model.network import Network
from finetune.model.pooling import Tap
from finetune.model.tracing import noise_images
from finetune.utils.console import note
from finetune.utils.units import format_bytes

_FEWEST_BLOCKS_TO_CACHE = 2  # the stem alone is cheap, and its output is larger than the image


@dataclass(frozen=True)
class CachePlan:
    """Where training batches come from. There are three cases:

    - No `blocks`: batches are images, and `reason_uncached` says why.
    - `blocks` but no `frozen_part`: all is frozen and nothing is augmented, so batches are pooled features.
    - Both: batches are what `frozen_part`, which runs the `blocks`, gave for one view of each image.

    `has_plain_view` says that this view is the image as it is validated: unaugmented, and at full size.
    """

    blocks: tuple[Block, ...] = ()
    frozen_part: FrozenPart | None = None
    reason_uncached: str | None = None
    has_plain_view: bool = False

    @property
    def serves_images(self) -> bool:
        return not self.blocks

    @property
    def serves_pooled_features(self) -> bool:
        return bool(self.blocks) and self.frozen_part is None


class FeatureCache:
    """Runs the frozen part of a network over a list of images, and keeps the results in a store.

    Without a `store`, pooled features last for this process only, and no activations are cached.

    Attributes:
        engine: It computes all that is cached. It runs in the Trainer's precision, until `choose_engine` is called.
    """

    def __init__(
        self,
        network: Network,
        freeze_plan: FreezePlan,
        images: ImageCache,
        store: Store | None,
        engine: Engine,
        batch_size: int,
    ) -> None:
        self.network = network
        self.freeze_plan = freeze_plan
        self.images = images
        self.store = store
        self.engine = engine
        self._usual_engine = engine
        self.batch_size = batch_size
        self.plan = CachePlan()
        self.seconds_per_view: list[float] = []  # what caching each view has taken so far
        self._planned_for: tuple[int, Size] | None = None  # the number of frozen blocks, and the image size
        self._scratch_store: Store | None = None
        self._features: StoredOutputs | None = None
        self._views: dict[int | None, StoredOutputs] = {}
        self._reservation: tuple[int, int] | None = None  # the count and width of the views' rows
        self._feature_reservations: list[tuple[int, int]] = []

    @property
    def taps(self) -> list[Tap]:
        """The layers whose pooled outputs are stored (see `pooling.Tap`).

        All depths are stored, so that runs with `head.features: last` and `all` share the same rows.
        """
        every_depth = self.freeze_plan.structure.taps
        used = self.network.fc.taps
        return every_depth if every_depth[-len(used) :] == used else used

    @property
    def has_plan(self) -> bool:
        return self._planned_for is not None

    @property
    def has_features(self) -> bool:
        return self._features is not None

    @property
    def continues_from_activations(self) -> bool:
        """Whether pooled features take only the trainable blocks. Activations come with the head's taps alone."""
        return self.plan.has_plain_view and self.taps == self.network.fc.taps

    def choose_engine(self, setting: str) -> None:
        """Decide `model.engine` for these images."""
        store = self.store or Store.scratch()
        self._use_engine(choose_engine(setting, self._usual_engine, self.network, self.taps, self.images, store))

    def restore_engine(self, name: str) -> None:
        """Take the engine that was chosen for these images before, if this machine has it."""
        self._use_engine(find_engine(name, self._usual_engine, self.network))

    def _use_engine(self, engine: Engine) -> None:
        self.engine = engine
        if self.plan.frozen_part and self.plan.frozen_part.engine.name != self.engine.name:
            self._planned_for = None

    def store_decoded_images(self) -> None:
        """Keep the decoded pixels for a fit that reads them more than once, if there is room."""
        if self.store is None:
            return
        count = len(self.images.keys)
        if self.store.reserve(count, self.images.row_bytes):
            self.images.store_decoded(self.store)
            return
        needed = format_bytes(count * self.images.row_bytes)
        note(f"Images are decoded every epoch: {needed} do not fit model.cache_limit or the disk.")

    def extract_features(self, indices: np.ndarray | None = None) -> StoredOutputs:
        """Return the pooled features of the backbone as it is now, and compute those that the store lacks.

        With `indices`, only those images are sure to be there.
        """
        if self._features is not None:
            return self._features
        part = FrozenPart(self.network, self.taps, self.images.size, self.engine)
        count = len(self.images.keys if indices is None else indices)
        store = self._store_with_room(count, part.layout.bytes)
        activations = self.extract_unaugmented(indices) if self.continues_from_activations else None
        title = "Extracting features"
        features = part.load_or_compute(self.images, store, title, self.batch_size, indices, activations=activations)
        if indices is None:
            self._features = features
        return features

    def invalidate_features(self) -> None:
        """Forget the pooled features, because the backbone's weights have changed. New ones may take their space."""
        self._features = None
        while self.store and self._feature_reservations:
            self.store.release(*self._feature_reservations.pop())

    def update_plan(self, epoch: int, size: Size, view_count: int | None, augments: bool, obstacle: str | None) -> bool:
        """Decide where this epoch's training batches come from, and reserve disk space for that.

        The `plan` stays until more is unfrozen or the image size changes. Return whether a new one was made.

        Args:
            epoch: It decides which blocks are frozen.
            size: The size of the training images.
            view_count: How many views of each image the epochs cycle through, or None for a new one every time.
            augments: Whether the views are augmented.
            obstacle: The caller's reason why the batches must be images, if it has one.
        """
        situation = (len(self.freeze_plan.frozen_blocks(epoch)), size)
        if situation == self._planned_for:
            return False
        plan = self._make_plan(epoch, size, view_count, augments, obstacle)
        if self.has_plan and plan.blocks != self.plan.blocks:
            if plan.blocks:
                note(f"The cache now ends at {plan.blocks[-1].name}.")
            else:
                note(f"Not cached from here on: {plan.reason_uncached}.")
        self.plan = plan
        self._planned_for = situation
        return True

    def _make_plan(
        self, epoch: int, size: Size, view_count: int | None, augments: bool, obstacle: str | None
    ) -> CachePlan:
        if self.store and self._reservation:
            self.store.release(*self._reservation)
        self._reservation = None
        self._views = {}
        blocks = self.freeze_plan.cacheable_blocks(epoch)
        reason = self._reason_not_to_cache(blocks, view_count, obstacle)
        has_plain_view = not augments and size == self.images.size
        if reason:
            return CachePlan(reason_uncached=reason)
        if self.freeze_plan.is_fully_frozen(epoch) and has_plain_view:
            return CachePlan(tuple(blocks))
        assert view_count is not None
        return self._reserve_views(blocks, size, view_count, has_plain_view)

    def extract_view(self, indices: np.ndarray, view: int, augmenter: Augmenter) -> StoredOutputs:
        """Return the frozen blocks' output for one augmented view of the training images."""
        part = self.plan.frozen_part
        assert part is not None
        if self.plan.has_plain_view:
            return self.extract_unaugmented(indices)

        def augment(batch_indices: np.ndarray, pixels: Tensor) -> Tensor:
            draws = augmenter.draws(as_ids(self.images.keys[batch_indices]), view)
            return augmenter(pixels, to_device(draws, pixels.device), part.size)

        if view not in self._views:
            identity = [_identify(augmenter, self.images.size), view]
            self._cache_view(view, f"Caching view {view + 1}", indices, (identity, augment))
        return self._views[view]

    def extract_unaugmented(self, indices: np.ndarray | None) -> StoredOutputs:
        """Return the frozen blocks' output for the validation images, or for all images if training uses that too."""
        if None not in self._views:
            if self.plan.has_plain_view:
                self._cache_view(None, "Caching the frozen blocks", None, None)
            else:
                self._cache_view(None, "Caching validation images", indices, None)
        return self._views[None]

    def _cache_view(self, view: int | None, title: str, indices: np.ndarray | None, augmentation: Any) -> None:
        assert self.store is not None and self.plan.frozen_part is not None
        started = time.perf_counter()
        part = self.plan.frozen_part
        self._views[view] = part.load_or_compute(self.images, self.store, title, self.batch_size, indices, augmentation)
        self.seconds_per_view.append(time.perf_counter() - started)

    def _store_with_room(self, count: int, row_bytes: int) -> Store:
        if self.store and self.store.reserve(count, row_bytes):
            self._feature_reservations.append((count, row_bytes))
            return self.store
        if self._scratch_store is None:
            if self.store:
                note("The features outgrow model.cache_limit, so they are kept for this run only.")
            self._scratch_store = Store.scratch()
        return self._scratch_store

    def _is_whole_backbone(self, blocks: Sequence[Block]) -> bool:
        return len(blocks) == len(self.freeze_plan.blocks)

    def _reason_not_to_cache(self, blocks: list[Block], view_count: int | None, obstacle: str | None) -> str | None:
        if self.store is None:
            return "model.cache is off"
        if len(blocks) < _FEWEST_BLOCKS_TO_CACHE and not self._is_whole_backbone(blocks):
            if self.freeze_plan.train_bn:
                return "train_bn changes the backbone from its first block"
            return "the backbone is trainable from its first blocks on"
        if obstacle:
            return obstacle
        if view_count is None:
            return "random augmentation makes new images every epoch (data.views would store a few)"
        return None

    def _reserve_views(self, blocks: list[Block], size: Size, view_count: int, has_plain_view: bool) -> CachePlan:
        assert self.store is not None
        if self._is_whole_backbone(blocks):
            part = FrozenPart(self.network, self.taps, size, self.engine)
        else:
            part = FrozenPart(self.network, self.network.fc.taps, size, self.engine, blocks)
            if not part.resumes_exactly():
                return CachePlan(reason_uncached=f"this backbone's forward() cannot be joined after {blocks[-1].name}")
        row_count = len(self.images.keys) * view_count
        if not self.store.reserve(row_count, part.layout.bytes):
            needed = format_bytes(row_count * part.layout.bytes)
            return CachePlan(reason_uncached=f"{needed} do not fit model.cache_limit or the disk")
        self._reservation = (row_count, part.layout.bytes)
        return CachePlan(tuple(blocks), part, has_plain_view=has_plain_view)


def augment_sample(augmenter: Augmenter, size: Size) -> Tensor:
    """Augment a few noise images. This also shows that a user's transforms run."""
    draws = augmenter.draws(np.arange(4), 0)
    return augmenter(noise_images(4, size), draws, size)


def _identify(augmenter: Augmenter, size: Size) -> list[Any]:
    """Describe an augmentation for a cache key. A user's transform is known by its repr and by what it does."""
    transforms = repr(augmenter.transforms.steps) if augmenter.transforms else None
    sample_digest = tensor_digest([augment_sample(augmenter, size)])
    return [augmenter.seed, to_plain(augmenter.preset), transforms, sample_digest]
