"""The `finetune serve` command, which answers predictions over HTTP."""

import ipaddress
import logging
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from finetune.cli.options import PlainParser
from finetune.cli.prediction_options import MODEL_HELP, add_prediction_options, load_predictor
from finetune.errors import InputError
from finetune.serving.settings import Limits, Options
from finetune.utils import extras
from finetune.utils.console import note, warn
from finetune.utils.system import allow_many_open_files, pausing_garbage_collection
from finetune.utils.units import format_bytes, parse_bytes

_TOKEN_VARIABLE = "FINETUNE_TOKEN"
# Longer than a proxy's usual 60 seconds, so that the proxy never sends a request on a connection that is closing.
_KEEP_ALIVE_SECONDS = 75


def serve(args: list[str]) -> None:
    """Run the command, until it is stopped."""
    options = _build_parser().parse_args(args)
    extras.require("serve", "finetune serve")
    defaults = Options(options.top_k, options.tta, options.min_confidence, options.unknown, options.engine)
    limits = Limits(
        batch_size=options.batch_size,
        max_body=parse_bytes(options.max_body, "--max_body"),
        max_pixels=options.max_pixels,
        max_queue=options.max_queue,
    )
    token = _read_token(options.token)
    allowed_hosts = _parse_host_names(options.allowed_hosts or [])

    with pausing_garbage_collection():
        from finetune.serving.access import Access
        from finetune.serving.server import Server, create_app
        from finetune.utils.web import configure_uvicorn, listen

    allow_many_open_files()
    with listen(options.host, options.port) as listener:
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        access = Access(token, is_loopback, allowed_hosts)
        app = create_app(load_predictor(options), Path(options.run).resolve().name, defaults, limits, access)
        if not is_loopback and token is None:
            warn(f"Anyone who can reach this port can use the model. Set {_TOKEN_VARIABLE} to require a token.")
        note("POST images to /predict, or open the address in a browser. Press Ctrl-C to stop.")
        print(f"Serving at {_format_address(listener)}", flush=True)
        server = Server(configure_uvicorn(app, timeout_keep_alive=_KEEP_ALIVE_SECONDS))
        # A second Ctrl-C cancels the requests, and uvicorn would print a traceback for each.
        logging.getLogger("uvicorn.error").addFilter(lambda _record: not server.force_exit)
        with suppress(KeyboardInterrupt):  # uvicorn raises a signal again once it has finished the requests under way
            server.run([listener])


def _build_parser() -> PlainParser:
    parser = PlainParser(prog="finetune serve", description="Answer predictions over HTTP.")
    parser.add_argument("run", help=MODEL_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Inside Docker, give 0.0.0.0.")
    parser.add_argument("--port", type=int, default=8000, help="The port to listen on. 0 takes any free one.")
    parser.add_argument(
        "--token", help=f"Require this bearer token. Other users can see a command line, so prefer {_TOKEN_VARIABLE}."
    )
    parser.add_argument(
        "--allowed_hosts",
        nargs="+",
        metavar="NAME",
        help="Answer only to these names, such as a reverse proxy's, and to localhost and IP addresses.",
    )
    parser.add_argument("--max_body", default=format_bytes(Limits.max_body), help="The largest request, such as 5MB.")
    parser.add_argument("--max_pixels", type=int, default=Limits.max_pixels, help="The most pixels in an image.")
    parser.add_argument("--max_queue", type=int, default=Limits.max_queue, help="The most images awaiting an answer.")
    add_prediction_options(parser)
    return parser


def _read_token(option: str | None) -> str | None:
    """Return the token, if there is one. An empty one is refused, as it is usually a shell variable that is unset."""
    token = os.environ.get(_TOKEN_VARIABLE) if option is None else option
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        source = _TOKEN_VARIABLE if option is None else "--token"
        raise InputError(f"{source} must be ASCII, with no spaces, and not empty. Leave it unset for no token.")
    return token


def _parse_host_names(names: list[str]) -> frozenset[str]:
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise InputError(f"--allowed_hosts: {name!r} is not a name such as example.com, with no scheme or port.")
    return frozenset(name.lower() for name in names)


def _format_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"
