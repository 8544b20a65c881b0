"""Loads the image models of transformers: `hf/<name on the Hub>`, `hf/<name>@<revision>`, or `hf/<folder>`.

No code is ever fetched: neither a repository's own, nor the Hub's kernels, which transformers takes by default on CUDA.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from finetune.config import instantiate
from finetune.errors import InputError, TrainingError, first_line, join_names
from finetune.model.backbones import hub, image_processors, weights
from finetune.model.backbones.info import BackboneInfo
from finetune.model.backbones.weights_file import StateDict, WeightsFile
from finetune.utils.console import warn
from finetune.utils.system import pausing_garbage_collection

PREFIX = "hf/"
# A saved model without "bgr" among its arguments was not checked against its image processor. For these families that
# means that it may have been trained on the wrong input.
_NEED_PROCESSOR_CHECK = ("mobilevit", "mobilevitv2", "efficientnet", "vit_mae")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def load(name: str, pretrained: weights.Pretrained) -> tuple[nn.Module, BackboneInfo]:
    """Build the model without its classifier, and describe it."""
    source = name.removeprefix(PREFIX)
    with silence_transformers():
        full_config = _fetch_config(name)
        config = getattr(full_config, "vision_config", full_config)  # the image tower of models like CLIP
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0  # or it would drop three quarters of the patches at random, as in pretraining
        # A model that takes no images is refused for that reason, and not for its lack of an image processor.
        _find_model_class(name, config)

        processor, processor_settings = image_processors.load_processor(name, source, full_config)
        size = image_processors.read_input_size(processor_settings, config)
        normalisation = image_processors.measure_normalisation(processor, size, name)

        stored_config = json.loads(config.to_json_string(use_diff=False))
        stored_config["_name_or_path"] = ""
        arguments = {"config": stored_config, "bgr": normalisation.is_bgr}
        if config.model_type == "siglip_vision_model" and getattr(config, "vision_use_head", True):
            arguments["pooled"] = True  # it has no class token, and was trained on the output of its attention pooling
        if pretrained is False:
            module = rebuild(name, arguments)
        elif pretrained is True:
            module = _build_with_weights(name, arguments, state=None)
        else:
            module = _build_with_weights(name, arguments, state=_select_weights(name, arguments, pretrained))

    info = BackboneInfo(
        library="transformers",
        name=absolute(name),
        arguments=arguments,
        mean=normalisation.mean,
        std=normalisation.std,
        size=size,
        licence=hub.read_licence(source),
    )
    return module, info


def rebuild(name: str, arguments: dict[str, Any]) -> nn.Module:
    """Build the model with random weights, from what `load` recorded."""
    config = restore_config(name, arguments)
    model_class = _find_model_class(name, config)
    module: nn.Module = model_class(config, **_no_pooler_arguments(model_class))
    _add_backbone_hooks(module, arguments)
    return module


def absolute(name: str) -> str:
    """Make the folder in a backbone's name absolute, if it has one, so that a run's config works from anywhere."""
    folder = Path(name.removeprefix(PREFIX))
    if name.startswith(PREFIX) and folder.is_dir():
        return f"{PREFIX}{folder.absolute()}"
    return name


def published_state(module: Any, state: StateDict) -> StateDict:
    """Rename weights to their names on the Hub, which hold across versions of transformers. Names in memory do not."""
    cpu_state = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    published: StateDict = {}
    try:
        with silence_transformers(), tempfile.TemporaryDirectory() as folder:
            module.save_pretrained(folder, state_dict=cpu_state)
            del cpu_state  # so that two copies of the weights are never in memory at once
            for shard in Path(folder).glob("*.safetensors"):
                # The file is read and not memory-mapped, because Windows cannot delete a mapped file.
                published |= safetensors.torch.load(shard.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise TrainingError(
            f"Could not stage the model's weights in {tempfile.gettempdir()}: {first_line(error)}.\n"
            "Free some space there, or set TMPDIR."
        ) from error
    return published


def from_published_state(name: str, arguments: dict[str, Any], state: StateDict) -> nn.Module:
    """Build the model with weights that came from `published_state`."""
    with silence_transformers():
        return _build_with_weights(name, arguments, state)


def _fetch_config(name: str) -> Any:
    """Fetch the published config, and refuse a model that needs its repository's own code."""
    from transformers import AutoConfig

    try:
        return hub.fetch(AutoConfig.from_pretrained, name.removeprefix(PREFIX), trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.backbone: {name} needs code from its repository, which is never run for you.\n"
                "If you trust it, load it in a module of your own, and give that as a class_path."
            ) from error
        raise weights.explain_download_error(name, error) from error


def restore_config(name: str, arguments: dict[str, Any]) -> Any:
    """Build the stored config, without the settings by which a config can ask for kernels from the Hub."""
    from transformers import AutoConfig

    stored = arguments["config"]
    if "bgr" not in arguments and stored.get("model_type") in _NEED_PROCESSOR_CHECK:
        warn(
            f"This model was made when {name} could be given the wrong input, and it keeps that input. "
            "A new fit, without init_from, may be more accurate.",
            once=True,
        )
    if stored.get("quantization_config"):
        raise InputError(f"model.backbone: {name} is quantised. Choose the model that it was made from.")
    settings = {key: value for key, value in stored.items() if "attn_implementation" not in key}
    return AutoConfig.for_model(**settings)


