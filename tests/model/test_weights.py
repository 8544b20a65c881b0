"""The forms in which people save a backbone's weights."""

import argparse
import os
import zipfile
from collections import defaultdict, deque
from datetime import datetime
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from kit import OwnBackbone, changed, tiny_transformers_folder
from pytorch_lightning.utilities import AttributeDict

from finetune import InputError
from finetune.model.backbones.loading import load_backbone

OWN = "kit.OwnBackbone"


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def load(content, backbone=OWN, selector=""):
    torch.save(content, "weights.pt")
    module, _ = load_backbone(backbone, f"weights.pt{selector}")
    return module


SETTINGS = {
    "args": argparse.Namespace(out=Path("runs"), data=PureWindowsPath("C:/data")),
    "metrics": [np.float64(0.9), np.int64(3), np.eye(2), np.array(["a"]), np.zeros(0), datetime(2024, 1, 1)],
    "history": defaultdict(list, loss=[0.5], recent=deque([0.5, 0.4], maxlen=2)),
    "torch_version": torch.__version__,
    "hyper_parameters": AttributeDict(lr=0.1, steps=range(3), loss=torch.nn.CrossEntropyLoss(torch.ones(2))),
}
FORMS = {
    "settings": lambda state: {"epoch": 0, "state_dict": state, **SETTINGS},
    "wrappers": lambda state: under("_orig_mod.module.", state),
    "attribute": lambda state: {"state_dict": under("backbone.", state)},
    "loss": lambda state: {"state_dict": under("model.", state) | {"criterion.weight": torch.ones(3)}},
    "nested": lambda state: {"nets": {"encoder": under("module.net.0.", state)}},
    "ema_only": lambda state: {"state_dict_ema": state},
    "beside_a_number": lambda state: state | {"epoch": 3},
    "inner_wrapper": lambda state: {key.replace("blocks.", "blocks.module."): value for key, value in state.items()},
    "identical_twice": lambda state: under("student.", state) | under("teacher.", state),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_checkpoint_loads(form):
    state = OwnBackbone().state_dict()
    assert not changed(load(FORMS[form](state)), state)


@pytest.mark.parametrize("backbone", ["test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_a_classifier_inside_a_lightning_checkpoint_loads_and_says_what_matched(backbone, capsys):
    network = timm.create_model(backbone) if "/" not in backbone else torchvision.models.shufflenet_v2_x0_5()
    state = network.state_dict()
    assert not changed(load(FORMS["loss"](state), backbone), state)
    assert capsys.readouterr().err == (
        f"model.pretrained: loaded {len(state) - 2} tensors from weights.pt (entry 'state_dict', prefix 'model.'). "
        "Left out: model.fc.bias, model.fc.weight, criterion.weight.\n"
    )


def test_a_transformers_classifier_loads_from_under_a_prefix():
    backbone = tiny_transformers_folder("hub", kind="vit", layers=1)
    network = transformers.ViTForImageClassification(transformers.ViTConfig.from_pretrained("hub"))
    assert not changed(load(FORMS["loss"](network.state_dict()), backbone), network.vit.state_dict())


@pytest.mark.parametrize(("layers", "complaint"), [(1, "lack"), (3, "left over")])
def test_a_transformers_network_of_another_depth_is_refused(layers, complaint):
    backbone = tiny_transformers_folder("hub", kind="vit", layers=2)
    config = transformers.ViTConfig.from_pretrained("hub", num_hidden_layers=layers)
    state = transformers.ViTForImageClassification(config).state_dict()
    with pytest.raises(InputError, match=complaint):
        load(FORMS["attribute"](state), backbone)


def test_a_deeper_network_is_refused_under_any_prefix():
    state = OwnBackbone().state_dict() | {"blocks.4.conv.bias": torch.ones(8)}
    with pytest.raises(InputError, match=r"prefix 'backbone.'\n  left over: blocks.4.conv.bias"):
        load(FORMS["attribute"](state))


def test_numpy_1_values_are_skipped():
    state = OwnBackbone().state_dict()
    torch.save({"net": state, "best": np.float32(1), "all": np.ones(2)}, "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    module, _ = load_backbone(OWN, "old.pt")
    assert not changed(module, state)


@pytest.mark.parametrize("is_nested", [False, True])
def test_student_and_teacher_need_a_choice(is_nested):
    student = OwnBackbone().state_dict()
    teacher = OwnBackbone().state_dict()
    content = {"state_dict": under("student.", student) | under("teacher.", teacher)}
    if is_nested:
        content = {"student": under("module.", student), "teacher": teacher}
    with pytest.raises(InputError, match=r"2 different sets(.|\n)*weights.pt#"):
        load(content)
    assert not changed(load(content, selector="#student"), student)
    assert not changed(load(content, selector="#teacher"), teacher)
    with pytest.raises(InputError, match="no entry or prefix 'pupil'"):
        load(content, selector="#pupil")


def test_the_main_entry_wins_over_an_ema_with_a_warning(capsys):
    trained = OwnBackbone().state_dict()
    content = {"state_dict_ema": OwnBackbone().state_dict(), "state_dict": trained}
    assert not changed(load(content), trained)
    assert "To use them, give weights.pt#state_dict_ema" in capsys.readouterr().err


class MakesAFolder:
    def __reduce__(self):
        return os.makedirs, ("made",)


def test_code_in_a_file_is_named_and_not_run():
    with pytest.raises(InputError, match=r"it holds os\.makedirs"):
        load({"state_dict": OwnBackbone().state_dict(), "extra": MakesAFolder()})
    assert not Path("made").exists()


def test_the_programs_own_allowed_types_stay_as_they_were():
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load(FORMS["settings"](OwnBackbone().state_dict()))
        assert set(torch.serialization.get_safe_globals()) == before
