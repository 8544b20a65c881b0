"""Finds the licence of a backbone's weights, and translates it into the Hub's terms."""

import re
from dataclasses import dataclass
from pathlib import Path

from finetune import run_folder
from finetune.model.network import Network

# The Hub rejects a card whose licence it does not know. These are its identifiers that image models use.
_PERMISSIVE = {
    *("apache-2.0", "mit", "isc", "unlicense", "bsd", "bsd-2-clause", "bsd-3-clause", "bsd-3-clause-clear"),
    *("cc0-1.0", "cc-by-2.0", "cc-by-3.0", "cc-by-4.0"),
}
_WITH_CONDITIONS = {
    *("gpl-2.0", "gpl-3.0", "lgpl-2.1", "lgpl-3.0", "agpl-3.0", "mpl-2.0", "cc-by-sa-3.0", "cc-by-sa-4.0"),
    *("cc-by-nc-2.0", "cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0", "cc-by-nd-4.0"),
    *("openrail", "gemma", "apple-amlr", "apple-ascl"),
}
_NON_COMMERCIAL = re.compile(r"\bnc\b|non-?commercial|apple-amlr|seer-license")


@dataclass(frozen=True)
class Licence:
    """A licence by its name in lower case, which is "unknown" if the weights came without one."""

    name: str

    @classmethod
    def parse(cls, text: str | None) -> "Licence":
        """Read what a library or a model card calls the licence."""
        name = re.sub(r"[^a-z0-9.]+", "-", (text or "").lower()).strip("-")
        return cls(name or "unknown")

    @property
    def metadata(self) -> dict[str, str]:
        """The licence's fields in a model card's front matter."""
        if self.name in {*_PERMISSIVE, *_WITH_CONDITIONS, "unknown", "other"}:
            return {"license": self.name}
        return {"license": "other", "license_name": self.name}

    @property
    def caution(self) -> str | None:
        """What to know before sharing the model, unless the licence is a permissive one."""
        if self.name in _PERMISSIVE:
            return None
        if _NON_COMMERCIAL.search(self.name):
            return f"The backbone's licence, {self.name}, allows non-commercial use only."
        if self.name == "unknown":
            return "The backbone's licence is not known. Find it out before you share or use this model."
        return f"The backbone's licence ({self.name}) has terms of its own. Read them before you share this model."


def find_licence(run: Path, model: Network) -> Licence:
    """Return the licence of the weights that a run started from. A model only records that of the published ones."""
    return Licence.parse(model.architecture.backbone.licence if has_published_weights(run) else None)


def has_published_weights(run: Path) -> bool:
    """Tell whether a run is known to have started from its backbone's published weights, also through `init_from`.

    That is not known for a checkpoint outside a run, or if an earlier run has gone.
    """
    folder = run_folder.run_behind(run).resolve()
    backbone = run_folder.read_option(folder, "model", "backbone", None)
    visited = set()
    while folder not in visited:
        visited.add(folder)
        is_pretrained = run_folder.read_option(folder, "model", "pretrained", None) is True
        if not is_pretrained or run_folder.read_option(folder, "model", "backbone", None) != backbone:
            return False
        earlier = run_folder.read_option(folder, "model", "init_from", None)
        if not earlier:
            return True
        folder = run_folder.run_behind(earlier).resolve()
    return False
