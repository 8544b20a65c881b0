"""The LightningCLI subclass: which options there are, and how a command line and config files become settings."""

import json
import os
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, Literal

import docstring_parser
import pytorch_lightning as pl
import yaml
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from finetune.config import instantiate
from finetune.config.data import SizeStep, TableSettings
from finetune.config.model import LossTerm
from finetune.config.options import format_parser_error
from finetune.config.serialize import (
    PARSER_MODE,
    RepeatedKeyError,
    describe_error,
    find_values,
    from_yaml,
    require_utf_8,
)
from finetune.errors import InputError, did_you_mean, first_line
from finetune.runs.config import FORMAT_VERSION, check_version, flattened, separate_objects
from finetune.training.checks import check_devices
from finetune.training.datamodule import ImageDataModule
from finetune.training.model_settings import GROUPS
from finetune.training.module import TransferLearningModel
from finetune.training.optimizers import DEFAULT_OPTIMIZER
from finetune.utils import extras, launcher, nvidia
from finetune.utils.shipped_files import shipped

_Spec = dict[str, Any]
# Arguments that take objects in Python, with what a config may say for each and its default.
_IN_A_CONFIG: dict[str, tuple[Any, Any]] = {
    "data.train": (str | _Spec | None, None),
    "data.val": (float | str | _Spec | None, "auto"),
    "data.test": (str | _Spec | None, None),
    "data.image_size": (Literal["auto"] | int | list[int], "auto"),
    "data.pixel_range": (Literal["auto"] | list[float] | None, "auto"),
    "data.augment": (list[_Spec | str] | _Spec | str | None, "auto"),
    "data.progressive": (list[SizeStep], []),
    "model.backbone": (str | _Spec | None, None),
    "model.pretrained": (bool | str, True),
    "model.init_from": (str | None, None),
    "model.loss": (nn.Module | None, None),
    "model.extra_losses": (list[LossTerm], []),
    "model.optimizer": (Callable[[Iterable[Any]], Optimizer], {"class_path": DEFAULT_OPTIMIZER}),
    "model.scheduler": (Literal["cosine", "constant"] | Callable[[Optimizer], LRScheduler] | None, "cosine"),
}
_LOGGER_EXTRAS = {"TensorBoardLogger": "tensorboard", "MLFlowLogger": "mlflow"}
_TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}


class _Utf8Parser(LightningArgumentParser):
    """Reads a config file as UTF-8. jsonargparse takes the locale's encoding, which on Windows garbles `Äpfel`."""

    def parse_path(self, path: str | os.PathLike[str], *args: Any, **options: Any) -> Namespace:
        file = Path(path).expanduser()
        text = file.read_text(encoding="utf-8-sig")
        with chdir(file.parent):  # a section that is given as a file is looked for beside the config
            return self.parse_string(text, file.name, *args, **options)


