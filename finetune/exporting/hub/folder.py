"""The steps of `finetune export --format hub`, in order."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from finetune.errors import InputError
from finetune.exporting.accuracy import require_small_drop
from finetune.exporting.hub import destination
from finetune.exporting.hub.card import render_card
from finetune.exporting.hub.check import load_checked
from finetune.exporting.hub.fit_images import limit_rows
from finetune.exporting.hub.for_timm import TimmModel
from finetune.exporting.hub.for_transformers import TransformersModel
from finetune.exporting.hub.licences import Licence, find_licence
from finetune.exporting.hub.linear_head import copy_head
from finetune.exporting.hub.plain_decoding import PlainDecoder
from finetune.exporting.hub.refit import Refit
from finetune.exporting.hub.scoring import Scores, count_agreements, score_folder, summarise
from finetune.exporting.hub.stock import StockModel, refuse
from finetune.exporting.run_images import find_scored_images
from finetune.inference.classifier import Classifier
from finetune.inference.image_inputs import each_image
from finetune.utils import files
from finetune.utils.shipped_files import shipped
from finetune.utils.units import format_bytes

_MOST_SCORED = 5000  # images
_CHECKED_IMAGES = 16
_LARGEST_CHECKED_SIDE = 2048  # pixels


def export_hub(
    model: Classifier, run: Path, output: Path, *, images: list[Any] | None, max_drop: float | None
) -> list[str]:
    """Write a folder that the backbone's own library loads, and return the lines to print.

    Args:
        model: The model of `run`, on the CPU.
        run: A run folder, or a bare checkpoint.
        output: The folder to write. It is left as it was if anything fails.
        images: Unlabelled images to check on, in place of the run's.
        max_drop: The most that each metric may fall, as a fraction. With None, any loss is only printed.
    """
    destination.check_destination(output)
    with torch.random.fork_rng(devices=[]):  # building draws random weights, which must not shift the caller's draws
        return _export(model, run, output, images, max_drop)


def _export(model: Classifier, run: Path, output: Path, given: list[Any] | None, max_drop: float | None) -> list[str]:
    stock = _build_stock_model(model)
    columns = stock.find_columns()
    scored = find_scored_images(run, model, min(_MOST_SCORED, limit_rows(model)))
    head = copy_head(model, columns)
    refit = None
    if head is None:
        refit = Refit(run, stock, columns)
        head = refit.head
    stock.set_output_layer(*head.fold())

    decoder = PlainDecoder()
    own = scored or (refit.fit_images.images if refit else None)
    checked, kind = _open_images_to_check(decoder, given, own.refs if own else None)
    with destination.staged(output) as folder:
        stock.save(folder, head.thresholds)
        loaded, gap = load_checked(folder, stock, columns, head, checked)
        lines = [
            _describe_head(stock, refit),
            f"{stock.library} loads it, and reproduces the preprocessing and the outputs on {len(checked)} {kind} "
            f"images. The largest difference in an output is {gap:.2g}.",
        ]
        if given:
            agreed, count = count_agreements(model, given, loaded, decoder, head.thresholds)
            lines.append(f"It agrees with `predict` on {agreed} of {count} given images ({agreed / count:.1%}).")

        pair = None
        if scored:
            pair = score_folder(run, model, scored, loaded, decoder)
        elif refit:
            pair = refit.compare_without_test_images()
        scores = summarise(run, model, pair, head.thresholds, is_estimate=not scored) if pair else None
        if scores or refit:
            _enforce_max_drop(scores, max_drop)
            lines += _describe_cost(scores)
        elif max_drop is not None:
            lines.append("--max_drop has no effect, as the head was copied and there are no held-out images to score.")

        card = render_card(run, stock, _describe_head_for_card(refit), head.thresholds, scores)
        files.write_text(folder / "README.md", card)
        size = sum(path.stat().st_size for path in folder.iterdir())
    written = f"Wrote {output} ({format_bytes(size)}), for the class {stock.class_name} of {stock.library}."
    return [written, *lines, *_list_cautions(stock, refit, decoder, find_licence(run, model))]


def _build_stock_model(model: Classifier) -> StockModel:
    """Put the backbone into its library's classifier class, or explain why the model does not fit one."""
    architecture = model.architecture
    info = architecture.backbone
    if architecture.subclass:
        raise refuse(f"the model's predictions depend on your class {architecture.subclass['class_path']}")
    if info.is_own_code:
        raise refuse(f"the backbone {info.name} is your own code, which neither transformers nor timm can load")
    if architecture.pixel_range:
        raise refuse("the model scales images by data.pixel_range, while transformers and timm read them as 8-bit RGB")
    if architecture.target_offsets:
        raise refuse("a target's values are too large for their spread to be given in float32, as a stock class would")
    if info.library == TransformersModel.library:
        return TransformersModel.build(model)
    if info.library == TimmModel.library:
        return TimmModel.build(model)
    raise refuse(f"{info.library} cannot load a folder from the Hub, so the backbone must be of timm or transformers")


