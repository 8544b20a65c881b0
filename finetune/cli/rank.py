"""`finetune rank`, which compares frozen backbones on a data set."""

import json
import shlex
from dataclasses import asdict
from typing import Literal

from jsonargparse import Namespace

from finetune.cli.options import PlainParser, add_data_options, add_device_option, chosen_device, read_data
from finetune.errors import InputError
from finetune.outputs import checked_output
from finetune.utils import files
from finetune.utils.console import printable
from finetune.utils.units import parse_bytes, parse_seconds


def rank(args: list[str]) -> None:
    """Run the command."""
    parser = _make_parser()
    options = parser.parse_args(args)
    output = checked_output(options.output, (".json",))
    seconds = parse_seconds(options.time_budget, "--time_budget")
    if options.data.val or options.data.test:
        raise InputError("Backbones are compared on training images only. Leave --data.val and --data.test out.")

    from finetune.analysis import backbone_ranking
    from finetune.cache.store import Store
    from finetune.model.engine import default_engine

    sources, pixel_range = read_data(options, cache_indexes=True)
    device = chosen_device(options.device)
    size = options.data.image_size
    if isinstance(size, int):
        size = (size, size)
    engine = default_engine(device)
    setting = backbone_ranking.Setting(
        device, pixel_range, size, 1.0, engine, options.model.pretrained, options.model.engine
    )
    cache_limit = parse_bytes(options.model.cache_limit, "model.cache_limit")
    store = Store.shared(cache_limit)
    backbones = options.backbones or backbone_ranking.CANDIDATES
    entries = backbone_ranking.rank(sources, backbones, seconds, setting, store, options.seed)

    metric = sources.task.main_metric
    if output:
        results = [asdict(entry) for entry in entries]
        files.write_json(output, {"metric": metric, "backbones": results})
    print(backbone_ranking.ranking_table(entries, metric))
    command = _format_fit_command(entries[0].backbone, entries[0].image_scale, options, parser.get_defaults())
    print(printable(f"\nCross-validated with a frozen backbone. To use the first:\n  {command}"))


def _make_parser() -> PlainParser:
    parser = PlainParser(prog="finetune rank", description="Compare frozen backbones on a data set's training images.")
    add_data_options(parser)
    parser.add_argument("--backbones", nargs="+", help="The backbones. By default, eight with permissive licences.")
    parser.add_argument("--time_budget", default="10m", help="Weak candidates are dropped early to stay within it.")
    parser.add_argument(
        "--data.image_size",
        type=int | tuple[int, int] | None,
        help="The image size. By default the ranking chooses it.",
    )
    parser.add_argument("--model.pretrained", type=bool, default=True, help="false compares random weights.")
    parser.add_argument(
        "--model.engine",
        type=Literal["auto", "fp32", "bf16", "int8"],
        default="auto",
        help="The arithmetic of the frozen pass, as in `fit`.",
    )
    parser.add_argument("--model.cache_limit", default="20GB", help="The most that the cache may hold.")
    parser.add_argument("--seed", type=int, default=0, help="The seed for sampling the images and the folds.")
    parser.add_argument("--output", type=str | None, help="Also write the table to this .json file.")
    add_device_option(parser)
    return parser


def _format_fit_command(backbone: str, image_scale: float, options: Namespace, defaults: Namespace) -> str:
    """Return the `finetune fit` command that trains this backbone with the data options that were given."""
    command = ["finetune", "fit", *options.source, "--model.backbone", backbone]
    if image_scale != 1:
        command += ["--data.image_scale", str(image_scale)]
    data_options = vars(options.data.as_flat())
    data_defaults = vars(defaults.data.as_flat())
    for name, value in data_options.items():
        if value == data_defaults[name]:
            continue
        if not isinstance(value, str):
            value = json.dumps(value)
        command += [f"--data.{name}", value]
    return shlex.join(command)