class FinetuneCLI(LightningCLI):
    """Parses into `settings`, a plain dict. `overrides` come last, as from Python, and may hold objects."""

    def __init__(self, command: str, args: Sequence[str], overrides: Mapping[str, Any] | None = None) -> None:
        instantiate.enable_class_paths()
        self._overrides, self.objects = separate_objects(overrides or {})
        super().__init__(
            TransferLearningModel,
            ImageDataModule,
            save_config_callback=None,
            seed_everything_default=0,
            parser_kwargs={
                "prog": f"finetune {command}",
                "usage": "%(prog)s [options]",
                "exit_on_error": False,
                "parser_mode": PARSER_MODE,
            },
            parser_class=_Utf8Parser,
            args=list(args),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="The run folder. By default a new one under runs/.")
        parser.add_argument(
            "--time_budget", type=str | float | None, help="Fit the schedule into this time, such as 10m."
        )
        parser.add_argument("--resume", type=str | None, help="A run folder to go on with. It needs no other option.")
        parser.add_argument(
            "--restart_epoch", type=bool, default=False, help="When going on, take the stopped epoch from its start."
        )
        parser.add_argument(
            "--report", type=bool, default=True, help="Write the report and its lists, and prepare `predict --unknown`."
        )
        parser.add_argument("--ckpt_path", type=str | None, help="A Lightning checkpoint to go on from, or to score.")
        parser.add_argument("--format_version", type=int, default=FORMAT_VERSION, help="The version of this config.")
        for section, kind in (("data", ImageDataModule), ("model", TransferLearningModel)):
            described = {each.arg_name: each.description for each in docstring_parser.parse(kind.__doc__ or "").params}
            own = {key.partition(".")[2]: value for key, value in _IN_A_CONFIG.items() if key.startswith(section)}
            skip: set[Any] = {"classes", "table", *own, *GROUPS, *(["task"] if section == "model" else [])}
            parser.add_class_arguments(kind, section, skip=skip, instantiate=False, fail_untyped=False)
            for name, (accepted, default) in own.items():
                text = " ".join((described[name] or "").split())
                parser.add_argument(f"--{section}.{name}", type=accepted, default=default, help=text)
        parser.add_class_arguments(TableSettings, "data.table", instantiate=False)
        for name, group in GROUPS.items():
            parser.add_class_arguments(group, f"model.{name}", instantiate=False)
        # The head's class_path is one of its fields. Left alone, the parser would take it for a subclass of the group.
        next(action for action in parser._actions if action.dest == "model.head").basetype = None  # type: ignore[attr-defined]
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        overrides = [f"--config={json.dumps(self._overrides, ensure_ascii=False)}"] if self._overrides else []
        for value in flattened(self._overrides).values():
            require_utf_8(str(value))
        # Parsing starts from the default optimizer without its own arguments, or SGD would inherit AdamW's decay.
        start = parser.get_defaults()
        start["model.optimizer"] = Namespace(class_path=DEFAULT_OPTIMIZER)
        parser.get_defaults = lambda *_, **__: start.clone()  # type: ignore[method-assign]
        try:
            self.config = parser.parse_args([*_configs_first(args), *overrides])
        except ArgumentError as error:
            raise InputError(self._explained(error)) from error
        finally:
            del parser.get_defaults
        check_version(self.config.format_version)

    def instantiate_classes(self) -> None:
        """Nothing is built yet, so that each command can refuse bad input in the order that is quickest."""
        self.settings = self.as_plain(self.config)

    def as_plain(self, config: Namespace) -> dict[str, Any]:
        settings: dict[str, Any] = json.loads(self.parser.dump(config, format="json", skip_unset=False))
        return settings

    def section(self, name: str) -> dict[str, Any]:
        """The arguments for `data`, `model` or `trainer`."""
        return {**self.settings[name], **self.objects.get(name, {})}

    def trainer_arguments(self) -> dict[str, Any]:
        """With callbacks, loggers and plugins built, each as a list."""
        try:
            built = self.parser.instantiate(Namespace(trainer=self.config.trainer)).trainer
        except Exception as error:  # a logger's library has errors of its own
            for name in find_values(self.settings["trainer"]["logger"], "class_path"):
                if extra := _LOGGER_EXTRAS.get(name := name.rpartition(".")[2]):
                    extras.require(extra, name)
            raise InputError(f"trainer: {first_line(error)}.") from error
        arguments = {**vars(built), **self.objects.get("trainer", {})}
        return arguments | {name: _listed(arguments[name]) for name in ("callbacks", "logger", "plugins")}

    def new_trainer(self, arguments: Mapping[str, Any]) -> pl.Trainer:
        added, place = list(arguments.get("plugins") or []), launcher.launch()
        if place and not launcher.is_supervised():
            if "SLURM_NTASKS" in os.environ:  # Lightning insists on it, and `srun -n 4` leaves it out
                os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(place.devices))
        elif not any(isinstance(each, ClusterEnvironment) for each in added):
            # Inside a SLURM job, Lightning would take every process for the job's own first task.
            added.append(LightningEnvironment())
        accelerator = _usable_accelerator(arguments.get("accelerator", "auto"))
        try:
            trainer = self.trainer_class(**{**arguments, "accelerator": accelerator, "plugins": added})
        except (MisconfigurationException, ValueError, TypeError) as error:
            if accelerator in ("gpu", "cuda", "mps", "tpu") and re.search("gpu|accelerator", str(error), re.IGNORECASE):
                raise InputError(
                    f"trainer.accelerator: {accelerator} was asked for, but torch finds no such device here.\n"
                    "Use auto or cpu, or check the driver and that torch is a build for it."
                ) from error
            raise InputError(f"trainer: {first_line(error)}.") from error
        check_devices(trainer)
        return trainer

    def _explained(self, error: ArgumentError) -> str:
        text = str(error)
        if found := re.search(r"Unrecognized arguments: (--[\w.+-]+)", text, re.IGNORECASE):
            unknown = found[1].removeprefix("--")
        elif found := re.search(
            r"(?:Group '([\w.]+)' does not accept (?:nested key|option)|Option|Key) '([\w.+-]+)'", text
        ):
            unknown = ".".join(filter(None, found.groups()))
        else:
            return format_parser_error(error)
        known = [action.dest for action in self.parser._actions]
        if "Parser key" in text:  # an argument of a class_path, which the text names
            return format_parser_error(error)
        same_ending = [key for key in known if key.endswith(f".{unknown}")]
        near = f"Did you mean {' or '.join(map(repr, same_ending))}? " if same_ending else did_you_mean(unknown, known)
        return f"{unknown!r} is not a setting. {near}`{self.parser.prog} --help` lists them."


