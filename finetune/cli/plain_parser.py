"""The parser of the commands that need no Lightning."""

from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from finetune.config.options import format_parser_error
from finetune.config.serialize import PARSER_MODE
from finetune.errors import InputError


class PlainParser(ArgumentParser):
    """Reads values as `fit` does, and reports bad ones as an InputError."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"parser_mode": PARSER_MODE, **options})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{format_parser_error(ValueError(message))}\n`{self.prog} --help` lists the options.") from ex
