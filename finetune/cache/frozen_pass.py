"""Running the part of a network that cannot change, and keeping what it gives."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.cache.images import ImageCache
from finetune.cache.keys import tensor_digest
from finetune.cache.store import Rows, Store
from finetune.config.serialize import to_plain
from finetune.data.decoding import Size
from finetune.errors import TrainingError, join_names
from finetune.model.blocks import Block
from finetune.model.engine import Engine
from finetune.model.freezing import eval_mode
from finetune.model.network import CachedFeatures, Network
from finetune.model.pooling import Tap
from finetune.model.tracing import noise_images

# On a CPU, small batches stay in the processor's cache.
_CPU_PIXELS_PER_BATCH = 8 * 224 * 224
# Results stay on a GPU until there are this many batches or bytes of them.
_BATCHES_PER_WAIT = 32
_BYTES_PER_WAIT = 128 * 2**20


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device. CUDA would wait for all its earlier work unless the memory were pinned."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class RowLayout:
    """A stored row: the pooled features as float32, then the activation, with a map's channels last."""

    pooled: int
    used: int  # the head takes the last of the pooled features, this many
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    cut: str | None = None
    size: Size | None = None

    @property
    def bytes(self) -> int:
        return 4 * self.pooled + (math.prod(self.shape) * self.dtype.itemsize if self.cut else 0)

    def packed(self, frozen: CachedFeatures) -> Tensor:
        """The rows as uint8, still on the device."""
        parts = [frozen.pooled.float()]
        if frozen.activation is not None:
            parts.append(
                (frozen.activation.permute(0, 2, 3, 1) if self.channels_last else frozen.activation).flatten(1)
            )
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts if part.numel()], dim=1)

    def unpacked(self, rows: np.ndarray) -> CachedFeatures:
        pooled = torch.from_numpy(rows[:, 4 * (self.pooled - self.used) : 4 * self.pooled].copy().view(np.float32))
        if self.cut is None:
            return CachedFeatures(pooled)
        activation = torch.from_numpy(rows[:, 4 * self.pooled :].copy()).view(self.dtype).view(-1, *self.shape)
        return CachedFeatures(
            pooled, activation.permute(0, 3, 1, 2) if self.channels_last else activation, self.cut, self.size
        )


@dataclass(frozen=True)
class Activations:
    """What the frozen part gave for each image of a set."""

    rows: Rows
    layout: RowLayout

    def __getitem__(self, positions: np.ndarray) -> CachedFeatures:
        return self.layout.unpacked(self.rows[positions])

    def pooled(self, positions: np.ndarray) -> Tensor:
        return self[positions].pooled

    def of_every_depth(self) -> "Activations":
        """With the pooled features that the head leaves out."""
        return replace(self, layout=replace(self.layout, used=self.layout.pooled))


