"""Image models of transformers: `hf/<name on the Hub>`, `hf/<name>@<revision>`, or `hf/<folder>`.

No code is ever fetched: neither a repository's own, nor the Hub's kernels, which transformers takes by default on CUDA.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from finetune.config import instantiate
from finetune.errors import InputError, TrainingError, first_line, join_names
from finetune.model.backbones import hub, weights
from finetune.model.backbones.image_processors import input_size, measure_normalisation, unmatched
from finetune.utils.console import warn

PREFIX = "hf/"
# It did not ask the image processor, and stored no "bgr" among a backbone's arguments.
_MISREAD_BY_THE_FIRST_RELEASE = ("mobilevit", "mobilevitv2", "efficientnet", "vit_mae")


def load(name: str, pretrained: bool | dict[str, Tensor]) -> tuple[nn.Module, dict[str, Any]]:
    from transformers import AutoConfig

    with _quiet():
        try:
            whole_config = hub.fetch(AutoConfig.from_pretrained, name.removeprefix(PREFIX), trust_remote_code=False)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"model.backbone: {name} needs code from its repository, which is never run for you.\n"
                    "If you trust it, load it in a module of your own, and give that as a class_path."
                ) from error
            raise weights.download_failed(name, error) from error
        config = getattr(whole_config, "vision_config", whole_config)  # the image tower of CLIP and its kind
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0  # or it would drop three quarters of the patches at random, as in its pretraining
        _model_class(name, config)  # refuses a model that takes no images, before its image processor is missed
        processor, processor_settings = _image_processor(name, whole_config)
        size = input_size(processor_settings, config)
        normalisation = measure_normalisation(processor, size, name)
        stored_config = json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""}
        arguments = {"config": stored_config, "bgr": normalisation.is_bgr}
        if pretrained is False:
            module = rebuild(name, arguments)
        else:
            module = _with_weights(name, arguments, None if pretrained is True else pretrained)
    return module, {
        "name": absolute(name),
        "arguments": arguments,
        "mean": normalisation.mean,
        "std": normalisation.std,
        "size": size,
        "licence": hub.read_licence(name.removeprefix(PREFIX)),
    }


def absolute(name: str) -> str:
    """The name with any folder in it made absolute, so that a run's config holds from anywhere."""
    folder = Path(name.removeprefix(PREFIX))
    return f"{PREFIX}{folder.absolute()}" if name.startswith(PREFIX) and folder.is_dir() else name


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    config = _config(name, arguments)
    kind = _model_class(name, config)
    return _as_backbone(kind(config, **_without_pooler(kind)), arguments)


