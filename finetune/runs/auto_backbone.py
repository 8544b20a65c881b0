"""`model.backbone: auto`."""

import pytorch_lightning as pl

from finetune import ranks
from finetune.analysis import ranking
from finetune.cache.activations import Precision
from finetune.cache.store import Store
from finetune.console import note
from finetune.errors import InputError
from finetune.runs.parsing import FinetuneCLI
from finetune.training.datamodule import ImageDataModule
from finetune.units import parse_bytes

_SHARE_OF_A_BUDGET = 1 / 3


def best_backbone(cli: FinetuneCLI, data: ImageDataModule, trainer: pl.Trainer, budget: float | None) -> str:
    given, plugin = cli.section("model"), trainer.precision_plugin
    if given["init_from"] or not isinstance(given["pretrained"], bool):
        raise InputError("model.backbone: auto cannot go with init_from or a weights file, which are for one backbone.")

    def choose() -> str:
        precision = Precision(str(plugin.precision), plugin.forward_context)
        if precision.name.endswith("-true") and precision.name != "32-true":
            raise InputError("model.backbone: auto needs trainer.precision to be 32 or a mixed one.")
        shape = data.range_for(None, "fit"), data.given_size, data.image_scale
        setting = ranking.Setting(trainer.strategy.root_device, *shape, precision, given["pretrained"])
        limit = parse_bytes(given["cache_limit"], "model.cache_limit")
        store = Store.shared(limit) if given["cache"] else Store.scratch()
        seconds = budget * _SHARE_OF_A_BUDGET if budget else ranking.DEFAULT_SECONDS
        entries = ranking.rank(data.sources, ranking.CANDIDATES, seconds, setting, store, data.chosen_seed)
        note(f"{ranking.ranking_table(entries, data.sources.task.main_metric)}\nmodel.backbone: {entries[0].backbone}")
        return entries[0].backbone

    return ranks.by_first(choose)
