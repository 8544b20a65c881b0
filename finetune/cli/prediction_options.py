"""The options that `predict` and `serve` share, and loading the model that they name."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from finetune.cli.options import PlainParser, add_device_option, chosen_device
from finetune.config.options import add_trust_option
from finetune.errors import InputError

if TYPE_CHECKING:
    from finetune.inference.predictor import Predictor

MODEL_HELP = "The run folder, a Lightning checkpoint, or an ONNX file from `finetune export`."


def add_prediction_options(parser: PlainParser) -> None:
    """Add the options that say how images are predicted, and what is said of each."""
    parser.add_argument("--batch_size", type=int, default=16, help="The number of images in each forward pass.")
    parser.add_argument("--top_k", type=int, default=1, help="Also list this many of the most probable classes.")
    parser.add_argument("--tta", action="store_true", help="Test-time augmentation: average over up to four views.")
    parser.add_argument("--min_confidence", type=float, default=0.0, help="Below this, the status is unsure.")
    parser.add_argument("--unknown", action="store_true", help="Mark out-of-distribution images as unknown.")
    parser.add_argument(
        "--engine",
        type=Literal["auto", "fp32"],
        default="auto",
        help="auto lets a CPU run many images in bf16 or int8, and runs close decisions again in fp32. "
        "fp32 gives exact probabilities.",
    )
    add_device_option(parser)
    add_trust_option(parser)


def load_predictor(options: Any) -> "Predictor":
    """Load the model that the parsed `run` names, on the chosen device."""
    from finetune.inference.classifier import load

    path = Path(options.run).expanduser()
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return _load_onnx(path, options)
    return load(options.run, device=chosen_device(options.device), trust_code=options.trust_code)


def _load_onnx(path: Path, options: Any) -> "Predictor":
    from finetune.inference.onnx_model import OnnxModel, refuse_fp32_if_quantized

    if options.device not in ("auto", "cpu"):
        raise InputError(f"--device: an ONNX file is run on the CPU. For {options.device}, give the run instead.")
    model = OnnxModel(path)
    refuse_fp32_if_quantized(model, options.engine)
    return model
