"""The head and its closed-form solver."""

import numpy as np
import pytest
import torch
from kit import tiny_model
from torch import nn

import finetune
from finetune.model import linear_probe
from finetune.model.head import Head
from finetune.model.pooling import Tap
from finetune.model.tracing import noise_images


def linear_head(width, classes, non_negative=False):
    return Head(
        finetune.HeadSettings(), [Tap("", "vector", "auto", width, 0, non_negative)], classes, standardized=True
    )


def gaussians(count, width, classes=4, apart=0.3, seed=0):
    generator = torch.Generator().manual_seed(0)
    means, mixing = torch.randn(classes, width, generator=generator) * apart, torch.randn(3, width, generator=generator)
    generator.manual_seed(seed + 1)
    labels = torch.arange(count) % classes
    noise = torch.randn(count, width, generator=generator) + torch.randn(count, 3, generator=generator) @ mixing
    return means[labels] + noise, labels


def examples(features, labels):
    positions = np.arange(len(labels))
    return linear_probe.ProbeData(features.__getitem__, labels.numpy(), positions, positions)


def test_layers_follow_the_settings():
    head = tiny_model(head={"hidden": [16, 8], "activation": "gelu", "dropout": 0.2, "norm": "layer"}).fc
    hidden = [nn.Dropout, nn.Linear, nn.LayerNorm, nn.GELU]
    assert [type(each) for each in head.layers] == [*hidden, *hidden, nn.Dropout, nn.Linear]
    assert [each.out_features for each in head.layers if isinstance(each, nn.Linear)] == [16, 8, 3]


@pytest.mark.parametrize("none", [None, "none"])
def test_the_activation_can_be_left_out(none):
    assert [type(each) for each in tiny_model(head={"hidden": [4], "activation": none}).fc.layers] == [nn.Linear] * 2


@pytest.mark.parametrize("pooling", ["auto", "avg", "max", "avgmax"])
def test_pooling_of_the_last_features(pooling):
    model, images = tiny_model(head={"pooling": pooling, "features": "last"}).eval(), torch.randn(2, 3, 64, 64)
    maps = model.feature_extractor.forward_features(images)
    mean, most = maps.mean((2, 3)), maps.amax((2, 3))
    expected = {"auto": mean, "avg": mean, "max": most, "avgmax": torch.cat([mean, most], 1)}[pooling]
    torch.testing.assert_close(model.features(images), expected)


def test_token_pooling_takes_the_class_token_or_is_refused():
    model, images = (
        tiny_model("test_vit", head={"pooling": "token", "features": "last"}).eval(),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(model.features(images), model.feature_extractor.forward_features(images)[:, 0])
    with pytest.raises(finetune.InputError, match="class token"):
        tiny_model(head={"pooling": "token"})


def test_the_two_halves_compose():
    model, images = tiny_model(head={"features": "last"}).eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.fc(model.feature_extractor(images)), model(images))


def test_uint8_is_normalised_and_float_is_not():
    model, images = tiny_model().eval(), noise_images(2, (32, 32))
    torch.testing.assert_close(model(images), model((images / 255 - 0.5) / 0.5), atol=1e-4, rtol=1e-4)


def test_a_class_path_head_gets_its_widths(fit):
    done = fit("--model.head", {"class_path": "kit.OwnHead", "init_args": {"scale": 2.0}}, "--trainer.max_epochs=1")
    assert done.status == 0, done.err
    layers = finetune.load("run", trust_code=True).fc.layers
    assert (layers.scale, layers.out.in_features, layers.out.out_features) == (2.0, 96, 3)


