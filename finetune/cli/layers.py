"""`finetune layers`."""

from finetune.cli.plain_parser import PlainParser
from finetune.utils.console import format_table, note


def layers(args: list[str]) -> None:
    parser = PlainParser(prog="finetune layers", description="List the names that prefixes can match, in depth order.")
    parser.add_argument("backbone", help="A timm name, torchvision/NAME, hf/NAME or a class_path.")
    parser.add_argument("--all", action="store_true", help="List every parameter, not only each block's prefixes.")
    options = parser.parse_args(args)

    from finetune.model.backbones.loading import load_backbone
    from finetune.model.names import match_prefix
    from finetune.model.structure import Structure

    net, info = load_backbone(options.backbone, pretrained=False)
    blocks, parameters = Structure(net, info).blocks, dict(net.named_parameters())
    rows = []
    for at, block in enumerate(blocks):
        sizes: dict[str, int] = {}
        for name in filter(parameters.__contains__, block.tensors):
            prefix = name if options.all else match_prefix(name, {module: module for module in block.modules}, name)
            sizes[prefix] = sizes.get(prefix, 0) + parameters[name].numel()
        rows += [[prefix, f"{size:,}", block.name, str(len(blocks) - at)] for prefix, size in sizes.items()]
    print(format_table(["prefix", "parameters", "block", "last_blocks"], rows, right=[1, 3]))
    note(f"{info.name}: any leading part of a name, cut at a dot, is a prefix too. --all lists every parameter.")
