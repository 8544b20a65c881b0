"""Confidence intervals that leave out whole groups."""

import numpy as np
import pytest
import torch

from finetune.analysis.intervals import difference_interval, metric_interval
from finetune.tasks import MULTICLASS, MULTILABEL, REGRESSION


def to_rows(is_correct):
    labels = torch.zeros(len(is_correct), dtype=torch.long)
    return MULTICLASS.rows_from_predictions(1 - torch.as_tensor(is_correct).long(), labels)


def accuracy_interval(is_correct, groups):
    return metric_interval(MULTICLASS, "accuracy", to_rows(is_correct), groups)


@pytest.mark.parametrize(("correct", "expected"), [(40, (0.8421, 0.9868)), (42, (0.9162, 1.0)), (0, (0.0, 0.0838))])
def test_independent_images_get_wilsons_interval(correct, expected):
    assert accuracy_interval(np.arange(42) < correct, np.arange(42)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("correct", [30, 40])
def test_copies_of_an_image_add_no_evidence(correct):
    is_correct = np.arange(40) < correct
    alone = accuracy_interval(is_correct, np.arange(40))
    assert accuracy_interval(is_correct.repeat(10), np.arange(40).repeat(10)) == pytest.approx(alone, abs=1e-6)


def test_two_groups_have_no_interval():
    assert accuracy_interval(np.arange(30) < 20, np.arange(30) % 2) is None


def test_the_interval_covers_the_truth_only_if_it_knows_the_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(30).repeat(8)
    draws = [rng.random(240) < rng.beta(0.8, 0.2, 30)[groups] for _ in range(150)]

    def measure_coverage(known_groups):
        return np.mean([low <= 0.8 <= high for low, high in (accuracy_interval(d, known_groups) for d in draws)])

    assert 0.91 <= measure_coverage(groups) <= 0.99
    assert measure_coverage(np.arange(240) % 30) < 0.8


def test_a_sample_of_many_rows_gives_the_width_for_all_of_them():
    targets = torch.randn(200_000, 1)
    rows = REGRESSION.per_image_rows(targets + 0.5 * torch.randn(200_000, 1), targets)
    low, high = metric_interval(REGRESSION, "r2", rows, np.arange(200_000))
    standard_error = 0.25 * (4 / 200_000) ** 0.5  # of a ratio of two independent variances
    assert high - low == pytest.approx(2 * 1.96 * standard_error, rel=0.2)


def test_a_perfect_ranking_still_has_an_interval():
    labels = (torch.rand(30, 2) < 0.5).float()
    rows = MULTILABEL.per_image_rows(labels, labels)
    low, high = metric_interval(MULTILABEL, "mean_average_precision", rows, np.arange(30))
    assert 0.8 < low < 0.95
    assert high == 1


def test_pairing_finds_a_difference_that_the_two_intervals_hide():
    worse = np.arange(300) < 200
    better = np.arange(300) < 215
    groups = np.arange(300)
    assert accuracy_interval(worse, groups)[1] > accuracy_interval(better, groups)[0]
    low, high = difference_interval(MULTICLASS, "accuracy", to_rows(worse), to_rows(better), groups)
    assert low > 0
    assert (low + high) / 2 == pytest.approx(0.05)


@pytest.mark.parametrize(("gained", "group_size"), [(0, 1), (4, 1), (20, 10)])
def test_a_gain_in_only_a_few_groups_is_not_certain(gained, group_size):
    rows = [to_rows(np.arange(300) < correct) for correct in (200, 200 + gained)]
    low, high = difference_interval(MULTICLASS, "accuracy", *rows, np.arange(300) // group_size)
    assert low < 0 < high


def test_a_rare_class_without_a_mistake_leaves_doubt():
    labels = (torch.arange(203) >= 200).long()
    perfect = MULTICLASS.rows_from_predictions(labels, labels)
    assert metric_interval(MULTICLASS, "balanced_accuracy", perfect, np.arange(203))[0] < 0.7
    blind = MULTICLASS.rows_from_predictions(torch.zeros(202), labels[:202])
    assert difference_interval(MULTICLASS, "balanced_accuracy", blind, perfect[:202], np.arange(202))[0] < 0
