"""`model.backbone: auto`."""

import pytorch_lightning as pl

from finetune.analysis import backbone_ranking
from finetune.cache.store import Store
from finetune.errors import InputError
from finetune.model.engine import Engine
from finetune.runs.parsing import FinetuneCLI
from finetune.training.datamodule import ImageDataModule
from finetune.utils import distributed
from finetune.utils.console import note
from finetune.utils.units import parse_bytes

_SHARE_OF_A_BUDGET = 1 / 3


def best_backbone(cli: FinetuneCLI, data: ImageDataModule, trainer: pl.Trainer, budget: float | None) -> str:
    given, plugin = cli.section("model"), trainer.precision_plugin
    if given["init_from"] or not isinstance(given["pretrained"], bool):
        raise InputError("model.backbone: auto cannot go with init_from or a weights file, which are for one backbone.")

    def choose() -> str:
        precision = Engine(str(plugin.precision), plugin.forward_context)
        if precision.name.endswith("-true") and precision.name != "32-true":
            raise InputError("model.backbone: auto needs trainer.precision to be 32 or a mixed one.")
        shape = data.range_for(None, "fit"), data.given_size, data.image_scale
        setting = backbone_ranking.Setting(trainer.strategy.root_device, *shape, precision, given["pretrained"])
        limit = parse_bytes(given["cache_limit"], "model.cache_limit")
        store = Store.shared(limit) if given["cache"] else Store.scratch()
        seconds = budget * _SHARE_OF_A_BUDGET if budget else backbone_ranking.DEFAULT_SECONDS
        entries = backbone_ranking.rank(
            data.sources, backbone_ranking.CANDIDATES, seconds, setting, store, data.chosen_seed
        )
        note(
            f"{backbone_ranking.ranking_table(entries, data.sources.task.main_metric)}\nmodel.backbone: {entries[0].backbone}"
        )
        return entries[0].backbone

    return distributed.on_rank_zero(choose)
