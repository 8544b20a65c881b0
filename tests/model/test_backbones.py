"""One contract for every family of backbones, and the ways of getting weights."""

from functools import partial
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from kit import OwnBackbone, changed, snapshot, tiny_data, tiny_model, tiny_transformers_folder, trainer
from safetensors.torch import save_file

import finetune
from finetune.cache.frozen_pass import FrozenPart
from finetune.inference.saved_model import save_model
from finetune.model.backbones.loading import load_backbone
from finetune.model.engine import Engine
from finetune.model.tracing import noise_images

# The width of the backbone's output, and its last real block.
FAMILIES = {
    "resnet18": (512, "layer4.1"),
    "densenet121": (1024, "features.denseblock4"),
    "vgg11_bn": (4096, "features.25"),
    "mobilenetv3_small_050": (1024, "blocks.4.2"),
    "efficientnet_b0": (1280, "blocks.6.0"),
    "regnetx_002": (368, "s4.b7"),
    "convnext_atto": (320, "stages.3.blocks.1"),
    "vit_tiny_patch16_224": (192, "blocks.11"),
    "swin_tiny_patch4_window7_224": (768, "layers.3.blocks.1"),
    "inception_v3": (2048, "Mixed_7c"),
    "torchvision/resnet18": (512, "layer4.1"),
    "torchvision/densenet121": (1024, "features.denseblock4"),
    "torchvision/vgg11": (4096, "features.18"),
    "torchvision/mobilenet_v3_small": (1024, "features.11"),
    "torchvision/efficientnet_b0": (1280, "features.7.0"),
    "torchvision/regnet_x_400mf": (400, "trunk_output.block4.block4-11"),
    "torchvision/convnext_tiny": (768, "features.7.2"),
    "torchvision/vit_b_32": (768, "encoder.layers.encoder_layer_11"),
    "torchvision/swin_t": (768, "features.7.1"),
    "torchvision/inception_v3": (2048, "Mixed_7c"),
    "torchvision/googlenet": (1024, "inception5b"),
    "torchvision/squeezenet1_1": (512, "features.12"),
}


class NarrowVggLinear(torch.nn.Linear):
    """A Linear that has 64 units between VGG's first two fully connected layers, in place of 4,096."""

    def __init__(self, in_features, out_features):
        narrowed = {(25088, 4096): (25088, 64), (4096, 4096): (64, 4096)}
        shape = (in_features, out_features)
        super().__init__(*narrowed.get(shape, shape))


def narrow_vgg(monkeypatch):
    """Drop 117 million weights that take most of a minute to draw and save. Every layer and the output width stay."""
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, mlp_ratio=64 / 4096))
    layers = vars(torch.nn) | {"Linear": NarrowVggLinear}
    monkeypatch.setattr(torchvision.models.vgg, "nn", SimpleNamespace(**layers))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "vit_b_32" in name else ()) for name in FAMILIES]
)
def test_contract(name, tmp_path, monkeypatch):
    if "vgg" in name:
        narrow_vgg(monkeypatch)
    model = tiny_model(name, freeze={"last_blocks": 1})
    net, (width, last_block) = model.feature_extractor, FAMILIES[name]
    assert (model.fc.taps[-1].width, model.freeze_plan.blocks[-1].name) == (width, last_block)
    assert len(model.fc.taps) >= 4, "features come from several depths"
    assert sorted(each for block in model.freeze_plan.blocks for each in block.tensors) == sorted(
        [name for name, _ in (*net.named_parameters(), *net.named_buffers())]
    )

    size = model.architecture.image_size = model.freeze_plan.structure.automatic_size(net, aspect=1.5, scale=0.45)
    prefix = model.freeze_plan.frozen_blocks(0)
    taps = model.fc.taps
    assert FrozenPart(model, taps, size, Engine("32", torch.enable_grad), prefix).resumes_exactly()

    images, before = noise_images(2, size), snapshot(net)
    model.train()
    torch.nn.functional.cross_entropy(model(images), torch.tensor([0, 1])).backward()
    assert all(each.grad is not None for each in net.parameters() if each.requires_grad)
    torch.optim.Adam([each for each in net.parameters() if each.requires_grad], eps=1e-30).step()
    moved = changed(net, before)
    assert moved <= set(model.freeze_plan.blocks[-1].tensors)
    assert any(each.startswith(f"{last_block}.") for each in moved)

    save_model(model, tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(finetune.load(tmp_path)(images), model.eval()(images))
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize("name", ["resnet18", "inception_v3"])
def test_torchvision_weights_come_from_its_cache_and_give_its_own_features(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = torchvision.models.get_model_weights(name).DEFAULT
    extra = {"init_weights": False, "transform_input": True} if name == "inception_v3" else {}
    original = torchvision.models.get_model(name, **extra).eval()
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), tmp_path / "hub" / "checkpoints" / weights.url.rpartition("/")[2])

    model = finetune.TransferLearningModel(f"torchvision/{name}", 3)
    save_model(model, tmp_path / "run")
    images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        for each in (model.eval(), finetune.load(tmp_path / "run")):
            torch.testing.assert_close(original.fc(each.feature_extractor(images)), original(images))
    assert model.architecture.backbone.size == list(weights.transforms().crop_size) * 2


