"""The optional dependencies, and the error for one that is missing."""

from importlib.util import find_spec

from finetune.errors import InputError

# {extra: {package to install: module to import}}
EXTRAS = {
    "heic": {"pillow-heif": "pillow_heif"},
    "mlflow": {"mlflow-skinny": "mlflow", "sqlalchemy": "sqlalchemy", "alembic": "alembic"},
    "onnx": {"onnx": "onnx", "onnxscript": "onnxscript", "onnxruntime": "onnxruntime"},
    "review": {"fastapi": "fastapi", "uvicorn": "uvicorn"},
    "serve": {"fastapi": "fastapi", "uvicorn": "uvicorn", "python-multipart": "python_multipart"},
    "tensorboard": {"tensorboard": "tensorboard"},
}


def advice(extra: str, what: str) -> str:
    """Return a message that says how to install the extra that the feature `what` needs.

    It names the packages themselves, which works however finetune was installed.
    """
    packages = " ".join(EXTRAS[extra])
    return f"{what} needs the {extra} extra: pip install {packages}"


def require(extra: str, what: str) -> None:
    """Raise an `InputError` about the feature `what` unless all of an extra's packages are installed."""
    for module in EXTRAS[extra].values():
        if find_spec(module) is None:
            raise InputError(advice(extra, what))
