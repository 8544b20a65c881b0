"""Fills in the HTML templates in this folder."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from finetune.analysis.report import charts
from finetune.utils.units import format_bytes, format_difference, format_metric, format_seconds, name_metric


def render(template: str, **values: Any) -> str:
    """Return a page's text. Everything is escaped, since class names and paths come from the data."""
    return _build_environment().get_template(template).render(values)


@cache
def _build_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["seconds"] = format_seconds
    environment.filters["bytes"] = format_bytes
    environment.filters["file_name"] = lambda path: Path(path).name
    environment.globals.update(
        box=charts, format_metric=format_metric, format_difference=format_difference, name_metric=name_metric
    )
    return environment
