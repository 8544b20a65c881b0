"""The LightningCLI subclass that parses a command's arguments into a `RunConfig`."""

import inspect
import json
import os
import re
import typing
from argparse import ArgumentError
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from jsonargparse import ArgumentParser, Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from finetune.config import instantiate
from finetune.config.data import DataConfig
from finetune.config.model import DEFAULT_OPTIMIZER, ModelConfig
from finetune.config.options import add_trust_option, format_parser_error, list_options, walk_options
from finetune.config.run import SECTIONS, RunConfig, UserClass, check_version, flatten
from finetune.config.serialize import PARSER_MODE, holds_object, is_same, to_plain
from finetune.errors import InputError, did_you_mean, first_line
from finetune.runs.arguments import Arguments
from finetune.training import lightning_compat
from finetune.training.datamodule import ImageDataModule
from finetune.training.module import TransferLearningModel

_CONFIG_CLASSES: dict[str, Any] = {"data": DataConfig, "model": ModelConfig}
_OUR_CLASSES: dict[str, Any] = {"data": ImageDataModule, "model": TransferLearningModel}
_MAX_SEED = 2**32 - 1  # NumPy's
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}


class _Utf8Parser(LightningArgumentParser):
    """Reads a config file as UTF-8. jsonargparse takes the locale's encoding, which on Windows garbles `Äpfel`."""

    def parse_path(self, path: str | os.PathLike[str], *args: Any, **options: Any) -> Namespace:
        file = Path(path).expanduser()
        text = file.read_text(encoding="utf-8-sig")
        with chdir(file.parent):  # a section that is given as a file is looked for beside the config
            return self.parse_string(text, file.name, *args, **options)


@dataclass(frozen=True)
class _Signature:
    """What the constructor of a user's class takes."""

    cls: type
    options: frozenset[str]  # those of the section's usual options that it takes
    defaults: dict[str, Any]  # the defaults that it gives to some of those


