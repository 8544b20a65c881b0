"""`finetune layers`, which lists the names that the freeze settings can refer to."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from finetune.cli.options import PlainParser
from finetune.utils.console import format_table, note

if TYPE_CHECKING:
    from torch import Tensor

    from finetune.model.blocks import Block


def layers(args: list[str]) -> None:
    """Run the command."""
    parser = PlainParser(prog="finetune layers", description="List the names that prefixes can match, in depth order.")
    parser.add_argument("backbone", help="A timm name, torchvision/NAME, hf/NAME or a class_path.")
    parser.add_argument("--all", action="store_true", help="List every parameter, not only each block's prefixes.")
    options = parser.parse_args(args)

    from finetune.model.backbones.loading import load_backbone
    from finetune.model.structure import Structure

    backbone, info = load_backbone(options.backbone, pretrained=False)
    blocks = Structure(backbone, info).blocks
    parameters = dict(backbone.named_parameters())
    rows = []
    for index, block in enumerate(blocks):
        last_blocks = len(blocks) - index  # the smallest freeze.last_blocks that makes this block trainable
        counts = _count_parameters(block, parameters, group_by_module=not options.all)
        for prefix, count in counts.items():
            rows.append([prefix, f"{count:,}", block.name, str(last_blocks)])
    print(format_table(["prefix", "parameters", "block", "last_blocks"], rows, right=[1, 3]))
    note(f"{info.name}: any leading part of a name, cut at a dot, is a prefix too. --all lists every parameter.")


def _count_parameters(block: "Block", parameters: Mapping[str, "Tensor"], group_by_module: bool) -> Counter[str]:
    """Count the elements of a block's parameters, by parameter name or by the block's modules."""
    from finetune.model.names import match_prefix

    modules = {module: module for module in block.modules}
    counts: Counter[str] = Counter()
    for name in block.tensors:
        if name not in parameters:  # a buffer
            continue
        prefix = name
        if group_by_module:
            prefix = match_prefix(name, modules, name)
        counts[prefix] += parameters[name].numel()
    return counts
