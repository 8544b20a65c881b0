"""A simulated CUDA device, on which the `cuda` branches of our code and of the libraries run without a card.

Tensors hold real CPU values. Those on the device have a mark on their storage, report `cuda:0`, and refuse what CUDA
refuses. Autocast for CUDA becomes autocast for the CPU. Each operation that would make the host wait is counted.
It models no kernels, streams, GradScaler or NCCL, and it holds in the thread that turned it on.
"""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import finetune

CUDA = torch.device("cuda", 0)
PACKAGE = Path(finetune.__file__).parent
PASSED_THROUGH = {"_parse_to", "_has_compatible_shallow_copy_type", "backward", "device", "_make_subclass"}
READS_A_VALUE = {"item", "tolist", "__bool__", "__float__", "__int__", "equal", "allclose", "nonzero"}
MAY_MIX_DEVICES = {"type_as", "expand_as", "view_as"}


def has_mark(tensor, mark):
    return isinstance(tensor, torch.Tensor) and getattr(tensor.untyped_storage(), mark, False)


def on_device(tensor):
    return has_mark(tensor, "on_simulated_cuda")


def find_tensors(value):
    """List the tensors in nested containers. This runs for every operation, and torch's `tree_leaves` is slow."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return []


def put_on_device(result):
    for leaf in find_tensors(result):
        if leaf.device.type == "cpu":
            leaf.untyped_storage().on_simulated_cuda = True
    return result


class SimulatedCuda(TorchFunctionMode):
    """`waits` counts the times that the host waits for the device, by the file of ours that caused them."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def __torch_function__(self, function, _types, args=(), options=None):
        options = dict(options or {})
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(function, name, args)
        if name in PASSED_THROUGH or name == "__reduce_ex__":
            return function(*args, **options)
        if name == "pin_memory":
            return self._pinned(args[0])
        if name in ("to", "cpu", "cuda"):
            return self._moved(function, name, args, options)

        tensors = find_tensors((args, options))
        if options.get("device") is not None:
            return self._created(function, args, options, tensors)
        if not any(map(on_device, tensors)):
            return function(*args, **options)
        if name in ("copy_", "__setitem__"):
            return self._written(function, name, args, options)
        self._check(name, args, options, tensors)
        if name in READS_A_VALUE:
            self._wait()
        return put_on_device(function(*args, **options))

    def _attribute(self, function, name, args):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__get__" and on_device(args[0]):
            answers = {"device": CUDA, "is_cpu": False}
            if attribute in answers:
                return answers[attribute]
            if attribute == "grad":
                return put_on_device(function(*args))
        return function(*args)

    def _pinned(self, tensor):
        if on_device(tensor):
            raise RuntimeError("cannot pin a CUDA tensor")
        pinned = tensor.clone()
        pinned.untyped_storage().is_simulated_pinned = True
        return pinned

    def _moved(self, function, name, args, options):
        tensor = args[0]
        to_device, dtype, memory_format = name == "cuda", None, None
        copies, non_blocking = options.pop("copy", False), options.get("non_blocking", False)
        if name == "to" and args[1:] and isinstance(args[1], torch.Tensor):
            to_device, dtype = on_device(args[1]), args[1].dtype
        elif name == "to":
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args[1:], **options)
            if device is not None and device.type == "meta":
                return function(*args, **options)
            to_device = on_device(tensor) if device is None else device.type == "cuda"
        crosses = to_device != on_device(tensor)
        if crosses and not (to_device and non_blocking and has_mark(tensor, "is_simulated_pinned")):
            self._wait()
        result = tensor.to(
            dtype=dtype or tensor.dtype, copy=crosses or copies, memory_format=memory_format or torch.preserve_format
        )
        return put_on_device(result) if to_device else result

    def _created(self, function, args, options, tensors):
        if not str(options["device"]).startswith("cuda"):
            return function(*args, **options)
        result = function(*args, **options | {"device": "cpu"})
        if any(result is tensor for tensor in tensors) and not on_device(result):
            result = result.clone()
        return put_on_device(result)

    def _written(self, function, name, args, options):
        if name == "__setitem__":
            target, index, value = args
            is_table = isinstance(value, torch.Tensor) and value.ndim > 0
            if is_table and not isinstance(index, slice) and on_device(target) != on_device(value):
                raise RuntimeError("index_put: expected all tensors to be on the same device")
        elif on_device(args[0]) != on_device(args[1]):
            self._wait()
        return function(*args, **options)

    def _check(self, name, args, options, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "__getitem__":
            if not on_device(args[0]):
                raise RuntimeError("indices should be on the CPU, like the indexed tensor")
        elif name not in MAY_MIX_DEVICES and any(tensor.ndim and not on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if options.get("generator") is not None:
            raise RuntimeError("expected a CUDA generator, but found one for the CPU")
        if name == "interpolate" and args[0].dtype == torch.uint8:
            raise RuntimeError("interpolate is not implemented for uint8 on CUDA")

    def _wait(self):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(str(PACKAGE)):
            frame = frame.f_back
        if frame:
            self.waits[Path(frame.f_code.co_filename).relative_to(PACKAGE).as_posix()] += 1


@contextmanager
def simulated_cuda():
    """Inside the block, torch has one CUDA device. Yields the `SimulatedCuda` that counts its waits."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "get_rng_state_all": [],
        "get_device_capability": (9, 0),
        "get_device_name": "Simulated GPU",
        "mem_get_info": (70e9, 80e9),
        "max_memory_allocated": 0,
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
    }
    ignored = ["set_device", "manual_seed", "manual_seed_all", "empty_cache", "_lazy_init"]
    ignored += ["set_rng_state", "set_rng_state_all"]
    device = SimulatedCuda()
    autocast = torch.autocast.__init__

    def cpu_autocast(self, device_type, *args, **options):
        autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name, answer in (answers | dict.fromkeys(ignored)).items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "synchronize", lambda *_: device._wait())
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
        patch.setattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None, raising=False)
        patch.setattr(torch.autocast, "__init__", cpu_autocast)
        # torch pins a loader's batches through the driver, so here they arrive as if it had.
        next_batch = torch.utils.data.dataloader._BaseDataLoaderIter.__next__
        patch.setattr(torch.accelerator, "is_available", lambda: False)
        patch.setattr(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _pinning(next_batch))
        with warnings.catch_warnings(), device:
            warnings.filterwarnings("ignore", ".*pin_memory.*no accelerator is found")
            yield device


def _pinning(next_batch):
    def pinned_batch(iterator):
        batch = next_batch(iterator)
        for leaf in find_tensors(batch):
            leaf.untyped_storage().is_simulated_pinned = True
        return batch

    return pinned_batch
