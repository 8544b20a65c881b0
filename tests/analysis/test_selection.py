"""The choice of images to label, on made-up features whose right answer is known."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from finetune.analysis import selection
from finetune.analysis.selection import choose_images, list_new_images
from finetune.config.model import HeadSettings
from finetune.data.descriptors import DESCRIPTOR_BYTES, Descriptors
from finetune.model.backbones.info import BackboneInfo
from finetune.model.head import Head
from finetune.model.network import Architecture, Network
from finetune.model.pooling import Tap

WIDTH = 600  # wide enough to be sketched
NOTHING = np.arange(0)


def make_model(task="multiclass", classes=("a", "b")):
    """Its first logit is the first feature, and the others are 0."""
    taps = [Tap("", "vector", "auto", WIDTH)]
    architecture = Architecture(BackboneInfo("object", "none"), HeadSettings(), taps, list(classes), False, task=task)
    model = Network(nn.Identity(), architecture)
    point_at_feature(model.fc, 0)
    return model


@torch.no_grad()
def point_at_feature(head, feature):
    head.last_linear.weight.zero_()
    head.last_linear.bias.zero_()
    head.last_linear.weight[0, feature] = 1


def make_clusters(*sizes):
    """Return features in tight clusters, and each image's cluster. The first two features are left for logits."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    features = torch.randn(len(sizes), WIDTH)[clusters] + 0.2 * torch.randn(len(clusters), WIDTH)
    features[:, :2] = 8
    return features, clusters


def choose(model, features, labelled, count, **options):
    candidates = np.setdiff1d(np.arange(len(features)), labelled)
    chosen = choose_images(model, features.__getitem__, candidates, np.array(labelled, int), count, **options)
    return [index for index, _ in chosen]


def test_a_first_batch_takes_one_image_of_each_cluster_before_any_outlier():
    features, clusters = make_clusters(60, 30, 12, 6, 1, 1)
    features[clusters == 5, 0] = 0  # the untrained head's opinion must not count
    assert clusters[choose(make_model(), features, [], 4)].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_clusters_that_have_labels_are_passed_over(task):
    features, clusters = make_clusters(40, 40, 10, 10)
    assert sorted(clusters[choose(make_model(task), features, [0, 1, 40, 41], 2)]) == [2, 3]


@pytest.mark.parametrize(("task", "classes"), [("multiclass", "ab"), ("multilabel", "a")])
def test_a_small_uncertain_cluster_comes_before_a_large_certain_one(task, classes):
    features, clusters = make_clusters(10, 50, 10)
    features[clusters == 2, 0] = 0.1
    assert clusters[choose(make_model(task, classes), features, [0, 1], 1)].tolist() == [2]


def test_uncertainty_is_measured_from_a_labels_own_threshold():
    features, clusters = make_clusters(10, 10, 10)
    features[clusters == 1, 0] = 0
    features[clusters == 2, 0] = 6
    model = make_model("multilabel", "a")
    model.architecture.temperature = 2.0
    model.architecture.thresholds = [0.95]  # a logit of 3
    assert clusters[choose(model, features, [0, 1], 1)].tolist() == [2]


def test_uncertainty_counts_for_nothing_while_every_labelled_image_has_its_own_class():
    features, clusters = make_clusters(10, 50, 10)
    features[clusters == 2, 0] = 0.1
    features[1, 0] = -8
    assert clusters[choose(make_model(), features, [0, 1], 1)].tolist() == [1]


def test_a_refitted_head_with_other_classes_and_features_replaces_the_models():
    features, clusters = make_clusters(10, 20, 20)
    features[clusters == 1, 0] = 0
    features[clusters == 2, 1] = 0
    model = make_model()
    head = Head(HeadSettings(), [Tap("", "vector", "avg", 50)] * 2, 3, False)
    point_at_feature(head, 1)
    assert clusters[choose(model, features, [0, 1], 1)].tolist() == [1]
    assert clusters[choose(model, features[:, :100], [0, 1], 1, head=head)].tolist() == [2]
    assert head.training


def test_the_quick_update_of_the_gains_agrees_with_their_definition():
    points = nn.functional.normalize(torch.randn(43, 5))
    weights = torch.rand(40)
    positions, gains = selection._cover_greedily(points[:40], weights, points[40:], 15)

    def measure_coverage(chosen):
        return float(weights @ (-torch.cdist(points[:40], points[[40, 41, 42, *chosen]]).square()).exp().amax(dim=1))

    for step, gain in enumerate(gains):
        best = max(measure_coverage([*positions[:step], position]) for position in range(40))
        assert measure_coverage(positions[: step + 1]) == pytest.approx(best, abs=1e-4)
        assert gain == pytest.approx(best - measure_coverage(positions[:step]), abs=1e-4)


def test_a_large_pool_is_read_in_small_batches_and_its_few_uncertain_images_are_found():
    prototypes, _ = make_clusters(1, 1, 1)
    prototypes[2, 0] = 0
    prototypes[:2, 0] = 30
    clusters = np.ones(100_000, int)
    clusters[:2] = 0
    clusters[50_000:50_300] = 2
    batch_sizes = Counter()

    def read(indices):
        batch_sizes[len(indices)] += 1
        return prototypes[clusters[indices]]

    ((index, _),) = choose_images(make_model(), read, np.arange(2, len(clusters)), np.arange(2), 1)
    assert clusters[index] == 2
    assert max(batch_sizes) <= 1000


def test_later_shortlists_know_the_earlier_choices(monkeypatch):
    monkeypatch.setattr(selection, "_SHORTLIST_SIZE", 60)
    monkeypatch.setattr(selection, "_CHOICES_PER_SHORTLIST", 2)
    features, clusters = make_clusters(*[20] * 6)
    chosen = choose_images(make_model(), features.__getitem__, np.arange(120), NOTHING, 500)
    indices, scores = map(list, zip(*chosen, strict=True))
    assert sorted(clusters[indices[:6]]) == list(range(6))
    assert sorted(indices) == list(range(120))
    assert scores == sorted(scores, reverse=True)
    assert choose(make_model(), features, [], 6) == indices[:6]
    assert choose(make_model(), features, [], 6, seed=1) != indices[:6]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_few_and_equal_images_get_finite_scores(count):
    chosen = choose_images(make_model(), torch.ones(3, WIDTH).__getitem__, np.arange(count), NOTHING, 5)
    assert sorted(index for index, _ in chosen) == list(range(count))
    assert all(0 <= score <= 1 for _, score in chosen)


def test_new_images_are_no_copies_of_labelled_ones_or_of_each_other():
    rows = np.random.default_rng(0).integers(20, 200, (7, DESCRIPTOR_BYTES), np.uint8)
    rows[1] = rows[0] + 5  # brightened
    rows[2] = rows[0]
    rows[4] = rows[3] + 5
    descriptors = Descriptors(np.array([10, 11, 10, 13, 14, 15, 16], np.uint64), rows.__getitem__)
    assert list_new_images(descriptors, np.array([6, 1, 2, 4, 3, 5]), np.array([0])).tolist() == [6, 4, 5]
    assert list_new_images(descriptors, np.array([1, 2]), NOTHING).tolist() == [1]
    assert list_new_images(descriptors, NOTHING, NOTHING).tolist() == []
