"""Computing metrics so that each image counts once, however many ranks there are."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torchmetrics import Metric

from finetune.config import instantiate
from finetune.config.serialize import OBJECT_KEY
from finetune.data.augment import Mixed
from finetune.errors import InputError, first_line
from finetune.model.freezing import eval_mode
from finetune.model.network import CachedBatch, Network
from finetune.training import lightning_compat, target_offsets
from finetune.training.datamodule import find_datamodule
from finetune.training.stage_data import StageData
from finetune.utils import distributed
from finetune.utils.batching import batched

Scores = dict[str, float]  # the count of `images`, and each metric by name

_ROWS_PER_UPDATE = 4096
# These names are taken in the logs or in summary.json, besides those of the task's own metrics.
_RESERVED_NAMES = ("images", "loss", "method", "joined", "seen", "leaked", "interval", "groups", "folds", "kind")


@dataclass(frozen=True)
class Predictions:
    """A model's outputs for some images, with their labels, on the CPU."""

    outputs: Tensor
    labels: Tensor


def unpack_batch(network: Network, batch: Any) -> tuple[Tensor | CachedBatch, Tensor, Mixed | None]:
    """Split a batch into inputs, labels in the form that the loss takes, and what mixup or cutmix has added."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise InputError(f"A batch must be (images, labels), but the loader gave a {type(batch).__name__}.")
    labels = batch[1]
    offsets = network.architecture.target_offsets
    if offsets:
        labels = target_offsets.make_relative(labels.reshape(len(labels), -1), offsets)
    labels = labels.to(network.task.label_dtype)
    if labels.is_floating_point() and labels.numel() == len(labels) * len(network.classes):
        labels = labels.reshape(len(labels), -1)
    mixed = batch[2] if isinstance(batch[-1], Mixed) else None
    return batch[0], labels, mixed


class MetricAccumulator:
    """Collects a row for each image during an epoch, and computes the metrics from all ranks' rows at its end."""

    def __init__(self, network: Network, user_metrics: Mapping[str, Any]) -> None:
        self.network = network
        self.user_metrics = {name: metric for name, metric in user_metrics.items() if isinstance(metric, Metric)}
        # The task's metrics need only a few numbers for each image. Whole outputs are kept only for a user's metrics.
        self._columns: dict[str, list[Tensor]] = {"rows": [], "losses": [], "outputs": [], "labels": []}

    def add(self, outputs: Tensor, labels: Tensor, loss: Tensor | None = None) -> None:
        outputs = outputs.detach()
        rows = self.network.task.per_image_rows(outputs / self.network.architecture.temperature, labels)
        batch_loss = rows.new_zeros(()) if loss is None else loss.detach().float()
        self._columns["rows"].append(rows)
        self._columns["losses"].append(batch_loss.expand(len(rows)))
        if self.user_metrics:
            self._columns["outputs"].append(outputs)
            self._columns["labels"].append(labels)

    def gather(self, unpadded_count: int | None) -> None:
        """Take in every rank's rows. Those of this rank beyond `unpadded_count` only padded its batches."""
        own = {}
        for name, parts in self._columns.items():
            if parts:
                own[name] = torch.cat(parts)[:unpadded_count].cpu()
        everyones = distributed.all_gather(own)
        for name in self._columns:
            self._columns[name] = [columns[name] for columns in everyones if len(columns.get(name, ()))]

    @property
    def loss(self) -> float:
        return float(self._column("losses").mean())

    def compute(self) -> Scores:
        """Return the scores, or an empty dict if there were no images."""
        if not self._columns["rows"]:
            return {}
        rows = self._column("rows")
        scores: Scores = {"images": len(rows)}
        scores.update(self.network.task.metrics(rows, self.network.architecture.thresholds))
        for name, metric in self.user_metrics.items():
            predictions = Predictions(self._column("outputs"), self._column("labels"))
            scores.update(_compute_user_metric(name, metric, self.network, predictions))
        return scores

    def _column(self, name: str) -> Tensor:
        return torch.cat(self._columns[name]).cpu()


def score(network: Network, predictions: Predictions, user_metrics: Mapping[str, Any]) -> Scores:
    """Compute the metrics of predictions that every rank has in full. All ranks get the first one's result."""
    accumulator = MetricAccumulator(network, user_metrics)
    accumulator.add(predictions.outputs, predictions.labels)
    return distributed.all_gather(accumulator.compute())[0]


def predict_validation(trainer: pl.Trainer, network: Network) -> Predictions | None:
    """Predict all the validation images of a fit, outside Lightning's loop. None if there are none."""
    data = find_datamodule(trainer)
    if data:
        return predict_split(trainer, network, data.fit_data, "val")
    datamodule = getattr(trainer, "datamodule", None)
    if datamodule is None or not lightning_compat.defines_hook(datamodule, "val_dataloader"):
        return None
    loaders = datamodule.val_dataloader()
    if not isinstance(loaders, list | tuple):
        loaders = [loaders]
    if len(loaders) > 1:
        raise InputError(f"A run selects its model on one validation loader, but val_dataloader gave {len(loaders)}.")
    return _predict_batches(trainer, network, loaders[0]) if loaders else None


