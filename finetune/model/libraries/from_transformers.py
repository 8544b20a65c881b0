"""Image models of transformers: `hf/<name on the Hub>`, or `hf/<folder>`."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from finetune import plugins
from finetune.errors import InputError, first_line, some
from finetune.model import weights

PREFIX = "hf/"


def load(name: str, pretrained: bool | dict[str, Tensor]) -> tuple[nn.Module, dict[str, Any]]:
    from transformers import AutoConfig

    source = name.removeprefix(PREFIX)
    with _quiet():
        try:
            config = _fetched(AutoConfig.from_pretrained, source)
        except Exception as error:
            raise weights.download_failed(name, error) from error
        config = getattr(config, "vision_config", config)  # the image tower of CLIP and its kind
        arguments = {"config": json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""}}
        if pretrained is False:
            module = rebuild(name, arguments)
        else:
            module = _with_weights(name, config, None if pretrained is True else pretrained)
    facts = {"name": absolute(name), "arguments": arguments, "licence": _licence(source)}
    return module, facts | _preprocessing(name, config)


def absolute(name: str) -> str:
    """The name with any folder in it made absolute, so that a run's config holds from anywhere."""
    folder = Path(name.removeprefix(PREFIX))
    return f"{PREFIX}{folder.absolute()}" if name.startswith(PREFIX) and folder.is_dir() else name


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    from transformers import AutoConfig

    config = AutoConfig.for_model(**arguments["config"])
    kind = _model_class(name, config)
    return _as_backbone(kind(config, **_without_pooler(kind)))


def published_state(module: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under their names on the Hub. Those hold across versions of transformers; names in memory do not."""
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder, state_dict={name: each.contiguous() for name, each in state.items()})
        shards = [load_file(path) for path in Path(folder).glob("*.safetensors")]
        return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def from_published_state(name: str, arguments: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    from transformers import AutoConfig

    with _quiet():
        return _with_weights(name, AutoConfig.for_model(**arguments["config"]), state)


def _with_weights(name: str, config: Any, state: dict[str, Tensor] | None) -> nn.Module:
    kind = _model_class(name, config)
    options = {"config": config, "output_loading_info": True, "dtype": "float32", **_without_pooler(kind)}
    try:
        if state is None:
            module, report = _fetched(kind.from_pretrained, name.removeprefix(PREFIX), **options)
        else:
            module, report = kind.from_pretrained(None, state_dict=state, **options)
    except Exception as error:
        if state is None:
            raise weights.download_failed(name, error) from error
        raise InputError(f"The weights do not fit {name}: {first_line(error)}.") from error
    if report["missing_keys"]:
        raise InputError(f"The weights for {name} lack {some(sorted(report['missing_keys']), 3)}.")
    # Loaded tensors can be views of a mapped file, which may change or go while we train.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    return _as_backbone(module)


def _model_class(name: str, config: Any) -> Any:
    from transformers import MODEL_MAPPING

    kind = MODEL_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "pixel_values":
        raise InputError(f"model.backbone: {name} is a {config.model_type} model, which does not take images alone.")
    return kind


def _without_pooler(kind: Any) -> dict[str, bool]:
    """Classifiers are published without the pooler, which would then be random."""
    return {"add_pooling_layer": False} if "add_pooling_layer" in plugins.arguments_of(kind) else {}


def _as_backbone(module: nn.Module) -> nn.Module:
    """Hooks, not a wrapper, make it images-in and tensor-out, so that parameters keep their own names."""
    if "interpolate_pos_encoding" in plugins.arguments_of(module.forward):
        module.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    module.register_forward_hook(_last_hidden_state)
    return module


def _at_any_size(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {"interpolate_pos_encoding": True, **kwargs}


def _last_hidden_state(_module: nn.Module, _args: Any, output: Any) -> Any:
    return output[0]


def _preprocessing(name: str, config: Any) -> dict[str, Any]:
    try:
        given = json.loads(_file(name.removeprefix(PREFIX), "preprocessor_config.json"))
    except OSError as error:
        raise InputError(
            f"model.backbone: {name} has no preprocessor_config.json within reach, so its normalisation is unknown.\n"
            "Check the connection, or save its image processor into the model's folder."
        ) from error
    size = given.get("crop_size") if given.get("do_center_crop", True) else None
    size = size or given.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge", 224)
    normalised = given.get("do_normalize", True)
    return {
        "mean": given.get("image_mean", [0.5] * 3) if normalised else [0.0] * 3,
        "std": given.get("image_std", [0.5] * 3) if normalised else [1.0] * 3,
        "size": [size, size] if isinstance(size, int) else list(size),
    }


def _licence(source: str) -> str | None:
    with suppress(OSError):
        if found := re.search(r"^license: *(\S+)", _file(source, "README.md"), re.MULTILINE):
            return found[1]
    return None


def _file(source: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    path = Path(source, name) if Path(source).is_dir() else Path(_fetched(hf_hub_download, source, filename=name))
    return path.read_text(encoding="utf-8")


def _fetched(loader: Any, source: str, **options: Any) -> Any:
    """From the local cache if it is there, which spares each run a round of requests."""
    with suppress(OSError):
        return loader(source, local_files_only=True, **options)
    return loader(source, **options)


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the report of the classifier weights that we leave behind on purpose, and its progress bars."""
    from transformers.utils import logging

    level, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def _no_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **{**kwargs, "disable": True})