def _usable_accelerator(accelerator: Any) -> Any:
    """Lightning would take a card that the driver lists, and fail when CUDA does not start on it."""
    if accelerator == "cpu":
        nvidia.start_cuda()  # if that fails, torch must know not to touch the card
    if accelerator == "auto" and nvidia.falls_back_to_cpu():
        return "cpu"
    if accelerator in ("gpu", "cuda") and (problem := nvidia.why_cuda_is_unusable()):
        raise InputError(f"trainer.accelerator: {accelerator} was asked for, but cannot be used.\n{problem}")
    return accelerator


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _configs_first(args: Sequence[str]) -> list[str]:
    """Flags win over config files wherever they stand."""
    configs, flags, rest = [], [], iter(args)
    for arg in rest:
        name, equals, value = arg.partition("=")
        if name in ("--config", "-c"):
            configs.append(f"--config={_config_file(value if equals else next(rest, ''))}")
        else:
            flags.append(arg)
    return configs + flags


def _config_file(given: str) -> str:
    """A file, the name of a shipped recipe, or a config written out."""
    if os.path.isfile(given):  # noqa: PTH113 (Path's own raises on a config written out, as too long a name)
        _check_yaml(Path(given))
    if given.lstrip().startswith("{") or "\n" in given or (Path(given).exists() and not Path(given).is_dir()):
        return given
    recipes = {path.stem: path for path in shipped("configs").glob("*.yaml")}
    name = given.removeprefix("configs/").removesuffix(".yaml")
    if name not in recipes:
        raise InputError(f"--config: there is no file {given!r}. The shipped recipes are {', '.join(sorted(recipes))}.")
    return str(recipes[name])


def _check_yaml(path: Path) -> None:
    """Check a config file here, as the parser's own complaints do not say which file they are about."""
    try:
        content = from_yaml(path.read_text(encoding="utf-8-sig"))
    except RepeatedKeyError as error:
        raise InputError(f"--config: {path}, {error}.") from error
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(
            f"--config: {path}, {describe_error(error)}.\nIt must be YAML in UTF-8, indented with spaces."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"--config: {path} holds no settings. Expected lines such as `data: {{train: photos}}`.")
    check_version(content.get("format_version"))  # before its newer keys are taken for typing errors
