"""The linear probe adapts to the data: which features it uses, and which kind of model."""

import numpy as np
import pytest
import torch

from finetune import HeadSettings
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap
from finetune.tasks import MULTICLASS, REGRESSION, logistic
from finetune.tasks.closed_forms import LinearDiscriminant, Member

EARLY = 600
TAPS = [Tap("early", "channels_first", "auto", EARLY), Tap("", "tokens", "auto", 20, special_tokens=1)]
CLASS_TOKEN = slice(EARLY, EARLY + 10)


def sample(count, informative, apart):
    """Four classes that differ only in the `informative` features."""
    labels = torch.arange(count) % 4
    features = torch.randn(count, EARLY + 20)
    means = torch.randn(4, informative.stop - informative.start, generator=torch.Generator().manual_seed(0))
    features[:, informative] += apart * means[labels]
    return features, labels


def fit(features, labels, hyperparameters=None, task=MULTICLASS, outputs=4):
    head = Head(HeadSettings(), TAPS, outputs, True, task).eval()
    indices = np.arange(len(labels))
    data = linear_probe.ProbeData(features.__getitem__, labels.numpy(), indices, indices)
    return head, linear_probe.fit_probe(head, data, 0, hyperparameters)


def accuracy(head, features, labels):
    return float((head(features).argmax(1) == labels).float().mean())


def test_useless_depths_do_not_drown_the_class_token():
    train, test = sample(80, CLASS_TOKEN, 0.9), sample(2000, CLASS_TOKEN, 0.9)
    on_every_depth, _ = fit(*train, linear_probe.ProbeHyperparameters(shrinkage=3.0, sharpness=1.0))
    assert accuracy(fit(*train)[0], *test) > accuracy(on_every_depth, *test) + 0.1


def test_early_depths_are_used_where_they_hold_the_signal():
    train, test = sample(200, slice(0, EARLY), 0.25), sample(2000, slice(0, EARLY), 0.25)
    assert accuracy(fit(*train)[0], *test) > 0.9


def test_stored_hyperparameters_give_the_same_probe_again():
    train = sample(80, CLASS_TOKEN, 0.9)
    head, hyperparameters = fit(*train)
    assert [member["is_logistic"] for member in hyperparameters.members] == [False, False, True]
    assert torch.equal(fit(*train, hyperparameters)[0](train[0]), head(train[0]))


def test_regression_chooses_its_features_too():
    features = torch.randn(100, EARLY + 20)
    _, hyperparameters = fit(features, features[:, CLASS_TOKEN].sum(1, keepdim=True), task=REGRESSION, outputs=1)
    assert [(member["start"], member["stop"]) for member in hyperparameters.members] == [(EARLY, EARLY + 10)]


@pytest.mark.parametrize("count", [40, 700], ids=["few rows", "many rows"])
def test_lda_on_a_range_equals_lda_on_those_features_alone(count):
    features, labels = sample(count, CLASS_TOKEN, 1)
    indices = np.arange(count)
    whole = LinearDiscriminant(features.__getitem__, labels, indices, 4, False)
    alone = LinearDiscriminant(features[:, CLASS_TOKEN].__getitem__, labels, indices, 4, False)
    torch.testing.assert_close(whole.solve(Member(EARLY, EARLY + 10, 0.3)), alone.solve(Member(0, 10, 0.3)))


def test_the_logistic_regression_is_at_its_optimum():
    features, labels = sample(200, CLASS_TOKEN, 0.5)
    weight, bias = logistic.fit_logistic_regression(features.__getitem__, labels, np.arange(200), 4, CLASS_TOKEN, 30)
    weight = weight.clone().requires_grad_()
    loss = torch.nn.functional.cross_entropy(features[:, CLASS_TOKEN] @ weight.T + bias, labels, reduction="sum")
    (loss + 15 * weight.square().sum()).backward()
    assert weight.grad.abs().max() < 0.05


def test_a_million_images_get_no_logistic_regression():
    members = MULTICLASS.list_probe_members([(0, 3072), (2304, 2688)], 1_000_000, 100)
    assert not any(member.is_logistic for member in members)


def test_lda_on_many_features_still_predicts_a_rare_class():
    features, labels = sample(400, slice(0, EARLY), 0.3)
    kept = (labels != 0) | (torch.arange(400) < 12)  # three images of the first class
    head, _ = fit(features[kept], labels[kept], linear_probe.ProbeHyperparameters(shrinkage=3.0, sharpness=1.0))
    new, truth = sample(2000, slice(0, EARLY), 0.3)
    assert accuracy(head, new[truth == 0], truth[truth == 0]) > 0.6
    assert accuracy(head, new[truth != 0], truth[truth != 0]) > 0.85
