"""Distillation on unlabelled images: the teacher predicts each image once, and its predictions serve as labels.

The images join a fit in two steps. The DataModule first adds their paths, so that they are decoded and cached
along with the labelled ones. Once those are split, `label` leaves out what must not be trained on, and labels the rest.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune import run_folder
from finetune.cache.images import ImageCache
from finetune.cache.keys import digest, tensor_digest
from finetune.cache.store import Store
from finetune.config.data import list_sources
from finetune.config.model import DistillSettings
from finetune.data.dataset import UNLABELLED_KEY
from finetune.data.readers.stored_names import images_named
from finetune.data.refs import ImageRef
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.inference import image_inputs
from finetune.inference.cached_features import load_features
from finetune.model.network import Network
from finetune.training.losses import Teacher
from finetune.training.stage_data import StageData
from finetune.utils import distributed
from finetune.utils.batching import batched
from finetune.utils.console import note, warn

_BATCH_SIZE = 16


def list_unlabelled(settings: DistillSettings, limit: int | None = None) -> list[ImageRef]:
    """List the images of `model.distill.unlabelled`, or only the first `limit` of them."""
    sources = list_sources(settings.unlabelled) if settings.unlabelled else []
    return image_inputs.list_unlabelled(sources, UNLABELLED_KEY, limit)


class UnlabelledImages:
    """The unlabelled images of one fit, and the teacher that labels them for the student.

    Attributes:
        seen_by_teacher: The digests of the images that the teacher was trained on. It passes their labels on to the
            unlabelled images that look like them, so they are not new to the student either.
        seen_validation_count: How many of those are validation images of this fit. `label` warns of them.
    """

    def __init__(self, settings: DistillSettings, teacher: Teacher, student: Network) -> None:
        assert settings.teacher
        self.images = list_unlabelled(settings)
        self.teacher = teacher
        self.student = student
        self.teacher_folder = run_folder.run_behind(settings.teacher)
        self.seen_by_teacher = distributed.on_rank_zero(partial(run_folder.learnt_from, self.teacher_folder))
        self.seen_validation_count = 0

    def label(self, data: StageData, sources: Sources, store: Store | None) -> StageData:
        """Return a fit's split data with the teacher's labels and outputs. All ranks call this together."""
        data = _without_copies(data, sources, store)
        dataset = data.dataset
        _check_some_are_left(data)
        indices = dataset.all_training
        outputs = self._predict([dataset.images[index] for index in indices], store)

        for_student = self.teacher.for_student(outputs, self.student)
        teacher_outputs = np.zeros((len(dataset.images), len(dataset.classes)), np.float32)
        teacher_outputs[indices] = for_student.numpy()
        is_unlabelled = torch.from_numpy(np.isin(indices, dataset.unlabelled))
        if dataset.task.is_classification:
            data = self._with_classes(data, outputs[is_unlabelled])
        else:
            data = self._with_values(data, for_student[is_unlabelled])

        self._announce(data)
        # The labels are left out of the digest, as another CPU may round a close decision the other way.
        keys = data.images.keys[data.dataset.unlabelled].tobytes().hex()
        checksum = tensor_digest(self.teacher.model.state_dict().values())
        return replace(data, teacher_outputs=teacher_outputs, unlabelled_digest=digest([keys, checksum]).hex())

    def _predict(self, images: list[ImageRef], store: Store | None) -> Tensor:
        """Return the teacher's outputs for the unaugmented images. Every rank gets the very same."""
        model = self.teacher.model.to(self.student.normalize.mean.device)
        if store is None or model.has_custom_forward:  # then no cached feature may, or can, stand in for an image
            return distributed.on_rank_zero(partial(self._predict_from_pixels, images))
        features = load_features(self.teacher_folder, model, images)
        _check_all_were_read(features.images)

        @torch.no_grad()
        def run_head() -> Tensor:
            batches = (features.pooled(indices) for indices in batched(np.arange(len(images))))
            return torch.cat([model.fc(pooled.to(model.normalize.mean)).float().cpu() for pooled in batches])

        return distributed.on_rank_zero(run_head)

    @torch.no_grad()
    def _predict_from_pixels(self, images: list[ImageRef]) -> Tensor:
        model = self.teacher.model
        image_cache = ImageCache(images, model.image_size, model.architecture.pixel_range, None)
        outputs = []
        for _, pixels in image_cache.batches(np.arange(len(images)), _BATCH_SIZE, "Running the teacher"):
            outputs.append(model(pixels.to(model.normalize.mean.device)).float().cpu())
        _check_all_were_read(image_cache)
        return torch.cat(outputs)

    def _with_classes(self, data: StageData, outputs: Tensor) -> StageData:
        """Label the images as `finetune predict` would. One of a class that the student lacks is left out."""
        model = self.teacher.model
        dataset = data.dataset
        task = dataset.task
        known = set(dataset.classes)
        labels = []
        unknown = {}
        for index, row in zip(dataset.unlabelled.tolist(), model.probabilities(outputs), strict=True):
            label, _ = task.predict_label(row.tolist(), model.classes, model.architecture.thresholds)
            if not task.is_single_label:
                labels.append(tuple(name for name in label if name in known))
            elif label in known:
                labels.append(label)
            else:
                unknown[index] = f"the teacher says {label}"
        data = replace(data, dataset=dataset.without_unlabelled("teacher_class", unknown))
        _check_some_are_left(data)
        encoded = task.encode(labels, dataset.classes)
        return _with_labels(data, encoded, encoded)

    def _with_values(self, data: StageData, outputs: Tensor) -> StageData:
        """Take a regression's outputs, which are relative to the student's offsets, as the targets."""
        return _with_labels(data, self.student.add_target_offsets(outputs).numpy(), outputs.numpy())

    def _announce(self, data: StageData) -> None:
        dataset = data.dataset
        note(f"{UNLABELLED_KEY}: the teacher labelled {len(dataset.unlabelled):,} of {len(self.images):,} images.")
        seen = data.count_among("val", self.seen_by_teacher)
        self.seen_validation_count = seen
        if seen:
            warn_of_teacher_leak(f"The teacher was trained on {seen:,} of the {len(dataset.val):,} validation images")