def _open_images_to_check(
    decoder: PlainDecoder, given: list[Any] | None, own: list[Any] | None
) -> tuple[list[Image.Image], str]:
    """Return a few images and what they are. A model that lists none is checked on the demo's."""
    if given is not None:
        sources, kind = given, "given"
    elif own:
        sources, kind = own, "of the run's"
    else:
        sources, kind = list(each_image(shipped("data") / "test")), "sample"
    images = []
    for image in islice(filter(None, map(decoder.open, sources)), _CHECKED_IMAGES):
        image.thumbnail((_LARGEST_CHECKED_SIDE, _LARGEST_CHECKED_SIDE))  # they are all in memory at once
        images.append(image)
    if not images:
        raise InputError("None of the images to check on can be read. Give others with --images FOLDER.")
    return images, kind


def _enforce_max_drop(scores: Scores | None, max_drop: float | None) -> None:
    if max_drop is None:
        return
    if scores is None:
        raise InputError(
            "--max_drop: the loss cannot be measured, as the run has no images that can be held out.\n"
            "Leave the option out, or fit with data.val or data.test."
        )
    require_small_drop(scores.changes, max_drop, "Use --format onnx, which exports the model as it is.")


def _describe_head(stock: StockModel, refit: Refit | None) -> str:
    if refit is None:
        return "The run's head is one linear layer on the features of that class, so it was copied."
    images = f"{refit.fitted_count:,} images"
    if refit.fit_images.is_sample:
        images = f"a sample of {images}"
    return f"That class cannot express the run's head, so a linear probe was fitted on its features of {images}."


def _describe_head_for_card(refit: Refit | None) -> str:
    if refit is None:
        return "Its output layer is the one that was trained."
    return f"Its output layer is a linear probe, fitted in closed form on {refit.fitted_count:,} images."


def _describe_cost(scores: Scores | None) -> list[str]:
    if scores is None:
        return ["What that costs is not known, as the run has no images that can be held out."]
    lines = [change.describe() for change in scores.changes]
    if scores.is_estimate:
        lines.append(
            "That compares linear probes on the run's features and on these, both fitted without those images."
        )
    return lines


def _list_cautions(stock: StockModel, refit: Refit | None, decoder: PlainDecoder, licence: Licence) -> list[str]:
    model = stock.model
    cautions = []
    if stock.size != model.image_size:
        sizes = [f"{height} x {width}" for height, width in (model.image_size, stock.size)]
        cautions.append(f"{stock.class_name} cannot take the run's image size of {sizes[0]}, so it uses {sizes[1]}.")
    if refit and not refit.is_calibrated and model.task.is_classification:
        cautions.append("The probabilities are not calibrated, as there are no held-out images to do that on.")
    if model.task.has_thresholds:
        cautions.append(f"{stock.library} applies no decision thresholds. The example in README.md does.")
    if decoder.saw_transparency:
        cautions.append("Some images are transparent. Put them on white first, as the example in README.md does.")
    if licence.caution:
        cautions.append(licence.caution)
    return cautions