def _select_weights(name: str, arguments: dict[str, Any], file: WeightsFile) -> StateDict:
    """Find the model's weights in a file by trying to load them, as only transformers knows their older names."""

    def match(state: StateDict) -> weights.Match:
        try:
            module, unused = _load_model(name, arguments, state)
        except InputError as error:
            raise weights.MismatchError(str(error)) from error
        loaded = module.state_dict()
        extra_layers = _find_extra_layers(list(loaded), unused)
        if extra_layers:
            raise weights.MismatchError(f"left over: {join_names(extra_layers, 3)}")
        return weights.Match(loaded, unused)

    # A failed trial draws random weights, which must not change the rest of the run.
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            outline = rebuild(name, arguments)
        return weights.select_weights(outline, file, name, match).state


def _find_extra_layers(model_keys: list[str], unused_keys: list[str]) -> list[str]:
    """Return the unused names that differ from the model's only in a layer's number, as a deeper network's do."""
    endings = tuple(f".{key}" for key in model_keys)
    patterns = tuple({_LAYER_NUMBER.sub("N", ending) for ending in endings})
    extra_layers = []
    for key in unused_keys:
        dotted = f".{key}"
        if _LAYER_NUMBER.sub("N", dotted).endswith(patterns) and not dotted.endswith(endings):
            extra_layers.append(key)
    return extra_layers


def _build_with_weights(name: str, arguments: dict[str, Any], state: StateDict | None) -> nn.Module:
    """Build the model with the weights in `state`, or with its published weights if that is None."""
    module, _ = _load_model(name, arguments, state)
    # Loaded tensors can be views of a memory-mapped file, which may change or disappear during training.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    _add_backbone_hooks(module, arguments)
    return module


def _load_model(name: str, arguments: dict[str, Any], state: StateDict | None) -> tuple[nn.Module, list[str]]:
    """Have transformers load all of the model's weights. Return the model, and the names that it did not use."""
    config = restore_config(name, arguments)
    model_class = _find_model_class(name, config)
    options = {
        "config": config,
        "output_loading_info": True,
        "dtype": "float32",
        "use_kernels": False,
        **_no_pooler_arguments(model_class),
    }
    module: nn.Module
    if state is None:
        try:
            module, loading_info = hub.fetch(model_class.from_pretrained, name.removeprefix(PREFIX), **options)
        except Exception as error:
            raise weights.explain_download_error(name, error) from error
    else:
        try:
            module, loading_info = model_class.from_pretrained(None, state_dict=state, **options)
        except Exception as error:
            raise InputError(f"The weights do not fit {name}: {first_line(error)}.") from error

    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise InputError(f"The weights for {name} lack {join_names(missing, 3)}.")
    return module, sorted(loading_info["unexpected_keys"])


def _find_model_class(name: str, config: Any) -> Any:
    """Return the class of the bare model for a config, and refuse one that needs more input than images."""
    from transformers import MODEL_MAPPING

    model_class = MODEL_MAPPING.get(type(config), None)
    if getattr(model_class, "main_input_name", None) != "pixel_values":
        raise InputError(f"model.backbone: {name} is a {config.model_type} model, which does not take images alone.")
    return model_class


def _no_pooler_arguments(model_class: Any) -> dict[str, bool]:
    """Return the arguments that leave out the pooler. Classifiers are published without it, so it would be random."""
    if "add_pooling_layer" in instantiate.arguments_of(model_class):
        return {"add_pooling_layer": False}
    return {}


def _add_backbone_hooks(module: Any, arguments: dict[str, Any]) -> None:
    """Make the model take images and return one tensor. Unlike a wrapper, hooks leave the parameter names alone."""
    if "interpolate_pos_encoding" in instantiate.arguments_of(module.forward):
        module.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    if arguments.get("bgr"):
        module.register_forward_pre_hook(_to_bgr)
    if module.config.model_type == "vit_mae" and not module.config.mask_ratio:
        module.register_forward_pre_hook(_patches_in_order, with_kwargs=True)
    module.register_forward_hook(_pooler_output if arguments.get("pooled") else _last_hidden_state)


def _at_any_size(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Have the model interpolate its position embeddings to the size of the images."""
    return args, {"interpolate_pos_encoding": True, **kwargs}


def _to_bgr(_module: nn.Module, args: Any) -> Any:
    """Reverse the order of the images' channels."""
    images, *other_args = args
    return images.flip(1), *other_args


def _patches_in_order(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Stop ViT-MAE's shuffling. It sorts patches by `noise` even when it masks none, so rising values keep them."""
    images = args[0]
    batch_size, _, height, width = images.shape
    patch_size = module.config.patch_size
    patch_count = (height // patch_size) * (width // patch_size)
    noise = torch.arange(patch_count, dtype=torch.float32, device=images.device)
    return args, {"noise": noise.expand(batch_size, patch_count), **kwargs}


def _last_hidden_state(_module: nn.Module, _args: Any, output: Any) -> Any:
    """Replace the model's output object by its first tensor."""
    return output[0]


def _pooler_output(_module: nn.Module, _args: Any, output: Any) -> Any:
    return output.pooler_output


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the progress bars of transformers, and its report of the classifier weights that are left out on purpose."""
    with pausing_garbage_collection():  # transformers imports most of itself on first use
        from transformers.utils import logging

        previous_level = logging.get_verbosity()
        previous_hook = logging.set_tqdm_hook(_create_disabled_bar)
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(previous_level)
            logging.set_tqdm_hook(previous_hook)


def _create_disabled_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **{**kwargs, "disable": True})