def test_the_root_has_a_finite_gradient_at_zero():
    features = torch.tensor([[0.0, 4.0, 1e-12]], requires_grad=True)
    rooted = linear_head(3, 2, non_negative=True).standardize.root(features)
    rooted.sum().backward()
    assert features.grad.isfinite().all()
    torch.testing.assert_close(rooted, torch.tensor([[0.0, 2.0, 0.0]]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("count", "width"), [(40, 100), (1200, 10)], ids=["few rows", "many rows"])
def test_the_solution_is_the_textbook_discriminant(count, width):
    (features, labels), head = gaussians(count, width), linear_head(width, 4)
    linear_probe.fit_probe(
        head, examples(features, labels), 0, linear_probe.ProbeHyperparameters(shrinkage=0.3, sharpness=1.0)
    )

    variance = features.var(0, correction=0)
    z = ((features - features.mean(0)) / (variance + 1e-3 * variance.mean()).sqrt()).double()
    means = torch.stack([z[labels == each].mean(0) for each in range(4)])
    covariance = (z - means[labels]).T @ (z - means[labels]) / count
    weight = means @ torch.linalg.inv(covariance + 0.3 * (covariance.diagonal() + 0.02).diag())
    expected = z @ weight.T - 0.5 * (weight * means).sum(1) + np.log(0.25)
    torch.testing.assert_close(head(features).double(), expected, atol=2e-3, rtol=1e-3)


def test_cross_validation_gives_honest_confidence_where_training_rows_are_all_right():
    head, (features, labels), (new, truth) = (
        linear_head(300, 4),
        gaussians(200, 300, apart=0.12),
        gaussians(4000, 300, apart=0.12, seed=1),
    )
    linear_probe.fit_probe(head, examples(features, labels), 0)
    confidence, predicted = head(new).softmax(1).max(1)
    accuracy = (predicted == truth).float().mean()
    assert 0.5 < accuracy < 0.95
    assert abs(confidence.mean() - accuracy) < 0.08


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1, 2], [0, 0, 0, 1, 1, 1]])
def test_tiny_and_absent_classes_are_solved(labels):
    labels, head = torch.tensor(labels), linear_head(20, 3)
    features = torch.randn(3, 20)[labels] + 0.01 * torch.randn(len(labels), 20)
    features[:, 0] = 1.0  # a feature that never varies
    linear_probe.fit_probe(head, examples(features, labels), 0)
    assert head(features).isfinite().all()
    assert head(features).argmax(1).tolist() == labels.tolist()


def test_the_solver_never_asks_for_all_rows_at_once():
    (features, labels), asked = gaussians(6000, 16), []

    def fetch(positions):
        asked.append(len(positions))
        return features[positions]

    positions = np.arange(6000)
    linear_probe.fit_probe(linear_head(16, 4), linear_probe.ProbeData(fetch, labels.numpy(), positions, positions), 0)
    assert max(asked) <= 1500


def test_loosening_a_solved_head_changes_no_prediction_and_happens_once():
    (features, labels), head = gaussians(200, 30), linear_head(30, 4)
    linear_probe.fit_probe(head, examples(features, labels), 0)
    solved = head(features)
    for _ in range(2):
        linear_probe.rescale_logits(head)
        torch.testing.assert_close(head(features), 0.1 * solved, atol=1e-4, rtol=1e-4)


def test_while_the_backbone_learns_a_shift_of_the_whole_batch_does_not_reach_the_head():
    (features, _), head = gaussians(16, 30), linear_head(30, 4)
    assert not torch.allclose(head(features + 1), head(features), atol=1e-3)
    head.standardize.uses_batch_statistics = True
    torch.testing.assert_close(head(features + 1), head(features))
    assert not torch.allclose(head.eval()(features + 1), head(features), atol=1e-3)


@pytest.mark.parametrize(("non_negative", "expected"), [(True, 2.0), (False, 4.0)])
def test_a_loaded_mask_decides_which_features_are_rooted(non_negative, expected):
    head = linear_head(3, 2, non_negative=not non_negative)
    head.load_state_dict(linear_head(3, 2, non_negative=non_negative).state_dict())
    assert head.standardize.root(torch.full((1, 3), 4.0)).tolist() == [pytest.approx([expected] * 3, abs=1e-3)]


def test_out_of_fold_outputs_are_the_same_when_tuning_and_predicting_share_their_folds():
    data = examples(*gaussians(200, 20))
    head = linear_head(20, 4)
    hyperparameters = linear_probe.fit_probe(head, data, seed=0)
    shared = [outputs for _, outputs in linear_probe.predict_out_of_fold(head, data, 0)]
    fitted_anew = [outputs for _, outputs in linear_probe.predict_out_of_fold(head, data, 0, hyperparameters)]
    assert sum(map(len, shared)) == 200
    torch.testing.assert_close(shared, fitted_anew)