class FrozenPart:
    """The whole backbone as it is now, or with `prefix` only its leading blocks.

    For the whole backbone, `taps` may be more than the head uses, provided that the head's come last: one stored
    row then serves any head.
    """

    def __init__(
        self, network: Network, taps: Sequence[Tap], size: Size, engine: Engine, prefix: Sequence[Block] = ()
    ) -> None:
        self.network, self.taps, self.size, self.engine, self.prefix = network, taps, size, engine, prefix
        self.cut = prefix[-1].end if prefix else None
        self.device = network.normalize.mean.device

    @cached_property
    def layout(self) -> RowLayout:
        pooled, activation, *_ = self._run(noise_images(1, self.size))
        if activation is None:
            return RowLayout(pooled.shape[1], self.network.fc.in_features)
        last = activation.ndim == 4 and activation.is_contiguous(memory_format=torch.channels_last)
        shape = tuple((activation.permute(0, 2, 3, 1) if last else activation).shape[1:])
        return RowLayout(pooled.shape[1], pooled.shape[1], shape, activation.dtype, last, self.cut, self.size)

    def images_per_second(self) -> float:
        """After a first pass that sets the kernels up."""
        images = noise_images(4 if self.device.type == "cpu" else 32, self.size)
        for _ in range(2):
            started = time.perf_counter()
            self._run(images).pooled.sum().item()
        return len(images) / (time.perf_counter() - started)

    def resumes_exactly(self) -> bool:
        """Whether going on from the cut gives what one whole pass gives. An unusual forward() may not allow it."""
        images = noise_images(2, self.size).to(self.device)
        try:
            with eval_mode(self.network), torch.no_grad():
                resumed = self.network.features(self.network.run_backbone(images, self.taps, stop=self.cut))
                whole = self.network.features(images)
                return bool((resumed - whole).norm() <= 1e-3 * whole.norm())
        except (RuntimeError, TypeError, ValueError):
            return False

    def stored(
        self,
        images: ImageCache,
        store: Store,
        title: str,
        batch_size: int,
        positions: np.ndarray | None = None,
        view: tuple[Any, Callable[[np.ndarray, Tensor], Tensor]] | None = None,
    ) -> Activations:
        """Run on each image that the store lacks. A `view` is (what identifies it, what makes it from pixels).

        On a GPU, threads decode the next batches and write the earlier ones while the device works. This thread only
        queues copies and kernels, and waits for the device once for each group of batches.
        """
        on_cpu = self.device.type == "cpu"
        count = min(batch_size, max(1, _CPU_PIXELS_PER_BATCH // math.prod(self.size))) if on_cpu else batch_size
        group_size = 1 if on_cpu else min(_BATCHES_PER_WAIT, max(1, _BYTES_PER_WAIT // (count * self.layout.bytes)))

        def queued(missing: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
            wanted = missing if positions is None else np.intersect1d(missing, positions)
            # Decoding in the background would only fight the backbone for a CPU's cores.
            for found, pixels in images.batches(wanted, count, title, in_background=not on_cpu):
                # A batch's size can change the last bits, and a run that was stopped fills other batches.
                full = np.resize(np.arange(len(found)), count)
                if len(found) < count:
                    pixels = pixels[full].contiguous(memory_format=torch.channels_last)
                pixels = to_device(pixels, self.device)
                frozen = self._run(view[1](found[full], pixels) if view else pixels)
                yield found, self.layout.packed(frozen)[: len(found)]

        def make(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            batches = queued(missing)
            while group := list(islice(batches, group_size)):
                found = np.concatenate([found for found, _ in group])
                rows = torch.cat([rows for _, rows in group]).cpu().numpy()
                is_finite = np.isfinite(rows[:, : 4 * self.layout.pooled].view(np.float32)).all(axis=1)
                if bad := [images.images[at] for at in found[~is_finite]]:
                    raise TrainingError(
                        f"The backbone gives NaN or infinity for {join_names(bad, 2)}.\n"
                        "Check its weights, lower the learning rate, or use a higher trainer.precision."
                    )
                yield found, rows

        arranged = [self.layout.shape, self.layout.channels_last, str(self.layout.dtype)]  # these can differ by device
        way = [self._identity(), arranged, images.way, view and view[0]]
        return Activations(store.fill(way, images.keys, self.layout.bytes, make), self.layout)

    def _run(self, images: Tensor) -> CachedFeatures:
        return self.engine.run(self.network, images.to(self.device), self.taps, self.cut)

    def _identity(self) -> list[Any]:
        """All that the result depends on besides the image."""
        state, info = self.network.backbone_state(), self.network.architecture.backbone
        names = [name for block in self.prefix for name in block.tensors if name in state] if self.prefix else state
        identity = [
            tensor_digest(state[name] for name in names),
            to_plain(info),
            to_plain(self.taps),
            self.cut,
            self.size,
        ]
        if info.is_own_code:
            # The user's code can change while its weights stay, so what it computes is part of the key.
            frozen = self._run(noise_images(1, self.size))
            return [*identity, self.engine.name, tensor_digest(each for each in frozen[:2] if each is not None)]
        return [*identity, self.engine.name, version(info.library)]
