"""Pooled features kept on the device, so that a step of the head copies only row numbers there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.cache.frozen_pass import Activations
from finetune.model.network import CachedFeatures
from finetune.training import devices
from finetune.training.loaders import Resident
from finetune.utils.batching import batched


class ResidentFeatures:
    def __init__(self) -> None:
        self._tables: dict[int, tuple[Activations, Tensor]] = {}

    def fetcher(self, stored: Activations, device: torch.device) -> Callable[[np.ndarray], Any]:
        """What a loader fetches rows by. Where the device has no room, they come from the store."""
        present, key = stored.rows.present, id(stored)
        if key not in self._tables:
            if not devices.has_room_for(4 * len(present) * stored.layout.used, device):
                return stored.__getitem__
            table = torch.zeros(len(present), stored.layout.used, device=device)
            for chunk in batched(np.flatnonzero(present)):
                table[chunk] = stored.pooled(chunk).to(device)
            self._tables[key] = stored, table
        return partial(_row_numbers, key)

    def __getitem__(self, batch: Resident) -> CachedFeatures:
        return CachedFeatures(self._tables[batch.table][1][batch.positions])


def _row_numbers(table: int, positions: np.ndarray) -> Resident:
    return Resident(torch.from_numpy(positions.copy()), table)
