"""The columns and rows of predictions, which `predict` writes and `serve` answers with."""

from typing import Any

from finetune.errors import InputError
from finetune.inference.predictor import Prediction, Predictor

_LEADING_COLUMNS = ("path", "label", "confidence", "status")
_ERROR_COLUMN = "error"

Row = list[Any]


class PredictionTable:
    """Turns predictions into rows: the leading columns, the top-k classes, the task's own columns, and the error."""

    def __init__(self, model: Predictor, top_k: int) -> None:
        task = model.task
        if top_k < 1 or (top_k > 1 and not task.supports_top_k):
            raise InputError(
                "--top_k must be at least 1, and is for multiclass: other tasks show every class or target."
            )
        self.top_k = 0  # the top class alone is in the leading columns already
        if top_k > 1:
            self.top_k = min(top_k, len(model.classes))
        self.output_names = task.prediction_columns(model.classes)
        offsets = model.architecture.target_offsets or []
        # A target with an offset has more digits than float32, so it is not rounded.
        self.precise_names = {name for name, offset in zip(model.classes, offsets, strict=False) if offset}
        self.precise_columns: set[int] = set()

        self.columns = list(_LEADING_COLUMNS)
        for rank in range(1, self.top_k + 1):
            self.columns += [f"label_{rank}", f"confidence_{rank}"]
        for name in self.output_names:
            if name in self.precise_names:
                self.precise_columns.add(len(self.columns))
            while name in self.columns or name == _ERROR_COLUMN:  # a class may be called "label"
                name += "_"
            self.columns.append(name)
        self.columns.append(_ERROR_COLUMN)

    def make_row(self, prediction: Prediction) -> Row:
        """Return one cell for each column, with None where the prediction has no value."""
        outputs = prediction.values or prediction.probabilities
        row: Row = [prediction.path, prediction.label, _round(prediction.confidence), prediction.status]
        if self.top_k:
            ranked = sorted(outputs, key=outputs.__getitem__, reverse=True)
            for name in ranked[: self.top_k]:
                row += [name, _round(outputs[name])]
        for name in self.output_names:
            value = outputs.get(name)
            row.append(value if name in self.precise_names else _round(value))
        missing_count = len(self.columns) - len(row) - 1  # an unreadable image has no top classes
        row += [None] * missing_count
        row.append(prediction.error)
        return row


def _round(value: float | None) -> float | None:
    """Round to the seven significant digits that float32 has."""
    if value is None:
        return None
    return float(f"{value:.7g}")
