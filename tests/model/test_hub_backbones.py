"""Backbones from the Hugging Face Hub: the input that each family expects, repositories of timm, and revisions."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from kit import changed, scene, summary, tiny_transformers_folder
from safetensors.torch import save_file

import finetune
from finetune.inference.saved_model import save_model
from finetune.model.backbones.loading import rebuild_backbone

SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SIZE = {"height": 32, "width": 32}


def mobilevit():
    config = transformers.MobileViTConfig(image_size=32, hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7)
    return transformers.MobileViTModel(config), transformers.MobileViTImageProcessor(crop_size=SIZE)


def efficientnet(**processor):
    config = transformers.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128)
    return transformers.EfficientNetModel(config), transformers.EfficientNetImageProcessor(size=SIZE, **processor)


def vit(**processor):
    model = transformers.ViTModel(transformers.ViTConfig(intermediate_size=32, **SMALL_VIT))
    return model, transformers.ViTImageProcessor(size=SIZE, **processor)


FAMILIES = {
    "mobilevit": mobilevit,
    "efficientnet": lambda: efficientnet(image_mean=[0.485, 0.456, 0.406], image_std=[0.478, 0.473, 0.474]),
    "efficientnet with an offset": lambda: efficientnet(rescale_offset=True, rescale_factor=2 / 255, include_top=False),
    "vit": vit,
    "vit on raw pixels": lambda: vit(do_rescale=False, do_normalize=False),
}


def published(model, processor):
    model.save_pretrained("hub")
    processor.save_pretrained("hub")
    return "hf/hub"


def first_layers_input(model, pixels):
    seen = []
    first = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    with first.register_forward_pre_hook(lambda _module, args: seen.append(args[0])):
        model.eval()(pixels)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_backbone_gets_what_its_own_image_processor_gives(family):
    original, processor = FAMILIES[family]()
    model = finetune.TransferLearningModel(published(original, processor), 3)
    picture = scene(np.random.default_rng(0), (32, 32))
    own_input = processor(picture, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    expected = first_layers_input(original, own_input)

    save_model(model, Path("run"))
    shutil.rmtree("hub")
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    for network in (model, finetune.load("run")):
        torch.testing.assert_close(first_layers_input(network, pixels), expected, atol=1e-4, rtol=1e-4)


def test_a_model_that_was_saved_without_that_check_keeps_its_input_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr("finetune.utils.console._warned", set())
    save_model(finetune.TransferLearningModel(published(*mobilevit()), 3), Path("run"))
    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    as_bgr = first_layers_input(finetune.load("run"), pixels)
    assert "wrong input" not in capsys.readouterr().err

    saved = json.loads(Path("run/model.json").read_text())
    del saved["backbone"]["arguments"]["bgr"]
    Path("run/model.json").write_text(json.dumps(saved))
    assert torch.equal(first_layers_input(finetune.load("run"), pixels), as_bgr.flip(1))
    assert "wrong input" in capsys.readouterr().err


def test_vit_mae_sees_every_patch_in_its_place(fit, cli):
    original = transformers.ViTMAEModel(transformers.ViTMAEConfig(intermediate_size=32, **SMALL_VIT)).eval()
    name = published(original, transformers.ViTImageProcessor(size=SIZE))
    backbone = finetune.TransferLearningModel(name, 3).feature_extractor
    images = torch.randn(2, 3, 32, 32)
    original.config.mask_ratio = 0.0
    expected = original(images, noise=torch.arange(16.0).expand(2, 16)).last_hidden_state
    assert expected.shape == (2, 17, 16)
    torch.testing.assert_close(backbone(images), expected, atol=1e-5, rtol=1e-4)

    assert fit("--model.backbone", name, "--model.pretrained=true", "--data.image_size=[24,40]").status == 0
    classifier = finetune.load("run")
    assert torch.equal(classifier(images), classifier(images))
    assert cli("export", "run", "--format=pt2").status == 0


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda pixels: pixels - pixels.mean(dim=(1, 2, 3), keepdim=True), "more than scale and shift"),
        (lambda pixels: pixels.mean(dim=1, keepdim=True).expand_as(pixels), "more than scale and shift"),
        (lambda pixels: pixels.flatten(2), "another shape"),
    ],
    ids=["each image's own mean", "grey", "flattened"],
)
def test_a_processor_that_we_cannot_match_is_refused(change, why, monkeypatch):
    name = published(*vit())
    process = transformers.ViTImageProcessor.__call__
    monkeypatch.setattr(
        transformers.ViTImageProcessor,
        "__call__",
        lambda *args, **options: {"pixel_values": change(process(*args, **options)["pixel_values"])},
    )
    with pytest.raises(finetune.InputError, match=why):
        finetune.TransferLearningModel(name, 3)


def test_a_family_with_no_processor_class_goes_by_its_published_mean_and_std():
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(intermediate_size=32, **SMALL_VIT)).save_pretrained(
        "hub"
    )
    Path("hub/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.1] * 3, "image_std": [0.3] * 3, "size": 32})
    )
    assert finetune.TransferLearningModel("hf/hub", 3).architecture.backbone.std == [0.3] * 3


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "needs code from its"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "is quantised"),
        (
            "preprocessor_config.json",
            {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}},
            "has an image processor of its own",
        ),
    ],
    ids=["model", "quantiser", "processor"],
)
def test_a_repositorys_own_code_is_never_run(file, settings, words, monkeypatch):
    name = published(*vit())
    Path("hub/own.py").write_text("import pathlib; pathlib.Path('ran').touch()")
    Path("hub", file).write_text(json.dumps(json.loads(Path("hub", file).read_text()) | settings))
    monkeypatch.setattr("builtins.input", lambda _prompt: "y")
    with pytest.raises(finetune.InputError, match=words):
        finetune.TransferLearningModel(name, 3)
    assert not Path("ran").exists()


OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """An offline Hub cache with the repository owner/name. Its main is at the commit NEW, and its tag v1 at OLD."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub-cache/models--owner--name"
    (repository / "refs").mkdir(parents=True)
    for reference, commit in (("main", NEW), ("v1", OLD)):
        (repository / "refs" / reference).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "README.md").write_text("---\nlicense: mit\n---\n")
    return repository / "snapshots"


