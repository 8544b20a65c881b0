"""`finetune validate` and `finetune test`."""

from finetune.cli.figures import figures_line
from finetune.runs.scoring import score_run


def validate(args: list[str]) -> None:
    print(figures_line("val", score_run("validate", args)))


def test(args: list[str]) -> None:
    print(figures_line("test", score_run("test", args)))
