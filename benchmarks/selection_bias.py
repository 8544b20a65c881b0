"""How much `cv` is flattered by what was chosen on the same images, for the `bias` measures of trust.py."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from harness import FINETUNE, TASKS, draw_subset, timed, write_table

import finetune
from finetune.data import splits
from finetune.model import linear_probe
from finetune.runs.cross_validation import CrossValidation, choose_fold_count
from finetune.runs.trainer import quiet_lightning
from finetune.training.callbacks.linear_probe import LinearProbe
from finetune.training.lightning_compat import find_callback
from finetune.utils.console import quietly

_REPEATS = {150: 5, 790: 3, 1549: 2}  # by the number of images; the last is past the size at which the choice is nested
_SIGLIP = "hf/google/siglip2-base-patch16-224"
# The first pair is that of `auto` on a CPU. The second is closer at this size, which is where a choice can flatter.
_PAIRS = (("hf/facebook/dinov2-small", _SIGLIP), ("resnet18.a1_in1k", _SIGLIP))
_SIDE = 112  # a multiple of both patch sizes
_BACKBONE_SUBSETS = 5


def print_hyperparameter_bias(tasks: Path, scratch: Path) -> None:
    """Compare `cv` with a cross-validation that repeats the whole tuning within each of the same folds."""
    for image_count, repeats in _REPEATS.items():
        biases = []
        for task in TASKS:
            for seed in range(repeats):
                labels = draw_subset(tasks / task / "train", min(image_count, 790), seed)
                if image_count > len(labels):  # no model is chosen here, so the test images can make up the number
                    labels |= draw_subset(tasks / task / "test", 759, seed)
                cross_validation = _prepare(write_table(scratch / "subset.csv", labels), seed)
                biases.append(100 * (_score(cross_validation) - _score_nested(cross_validation)))
        error = np.std(biases, ddof=1) / len(biases) ** 0.5
        print(f"{len(labels)} images: cv minus nested is {np.mean(biases):+.2f} ± {error:.2f} points", flush=True)


def print_backbone_bias(tasks: Path, scratch: Path) -> None:
    """On subsets of 300 images, compare the chosen backbone's `cv` with its mean over all the subsets."""
    for backbones, task in product(_PAIRS, TASKS):
        scores = np.zeros((_BACKBONE_SUBSETS, len(backbones)))
        chosen = []
        for seed in range(_BACKBONE_SUBSETS):
            table = write_table(scratch / "subset.csv", draw_subset(tasks / task / "train", 300, seed))
            ranking = scratch / "rank.json"
            timed(FINETUNE, "rank", table, "--backbones", *backbones, f"--data.image_size={_SIDE}", "--output", ranking)
            chosen.append(backbones.index(json.loads(ranking.read_text())["backbones"][0]["backbone"]))
            scores[seed] = [100 * _score(_prepare(table, 0, backbone, _SIDE)) for backbone in backbones]
        luck = scores - scores.mean(axis=0)
        bias = luck[np.arange(len(chosen)), chosen].mean()
        means = np.round(scores.mean(axis=0), 1)
        print(f"{task}: mean cv {means}, chosen {np.bincount(chosen, minlength=2)} times, bias {bias:+.2f}", flush=True)


def _prepare(table: Path, seed: int, backbone: str | None = None, side: int | None = None) -> CrossValidation:
    """Fit the initial probe, as a run does."""
    with quietly(), quiet_lightning():
        data = finetune.ImageDataModule(table, seed=seed, image_size=side or "auto")
        model = finetune.TransferLearningModel(backbone, data.classes)
        trainer = pl.Trainer(max_epochs=0, logger=False, enable_checkpointing=False, enable_model_summary=False)
        trainer.fit(model, datamodule=data)
    return CrossValidation(model, data, find_callback(trainer, LinearProbe).hyperparameters, table.parent)


def _score(cross_validation: CrossValidation) -> float:
    predictions = cross_validation.predict().predictions
    return float((predictions.outputs.argmax(dim=1) == predictions.labels).float().mean())


@torch.no_grad()
def _score_nested(cross_validation: CrossValidation) -> float:
    indices = cross_validation.indices
    seed = cross_validation.data.split_seed
    data = cross_validation.data.fit_data.probe_data(indices, balanced=False)
    fold_of_image = splits.folds(data.groups[indices], data.labels[indices], cross_validation.fold_count, seed)
    head = cross_validation.model.fc.eval()
    correct = 0
    for fold in np.unique(fold_of_image):
        held_out = indices[fold_of_image == fold]
        inner = replace(data, indices=indices[fold_of_image != fold])
        fold_count = choose_fold_count(len(inner.indices))
        hyperparameters, _ = linear_probe.tune_and_predict_out_of_fold(head, inner, seed, fold_count)
        linear_probe.fit_probe(head, inner, seed, hyperparameters)
        correct += np.count_nonzero(head(data.features(held_out)).argmax(dim=1).numpy() == data.labels[held_out])
    return correct / len(indices)
