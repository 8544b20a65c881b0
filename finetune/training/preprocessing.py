"""Deciding the image size and the pixel range. A fit chooses them, and a trained model keeps them."""

from collections.abc import Sequence

from finetune.config.data import DataConfig
from finetune.data.decoding import PixelRange, Size
from finetune.data.pixel_range import automatic_range
from finetune.data.preprocessing import median_aspect, shaped
from finetune.data.refs import ImageRef
from finetune.data.sources import Sources
from finetune.errors import InputError
from finetune.model.network import Network
from finetune.training.stage_data import list_splits
from finetune.utils.console import note

_USUAL_SIDE = 224
_USUAL_MULTIPLE = 16


def choose_preprocessing(
    stage: str, settings: DataConfig, sources: Sources, network: Network | None
) -> tuple[Size, PixelRange | None]:
    """Return the image size and the pixel range for one of Lightning's stages."""
    if network is None:
        return _size_without_backbone(settings, sources), choose_pixel_range(settings, sources, None, is_fitting=True)
    is_fitting = stage == "fit"
    images = sources.unedited(list_splits(stage, sources)[0]).images
    size = _choose_size(settings, images, network, is_fitting)
    return size, choose_pixel_range(settings, sources, network.architecture.pixel_range, is_fitting)


def _choose_size(settings: DataConfig, images: Sequence[ImageRef], network: Network, is_fitting: bool) -> Size:
    """Decide the size at which a network gets its images."""
    structure = network.find_structure()
    trained_size = network.architecture.image_size
    given = settings.given_size
    if given is None:
        if trained_size and (not is_fitting or settings.image_scale == 1):
            return trained_size
        return structure.automatic_size(network.feature_extractor, median_aspect(images), settings.image_scale)

    size = structure.fitted_size(network.feature_extractor, given, "data.image_size")
    if trained_size and size != trained_size and not is_fitting:
        raise InputError(
            f"data.image_size: the model was trained at {list(trained_size)}, not {list(size)}. Leave it out."
        )
    if size != given:
        note(f"data.image_size: using {list(size)}, as the backbone takes patches of {structure.patch} pixels.")
    if settings.image_scale != 1 and (is_fitting or not trained_size):
        note("data.image_scale is not used, as data.image_size is given.")
    return size


def _size_without_backbone(settings: DataConfig, sources: Sources) -> Size:
    """Decide the size for a model that we know nothing about."""
    aspect_sample = sources.unedited("train").images
    pixels = (_USUAL_SIDE * settings.image_scale) ** 2
    return settings.given_size or shaped(pixels, median_aspect(aspect_sample), _USUAL_MULTIPLE)


def choose_pixel_range(
    settings: DataConfig, sources: Sources, trained_range: PixelRange | None, is_fitting: bool
) -> PixelRange | None:
    """Decide which values of deep images are black and white. A warm start keeps the earlier model's range."""
    if isinstance(settings.pixel_range, str):
        if trained_range or not is_fitting:
            return trained_range
        return automatic_range(sources.unedited("train").images)

    given = None
    if settings.pixel_range:
        black, white = settings.pixel_range
        given = (float(black), float(white))
    if given != trained_range and not is_fitting:
        shown = list(trained_range) if trained_range else None
        raise InputError(f"data.pixel_range: the model was trained with {shown}. Leave it out.")
    return given