def published_state(module: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under their names on the Hub. Those hold across versions of transformers; names in memory do not."""
    try:
        with _quiet(), tempfile.TemporaryDirectory() as folder:
            module.save_pretrained(folder, state_dict={name: each.cpu().contiguous() for name, each in state.items()})
            # The files are read and not mapped, since Windows could not delete them while they were.
            shards = [safetensors.torch.load(path.read_bytes()) for path in Path(folder).glob("*.safetensors")]
    except (OSError, safetensors.SafetensorError) as error:
        raise TrainingError(
            f"Could not stage the model's weights in {tempfile.gettempdir()}: {first_line(error)}.\n"
            "Free some space there, or set TMPDIR."
        ) from error
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def from_published_state(name: str, arguments: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
    with _quiet():
        return _with_weights(name, arguments, state)


def _config(name: str, arguments: dict[str, Any]) -> Any:
    """Build the stored config, without the settings by which a config can ask for kernels from the Hub."""
    from transformers import AutoConfig

    stored = arguments["config"]
    if "bgr" not in arguments and stored.get("model_type") in _MISREAD_BY_THE_FIRST_RELEASE:
        warn(
            f"This model was made when {name} could be given the wrong input, and it keeps that input. "
            "A new fit, without init_from, may be more accurate.",
            once=True,
        )
    if stored.get("quantization_config"):
        raise InputError(f"model.backbone: {name} is quantised. Choose the model that it was made from.")
    return AutoConfig.for_model(**{key: value for key, value in stored.items() if "attn_implementation" not in key})


def _with_weights(name: str, arguments: dict[str, Any], state: dict[str, Tensor] | None) -> nn.Module:
    config = _config(name, arguments)
    kind = _model_class(name, config)
    options = {"config": config, "output_loading_info": True, "dtype": "float32", "use_kernels": False}
    options |= _without_pooler(kind)
    try:
        if state is None:
            module, report = hub.fetch(kind.from_pretrained, name.removeprefix(PREFIX), **options)
        else:
            module, report = kind.from_pretrained(None, state_dict=state, **options)
    except Exception as error:
        if state is None:
            raise weights.download_failed(name, error) from error
        raise InputError(f"The weights do not fit {name}: {first_line(error)}.") from error
    if report["missing_keys"]:
        raise InputError(f"The weights for {name} lack {join_names(sorted(report['missing_keys']), 3)}.")
    # Loaded tensors can be views of a mapped file, which may change or go while we train.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    return _as_backbone(module, arguments)


def _model_class(name: str, config: Any) -> Any:
    from transformers import MODEL_MAPPING

    kind = MODEL_MAPPING.get(type(config), None)
    if getattr(kind, "main_input_name", None) != "pixel_values":
        raise InputError(f"model.backbone: {name} is a {config.model_type} model, which does not take images alone.")
    return kind


def _without_pooler(kind: Any) -> dict[str, bool]:
    """Classifiers are published without the pooler, which would then be random."""
    return {"add_pooling_layer": False} if "add_pooling_layer" in instantiate.arguments_of(kind) else {}


def _as_backbone(module: Any, arguments: dict[str, Any]) -> nn.Module:
    """Hooks, not a wrapper, make it images-in and tensor-out, so that parameters keep their own names."""
    if "interpolate_pos_encoding" in instantiate.arguments_of(module.forward):
        module.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    if arguments.get("bgr"):
        module.register_forward_pre_hook(_to_bgr)
    if module.config.model_type == "vit_mae" and not module.config.mask_ratio:
        module.register_forward_pre_hook(_patches_in_order, with_kwargs=True)
    module.register_forward_hook(_last_hidden_state)
    backbone: nn.Module = module
    return backbone


def _to_bgr(_module: nn.Module, args: Any) -> Any:
    return args[0].flip(1), *args[1:]


def _patches_in_order(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """ViT-MAE sorts its patches by random noise, even when it masks none. Rising numbers leave them in place."""
    images, patch = args[0], module.config.patch_size
    count = (images.shape[2] // patch) * (images.shape[3] // patch)
    noise = torch.arange(count, dtype=torch.float32, device=images.device).expand(images.shape[0], count)
    return args, {"noise": noise, **kwargs}


def _at_any_size(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {"interpolate_pos_encoding": True, **kwargs}


def _last_hidden_state(_module: nn.Module, _args: Any, output: Any) -> Any:
    return output[0]


def _image_processor(name: str, config: Any) -> tuple[Any, dict[str, Any]]:
    """The model's own image processor, and the settings that were published for it."""
    import transformers

    source = name.removeprefix(PREFIX)
    try:
        settings, _ = hub.fetch(transformers.ImageProcessingMixin.get_image_processor_dict, source)
    except OSError as error:
        raise InputError(
            f"model.backbone: {name} has no preprocessor_config.json within reach, so its normalisation is unknown.\n"
            "Check the connection, or save its image processor into the model's folder."
        ) from error
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if "AutoImageProcessor" in settings.get("auto_map", {}) and not hasattr(transformers, str(kind)):
        raise unmatched(name, "it has an image processor of its own, whose code is never run for you")
    if kind is None and type(config) not in transformers.IMAGE_PROCESSOR_MAPPING:
        return transformers.ViTImageProcessor.from_dict(settings), settings  # it only rescales and normalises
    try:
        loader = transformers.AutoImageProcessor.from_pretrained
        return hub.fetch(loader, source, config=config, trust_remote_code=False), settings
    except (OSError, ValueError, ImportError) as error:
        raise unmatched(name, f"its image processor cannot be built ({first_line(error)})") from error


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