@pytest.mark.parametrize(("revision", "layers"), [("", 3), ("@v1", 2), (f"@{OLD}", 2)])
def test_a_revision_of_a_transformers_model_is_pinned(revision, layers, snapshots, fit, cli):
    tiny_transformers_folder(snapshots / OLD, layers=2)
    tiny_transformers_folder(snapshots / NEW, layers=3)
    done = fit(f"--model.backbone=hf/owner/name{revision}", "--model.pretrained=true")
    assert done.status == 0, done.err
    assert summary()["backbone"] == f"hf/owner/name{revision}"
    assert summary()["licence"] == "mit"
    assert finetune.load("run").feature_extractor.config.num_hidden_layers == layers
    assert cli("fit", "--resume=run", "--trainer.max_epochs=4").status == 0


@pytest.mark.parametrize(("revision", "commit"), [("", NEW), ("@v1", OLD)])
def test_a_timm_repository_loads_and_its_run_needs_it_no_more(revision, commit, snapshots, fit, cli):
    states = {}
    for each in (OLD, NEW):
        states[each] = timm.create_model("test_vit", depth=2, img_size=48, num_classes=7).state_dict()
        save_file(states[each], snapshots / each / "model.safetensors")
        described = {"input_size": [3, 48, 48], "fixed_input_size": True, "mean": [0.1] * 3, "std": [0.2] * 3}
        described |= {"classifier": "head", "first_conv": "patch_embed.proj"}
        config = {"architecture": "test_vit", "num_classes": 7, "model_args": {"depth": 2}, "pretrained_cfg": described}
        (snapshots / each / "config.json").write_text(json.dumps(config))
    done = fit(f"--model.backbone=hf-hub:owner/name{revision}", "--model.pretrained=true")
    assert done.status == 0, done.err
    assert summary()["backbone"] == f"hf-hub:owner/name{revision}"
    assert summary()["licence"] == "mit"

    shutil.rmtree(snapshots)
    classifier = finetune.load("run")
    assert not changed(classifier.feature_extractor, states[commit])
    assert classifier.architecture.backbone.mean == [0.1] * 3
    assert cli("fit", "--resume=run", "--trainer.max_epochs=4").status == 0


def test_a_missing_repository_or_one_of_the_other_library_is_named(snapshots, fit):
    tiny_transformers_folder(snapshots / NEW)
    assert "write hf/owner/name" in fit("--model.backbone=hf-hub:owner/name").err
    for name in ("hf-hub:owner/name@v2", "hf/owner/name@v2"):
        assert f"could not get the weights of {name}" in fit("--model.backbone", name).err


def test_siglip_ends_in_its_attention_pooling_unless_it_was_saved_without():
    config = transformers.SiglipVisionConfig(intermediate_size=32, **SMALL_VIT)
    original = transformers.SiglipVisionModel(config).eval()
    model = finetune.TransferLearningModel(published(original, transformers.SiglipImageProcessor(size=32)), 3).eval()
    images = torch.randn(2, 3, 32, 32)
    expected = original(images)
    torch.testing.assert_close(model.features(images)[:, -config.hidden_size :], expected.pooler_output)

    info = model.architecture.backbone
    del info.arguments["pooled"]
    assert rebuild_backbone(info)(images).shape == expected.last_hidden_state.shape


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_siglip_is_fine_tuned_through_its_attention_pooling_on_a_gpu(fit):
    original = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(intermediate_size=32, **SMALL_VIT))
    name = published(original, transformers.SiglipImageProcessor(size=32))
    flags = ["--model.pretrained=true", "--model.freeze.last_blocks=2", "--data.augment=none", "--trainer.max_epochs=1"]
    done = fit("--model.backbone", name, *flags)
    assert done.status == 0, done.err
    assert summary()["hardware"]["device"] == torch.cuda.get_device_name(0)
    assert summary()["val"]["accuracy"] == 1
