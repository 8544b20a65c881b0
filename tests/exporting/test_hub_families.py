"""Each family of backbones goes into its library's own classifier, and still computes what the run's model does."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from kit import scene

from finetune.config.model import HeadSettings
from finetune.errors import InputError
from finetune.exporting.hub.folder import export_hub
from finetune.exporting.hub.for_timm import TimmModel
from finetune.exporting.hub.for_transformers import TransformersModel
from finetune.exporting.hub.linear_head import copy_head
from finetune.inference.classifier import Classifier
from finetune.model.backbones.loading import load_backbone
from finetune.model.network import Architecture
from finetune.model.structure import Structure

TOWER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
MLP = {**TOWER, "intermediate_size": 32}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CONFIGS = {
    "dinov2": TOWER,
    "dinov2_with_registers": TOWER,
    "vit": MLP,
    "deit": MLP,
    "ijepa": MLP,
    "vit_mae": MLP,
    "beit": {**MLP, "use_relative_position_bias": True},
    "clip_vision_model": MLP,
    "siglip_vision_model": MLP,
    "convnext": {**STAGES, "num_stages": 2},
    "resnet": {**STAGES, "embedding_size": 8},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
}
WIDE = (24, 48)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def make_model(backbone, size, **head):
    """Return a model whose head has random weights and statistics, on the backbone's last features."""
    if backbone in CONFIGS:
        transformers.AutoConfig.for_model(backbone, **CONFIGS[backbone]).save_pretrained("backbone")
        kind = "MobileViTImageProcessor" if backbone == "mobilevit" else "ViTImageProcessor"
        processor = {"image_processor_type": kind, "image_std": [0.2, 0.3, 0.4], "size": 32, "crop_size": 32}
        Path("backbone/preprocessor_config.json").write_text(json.dumps(processor))
        backbone = "hf/backbone"
    net, info = load_backbone(backbone, False)
    taps = Structure(net, info).taps[-1:]
    architecture = Architecture(info, HeadSettings(**head), taps, ["a", "b", "c"], True, size, temperature=0.5)
    model = Classifier(net, architecture).eval()
    model.fc.standardize.mean.normal_()
    model.fc.standardize.variance.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize(
    ("backbone", "size", "exported_size", "is_cached"),
    [
        ("dinov2", WIDE, WIDE, True),
        ("vit", (16, 64), (16, 64), True),  # as many patches as at its native size, but in another grid
        ("siglip_vision_model", (40, 56), (48, 48), False),
        ("resnet", WIDE, WIDE, True),
        ("test_vit", (32, 64), (32, 64), True),
        slow("clip_vision_model", (48, 48), (48, 48), True),
        slow("mobilevit", (64, 96), (64, 96), True),
        slow("vit", WIDE, WIDE, True),
        slow("convnext", WIDE, WIDE, False),
        slow("beit", WIDE, WIDE, False),
        slow("deit", WIDE, WIDE, True),
        slow("ijepa", WIDE, WIDE, True),
        slow("swin", (32, 48), (32, 48), True),
        slow("dinov2_with_registers", WIDE, WIDE, True),
        slow("test_convnext", (32, 64), (32, 64), True),
        slow("test_efficientnet", (32, 64), (32, 64), True),
        slow("deit_tiny_distilled_patch16_224", (224, 224), (224, 224), True),
        slow("swin_tiny_patch4_window7_224", (224, 256), (224, 256), True),
        slow("mobilenetv3_small_050", (32, 64), (32, 64), True),
        slow("dla46_c", (32, 64), (32, 64), True),
        slow("levit_128s", (224, 224), (224, 224), True),
    ],
)
def test_the_library_reloads_the_stock_features(backbone, size, exported_size, is_cached):
    model = make_model(backbone, size)
    stock = (TransformersModel if backbone in CONFIGS else TimmModel).build(model)
    assert stock.size == exported_size
    columns = stock.find_columns()
    assert (columns is not None) == is_cached

    image = scene(np.random.default_rng(0), exported_size[::-1])
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
    features = model.features(pixels)[:, columns].detach() if is_cached else stock.features(pixels)
    weight = torch.randn(3, features.shape[1]) / features.norm()
    stock.set_output_layer(weight, torch.ones(3))
    Path("hub").mkdir()
    stock.save(Path("hub"), None)
    outputs = stock.load(Path("hub")).compute_outputs([image])
    torch.testing.assert_close(outputs, features @ weight.T + 1, atol=1e-3, rtol=0)


def test_a_family_without_a_classifier_class_is_refused():
    with pytest.raises(InputError, match="no image classification class for vit_mae"):
        TransformersModel.build(make_model("vit_mae", (32, 32)))


def test_a_class_with_layers_that_would_stay_random_is_refused():
    model = make_model("test_resnet", (32, 32))
    del model.feature_extractor.layer4
    with pytest.raises(InputError, match=r"no weights for \(layer4"):
        TimmModel.build(model)


@pytest.mark.parametrize("backbone", ["dinov2", slow("test_vit")])
def test_a_head_that_the_class_can_express_is_copied_without_data(backbone):
    model = make_model(backbone, (32, 48))
    image = scene(np.random.default_rng(0), (48, 32))
    image.save("photo.png")
    lines = export_hub(model, Path("bare.ckpt"), Path("hub"), images=["photo.png"], max_drop=0.0)

    assert "so it was copied" in lines[1]
    assert any(line.startswith("--max_drop has no effect") for line in lines)
    stock = (TransformersModel if backbone in CONFIGS else TimmModel).build(model)
    expected = list(model.predict(image)[0].probabilities.values())
    assert stock.load(Path("hub")).predict([image])[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        ("test_resnet", {}),  # it takes square roots
        ("vit", {}),  # it reads the mean of the patches as well as the class token
        ("dinov2", {"hidden": [4]}),
        ("dinov2", {"class_path": "kit.OwnHead"}),
    ],
)
def test_any_other_head_is_not_copied(backbone, head):
    model = make_model(backbone, (32, 32), **head)
    columns = (TransformersModel if backbone in CONFIGS else TimmModel).build(model).find_columns()
    assert columns is not None
    assert copy_head(model, columns) is None
