"""`finetune review`, which serves a page on which to correct and add labels."""

import secrets
import socket
from contextlib import suppress

from finetune import run_folder
from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.config.options import add_trust_option
from finetune.errors import InputError
from finetune.utils import extras
from finetune.utils.console import note, printable
from finetune.utils.units import format_count

_DEFAULT_PORT = 8765
_LOOPBACK = "127.0.0.1"


def review(args: list[str]) -> None:
    """Run the command, until it is interrupted."""
    options = _make_parser().parse_args(args)
    extras.require("review", "finetune review")
    run = run_folder.run_folder_of(options.run)
    if not run.exists():
        raise InputError(f"{run} does not exist. Give the run folder that `finetune fit` wrote.")
    if not (run / run_folder.DESCRIPTION).is_file():
        raise InputError(f"{run} holds no saved model. Give the folder that `finetune fit` wrote.")

    import uvicorn

    from finetune.inference.classifier import load
    from finetune.review.decisions import claiming
    from finetune.review.saving import RunSaver
    from finetune.review.server import create_app
    from finetune.review.session import Review
    from finetune.utils.web import configure_uvicorn

    with claiming(run / run_folder.CORRECTIONS), _listen(options.host, options.port) as listener:
        model = load(run, device=chosen_device(options.device), trust_code=options.trust_code)
        session = Review(run, model, options.unlabelled or [])
        saver = RunSaver(run, options.trust_code)
        token = secrets.token_urlsafe(24)
        config = configure_uvicorn(create_app(session, saver, token))
        note(f"Decisions are saved in {session.table.path}. Press Ctrl-C to stop.")
        print(f"Open http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={token}", flush=True)
        try:
            with suppress(KeyboardInterrupt):  # it is how a review ends
                uvicorn.Server(config).run([listener])
        finally:  # also after SIGTERM, which `docker stop` sends
            saver.stop()
            if session.table.decisions:
                print(f"\nTo fit with your {format_count(len(session.table.decisions), 'decision')}:")
                print(printable(f"  {saver.describe()['command']}"))


def _make_parser() -> PlainParser:
    parser = PlainParser(prog="finetune review", description="Correct and add labels in a browser.")
    parser.add_argument("run", help="The run folder. The decisions are saved in it, as corrections.csv.")
    parser.add_argument("--unlabelled", nargs="+", metavar="PATH", help="Images to label: files, folders or shards.")
    parser.add_argument(
        "--port", type=int | None, help=f"By default {_DEFAULT_PORT}, or any free one if that is taken."
    )
    parser.add_argument("--host", default=_LOOPBACK, help="The address to listen on. Inside Docker, give 0.0.0.0.")
    add_device_option(parser)
    add_trust_option(parser)
    return parser


def _listen(host: str, port: int | None) -> socket.socket:
    from finetune.utils.web import listen

    if host not in (_LOOPBACK, "0.0.0.0"):
        raise InputError(f"--host must be {_LOOPBACK}, or inside Docker 0.0.0.0. From elsewhere, use an SSH tunnel.")
    if port is not None:
        return listen(host, port)
    try:
        return listen(host, _DEFAULT_PORT)
    except InputError:
        return listen(host, 0)
