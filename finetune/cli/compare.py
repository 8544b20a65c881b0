"""`finetune compare`, which tells whether runs are better or worse than the first."""

import json
from typing import Any, Literal

from finetune.cli.options import PlainParser
from finetune.utils.console import format_table, note, printable
from finetune.utils.units import format_bytes, format_difference, format_metric, format_seconds, name_metric

_MAX_SETTINGS = 12


def compare(args: list[str]) -> None:
    """Run the command."""
    parser = PlainParser(prog="finetune compare", description="Compare each run with the first, on the same images.")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="Run folders, or folders from `finetune test --output`.")
    parser.add_argument(
        "--split",
        type=Literal["auto", "test", "val", "cv"],
        default="auto",
        help="The held-out images to use. auto is the first of test, val and cv (out of fold) that the runs share.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON instead of a table.")
    parser.add_argument(
        "--output", type=str | None, help="Also write the images on which the runs disagree to this .html file."
    )
    options = parser.parse_args(args)

    from finetune.analysis.comparison import api

    result = api.compare(*options.runs, split=options.split, output=options.output)
    if options.json:
        print(json.dumps(result, indent=2))
        return
    print(printable(_format_result(result)))
    if options.output:
        print(printable(f"\nWrote {options.output}"))
    else:
        note("\n`--output FILE.html` shows where the runs disagree.")


def _format_result(result: dict[str, Any]) -> str:
    from finetune.analysis.comparison.matching import SPLIT_NAMES

    metric = result["metric"]
    groups = f", in {result['groups']:,} groups of related images" if result["groups"] < result["images"] else ""
    header = ["run", name_metric(metric), "difference", "95% interval", "verdict", "time", "size"]
    rows = [_format_run(run, metric) for run in (result["baseline"], *result["comparisons"])]
    lines = [f"Compared on {result['images']:,} shared {SPLIT_NAMES[result['split']]}{groups}.", *result["notes"], ""]
    lines.append(format_table(header, rows, right=[1, 2, 3, 5, 6]))
    for comparison in result["comparisons"]:
        lines += ["", f"{comparison['run']} against {result['baseline']['run']}:"]
        lines += [f"  {line}" for line in _format_details(comparison, result["class_metric"])]
    return "\n".join(lines)


def _format_run(run: dict[str, Any], metric: str) -> list[str]:
    """Return a run's row of the table."""
    judgement = ["", "", "baseline"]
    if "verdict" in run:
        interval = " to ".join(format_difference(metric, bound, unit="") for bound in run["interval"])
        judgement = [format_difference(metric, run["difference"]), interval, run["verdict"]]
    time = "" if run["seconds"] is None else format_seconds(run["seconds"])
    size = format_bytes(run["model_bytes"]) if run["model_bytes"] else ""
    return [run["run"], format_metric(metric, run["score"]), *judgement, time, size]


def _format_details(comparison: dict[str, Any], class_metric: str) -> list[str]:
    """Return the lines on how a run's settings and per-class metrics differ from the baseline's."""
    from finetune.analysis.comparison.page import format_setting

    settings = list(comparison["settings"].items())
    lines = [f"{key}: {format_setting(old)} -> {format_setting(new)}" for key, (old, new) in settings[:_MAX_SETTINGS]]
    if len(settings) > _MAX_SETTINGS:
        lines.append(f"and {len(settings) - _MAX_SETTINGS} more settings, which `--json` lists")
    if not settings:
        lines.append("No setting differs.")
    for direction in ("gained", "lost"):
        changes = [f"{change['class']} ({change['difference']:+.2f})" for change in comparison[direction]]
        if changes:
            lines.append(f"{direction.capitalize()} most {name_metric(class_metric).upper()}: {', '.join(changes)}")
    return lines
