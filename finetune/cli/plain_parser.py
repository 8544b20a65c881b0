"""The parser of the commands that need no Lightning."""

from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from finetune.errors import InputError
from finetune.settings import parser_complaint
from finetune.yaml_text import PARSER_MODE


class PlainParser(ArgumentParser):
    """Reads values as `fit` does, and reports bad ones as an InputError."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"parser_mode": PARSER_MODE, **options})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{parser_complaint(ValueError(message))}\n`{self.prog} --help` lists the options.") from ex
