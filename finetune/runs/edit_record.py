"""Records in a run folder what `data.exclude`, `data.rename` and `data.corrections` did."""

from collections import Counter
from pathlib import Path
from typing import Any

from finetune import run_folder
from finetune.data.edits.corrections_table import ADD, DROP, RELABEL
from finetune.data.sources import Sources
from finetune.run_folder import label_text
from finetune.utils import files

_COLUMNS = ["path", "label", "action", "new_class", "group", "old_label", "split"]


def record_label_edits(folder: Path, sources: Sources) -> dict[str, Any] | None:
    """Write the applied corrections as a table that `data.corrections` reads, and return the summary's `label_edits`.

    `images.csv` must have been written.
    """
    record = sources.edit_record
    if record is None:
        return None
    corrected = {correction.path for correction in record.corrections}
    images = run_folder.rows(folder, run_folder.IMAGES)
    split_by_path = {row["path"]: row["split"] for row in images if row["path"] in corrected}

    rows = []
    held_out: dict[str, Counter[str]] = {"cv": Counter(), "val": Counter(), "test": Counter()}
    for path, action, label, old_label, source, group in record.corrections:
        split = split_by_path.get(path, source)
        is_new_class = label is not None and not record.new_classes.isdisjoint(sources.task.names_in(label))
        rows.append([path, _format(label), action, "yes" if is_new_class else "", group, _format(old_label), split])
        if split in ("val", "test"):
            held_out[split][action] += 1
        if source == "train":
            held_out["cv"][action] += 1
    if rows:
        files.write_csv(folder / run_folder.APPLIED_CORRECTIONS, _COLUMNS, rows)

    if record.excluded_images:
        files.write_csv(folder / run_folder.EXCLUDED, ["path", "label"], record.excluded_images.items())

    renames = sources.settings.renames
    counts_by_split = {
        split: {"relabelled": counts[RELABEL], "added": counts[ADD], "dropped": counts[DROP]}
        for split, counts in held_out.items()
    }
    if not sources.has("val"):  # any of the dropped images might have been held out
        counts_by_split["val"]["dropped_before_the_split"] = held_out["cv"][DROP]
    return {
        "excluded": dict(record.excluded),
        "renamed": {old: {"to": renames[old], "images": count} for old, count in record.renamed.items()},
        "corrections": record.count_corrections(),
        "held_out": counts_by_split,
    }


def _format(label: Any) -> str:
    return "" if label is None else label_text(label)
