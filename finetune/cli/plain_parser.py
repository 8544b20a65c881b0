"""The parser of the commands that need no Lightning."""

from typing import NoReturn

from jsonargparse import ArgumentParser

from finetune.errors import InputError
from finetune.settings import parser_complaint


class PlainParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{parser_complaint(ValueError(message))}\n`{self.prog} --help` lists the options.") from ex
