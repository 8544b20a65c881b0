"""`finetune check`."""

import json
from typing import Any

from finetune.cli.data_options import add_data_options, read_data
from finetune.cli.outputs import checked_output
from finetune.cli.plain_parser import PlainParser
from finetune.errors import join_names
from finetune.utils import files
from finetune.utils.console import format_table, printable

_TITLES = {
    "unreadable": "Unreadable files",
    "missing": "Rows whose file is missing",
    "conflicts": "Duplicates with conflicting labels",
    "leaks": "Leaks between splits",
    "label_variants": "Labels that differ only in case, spaces or Unicode form",
    "unknown_class": "Classes that train lacks",
    "duplicates": "Sets of duplicates",
    "no_label": "Images with no label",
    "rare_classes": "Classes with at most two training images",
    "absent_classes": "Classes absent from a split",
    "empty_class_folder": "Class folders with no images",
}
_MOST_CLASSES, _MOST_EXAMPLES = 30, 5


def check(args: list[str]) -> int:
    parser = PlainParser(
        prog="finetune check",
        description="Audit a data set, and change nothing. Exits with 1 if it has problems, and with 0 if not.",
    )
    add_data_options(parser)
    parser.add_argument("--output", type=str | None, help="Also write all the findings to this .json file.")
    parser.add_argument("--json", action="store_true", help="Print that JSON instead of the summary.")
    parser.add_argument("--strict", action="store_true", help="Let warnings, such as duplicates, fail too.")
    options = parser.parse_args(args)
    output = checked_output(options.output, (".json",))

    from finetune.analysis.audit import audit

    report = audit(*read_data(options, cache_indexes=False))
    if output:
        files.write_json(output, report)
    print(json.dumps(report, indent=2) if options.json else printable(_summary(report)))
    return int(bool(report["problems"] or (options.strict and report["warnings"])))


def _summary(report: dict[str, Any]) -> str:
    totals = ", ".join(f"{count:,} in {split}" for split, count in report["images"].items())
    parts = [f"Images: {totals}. Task: {report['task']}.", _classes(report)]
    if sizes := dict(report["sizes"]):
        different = sizes.pop("different")
        shown = [f"{name} {size['width']} x {size['height']}" for name, size in sizes.items()]
        parts.append(f"Width x height: {', '.join(shown) if different > 1 else shown[0].replace('smallest', 'all')}.")
    for level in ("problems", "warnings"):
        for kind, count in report[level].items():
            lines = [f"{level[:-1].capitalize()}: {_TITLES[kind]}: {count:,}"]
            lines += [f"  {_example(each)}" for each in report[kind][:_MOST_EXAMPLES]]
            more = [f"  and {count - _MOST_EXAMPLES:,} more, which --output FILE.json lists"]
            parts.append("\n".join(lines + (more if count > _MOST_EXAMPLES else [])))
    problems, warnings = (sum(report[level].values()) for level in ("problems", "warnings"))
    return "\n\n".join([*parts, f"Problems: {problems:,}. Warnings: {warnings:,}."])


def _classes(report: dict[str, Any]) -> str:
    if report["task"] == "regression":
        rows = [
            [name, *(f"{value:.4g}" for value in each.values())] for name, each in report.get("columns", {}).items()
        ]
        return format_table(["target", "min", "mean", "max"], rows, right=[1, 2, 3])
    by_size = sorted(report["classes"].items(), key=lambda item: -item[1]["train"])
    rows = [[name, *(f"{count:,}" for count in counts.values())] for name, counts in by_size]
    if len(rows) > _MOST_CLASSES:
        rows[_MOST_CLASSES // 3 : -_MOST_CLASSES // 3] = [
            [f"({len(rows) - 2 * (_MOST_CLASSES // 3):,} more)", *[""] * len(report["images"])]
        ]
    return format_table(["class", *report["images"]], rows, right=[1, 2, 3])


def _example(finding: Any) -> str:
    from finetune.data.listing import shown_apart

    if not isinstance(finding, dict):
        return finding if isinstance(finding, str) else shown_apart(finding)
    if "images" in finding:
        images = (f"{each['path']} ({each['split']}, {each['label']})" for each in finding["images"])
        return f"{finding['kind']} {finding.get('group', 'copies')}: {join_names(images, 3)}"
    if "class" in finding:
        return f"{finding['class']} in {finding['split']}"
    return finding["path"] + (f" ({finding['detail']})" if finding["detail"] else "")