class FinetuneCLI(LightningCLI):
    """Parses, seeds, and leaves the result in `run_config`. It builds nothing, so that bad input is refused early."""

    def __init__(self, command: str, arguments: Arguments) -> None:
        instantiate.enable_class_paths()
        self.arguments = arguments
        self._signatures = {section: _inspect_class(section, named) for section, named in arguments.classes.items()}
        super().__init__(
            TransferLearningModel,
            ImageDataModule,
            save_config_callback=None,
            seed_everything_default=RunConfig.seed_everything,
            parser_kwargs={
                "prog": f"finetune {command}",
                "usage": "%(prog)s [options]",
                "exit_on_error": False,
                "parser_mode": PARSER_MODE,
            },
            parser_class=_Utf8Parser,
            args=[],
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    # ---- Which options there are

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for declared in list_options(RunConfig):
            if declared.name not in (*SECTIONS, "seed_everything", "trust_code"):
                parser.add_argument(f"--{declared.key}", type=declared.type, default=declared.default)
        add_trust_option(parser)
        for section in _CONFIG_CLASSES:
            self._add_section(parser, section)
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

        help_by_key = {declared.key: declared.info.help for declared in walk_options(RunConfig)}
        for action in _list_actions(parser):
            action.help = help_by_key.get(action.dest, action.help)
            # A `class_path` in these is an ordinary key. The parser would take it for a subclass of the dataclass.
            if action.dest in ("data", "model", "model.head"):
                action.basetype = None

    def _add_section(self, parser: LightningArgumentParser, section: str) -> None:
        config_class = _CONFIG_CLASSES[section]
        signature = self._signatures.get(section)
        options = list_options(config_class, section)
        if signature:
            objects = self.arguments.objects.get(section, {})
            skip: set[Any] = {*signature.options, *objects}
            parser.add_argument(f"--{section}.class_path", type=str)
            parser.add_class_arguments(signature.cls, section, skip=skip, instantiate=False, fail_untyped=False)
            options = [declared for declared in options if declared.name in signature.options]

        simple = [declared.name for declared in options if not declared.is_group and not declared.info.config_type]
        if section not in {action.dest for action in _list_actions(parser)}:
            # Adding a class also adds the flag that takes the whole section at once.
            skip = {declared.name for declared in list_options(config_class)} - set(simple)
            parser.add_class_arguments(config_class, section, skip=skip, instantiate=False)
            options = [declared for declared in options if declared.name not in simple]
        for declared in options:
            if declared.is_group:
                parser.add_class_arguments(declared.type, declared.key, instantiate=False)
                continue
            accepted = declared.info.config_type() if declared.info.config_type else declared.type
            default = {"class_path": DEFAULT_OPTIMIZER} if declared.key == "model.optimizer" else declared.default
            parser.add_argument(f"--{declared.key}", type=accepted, default=default)

    # ---- Parsing

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        class_defaults = {section: signature.defaults for section, signature in self._signatures.items()}
        first = []
        for section, values in class_defaults.items():
            if values:
                first.append(f"--config={json.dumps({section: values})}")

        # Parsing starts from the default optimizer without its own arguments, or SGD would inherit AdamW's decay.
        start = parser.get_defaults()
        if "model.optimizer" in start:
            start["model.optimizer"] = Namespace(class_path=DEFAULT_OPTIMIZER)
        parser.get_defaults = lambda *_, **__: start.clone()  # type: ignore[method-assign]
        try:
            self.config = parser.parse_args([*first, *self.arguments.to_args()])
        except ArgumentError as error:
            raise InputError(self._explain(error)) from error
        except InputError:
            raise
        except RecursionError as error:
            raise InputError("--config: a config includes itself, or is nested too deeply.") from error
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            # jsonargparse lets these through, as for a number too large for a float, or a file name with a NUL.
            raise InputError(f"A setting's value cannot be read: {first_line(error)}.") from error
        finally:
            del parser.get_defaults
        check_version(self.config.format_version)
        seed = self.config.seed_everything
        if isinstance(seed, int) and not 0 <= seed <= _MAX_SEED:
            raise InputError(f"seed_everything: {seed} is not in bounds. Give a number from 0 to {_MAX_SEED}.")

    def instantiate_classes(self) -> None:
        values = self._dump(self.config)
        for section in SECTIONS:
            if not isinstance(values[section], dict):
                raise InputError(f"{section}: expected names with their values, but got {values[section]!r:.80}.")
        for section, objects in self.arguments.objects.items():
            values[section].update(objects)
        user_classes = {}
        for section, config_class in _CONFIG_CLASSES.items():
            given = values[section]
            signature = self._signatures.get(section)
            if signature:
                user_classes[section] = self._take_user_class(section, given)
            else:
                _refuse_missing_numbers(section, given)
            self._refuse_unknown_objects(section, given)
            values[section] = config_class(**given)
        named_keys = frozenset(self.arguments.flag_names | flatten(self.arguments.overrides).keys())
        self.run_config = RunConfig(**values, user_classes=user_classes, named_keys=named_keys)

    def _take_user_class(self, section: str, given: dict[str, Any]) -> UserClass:
        """Remove a class's own arguments from its section's values, and return them with the class."""
        signature = self._signatures[section]
        user_class = UserClass(signature.cls, given.pop("class_path"), signature.options)
        objects = self.arguments.objects.get(section, {})
        for name in [name for name in given if name not in signature.options]:
            value = given.pop(name)
            key = f"{section}.{name}"
            parsed = objects.get(name, self.config.get(key))
            stored = to_plain(value)
            # The dump has made text of a class or of a dict's keys, and without an annotation that cannot be undone.
            if not holds_object(parsed) and holds_object(instantiate.to_storable(signature.cls, name, parsed)):
                if name not in objects and is_same(parsed, self.parser.get_default(key)):
                    continue  # the constructor has it
                value = parsed
                stored = instantiate.to_storable(signature.cls, name, parsed)
            user_class.init_args[name] = value
            user_class.stored_args[name] = stored
        return user_class

    def list_asked(self) -> dict[str, Any]:
        """Return, by dotted key, the values that a flag names or that are not the default."""
        defaults = flatten(self._dump(self.parser.get_defaults()))
        named = self.arguments.flag_names
        given = flatten(self._dump(self.config))
        return {key: value for key, value in given.items() if key in named or value != defaults.get(key)}

    def _dump(self, config: Namespace) -> dict[str, Any]:
        try:
            text = self.parser.dump(config, format="json", skip_unset=False, skip_validation=True)
        except TypeError as error:
            raise InputError(f"A setting is not a number, text, list or mapping: {first_line(error)}.") from error
        values: dict[str, Any] = json.loads(text)
        return values

    def _refuse_unknown_objects(self, section: str, given: dict[str, Any]) -> None:
        """Python objects go round the parser, which would have noticed a misspelt name."""
        known = [declared.name for declared in list_options(_CONFIG_CLASSES[section])]
        for name in given.keys() - set(known):
            raise InputError(f"'{section}.{name}' is not a setting. {did_you_mean(name, known)}".strip())

    def _explain(self, error: ArgumentError) -> str:
        """Shorten the parser's message. For an unknown key, suggest a known one."""
        key = _find_unknown_key(str(error))
        if key is None:
            return format_parser_error(error)
        section, _, name = key.partition(".")
        if section in self._signatures:
            usual = [declared.name for declared in list_options(_CONFIG_CLASSES[section])]
            if name.partition(".")[0] in set(usual) - self._signatures[section].options:
                return (
                    f"{key} is set, but {self._signatures[section].cls.__name__} does not take that argument.\n"
                    "If a recipe sets it, copy the recipe's other keys into a config of your own."
                )

        known = [action.dest for action in _list_actions(self.parser)]
        same_ending = [repr(other) for other in known if other.endswith(f".{key}")]
        suggestion = f"Did you mean {' or '.join(same_ending)}? " if same_ending else did_you_mean(key, known)
        return f"{key!r} is not a setting. {suggestion}`{self.parser.prog} --help all` lists them."


def _list_actions(parser: ArgumentParser) -> list[Any]:
    return parser._actions  # argparse has no public name for them


def _refuse_missing_numbers(section: str, given: dict[str, Any]) -> None:
    """Refuse an empty value for an option that takes numbers. The parser lets null through for any type."""
    values = flatten(given, section)
    for declared in walk_options(_CONFIG_CLASSES[section], section):
        is_empty = declared.key in values and values[declared.key] is None
        if is_empty and _needs_numbers(declared.type):
            raise InputError(f"{declared.key} has no value. Give one, or leave it out to get {declared.default!r}.")


def _needs_numbers(annotation: Any) -> bool:
    """Tell whether a type is a number, or a list or dict of numbers, with neither None nor any text as an option."""
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is dict:
        members = members[1:]
    if type(None) in members or str in members:
        return False
    return annotation in (int, float) or any(map(_needs_numbers, members))


def _find_unknown_key(message: str) -> str | None:
    if "Parser key" in message:  # it is about an argument of a class_path, which the message names
        return None
    flag = re.search(r"Unrecognized arguments: --([\w.+-]+)", message, re.IGNORECASE)
    if flag:
        return flag[1]
    key = re.search(r"(?:Group '([\w.]+)' does not accept (?:nested key|option)|Option|Key) '([\w.+-]+)'", message)
    if key and "required" not in message:
        return ".".join(filter(None, key.groups()))
    return None


def _inspect_class(section: str, named: str | type) -> _Signature:
    """Import the class that a section names, and find out which of the usual options it passes on."""
    key = f"{section}.class_path"
    cls = instantiate.import_class(named, key)
    our_class = _OUR_CLASSES[section]
    if not isinstance(cls, type) or not issubclass(cls, our_class):
        if section == "data" and lightning_compat.is_datamodule_class(cls):
            return _Signature(cls, frozenset(), {})  # type: ignore[arg-type]
        expected = "finetune.TransferLearningModel" if section == "model" else "LightningDataModule"
        raise InputError(f"{key}: {to_plain(named)} is not a subclass of {expected}.")

    # jsonargparse follows **kwargs into the base class, and leaves out what the subclass fixes itself.
    keys = ArgumentParser().add_class_arguments(cls, section, fail_untyped=False)
    usual = inspect.signature(our_class.__init__).parameters
    options = frozenset(key.split(".")[1] for key in keys) & usual.keys()
    defaults = {}
    for base in reversed(cls.__mro__[: cls.__mro__.index(our_class)]):
        for name, parameter in inspect.signature(base.__init__).parameters.items():  # type: ignore[misc]
            has_own_default = name in options and parameter.default not in (parameter.empty, usual[name].default)
            if has_own_default and not holds_object(parameter.default):
                defaults[name] = to_plain(parameter.default)
    return _Signature(cls, frozenset(options), defaults)
