"""Running the frozen part of a network once per image, and caching its output."""

import math
import re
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
from finetune.cache.store import RowBatch, Rows, Store
from finetune.config.serialize import to_plain
from finetune.data.decoding import Size
from finetune.errors import TrainingError, join_names
from finetune.model.blocks import Block
from finetune.model.engine import Engine, count_cpu_batch
from finetune.model.freezing import eval_mode
from finetune.model.network import CachedBatch, Network
from finetune.model.pooling import Tap
from finetune.model.tracing import noise_images
from finetune.utils.batching import batched
from finetune.utils.console import Progress

# Turns a batch's image indices and pixels into an augmented view of them.
Augment = Callable[[np.ndarray, Tensor], Tensor]

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in the repr of a function, and different in each process
_FLOAT32_BYTES = 4
# Results stay on a GPU until there are this many batches or bytes of them.
_BATCHES_PER_TRANSFER = 32
_BYTES_PER_TRANSFER = 128 * 2**20


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device. CUDA would first wait for all its earlier work if the memory were not pinned."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class RowLayout:
    """How one image's features are laid out in a row: the pooled features as float32, then the activation, if any.

    Attributes:
        pooled: The number of pooled features that are stored.
        used: The number of them that the head takes, counted from the end.
        shape: The shape of one image's activation, in the order in which it is stored.
        dtype: The activation's dtype.
        channels_last: Whether the activation is a feature map that is stored with its channels last.
        cut: The module whose output the activation is, or None if only pooled features are stored.
        size: The image size that gave the activation.
    """

    pooled: int
    used: int
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    cut: str | None = None
    size: Size | None = None

    @property
    def pooled_bytes(self) -> int:
        """The size of the pooled features at the start of a row."""
        return _FLOAT32_BYTES * self.pooled

    @property
    def bytes(self) -> int:
        """The size of a whole row."""
        if not self.cut:
            return self.pooled_bytes
        return self.pooled_bytes + math.prod(self.shape) * self.dtype.itemsize

    def pack(self, features: CachedBatch) -> Tensor:
        """Turn a batch of features into uint8 rows, on the same device."""
        parts = [features.pooled.float()]
        activation = features.activation
        if activation is not None:
            if self.channels_last:
                activation = activation.permute(0, 2, 3, 1)
            parts.append(activation.flatten(1))
        byte_parts = [part.contiguous().view(torch.uint8) for part in parts if part.numel()]
        return torch.cat(byte_parts, dim=1)

    def unpack(self, rows: np.ndarray) -> CachedBatch:
        """Turn uint8 rows back into a batch of features, with only the pooled features that the head uses."""
        pooled_end = self.pooled_bytes
        pooled_start = pooled_end - _FLOAT32_BYTES * self.used
        pooled_bytes = rows[:, pooled_start:pooled_end].copy()
        pooled = torch.from_numpy(pooled_bytes.view(np.float32))
        if self.cut is None:
            return CachedBatch(pooled)
        activation_bytes = torch.from_numpy(rows[:, pooled_end:].copy())
        activation = activation_bytes.view(self.dtype).view(-1, *self.shape)
        if self.channels_last:
            activation = activation.permute(0, 3, 1, 2)
        return CachedBatch(pooled, activation, self.cut, self.size)


@dataclass(frozen=True)
class StoredOutputs:
    """The cached output of a frozen part for a list of images. Index it with an array of image indices."""

    rows: Rows
    layout: RowLayout

    def __getitem__(self, indices: np.ndarray) -> CachedBatch:
        return self.layout.unpack(self.rows[indices])

    def pooled(self, indices: np.ndarray) -> Tensor:
        """Return only the pooled features of these images."""
        return self[indices].pooled

    def of_every_depth(self) -> "StoredOutputs":
        """Return a view that gives all stored pooled features, including those that the head does not use."""
        layout = replace(self.layout, used=self.layout.pooled)
        return replace(self, layout=layout)


