"""The optional dependencies, and how to get one that is missing."""

from importlib.util import find_spec

from finetune.errors import InputError

# Each extra's packages, with the module that each one gives.
EXTRAS = {
    "heic": {"pillow-heif": "pillow_heif"},
    "mlflow": {"mlflow-skinny": "mlflow", "sqlalchemy": "sqlalchemy", "alembic": "alembic"},
    "onnx": {"onnx": "onnx", "onnxscript": "onnxscript", "onnxruntime": "onnxruntime"},
    "tensorboard": {"tensorboard": "tensorboard"},
}


def advice(extra: str, what: str) -> str:
    """It names the packages themselves, which works however this one was installed."""
    return f"{what} needs the {extra} extra: pip install {' '.join(EXTRAS[extra])}"


def require(extra: str, what: str) -> None:
    if not all(map(find_spec, EXTRAS[extra].values())):
        raise InputError(advice(extra, what))