def warn_of_teacher_leak(reason: str) -> None:
    """Warn that the teacher may know the validation images. `reason` is a clause that says why."""
    warn(
        f"{reason}, and a teacher's labels pass on what it has seen. So the validation metrics can be far too good, "
        "and the model is not calibrated.\n"
        "Go by data.test, or give the teacher and the student the same separate data.val."
    )


def _without_copies(data: StageData, sources: Sources, store: Store | None) -> StageData:
    """Leave out each unlabelled image that is a copy or a near-duplicate of a labelled image, or of a removed one."""
    dataset = data.dataset
    descriptors = data.descriptors
    assert descriptors is not None
    images = dataset.images
    test_images = sources.listing("test").images if sources.has("test") else []
    removed_images = images_named(sources.edit_record.list_removed()) if sources.edit_record else []
    others = test_images + removed_images
    readable = np.empty(0, dtype=np.int64)
    if others:
        cache = ImageCache(others, data.images.size, data.images.pixel_range, store)
        descriptors = descriptors.followed_by(cache.descriptors())
        readable = cache.readable
    test = len(images) + readable[readable < len(test_images)]
    removed = len(images) + readable[readable >= len(test_images)]
    images = images + others

    compared = np.concatenate([dataset.train, dataset.val, test, removed, dataset.unlabelled])
    duplicate_ids = np.zeros_like(descriptors.ids)
    duplicate_ids[compared] = descriptors.duplicates(compared)
    by_reason = {"held_out": np.concatenate([dataset.val, test]), "already_labelled": dataset.train, "removed": removed}
    for reason, labelled in by_reason.items():
        original_by_id = dict(zip(duplicate_ids[labelled].tolist(), labelled.tolist(), strict=True))
        copies = {}
        for index in dataset.unlabelled.tolist():
            original = original_by_id.get(int(duplicate_ids[index]))
            if original is not None:
                copies[index] = str(images[original])
        dataset = dataset.without_unlabelled(reason, copies)
    return replace(data, dataset=dataset)


def _with_labels(data: StageData, labels: np.ndarray, batch_labels: np.ndarray) -> StageData:
    """Return the data with these labels for its unlabelled images, and with strata that take them into account."""
    dataset = data.dataset
    all_labels = dataset.labels.copy()
    all_labels[dataset.unlabelled] = labels
    all_batch_labels = data.batch_labels.copy()
    all_batch_labels[dataset.unlabelled] = batch_labels
    strata = dataset.strata.copy()
    strata[dataset.all_training] = dataset.task.strata(all_batch_labels[dataset.all_training])
    return replace(data, dataset=replace(dataset, labels=all_labels, strata=strata), batch_labels=all_batch_labels)


def _check_some_are_left(data: StageData) -> None:
    if not len(data.dataset.unlabelled):
        raise InputError(
            f"{UNLABELLED_KEY}: every image was left out, for the reasons above. Give images that are not in "
            "data.train, data.val or data.test, or leave the setting out."
        )


def _check_all_were_read(image_cache: ImageCache) -> None:
    """Fail if the teacher could not read an image. The student has decoded them all, so that file has changed."""
    for index, why in image_cache.problems.items():
        raise InputError(f"{image_cache.images[index]} was changed or deleted during the run: {why}.")
