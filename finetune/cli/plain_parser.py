"""The parser of the commands that need no Lightning."""

from typing import NoReturn

from jsonargparse import ArgumentParser

from finetune.errors import InputError
from finetune.settings import parser_complaint


class PlainParser(ArgumentParser):
    def add_trust_option(self) -> None:
        self.add_argument("--trust_code", action="store_true", help="Import a custom backbone or head that it names.")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{parser_complaint(ValueError(message))}\n`{self.prog} --help` lists the options.") from ex
