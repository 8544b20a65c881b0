"""`finetune report`, which writes a run's HTML report again."""

from finetune.cli.options import PlainParser
from finetune.config.options import add_trust_option
from finetune.run_folder import run_folder_of
from finetune.utils.console import printable


def report(args: list[str]) -> None:
    """Run the command."""
    parser = PlainParser(prog="finetune report", description="Write a run's report.html again.")
    parser.add_argument("run", help="The run folder.")
    add_trust_option(parser)
    options = parser.parse_args(args)

    from finetune.analysis.report.page import write_report
    from finetune.inference.classifier import load

    classifier = load(options.run, trust_code=options.trust_code)
    folder = run_folder_of(options.run)
    path = write_report(folder, classifier)
    print(printable(f"Wrote {path}"))
