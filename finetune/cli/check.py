"""`finetune check`, which audits a data set and prints what it finds."""

import json
from typing import Any

from finetune.cli.options import PlainParser, add_data_options, read_data
from finetune.errors import join_names
from finetune.outputs import checked_output
from finetune.utils import files
from finetune.utils.console import format_table, printable
from finetune.utils.units import format_number

_FINDING_TITLES = {
    "unreadable": "Unreadable files",
    "missing": "Rows whose file is missing",
    "conflicts": "Duplicates with conflicting labels",
    "leaks": "Leaks between splits",
    "label_variants": "Labels that differ only in case, spaces or Unicode form",
    "unknown_class": "Classes that are not in the training split",
    "duplicates": "Sets of duplicates",
    "no_label": "Images with no label",
    "rare_classes": "Classes with at most two training images",
    "absent_classes": "Classes absent from a split",
    "empty_class_folder": "Class folders with no images",
}
_MAX_CLASS_ROWS = 30  # a longer table shows only the largest and the smallest classes
_CLASS_ROWS_PER_END = 10
_MAX_EXAMPLES = 5


def check(args: list[str]) -> int:
    """Run the command, and return its exit status."""
    options = _make_parser().parse_args(args)
    output = checked_output(options.output, (".json",))

    from finetune.analysis.audit import audit

    sources, pixel_range = read_data(options, cache_indexes=False)
    report = audit(sources, pixel_range)
    if output:
        files.write_json(output, report)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        print(printable(_format_report(report)))
    if report["problems"] or (options.strict and report["warnings"]):
        return 1
    return 0


def _make_parser() -> PlainParser:
    parser = PlainParser(
        prog="finetune check",
        description="Audit a data set, and change nothing. Exits with 1 if it has problems, and with 0 if not.",
    )
    add_data_options(parser)
    parser.add_argument("--output", type=str | None, help="Also write all the findings to this .json file.")
    parser.add_argument("--json", action="store_true", help="Print that JSON instead of the summary.")
    parser.add_argument("--strict", action="store_true", help="Also fail on warnings, such as duplicates.")
    return parser


def _format_report(report: dict[str, Any]) -> str:
    """Summarise an audit as text: the images, the classes or targets, the sizes, and then the findings."""
    from finetune.tasks import TASKS  # it imports torch, for which `--help` should not wait

    image_counts = ", ".join(f"{count:,} in {split}" for split, count in report["images"].items())
    sections = [f"Images: {image_counts}. Task: {report['task']}."]
    if TASKS[report["task"]].is_classification:
        sections.append(_format_class_table(report))
    else:
        sections.append(_format_target_table(report))
    if report["sizes"]:
        sections.append(_format_sizes(report["sizes"]))

    problems = report["problems"]
    warnings = report["warnings"]
    for kind, count in problems.items():
        sections.append(_format_findings("Problem", kind, count, report[kind]))
    for kind, count in warnings.items():
        sections.append(_format_findings("Warning", kind, count, report[kind]))
    sections.append(f"Problems: {sum(problems.values()):,}. Warnings: {sum(warnings.values()):,}.")
    return "\n\n".join(sections)


def _format_target_table(report: dict[str, Any]) -> str:
    """Tabulate the range and the mean of every regression target."""
    rows = []
    for name, statistics in report.get("columns", {}).items():
        spread = statistics["max"] - statistics["min"]
        cells = [format_number(value, spread) for value in statistics.values()]
        rows.append([name, *cells])
    return format_table(["target", "min", "mean", "max"], rows, right=[1, 2, 3])


def _format_class_table(report: dict[str, Any]) -> str:
    """Tabulate the number of images by class and split, with the largest class first."""
    classes = report["classes"]
    splits = list(report["images"])
    largest_first = sorted(classes, key=lambda name: classes[name]["train"], reverse=True)
    rows = []
    for name in largest_first:
        cells = [f"{count:,}" for count in classes[name].values()]
        rows.append([name, *cells])
    if len(rows) > _MAX_CLASS_ROWS:
        hidden_count = len(rows) - 2 * _CLASS_ROWS_PER_END
        placeholder = [f"({hidden_count:,} more)"] + [""] * len(splits)
        rows[_CLASS_ROWS_PER_END:-_CLASS_ROWS_PER_END] = [placeholder]
    return format_table(["class", *splits], rows, right=[1, 2, 3])


def _format_sizes(sizes: dict[str, Any]) -> str:
    """Describe the range of image sizes, or the one size that all images have."""
    named_sizes = dict(sizes)
    distinct_count = named_sizes.pop("different")
    if distinct_count == 1:
        named_sizes = {"all": sizes["smallest"]}
    descriptions = []
    for name, size in named_sizes.items():
        descriptions.append(f"{name} {size['width']} x {size['height']}")
    return f"Width x height: {', '.join(descriptions)}."


def _format_findings(level: str, kind: str, count: int, findings: list[Any]) -> str:
    """Give the title and the count of one kind of finding, followed by the first few examples."""
    lines = [f"{level}: {_FINDING_TITLES[kind]}: {count:,}"]
    for finding in findings[:_MAX_EXAMPLES]:
        lines.append(f"  {_format_finding(finding)}")
    if count > _MAX_EXAMPLES:
        lines.append(f"  and {count - _MAX_EXAMPLES:,} more, which --output FILE.json lists")
    return "\n".join(lines)


def _format_finding(finding: Any) -> str:
    """Describe one finding in a line. Its shape tells what kind it is."""
    from finetune.data.listing import shown_apart

    if isinstance(finding, str):  # a class name
        return finding
    if not isinstance(finding, dict):  # the spellings of one label
        return shown_apart(finding)
    if "images" in finding:  # duplicates, or a group that is in several splits
        images = [f"{image['path']} ({image['split']}, {image['label']})" for image in finding["images"]]
        group = finding.get("group", "copies")
        return f"{finding['kind']} {group}: {join_names(images, 3)}"
    if "class" in finding:
        return f"{finding['class']} in {finding['split']}"
    if finding["detail"]:
        return f"{finding['path']} ({finding['detail']})"
    return str(finding["path"])
