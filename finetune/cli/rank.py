"""`finetune rank`."""

import json
import shlex
from dataclasses import asdict

from finetune.cli.data_options import add_data_options, read_data
from finetune.cli.device_option import add_device_option, chosen_device
from finetune.cli.outputs import checked_output
from finetune.cli.plain_parser import PlainParser
from finetune.errors import InputError
from finetune.utils import files
from finetune.utils.console import printable
from finetune.utils.units import parse_bytes, parse_seconds


def rank(args: list[str]) -> None:
    parser = PlainParser(prog="finetune rank", description="Compare frozen backbones on a data set's training images.")
    add_data_options(parser)
    parser.add_argument("--backbones", nargs="+", help="Their names. By default seven with permissive licences.")
    parser.add_argument("--time_budget", default="10m", help="Weak candidates are dropped early to keep to it.")
    parser.add_argument("--data.image_size", type=int | tuple[int, int] | None, help="If not each backbone's own.")
    parser.add_argument("--model.pretrained", type=bool, default=True, help="false compares random weights.")
    parser.add_argument("--model.cache_limit", default="20GB", help="The most that the cache may hold.")
    parser.add_argument("--seed", type=int, default=0, help="For the sample and the folds.")
    parser.add_argument("--output", type=str | None, help="Also write the table to this .json file.")
    add_device_option(parser)
    options = parser.parse_args(args)
    output, seconds = checked_output(options.output, (".json",)), parse_seconds(options.time_budget, "--time_budget")
    if options.data.val or options.data.test:
        raise InputError("Only training images take part in the choice. Leave --data.val and --data.test out.")

    from finetune.analysis import backbone_ranking
    from finetune.cache.store import Store
    from finetune.model.engine import default_engine

    sources, pixel_range = read_data(options, cache_indexes=True)
    device = chosen_device(options.device)
    size = options.data.image_size
    size = (size, size) if isinstance(size, int) else size
    setting = backbone_ranking.Setting(device, pixel_range, size, 1.0, default_engine(device), options.model.pretrained)
    store = Store.shared(parse_bytes(options.model.cache_limit, "model.cache_limit"))
    entries = backbone_ranking.rank(
        sources, options.backbones or backbone_ranking.CANDIDATES, seconds, setting, store, options.seed
    )
    if output:
        files.write_json(output, {"metric": sources.task.main_metric, "backbones": list(map(asdict, entries))})
    print(backbone_ranking.ranking_table(entries, sources.task.main_metric))
    best = ["finetune", "fit", "--data.train", options.source, "--model.backbone", entries[0].backbone]
    given, defaults = options.data.as_flat(), vars(parser.get_defaults().data.as_flat())
    for name, value in vars(given).items():
        best += [f"--data.{name}", value if isinstance(value, str) else json.dumps(value)] * (value != defaults[name])
    print(printable(f"\nCross-validated with a frozen backbone. To use the first:\n  {shlex.join(best)}"))