@pytest.mark.parametrize(
    ("name", "fetcher"),
    [
        ("resnet18", "timm.models._builder.load_state_dict_from_hf"),
        ("torchvision/resnet18", "torchvision.models._api.load_state_dict_from_url"),
        ("hf/facebook/dinov2-small", "transformers.AutoConfig.from_pretrained"),
    ],
)
def test_a_failed_download_says_what_to_do(name, fetcher, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(fetcher, offline)
    with pytest.raises(finetune.InputError, match=r"no route to host.*\n.*model\.pretrained"):
        finetune.TransferLearningModel(name, 3)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_local_weights_file_is_loaded_whole(suffix, tmp_path):
    state, path = timm.create_model("test_resnet").state_dict(), tmp_path / f"weights{suffix}"
    wrapped = {"state_dict": {f"module.{name}": tensor for name, tensor in state.items()}}
    torch.save(wrapped, path) if suffix == ".pt" else save_file(state, path)
    assert not changed(finetune.TransferLearningModel("test_resnet", 3, pretrained=path).feature_extractor, state)


@pytest.mark.parametrize(("other", "complaint"), [("resnet34", "left over"), ("test_resnet", "another shape")])
def test_weights_of_another_network_are_refused(other, complaint, tmp_path):
    torch.save(timm.create_model(other).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(finetune.InputError, match=complaint):
        finetune.TransferLearningModel("resnet18", 3, pretrained=tmp_path / "weights.pt")


def test_preprocessing_and_licence_come_from_the_weights():
    info = tiny_model("test_vit").architecture.backbone
    assert (info.mean, info.size, info.licence) == ([0.5, 0.5, 0.5], [160, 160], "apache-2.0")
    assert tiny_model(OwnBackbone()).architecture.backbone.std == [0.25, 0.25, 0.25]


def test_a_size_is_moved_to_whole_patches_and_says_so(photos, capsys):
    model = tiny_model("test_vit")
    trainer(max_epochs=1).fit(model, tiny_data(photos, image_size=[35, 60]))
    assert model.architecture.image_size == (32, 64)
    assert "using [32, 64]" in capsys.readouterr().err


def test_a_size_that_the_backbone_cannot_take_is_refused_before_training(photos):
    with pytest.raises(finetune.InputError, match=r"does not take images of 64 x 64.*\n.*224 x 224"):
        trainer().fit(tiny_model("torchvision/vit_b_32"), tiny_data(photos, image_size=64))


def test_the_automatic_size_keeps_the_datas_shape_and_the_backbones_pixel_count(photos):
    model = tiny_model()
    trainer(max_epochs=0).fit(model, tiny_data(photos, image_size="auto"))
    assert model.architecture.image_size == (144, 192)


@pytest.mark.parametrize("kind", ["dinov2", "vit"])
def test_a_transformers_backbone_freezes_caches_and_loads_offline(kind, photos, tmp_path, capsys):
    name = tiny_transformers_folder(tmp_path / "hub", kind)
    model = {"freeze": {"last_blocks": 2}, "head": {"solve": False}, "optimizer": {"lr": 1e-4}}
    done = finetune.fit(
        photos, backbone=name, model=model, data={"views": 1, "image_size": [24, 40]}, trainer={"max_epochs": 2}
    )
    table = [line.split() for line in capsys.readouterr().err.splitlines() if line.startswith(("encoder.", "layers."))]
    assert [(row[2], row[4]) for row in table] == [("no", "yes")] * 2 + [("yes", "no")] * 2

    (tmp_path / "hub").rename(tmp_path / "gone")
    trained, images = (
        finetune.TransferLearningModel.load_from_checkpoint(done.path / "checkpoints/best.ckpt"),
        noise_images(2, (24, 40)),
    )
    classifier = finetune.load(done.path)
    torch.testing.assert_close(classifier(images), trained.eval()(images))
    assert classifier.architecture.backbone.mean == [0.4, 0.5, 0.6]


def test_a_class_path_backbone_is_imported_on_loading_only_if_trusted(fit, cli, photos):
    done = fit("--model.backbone", {"class_path": "kit.OwnBackbone", "init_args": {"width": 6}})
    assert done.status == 0, done.err
    assert "--trust_code" in done.out
    refused = cli("predict", "run", photos / "red")
    assert (refused.status, "kit.OwnBackbone" in refused.err) == (2, True)
    for way in (["run"], ["--ckpt_path=run/checkpoints/best.ckpt"]):
        assert "--trust_code" in cli("test", *way, "--data.test", photos).err
        assert cli("test", *way, "--data.test", photos, "--config=run/config.yaml").status == 0
    assert cli("predict", "run", photos / "red", "--trust_code").out.count(" red ") == 14
    assert finetune.load("run", trust_code=True).feature_extractor.stem.out_channels == 6


def test_a_backbone_given_as_an_object_is_asked_for_again(photos):
    done = finetune.fit(photos, backbone=OwnBackbone())
    with pytest.raises(finetune.InputError, match="backbone="):
        finetune.load(done.path)
    assert finetune.load(done.path, backbone=OwnBackbone()).predict(photos / "red/0-0.png")[0].label == "red"


def test_densenets_published_names_are_understood(tmp_path):
    state = torchvision.models.densenet121().state_dict()
    published = {
        name.replace(".norm1.", ".norm.1.").replace(".conv2.", ".conv.2."): each for name, each in state.items()
    }
    torch.save(published, tmp_path / "weights.pth")
    assert not changed(load_backbone("torchvision/densenet121", tmp_path / "weights.pth")[0], state)


def test_a_weight_cache_that_cannot_be_written_is_not_blamed_on_the_connection(monkeypatch):
    def denied(*_, **__):
        raise PermissionError(13, "Permission denied", "/cache/huggingface/hub")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", denied)
    with pytest.raises(finetune.InputError, match=r"stored in /cache/huggingface/hub: Permission denied.\nSet XDG"):
        finetune.TransferLearningModel("test_resnet", 3)


def test_last_blocks_of_one_point_zero_says_that_it_is_one_block(capsys):
    as_count = tiny_model(freeze={"last_blocks": 1})
    assert "is one block" not in capsys.readouterr().err
    as_float = tiny_model(freeze={"last_blocks": 1.0})
    assert "1.0 is one block" in capsys.readouterr().err
    assert as_float.freeze_plan.trainable_names(0) == as_count.freeze_plan.trainable_names(0)
