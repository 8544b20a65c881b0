"""Declaring an option in one place, and checking the values that it is given.

An option is a dataclass field made with `option()`. The command line, the help text, the constructors of the
LightningModule and the DataModule, and the rules for resuming a run are all derived from these fields.

An option that changes pixels or features must also go into a cache key: `ImageCache.decode_settings` or
`FrozenPart._make_cache_key`. If it has an `auto`, `runs.build.resolve_config` must record what that became.
"""

import copy
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from finetune.config.serialize import to_plain
from finetune.errors import InputError, did_you_mean

Group = TypeVar("Group")
Function = TypeVar("Function", bound=Callable[..., Any])

# These lines of a jsonargparse error only list types, which buries the point.
_PARSER_NOISE = ("Does not validate", "Subtypes:", "Errors:", "Given value type", "Expected a NoneType", "Problem with")


@dataclass(frozen=True)
class OptionInfo:
    """What an option declares besides its name, type and default."""

    help: str
    is_path: bool = False  # it is stored as an absolute path, so that a run's config works from any folder
    may_change_on_resume: bool = False
    training_only: bool = False  # `validate` and `test` refuse it
    takes_objects: bool = False  # from Python it may be any object, so no parser checks it
    config_type: Callable[[], Any] | None = None  # what a config file may say, if that is narrower than in Python


def option(default: Any = MISSING, *, help: str, **info: Any) -> Any:
    """Declare a dataclass field as an option. `info` holds the other fields of `OptionInfo`."""
    metadata = {"option": OptionInfo(help, **info)}
    if isinstance(default, list | dict) or dataclasses.is_dataclass(default):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Option:
    """One declared option. Its `key` is the dotted name that flags and error messages use."""

    key: str
    name: str
    type: Any
    default: Any
    info: OptionInfo

    @property
    def is_group(self) -> bool:
        return dataclasses.is_dataclass(self.type)

    @property
    def item_type(self) -> Any:
        """The dataclass of the items if this option is a list of groups, else None."""
        if typing.get_origin(self.type) is not list:
            return None
        item_type = typing.get_args(self.type)[0]
        return item_type if dataclasses.is_dataclass(item_type) else None


def list_options(config_class: Any, prefix: str = "") -> list[Option]:
    """List the options that a dataclass declares itself. A nested group counts as one."""
    options = []
    for field in dataclasses.fields(config_class):
        if "option" not in field.metadata:
            continue
        key = f"{prefix}.{field.name}" if prefix else field.name
        default = field.default if field.default_factory is MISSING else field.default_factory()
        options.append(Option(key, field.name, field.type, default, field.metadata["option"]))
    return options


def walk_options(config_class: Any, prefix: str = "") -> Iterator[Option]:
    """Yield every option of a dataclass. Each group is followed by its members."""
    for declared in list_options(config_class, prefix):
        yield declared
        if declared.is_group:
            yield from walk_options(declared.type, declared.key)


def takes_options_of(config_class: Any) -> Callable[[Function], Function]:
    """Give an `__init__(self, *args, **options)` the signature and the argument docs of a config dataclass.

    `help()`, notebooks and LightningCLI then see every option by name.
    """

    def decorate(init: Any) -> Any:
        keyword_only = {field.name for field in dataclasses.fields(config_class) if field.kw_only}
        parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        lines = [inspect.getdoc(init) or "", "", "Args:"]
        for declared in list_options(config_class):
            parameters.append(_to_parameter(declared, declared.name in keyword_only))
            lines.append(f"    {declared.name}: {declared.info.help}")
        init.__signature__ = inspect.Signature(parameters, return_annotation=None)
        init.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters[1:]}
        init.__doc__ = "\n".join(lines)
        return init

    return decorate


def _to_parameter(declared: Option, is_keyword_only: bool) -> inspect.Parameter:
    """Describe an option as a constructor takes it: wherever a dataclass is expected, a dict will do."""
    annotation = declared.type
    default = declared.default
    if declared.is_group:
        annotation = dict[str, Any] | declared.type | None
        default = None
    elif declared.item_type:
        annotation = Sequence[dict[str, Any] | declared.item_type]  # type: ignore[name-defined]
        default = ()
    kind = inspect.Parameter.KEYWORD_ONLY if is_keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(declared.name, kind, default=default, annotation=annotation)


def convert_groups(config: Any, prefix: str) -> None:
    """Replace each dict that stands for a group of options in `config` with that group's dataclass."""
    for declared in list_options(config, prefix):
        value = getattr(config, declared.name)
        if declared.is_group and (value is None or _is_default(value, declared.default)):
            setattr(config, declared.name, declared.default)
        elif declared.is_group:
            setattr(config, declared.name, to_dataclass(declared.type, value, declared.key))
        elif declared.item_type:
            items = [to_dataclass(declared.item_type, item, declared.key) for item in value or []]
            setattr(config, declared.name, items)


def _is_default(value: Any, default: Any) -> bool:
    """Compare the text, as True equals 1 and would pass for a number unchecked."""
    return repr(to_plain(value)) == repr(to_plain(default))


def to_dataclass(group_class: type[Group], value: Group | Mapping[str, Any], key: str) -> Group:
    """Build a group of options from a dict or an instance, and check it as the command line would."""
    given = to_plain(value)
    if not isinstance(given, dict):
        raise InputError(f"{key}: expected a dict or a {group_class.__name__}, but got {value!r}.")
    options = {declared.name: declared for declared in list_options(group_class)}
    for name in given:
        if name not in options:
            suggestion = did_you_mean(name, options)
            raise InputError(f"{key}.{name} is not a setting. {suggestion}Known: {', '.join(options)}.")

    # These go round the parser, which would build a class_path at once and cannot copy a Python object.
    original = value if isinstance(value, Mapping) else vars(value)
    objects = {name: original[name] for name in given if options[name].info.takes_objects}
    placeholders: dict[str, Any] = {name: {} for name in objects}

    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(group_class, "group")
    try:
        parsed = parser.parse_object({"group": given | placeholders})
    except ArgumentError as error:
        raise InputError(format_parser_error(error).replace("group.", f"{key}.")) from error
    return dataclasses.replace(parser.instantiate(parsed).group, **objects)


def raise_problems(problems: Iterator[str]) -> None:
    """Report all the problems at once, one on each line."""
    messages = list(dict.fromkeys(problems))
    if messages:
        raise InputError("\n".join(messages))


def add_trust_option(parser: ArgumentParser) -> None:
    parser.add_argument("--trust_code", action="store_true", help="Import the custom classes that the model names.")


def format_parser_error(error: Exception) -> str:
    """Shorten jsonargparse's message to `key: what is wrong`."""
    text = re.sub(r"<class '(\w+)'>", r"\1", str(error))
    text = text.replace("typing.Literal", "choice of ")
    lines: list[str] = []
    for raw_line in text.splitlines():
        line = raw_line.strip(" -")[:240]
        if line and line not in lines and not line.startswith(_PARSER_NOISE):
            lines.append(line)
    return re.sub(r'^Parser key "(.*?)":\s*', r"\1: ", "\n".join(lines[:6]))