def predict_split(trainer: pl.Trainer, network: Network, stage_data: StageData, split: str) -> Predictions | None:
    """Predict a split's images on every rank. Only the head runs, on cached features, unless that would bypass code."""
    indices = stage_data.dataset.indices(split)
    if not len(indices):
        return None
    cache = stage_data.feature_cache
    data = find_datamodule(trainer)
    if network.has_custom_forward or (data and data.find_batch_hook(network)):
        batches = (
            (stage_data.images.pixels(part), stage_data.labels(part)) for part in batched(indices, cache.batch_size)
        )
        return _predict_batches(trainer, network, batches)

    features = cache.extract_features(indices)
    outputs = []
    with eval_mode(network), torch.no_grad():
        for part in batched(indices):
            pooled = features.pooled(part).to(network.normalize.mean)  # its device and its dtype
            outputs.append(network.fc(pooled).float().cpu())
    return Predictions(torch.cat(outputs), stage_data.labels(indices))


def _predict_batches(trainer: pl.Trainer, network: Network, batches: Iterable[Any]) -> Predictions | None:
    outputs = []
    labels = []
    with eval_mode(network), torch.no_grad():
        for batch in lightning_compat.transfer_batches(trainer, batches, validating=True):
            images, batch_labels, _ = unpack_batch(network, batch)
            with trainer.precision_plugin.forward_context():
                outputs.append(network(images).float().cpu())
            labels.append(batch_labels.cpu())
    return Predictions(torch.cat(outputs), torch.cat(labels)) if outputs else None


def selection_metric(trainer: pl.Trainer, network: Network) -> str:
    """Name the metric by which models are compared."""
    data = find_datamodule(trainer)
    if data and data.settings.balance != "none":
        return network.task.balanced_metric
    return network.task.main_metric


def build_user_metrics(given: Any) -> dict[str, Metric]:
    """Build `model.metrics` from Metric objects, class paths or a MetricCollection."""
    if given is None:
        return {}
    if not hasattr(given, "items") or "class_path" in given:
        raise InputError("model.metrics: give each metric a name, as in {f1: {class_path: ..., init_args: {...}}}.")
    metrics = {}
    for name, value in given.items():
        key = f"model.metrics.{name}"
        if name == OBJECT_KEY or (isinstance(value, dict) and OBJECT_KEY in value):
            continue  # a checkpoint could not restore it
        metric = value
        if instantiate.is_spec(value):
            metric = instantiate.instantiate(instantiate.to_spec(value, key), key)
        if not isinstance(metric, Metric):
            raise InputError(f"{key}: {type(metric).__name__} is not a torchmetrics.Metric.")
        metrics[name] = metric
    return metrics


def check_user_metrics(network: Network, user_metrics: Mapping[str, Any]) -> None:
    """Try each metric on made-up predictions, so that one which cannot work is refused before any long work."""
    class_count = len(network.classes)
    labels = torch.arange(2 * class_count) % class_count
    outputs = torch.nn.functional.one_hot(labels).float()
    if not network.task.is_single_label:
        labels = outputs
    taken = {*_RESERVED_NAMES, *network.task.metrics(network.task.per_image_rows(outputs, labels))}
    for name, metric in user_metrics.items():
        if not isinstance(metric, Metric):
            continue
        if name in taken:
            raise InputError(f"model.metrics.{name}: that name is taken by a built-in metric. Choose another.")
        _compute_user_metric(name, metric, network, Predictions(outputs, labels))


def _compute_user_metric(name: str, metric: Metric, network: Network, predictions: Predictions) -> Scores:
    """Give a copy of the metric the probabilities (or a regression's values) and the labels of all the images."""
    metric = metric.clone().cpu()
    metric.reset()
    metric.distributed_available_fn = lambda: False  # the rows of all ranks are here already
    probabilities = network.probabilities(predictions.outputs)
    labels = predictions.labels.long() if network.task.is_classification else predictions.labels
    if network.architecture.target_offsets:
        labels = network.add_target_offsets(labels)
        metric.set_dtype(torch.float64)
    try:
        for start in range(0, len(labels), _ROWS_PER_UPDATE):
            rows = slice(start, start + _ROWS_PER_UPDATE)
            metric.update(probabilities[rows], labels[rows])
        result = metric.compute()
    except Exception as error:  # each metric has errors of its own
        raise InputError(
            f"model.metrics.{name} fails on {len(network.classes)} outputs and their {network.task.name} labels: "
            f"{first_line(error)}."
        ) from error
    return _name_values(name, result, network.classes)


def _name_values(name: str, result: Any, classes: list[str]) -> Scores:
    """Flatten a metric's result into numbers that can be logged."""
    if isinstance(result, Mapping):
        scores: Scores = {}
        for key, value in result.items():
            scores.update(_name_values(f"{name}_{key}", value, classes))
        return scores
    if isinstance(result, int | float) or (isinstance(result, Tensor) and result.numel() == 1):
        return {name: float(result)}
    if isinstance(result, Tensor) and result.shape == (len(classes),):
        return {f"{name}_{class_name}": float(value) for class_name, value in zip(classes, result, strict=True)}
    raise InputError(f"model.metrics.{name} must give one number, one for each class, or a dict of those.")
