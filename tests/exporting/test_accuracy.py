"""How an export's metrics are compared with the original's, and the limit on their drop."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finetune import metrics
from finetune.errors import TrainingError
from finetune.exporting.accuracy import AccuracyChange, choose_fair_thresholds, measure_changes, require_small_drop
from finetune.exporting.run_images import LabelledImages
from finetune.tasks.multiclass import MULTICLASS
from finetune.tasks.multilabel import MULTILABEL
from finetune.tasks.regression import REGRESSION

# One label, which the last ten of twenty images have. They are ranked perfectly.
LOGITS = torch.arange(20.0)[:, None] - 9.5
LABELS = (LOGITS > 0).float().numpy()


def compare(task, labels, original, exported, thresholds=(None, None), kind="test"):
    images = LabelledImages([""] * len(labels), labels, np.arange(len(labels)), kind)
    thresholds = tuple(choose_fair_thresholds(images, original, shipped) for shipped in thresholds)
    model = SimpleNamespace(task=task)
    return measure_changes(model, task.main_metric, images, (original, exported), thresholds, out_of_fold=False)


def test_multilabel_decisions_that_move_fail_though_the_ranking_stays():
    precision, f1 = compare(MULTILABEL, LABELS, LOGITS, LOGITS - 5)
    assert precision.drop == 0
    assert f1.original == 1
    assert f1.exported == pytest.approx(2 * 5 / (5 + 10))
    with pytest.raises(TrainingError, match=r"(?s)macro F1 goes from 1.000 to 0.667.*--max_drop 0.34"):
        require_small_drop([precision, f1], 0.02, "")


def test_each_model_decides_by_its_own_thresholds():
    thresholds = (torch.tensor([2.0]).sigmoid().tolist(), torch.tensor([-5.0]).sigmoid().tolist())
    _, f1 = compare(MULTILABEL, LABELS, LOGITS + 2, LOGITS - 5, thresholds)
    assert f1.original == 1
    assert f1.exported == 1


@pytest.mark.parametrize("kind", ["validation", "training and validation"])
def test_noise_costs_no_f1_on_the_images_that_chose_the_thresholds(kind):
    torch.manual_seed(0)
    targets = torch.rand(60, 60) < 0.2
    logits = 3.6 * targets + 1.9 * torch.randn(60, 60) - 3.3
    noisy = logits + 0.3 * torch.randn(60, 60)
    tuned = metrics.best_thresholds(logits.sigmoid(), targets)
    labels = targets.float().numpy()
    _, at_the_tuned_thresholds = compare(MULTILABEL, labels, logits, noisy, (tuned, tuned))
    _, fair = compare(MULTILABEL, labels, logits, noisy, (tuned, tuned), kind)
    _, shifted = compare(MULTILABEL, labels, logits, logits - 3, (tuned, tuned), kind)
    assert at_the_tuned_thresholds.drop > 0.04
    assert abs(fair.drop) < 0.02
    assert shifted.drop > 0.2


def test_one_images_worth_of_f1_is_one_missed_label_and_not_two():
    require_small_drop(compare(MULTILABEL, LABELS, LOGITS, LOGITS - 1), 0.0, "", allows_one_image=True)
    with pytest.raises(TrainingError):
        require_small_drop(compare(MULTILABEL, LABELS, LOGITS, LOGITS - 2), 0.0, "", allows_one_image=True)


def test_a_nan_is_over_any_limit():
    change = AccuracyChange("r2", 0.9, float("nan"), None, "20 test images", 0.0)
    with pytest.raises(TrainingError, match=r"Advice\.$"):
        require_small_drop([change], 0.99, "Advice.")


def test_the_interval_of_a_change_in_accuracy_stays_within_a_hundred_points():
    (change,) = compare(MULTICLASS, np.arange(3), torch.eye(3), torch.eye(3))
    assert "95% interval -100.0 to +100.0" in change.describe()


def test_the_interval_of_a_change_in_r2_has_no_such_limit():
    (change,) = compare(REGRESSION, LOGITS.numpy(), LOGITS, -LOGITS)
    low, high = change.interval
    assert low < -4 < high
