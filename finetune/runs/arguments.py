"""Putting a command line and its config files into the one form that the parser reads.

LightningCLI writes a class of the user's as `model: {class_path: ..., init_args: {...}}`, while the plain form has its
options directly under `model`. Both are brought into the plain form here, with `class_path` as one more key. So a
recipe, a flag and a subclass's `init_args` can all set the same option, and the last one wins.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from finetune.config.options import walk_options
from finetune.config.run import SECTIONS, RunConfig, check_version, flatten
from finetune.config.serialize import (
    LimitError,
    RepeatedKeyError,
    describe_error,
    from_yaml,
    holds_object,
    is_plain,
    require_utf_8,
    to_plain,
    to_yaml,
)
from finetune.errors import InputError
from finetune.utils.shipped_files import shipped

CLASS_SECTIONS = ("data", "model")  # those that can name a class of the user's

_FLAGS_WITHOUT_VALUE = ("-h", "--help", "--print_config", "--trust_code")
_IMPORT_PATH = re.compile(r"\w+(\.\w+)+")


@dataclass
class Arguments:
    """What a command was given. Flags win over config files wherever they stand, and Python's values win over both."""

    positional: list[str] = field(default_factory=list)
    configs: list[str] = field(default_factory=list)  # file names, or YAML texts
    flags: list[tuple[str, str | None]] = field(default_factory=list)  # names with their dashes, and values
    overrides: dict[str, Any] = field(default_factory=dict)  # the values from Python that a config could hold
    objects: dict[str, dict[str, Any]] = field(default_factory=dict)  # its other values, by section
    classes: dict[str, str | type] = field(default_factory=dict)  # what each section's `class_path` names

    @classmethod
    def read(cls, args: Sequence[str], overrides: Mapping[str, Any] | None = None) -> "Arguments":
        arguments = cls()
        pairs = _pair_flags(args)
        for name, value in pairs:
            if name in ("--config", "-c"):
                arguments.configs.append(arguments._read_config(value or ""))
        for name, value in pairs:
            if name is None:
                arguments.positional.append(value or "")
            elif name not in ("--config", "-c"):
                arguments._add_flag(name, value)
        arguments._add_overrides(overrides or {})
        return arguments

    @property
    def flag_names(self) -> set[str]:
        return {name.removeprefix("--") for name, _ in self.flags}

    def look_up(self, key: str) -> Any:
        """Return what Python or a flag gives for a top-level option, before any parsing. None if neither does."""
        if self.overrides.get(key):
            return self.overrides[key]
        values = [value for name, value in self.flags if name == f"--{key}"]
        if not values:
            return None
        return True if values[-1] is None else values[-1]

    def add_base_config(self, content: Mapping[str, Any]) -> None:
        """Put settings under all the others."""
        named_later = dict(self.classes)
        self.configs.insert(0, to_yaml(self._to_plain_form(content)))
        self.classes.update(named_later)

    def to_args(self) -> list[str]:
        args = [f"--config={config}" for config in self.configs]
        for name, value in self.flags:
            args.append(name if value is None else f"{name}={value}")
        if self.overrides:
            args.append(f"--config={to_yaml(self.overrides)}")
        return args

    def _read_config(self, given: str) -> str:
        """Return a config as it was given, or as text if it names a class and so had to be rewritten."""
        source = _locate_config(given)
        if _is_file(source):
            content = _read_yaml_file(Path(source))
            folder = Path(source).parent
        else:
            content = _read_yaml_text(source, "--config")
            folder = Path()
        if not isinstance(content, dict):
            return source
        for section in SECTIONS:
            value = content.get(section)
            if isinstance(value, str) and _is_file(os.fspath(folder / value)):
                content[section] = _read_yaml_file(folder / value)
        plain_form = self._to_plain_form(content)
        return source if plain_form == content and not self.classes else to_yaml(plain_form)

    def _add_flag(self, name: str, value: str | None) -> None:
        section, _, key = name.removeprefix("--").partition(".")
        if value is not None:
            _read_yaml_text(value, name)  # the parser would take a value that is past a limit for plain text
        if section not in CLASS_SECTIONS or value is None:
            self.flags.append((name, value))
        elif key == "help":
            raise InputError(f"To list that class's arguments, use `--{section} {value} --print_config`.")
        elif key == "class_path" or (not key and _IMPORT_PATH.fullmatch(value) and not _is_file(value)):
            self.classes[section] = value
            self.flags.append((f"--{section}.class_path", value))
        elif key in ("", "init_args"):
            content = _read_yaml_file(Path(value)) if _is_file(value) else _read_yaml_text(value, name)
            if isinstance(content, dict):
                content = {"init_args": content} if key else content
                value = to_yaml(self._flatten_section(section, content))
            self.flags.append((f"--{section}", value))
        else:
            self.flags.append((f"--{section}.{key.removeprefix('init_args.')}", value))

    def _add_overrides(self, overrides: Mapping[str, Any]) -> None:
        values = self._to_plain_form(overrides)
        for section in SECTIONS:
            if not isinstance(values.get(section), Mapping):
                continue
            given = values[section]
            objects = {name: value for name, value in given.items() if self._is_object(section, name, value)}
            if objects:
                self.objects[section] = objects
            values[section] = {name: value for name, value in given.items() if name not in objects}
        self.overrides = to_plain(values)
        for value in flatten(self.overrides).values():
            require_utf_8(str(value))

    def _is_object(self, section: str, name: str, value: Any) -> bool:
        """Tell whether a value must go round the parser. A user's class gets its own arguments exactly as given."""
        if holds_object(value):
            return True
        if section not in self.classes or name == "class_path" or "." in name:
            return False
        usual = {declared.key for declared in walk_options(RunConfig)}
        return f"{section}.{name}" not in usual and not is_plain(value)

    def _to_plain_form(self, content: Mapping[str, Any]) -> dict[str, Any]:
        plain_form: dict[str, Any] = {}
        for key, value in content.items():
            section, _, name = str(key).partition(".")
            if key in SECTIONS and value is None:
                continue  # a section whose lines are all commented out sets nothing
            if section not in CLASS_SECTIONS:
                plain_form[key] = value
            elif name:  # a dotted key
                flat = self._flatten_section(section, {name: value})
                plain_form.update({f"{section}.{inner}": item for inner, item in flat.items()})
            elif isinstance(value, Mapping):
                plain_form[key] = self._flatten_section(section, value)
            elif isinstance(value, str) and _IMPORT_PATH.fullmatch(value) and not value.endswith((".yaml", ".yml")):
                plain_form[key] = self._flatten_section(section, {"class_path": value})
            else:
                plain_form[key] = value
        return plain_form

    def _flatten_section(self, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Lift `init_args` into their section, and note its `class_path`."""
        flat = {str(name).removeprefix("init_args."): value for name, value in values.items()}
        init_args = flat.pop("init_args", None) or {}
        if not isinstance(init_args, Mapping):
            raise InputError(f"{section}.init_args: expected names with their values, but got {init_args!r}.")
        for name in init_args.keys() & flat.keys():
            raise InputError(f"{section}.{name} is given twice: in init_args, and beside it. Keep one.")
        if flat.get("class_path"):
            self.classes[section] = flat["class_path"]
        return flat | dict(init_args)


def _pair_flags(args: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Pair each flag with its value. A positional argument has no name."""
    pairs: list[tuple[str | None, str | None]] = []
    remaining = list(args)
    while remaining:
        arg = remaining.pop(0)
        name, equals, value = arg.partition("=")
        has_next_value = bool(remaining) and not remaining[0].startswith("--")
        if not arg.startswith("-"):
            pairs.append((None, arg))
        elif equals:
            pairs.append((name, value))
        elif has_next_value and name not in _FLAGS_WITHOUT_VALUE:
            pairs.append((name, remaining.pop(0)))
        else:
            pairs.append((name, None))
    return pairs


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113 (Path's own raises on a config written out, as too long a name)


def _locate_config(given: str) -> str:
    """`given` is a file, a config written out, or the name of a shipped recipe."""
    if given.lstrip().startswith("{") or "\n" in given:
        return given
    if Path(given).exists() and not Path(given).is_dir():
        return given
    recipes = {path.stem: path for path in shipped("configs").glob("*.yaml")}
    name = given.removeprefix("configs/").removesuffix(".yaml")
    if name not in recipes:
        raise InputError(f"--config: there is no file {given!r}. The shipped recipes are {', '.join(sorted(recipes))}.")
    return str(recipes[name])


def _read_yaml_text(text: str, flag: str) -> Any:
    """Read a flag's value. Return None for text that is not YAML, of which the parser will complain."""
    try:
        return from_yaml(text)
    except LimitError as error:
        raise InputError(f"{flag}: {error}.") from error
    except yaml.YAMLError:
        return None


def _read_yaml_file(path: Path) -> dict[str, Any]:
    """The file is checked here because the parser's own complaints do not say which file they are about."""
    try:
        content = from_yaml(path.read_text(encoding="utf-8-sig"))
    except (RepeatedKeyError, LimitError) as error:
        raise InputError(f"--config: {path}, {error}.") from error
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(
            f"--config: {path}, {describe_error(error)}.\nIt must be YAML in UTF-8, indented with spaces."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"--config: {path} holds no settings. Expected lines such as `data: {{train: photos}}`.")
    check_version(content.get("format_version"))  # before its newer keys are taken for typing errors
    return content