class FrozenPart:
    """The part of a network whose output is cached: the whole backbone as it is now, or only the blocks in `prefix`.

    For the whole backbone, `taps` may be more than the head uses, provided that the head's come last. One stored row
    then serves any head.
    """

    def __init__(
        self,
        network: Network,
        taps: Sequence[Tap],
        size: Size,
        engine: Engine,
        prefix: Sequence[Block] = (),
    ) -> None:
        self.network = network
        self.taps = taps
        self.size = size
        self.engine = engine
        self.prefix = prefix
        self.cut = prefix[-1].end if prefix else None
        self.device = network.normalize.mean.device

    @cached_property
    def layout(self) -> RowLayout:
        """The layout of this part's rows, which takes a pass with one image if they hold an activation."""
        if self.cut is None:
            return RowLayout(pooled=sum(tap.width for tap in self.taps), used=self.network.fc.in_features)
        features = self._run(noise_images(1, self.size))
        pooled_count = features.pooled.shape[1]
        activation = features.activation
        assert activation is not None
        channels_last = activation.ndim == 4 and activation.is_contiguous(memory_format=torch.channels_last)
        if channels_last:
            activation = activation.permute(0, 2, 3, 1)
        return RowLayout(
            pooled=pooled_count,
            used=pooled_count,
            shape=tuple(activation.shape[1:]),
            dtype=activation.dtype,
            channels_last=channels_last,
            cut=self.cut,
            size=self.size,
        )

    def images_per_second(self) -> float:
        """Measure the throughput of one batch, after a warm-up pass that sets up the kernels."""
        batch_size = 4 if self.device.type == "cpu" else 32
        images = noise_images(batch_size, self.size)
        self._time_pass(images)
        return batch_size / self._time_pass(images)

    def _time_pass(self, images: Tensor) -> float:
        start_time = time.perf_counter()
        self._run(images).pooled.sum().item()  # item() waits for the device
        return time.perf_counter() - start_time

    def resumes_exactly(self) -> bool:
        """Return whether continuing from the cut gives what one whole pass gives. An unusual `forward` may not."""
        network = self.network
        images = noise_images(2, self.size).to(self.device)
        try:
            with eval_mode(network), torch.no_grad():
                cached = network.run_backbone(images, self.taps, stop=self.cut)
                resumed = network.features(cached)
                whole = network.features(images)
                difference = (resumed - whole).norm()
                return bool(difference <= 1e-3 * whole.norm())
        except (RuntimeError, TypeError, ValueError):
            return False

    def load_or_compute(
        self,
        images: ImageCache,
        store: Store,
        title: str,
        batch_size: int,
        indices: np.ndarray | None = None,
        view: tuple[Any, Augment | None] | None = None,
        activations: StoredOutputs | None = None,
    ) -> StoredOutputs:
        """Return this part's output for `images`, running it on those that the store lacks.

        On a GPU, other threads decode the next batches and write the earlier ones while the device works. This thread
        only queues copies and kernels, and waits for the device once per group of batches.

        Args:
            images: The images, whose content hashes are the cache keys.
            store: Where the output is cached.
            title: The label of the progress bar.
            batch_size: The largest batch to run.
            indices: If given, only these images are run.
            view: An augmented view to run instead of the plain images: its cache key, and the function that makes it.
            activations: The first blocks' output for the plain images. If given, only the later blocks are run.
        """
        view_key, augment = view or (None, None)
        if activations:
            view_key = ["continued from", activations.layout.cut]  # the last bits can differ from those of one pass
        if self.device.type == "cpu":
            batch_size = min(batch_size, count_cpu_batch(self.size))

        def compute(missing: np.ndarray) -> Iterator[RowBatch]:
            if indices is not None:
                missing = np.intersect1d(missing, indices)
            if activations:
                device_batches = self._continue_batches(activations, missing, batch_size, title)
            else:
                device_batches = self._run_batches(images, missing, batch_size, title, augment)
            for batch_indices, rows in self._copy_to_host(device_batches, batch_size):
                self._check_finite(images, batch_indices, rows)
                yield batch_indices, rows

        layout = self.layout
        memory_format = [layout.shape, layout.channels_last, str(layout.dtype)]  # these can differ by device
        namespace = [self._make_cache_key(), memory_format, images.decode_settings, view_key]
        return StoredOutputs(store.fill(namespace, images.keys, layout.bytes, compute), layout)

    def _run_batches(
        self,
        images: ImageCache,
        indices: np.ndarray,
        batch_size: int,
        title: str,
        augment: Augment | None,
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield batches of (image indices, packed rows). The rows stay on the device, and nothing waits for it."""
        # On a CPU, decoding in the background would only compete with the backbone for the cores.
        in_background = self.device.type != "cpu"
        for batch_indices, pixels in images.batches(indices, batch_size, title, in_background):
            # A short batch is padded by repeating its images. The batch size can change the last bits of the result,
            # and a resumed run would not form the same batches.
            count = len(batch_indices)
            padded = np.resize(np.arange(count), batch_size)
            if count < batch_size:
                pixels = pixels[padded].contiguous(memory_format=torch.channels_last)
            pixels = to_device(pixels, self.device)
            if augment is not None:
                pixels = augment(batch_indices[padded], pixels)
            rows = self.layout.pack(self._run(pixels))
            yield batch_indices, rows[:count]

    def _continue_batches(
        self, activations: StoredOutputs, indices: np.ndarray, batch_size: int, title: str
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Do what `_run_batches` does, but start from cached activations."""
        indices = indices[activations.rows.present[indices]]  # an unreadable image has none
        with Progress(title, len(indices)) as progress:
            for batch_indices in batched(indices, batch_size):
                pooled, activation, cut, size = activations[np.resize(batch_indices, batch_size)]
                assert activation is not None
                cached = CachedBatch(to_device(pooled, self.device), to_device(activation, self.device), cut, size)
                rows = self.layout.pack(self._converted_engine.run_rest(self.network, cached))
                yield batch_indices, rows[: len(batch_indices)]
                progress.advance(len(batch_indices))

    def _copy_to_host(self, batches: Iterator[tuple[np.ndarray, Tensor]], batch_size: int) -> Iterator[RowBatch]:
        """Yield the batches as NumPy arrays. A GPU's are copied in groups, because every copy waits for the device."""
        group_size = 1
        if self.device.type != "cpu":
            batch_bytes = batch_size * self.layout.bytes
            group_size = min(_BATCHES_PER_TRANSFER, max(1, _BYTES_PER_TRANSFER // batch_bytes))
        while group := list(islice(batches, group_size)):
            indices, rows = zip(*group, strict=True)
            yield np.concatenate(indices), torch.cat(rows).cpu().numpy()

    def _check_finite(self, images: ImageCache, indices: np.ndarray, rows: np.ndarray) -> None:
        """Raise a `TrainingError` if any pooled feature is NaN or infinite, so that it is never cached."""
        pooled = rows[:, : self.layout.pooled_bytes].view(np.float32)
        is_finite = np.isfinite(pooled).all(axis=1)
        if is_finite.all():
            return
        bad_images = [images.images[index] for index in indices[~is_finite]]
        raise TrainingError(
            f"The backbone gives NaN or infinity for {join_names(bad_images, 2)}.\n"
            "Check its weights, lower the learning rate, or use a higher trainer.precision."
        )

    def _run(self, images: Tensor) -> CachedBatch:
        return self._converted_engine.run(self.network, images.to(self.device), self.taps, self.cut)

    @cached_property
    def _converted_engine(self) -> Engine:
        """It is made on first use, so that nothing is converted if the store has every row."""
        return self.engine.convert(self.network, self.size)

    def _make_cache_key(self) -> list[Any]:
        """Return all that this part's output depends on besides the image."""
        return [
            self._hash_weights(),
            to_plain(self.network.architecture.backbone),
            to_plain(self.taps),
            self.cut,
            self.size,
            self.engine.name,
            self._identify_code(),
            self._describe_layers(),
        ]

    def _hash_weights(self) -> str:
        state = self.network.backbone_state()
        if not self.prefix:
            return tensor_digest(state.values())
        tensors = []
        for block in self.prefix:
            tensors += [state[name] for name in block.tensors if name in state]
        return tensor_digest(tensors)

    def _describe_layers(self) -> list[str]:
        """A user may replace a layer or change the normalisation, and leave the weights as they are."""
        layers = _ADDRESS.sub("", repr(self.network.feature_extractor))
        return [layers, tensor_digest(self.network.normalize.buffers())]

    def _identify_code(self) -> str:
        """Return the version of the backbone's library or, for the user's own code, a hash of what it computes.

        The user's code has no version, and can change while its weights stay the same. That includes whatever a
        subclass does to a library's backbone.
        """
        architecture = self.network.architecture
        if not architecture.backbone.is_own_code and not architecture.subclass:
            return version(architecture.backbone.library)
        features = self._run(noise_images(1, self.size))
        outputs = [features.pooled]
        if features.activation is not None:
            outputs.append(features.activation)
        return tensor_digest(outputs)
