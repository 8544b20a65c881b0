"""`freeze`, `unfreeze` and `frozen` on plain modules."""

import copy
import io

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import changed, snapshot, tiny_model
from torch import nn

import finetune
from finetune.model.names import match_prefix


def small_net():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    )


def train_once(net):
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
    net.train()
    (net(torch.randn(16, 4, requires_grad=True)) - torch.randn(16, 4)).square().sum().backward()
    optimizer.step()


def flags_and_modes(net):
    return [each.requires_grad for each in net.parameters()], [each.training for each in net.modules()]


BN_WEIGHTS, BN_STATS = {"weight", "bias"}, {"running_mean", "running_var", "num_batches_tracked"}


@pytest.mark.parametrize(
    ("arguments", "moving"),
    [
        ({}, {}),
        ({"train_bn": True}, {"1": BN_WEIGHTS | BN_STATS, "3.1": BN_WEIGHTS | BN_STATS}),
        ({"train_bn": True, "bn_stats": True}, {"1": BN_WEIGHTS, "3.1": BN_WEIGHTS}),
        ({"trainable": ["3"]}, {"3.0": BN_WEIGHTS, "3.1": BN_WEIGHTS | BN_STATS}),
        ({"trainable": ["3"], "bn_stats": True}, {"3.0": BN_WEIGHTS, "3.1": BN_WEIGHTS}),
        ({"trainable": "all", "frozen": ["1", "3.1"]}, {"0": BN_WEIGHTS, "3.0": BN_WEIGHTS}),
        ({"trainable": ["3.0.bias"], "frozen": ["3"]}, {"3.0": {"bias"}}),
    ],
)
def test_exactly_what_was_asked_for_moves(arguments, moving):
    net = finetune.freeze(small_net(), **arguments)
    before = snapshot(net)
    train_once(net)
    assert changed(net, before) == {f"{layer}.{name}" for layer, names in moving.items() for name in names}


def test_a_prefix_matches_whole_segments_and_loose_parameters():
    net = finetune.freeze(timm.create_model("test_vit", depth=11), trainable=["blocks.1", "cls_token"])
    learning = {".".join(name.split(".")[:2]) for name, each in net.named_parameters() if each.requires_grad}
    assert learning == {"blocks.1", "cls_token"}


segments = st.lists(st.sampled_from(["a", "ab", "1", "10"]), min_size=1, max_size=4)


@given(segments, st.lists(segments, max_size=6))
def test_the_longest_matching_prefix_wins(name, prefixes):
    longest = max((len(each) for each in prefixes if name[: len(each)] == each), default=0)
    assert match_prefix(".".join(name), {".".join(each): len(each) for each in prefixes}, 0) == longest


def test_a_prefix_that_matches_nothing_names_near_ones_and_changes_nothing():
    net = timm.create_model("test_resnet")
    with pytest.raises(finetune.InputError, match=r"'layer5' matches nothing.*\nDid you mean 'layer4'"):
        finetune.freeze(net, trainable=["layer5"])
    assert all(each.requires_grad for each in net.parameters())


def test_train_bn_without_batch_norm_says_so(capsys):
    finetune.freeze(nn.Linear(2, 2), train_bn=True)
    assert "no BatchNorm" in capsys.readouterr().err


def test_no_module_or_key_is_replaced():
    net = timm.create_model("test_efficientnet")
    modules, keys = list(net.modules()), list(net.state_dict())
    finetune.unfreeze(finetune.freeze(net))
    assert (list(net.modules()), list(net.state_dict())) == (modules, keys)


@pytest.mark.parametrize("training", [True, False])
def test_unfreeze_gives_the_mode_that_was_last_asked_for(training):
    net = finetune.freeze(small_net())
    net.train(training)
    flags, modes = flags_and_modes(finetune.unfreeze(net))
    assert all(flags)
    assert set(modes) == {training}


def test_a_stale_gradient_cannot_move_a_frozen_weight():
    net = small_net()
    train_once(net)
    before = snapshot(finetune.freeze(net))
    torch.optim.SGD(net.parameters(), lr=1).step()
    assert not changed(net, before)


def test_a_frozen_target_copy_stays_put_while_the_original_learns():
    online = small_net()
    both = nn.ModuleDict({"online": online, "target": finetune.freeze(copy.deepcopy(online))}).train()
    before, x = snapshot(both), torch.randn(16, 4)
    (both["online"](x) - both["target"](x)).square().sum().backward()
    torch.optim.SGD(both.parameters(), lr=0.1, weight_decay=0.1).step()
    assert {name.split(".")[0] for name in changed(both, before)} == {"online"}
    assert torch.equal(both["target"](x), both["target"](x)), "dropout is off"


def test_copies_and_pickles_stay_frozen_on_their_own():
    net, file = finetune.freeze(small_net()), io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    for other in (copy.deepcopy(net), torch.load(file, weights_only=False)):
        assert not other.train()[1].training
        assert finetune.unfreeze(other)[1].training
    assert not net.train()[1].training


def test_two_networks_take_turns_and_gradients_flow_through_the_frozen_one():
    both = nn.ModuleDict({"maker": small_net(), "critic": small_net()})
    optimizer = torch.optim.Adam(both.parameters())
    for resting, working in [("critic", "maker"), ("maker", "critic")] * 2:
        before = snapshot(both)
        with finetune.frozen(both[resting]):
            (both["critic"](both["maker"](torch.randn(16, 4))) - torch.randn(16, 4)).square().sum().backward()
            optimizer.step()
        moved = changed(both, before)
        assert {name.split(".")[0] for name in moved} == {working}
        assert f"{working}.0.weight" in moved


def test_frozen_nests_and_restores_after_an_exception():
    net = finetune.freeze(small_net(), trainable=["3"])
    net[3][1].eval()
    before = flags_and_modes(net)

    def nested():
        with finetune.frozen(net):
            with finetune.frozen(net[3]):
                pass
            assert not any(map(any, flags_and_modes(net)))
            raise KeyError

    with pytest.raises(KeyError):
        nested()
    assert flags_and_modes(net) == before
    net.train()
    assert (net[1].training, net[3][1].training) == (False, True)


def test_a_dry_run_of_the_next_stage_changes_no_statistics():
    model = tiny_model(freeze={"stages": [{"epoch": 1, "last_blocks": 1}]})
    model.freeze_plan.apply(model, 0)
    before = snapshot(model)
    with model.freeze_plan.dry_run(model, 1):
        model(torch.randn(8, 3, 32, 32))
    assert changed(model, before) == set()
