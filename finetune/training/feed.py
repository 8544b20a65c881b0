"""Feeding a model: from stored features, from stored activations, or from images, whichever is exact and cheapest."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from finetune.cache.frozen_pass import Activations, FrozenPart, to_device
from finetune.cache.keys import as_ids, hex_digest
from finetune.cache.store import Store
from finetune.data.decoding import Size
from finetune.model.blocks import Block
from finetune.model.engine import Engine
from finetune.model.freezing import eval_mode
from finetune.model.linear_probe import ProbeData
from finetune.model.network import CachedFeatures
from finetune.tasks import MULTICLASS
from finetune.training import devices
from finetune.training.image_feed import ImageFeed
from finetune.training.loaders import Fetched, Resident
from finetune.training.resident import ResidentFeatures
from finetune.training.tally import Tally
from finetune.utils import distributed
from finetune.utils.batching import batched
from finetune.utils.console import note
from finetune.utils.units import format_bytes, parse_bytes

if TYPE_CHECKING:
    from finetune.data.dataset import ImageDataset
    from finetune.training.datamodule import ImageDataModule
    from finetune.training.module import TransferLearningModel


@dataclass(frozen=True)
class Route:
    """The blocks that an epoch takes from the cache and the `part` that computes them, or why there are none."""

    blocks: tuple[Block, ...] = ()
    part: FrozenPart | None = None
    why_not: str | None = None


class Feed(ImageFeed):
    """The images of one stage for a `TransferLearningModel`. Nothing long happens until batches are asked for."""

    def __init__(
        self, data: "ImageDataModule", images: "ImageDataset", size: Size, stage: str, model: "TransferLearningModel"
    ) -> None:
        self.model = model
        self.learnt_earlier: set[str] = set()  # digests of what the run behind `init_from` learnt from
        limit = parse_bytes(model.settings.cache_limit, "model.cache_limit")
        store = Store.shared(limit) if model.settings.cache else None
        super().__init__(data, images, size, model.architecture.pixel_range, stage, model, store)
        plugin = model.trainer.precision_plugin
        self.precision = Engine(str(plugin.precision), plugin.forward_context)
        self.seconds_caching: list[float] = []  # for each view so far
        self._scratch: Store | None = None
        self._features: Activations | None = None
        self._routed: tuple[Any, Route] | None = None
        self._promised: tuple[int, int] | None = None
        self._stored_views: dict[int | None, Activations] = {}
        self._resident = ResidentFeatures()

    @cached_property
    def batch_size(self) -> int:
        if self.data.batch_size != "auto" or self.stage != "fit":
            return super().batch_size
        images = len(self.images.sources["train"]) // distributed.world_size()
        size = min(distributed.all_gather(devices.automatic_batch_size(self._trial_step, images, self.model.device)))
        note(f"data.batch_size: {size}")
        return size

    def _trial_step(self, count: int) -> None:
        """As large as the run's largest: at full size, with all that ever learns."""
        model = self.model
        images = torch.zeros(count, 3, *self.size, dtype=torch.uint8, device=model.device)
        with model.trying(max(model.plan.stage_epochs, default=0)) as learning:
            with self.precision.context():
                outputs = model(images)
            torch.autograd.grad(outputs.sum(), learning, allow_unused=True)

    def features(self) -> Activations:
        """The pooled features of every image, from the backbone as it is now."""
        if self._features is None:
            self._features = self._extracted(None)
            made, present = self._features.rows.made, int(self._features.rows.present.sum())
            if made < present and not self.model.trainer.global_step:
                note(f"Features: {present - made:,} from the cache, {made:,} computed.")
        return self._features

    def _extracted(self, positions: np.ndarray | None) -> Activations:
        part, store = FrozenPart(self.model, self.model.stored_taps, self.size, self.precision), self.store
        if store is None or not store.reserve(
            len(self.images.labels if positions is None else positions), part.layout.bytes
        ):
            if store and not self._scratch:
                note("The features outgrow model.cache_limit, so they are kept for this run only.")
            store = self._scratch = self._scratch or Store.scratch()
        return part.stored(self.pixels, store, "Extracting features", self.batch_size, positions)

    def forget_features(self) -> None:
        """To be called when the backbone has changed."""
        self._features, self._resident = None, ResidentFeatures()

    def count_among(self, split: str, digests: set[str]) -> int:
        return sum(hex_digest(key) in digests for key in self.pixels.keys[getattr(self.images, split)])

    @property
    def seen_earlier(self) -> bool:
        """Whether an inherited head has learnt from our validation images."""
        return self.count_among("val", self.learnt_earlier) > 0

    def examples(self, positions: np.ndarray) -> ProbeData:
        return ProbeData(
            self.features().pooled, self.images.labels, self.images.groups, positions, self.data.balance != "none"
        )

    @property
    def main_metric(self) -> str:
        """What models are chosen by."""
        balanced = self.data.balance != "none" and self.model.task is MULTICLASS
        return "balanced_accuracy" if balanced else self.model.task.main_metric

    @property
    def has_features(self) -> bool:
        return self._features is not None

    def features_of(self, positions: np.ndarray) -> Activations:
        """Without a pass over the other images, unless that has been made."""
        return self._features or self._extracted(positions)

    def outputs(self, split: str) -> Tensor:
        """The model's, from the features of a split's images."""
        positions, device = getattr(self.images, split), self.model.device
        features = self.features_of(positions)
        with eval_mode(self.model), torch.no_grad():
            parts = [
                self.model(CachedFeatures(features.pooled(chunk).to(device))).float().cpu()
                for chunk in batched(positions)
            ]
        return torch.cat(parts)

    def score_head(self) -> dict[str, float]:
        tally = Tally(self.model)
        tally.add(self.outputs("val"), torch.from_numpy(self.images.labels[self.images.val]))
        return distributed.all_gather(tally.scores())[0]

    @property
    def is_routed(self) -> bool:
        return self._routed is not None

    def route(self, epoch: int) -> Route:
        """How this epoch's training batches are made. The cache moves or drops when a stage unfreezes more."""
        still = self.model.plan.frozen_blocks(epoch)
        key = len(still), self.views.size(epoch)
        if self._routed is None or self._routed[0] != key:
            if self.store and self._promised:
                self.store.release(*self._promised)
            self._promised, self._stored_views, self._resident = None, {}, ResidentFeatures()
            before, route = self._routed and self._routed[1], self._chosen_route(still, self.views.size(epoch))
            self._routed = key, route
            if not before and route.why_not and self.data.views == "auto" and self.views.augmenter.is_random:
                self.views.count = None  # fresh views were only given up for the cache's sake
            if before and before.blocks != route.blocks:
                moved = f"The cache now ends at {route.blocks[-1].name}" if route.blocks else "Not cached from here on"
                note(f"{moved}{f': {route.why_not}' if route.why_not else ''}.")
        return self._routed[1]

    def _chosen_route(self, still: list[Block], size: Size) -> Route:
        model, views, whole = self.model, self.views, len(still) == len(self.model.plan.blocks)
        while still and not whole and not still[-1].can_cut:
            still = still[:-1]
        too_early = not whole and len(still) < 2  # the stem alone is cheap, and its output is larger than the image
        reasons = {
            "model.cache is off": self.store is None,
            "train_bn changes the backbone from its first block": too_early and model.settings.train_bn,
            "the backbone learns from its first blocks on": too_early,
            "the teacher needs the images": model.settings.distill.teacher,
            "mixup and cutmix make new images at every step": views.mixes,
            "random augmentation makes new images every epoch (data.views would store a few)": views.count is None,
        }
        if why_not := next((reason for reason, applies in reasons.items() if applies), None):
            return Route(why_not=why_not)
        if whole and not views.augmenter.is_random and size == self.size:
            return Route(tuple(still))
        part = FrozenPart(
            model, model.stored_taps if whole else model.fc.taps, size, self.precision, () if whole else still
        )
        if not whole and not part.resumes_exactly():
            return Route(why_not=f"this backbone's forward() cannot be joined after {still[-1].name}")
        assert self.store and views.count
        rows = len(self.images.labels) * views.count, part.layout.bytes
        if not self.store.reserve(*rows):
            return Route(why_not=f"{format_bytes(rows[0] * rows[1])} do not fit model.cache_limit or the disk")
        self._promised = rows
        return Route(tuple(still), part)

    def _first_pass(self) -> None:
        """The pass that finds unreadable files is one that the run needs anyway."""
        fitting, model = self.stage == "fit", self.model
        route = self.route(model.first_epoch) if fitting else None
        from_features = route is None or (bool(route.blocks) and route.part is None)
        if fitting and (model.plan.trains_backbone or not from_features):
            self._store_decoded()
        will_solve = fitting and model.settings.head.solve and model.head_origin in ("new", "inherited")
        if will_solve or not fitting or (from_features and self.store):
            self.features()

    def _store_decoded(self) -> None:
        count, width = len(self.images.labels), self.pixels.row_bytes
        if self.store and self.store.reserve(count, width):
            self.pixels.store_decoded(self.store)
        elif self.store:
            note(
                f"Images are decoded every epoch: "
                f"{format_bytes(count * width)} do not fit model.cache_limit or the disk."
            )

    def _training_batches(self, epoch: int) -> Any:
        route = self.route(epoch)
        if not route.blocks:
            return super()._training_batches(epoch)
        assert self.views.count
        return self._fetched(self._view(route.part, epoch % self.views.count) if route.part else self.features())

    def _scoring_batches(self, epoch: int) -> Any:
        plan, route = self.model.plan, self.route(epoch) if self.stage == "fit" else None
        if route is None or (self.store and len(plan.frozen_blocks(epoch)) == len(plan.blocks)):
            return self._fetched(self.features())
        if route.part and route.part.size == self.size:
            return self._fetched(self._view(route.part, None))
        return super()._scoring_batches(epoch)

    def _fetched(self, stored: Activations) -> Fetched:
        if stored.layout.cut:
            return Fetched(stored.__getitem__, self.images.labels, stored.layout.bytes)
        return Fetched(self._resident.fetcher(stored, self.model.device), self.images.labels)

    def on_device(self, inputs: Any) -> Any:
        return self._resident[inputs] if isinstance(inputs, Resident) else super().on_device(inputs)

    def _view(self, part: FrozenPart, view: int | None) -> Activations:
        """The frozen part's output for one view of the training images, or with None for the validation images."""
        augmenter = self.views.augmenter

        def make(positions: np.ndarray, pixels: Tensor) -> Tensor:
            draws = augmenter.draws(as_ids(self.pixels.keys[positions]), view or 0)
            return augmenter(pixels, to_device(draws, pixels.device), part.size)

        if view not in self._stored_views:
            started = time.perf_counter()
            assert self.store
            title, positions = (
                ("validation images", self.images.val) if view is None else (f"view {view + 1}", self.images.train)
            )
            how = None if view is None else ([self.views.identity, view], make)
            self._stored_views[view] = part.stored(
                self.pixels, self.store, f"Caching {title}", self.batch_size, positions, how
            )
            self.seconds_caching.append(time.perf_counter() - started)
        return self._stored_views[view]
