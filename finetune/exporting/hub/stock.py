"""A stock model is the image classifier class that the backbone's own library has, holding a run's backbone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from finetune.data.decoding import Size
from finetune.errors import InputError, join_names
from finetune.inference.classifier import Classifier
from finetune.model.tracing import noise_images

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d)
_RELATIVE_TOLERANCE = 1e-4


class LoadedFolder(Protocol):
    """An exported folder, as the other library loads it."""

    def preprocess(self, image: Image.Image) -> Tensor:
        """Return the model's input for one image."""

    def compute_outputs(self, images: list[Image.Image]) -> Tensor:
        """Return the logits, or a regression's values."""

    def predict(self, images: list[Image.Image]) -> Tensor:
        """Return the probabilities or values that the usage example in the model card gives."""


class StockModel(ABC):
    """A library's own classifier with the weights of a run's backbone. Its output layer is still to be set.

    Attributes:
        library: The name of the library.
        model: The run's model.
        net: The library's module.
        size: The image size that it takes. This is the run's, unless the library's class cannot take that.
        class_name: What messages call the library's class.
    """

    library: str

    def __init__(self, model: Classifier, net: Any, new_keys: Iterable[str], size: Size) -> None:
        """`new_keys` are the names in the state dict of `net` that the run's backbone has no weights for."""
        self.model = model
        self.net = net.eval()
        self.size = size
        self.class_name = type(net).__name__
        self._output_layers = self._find_output_layers(new_keys)

    @abstractmethod
    def save(self, folder: Path, thresholds: list[float] | None) -> None:
        """Write the weights, the class names and the preprocessing."""

    @abstractmethod
    def load(self, folder: Path) -> LoadedFolder:
        """Load a folder in the way that a user of the library would."""

    @abstractmethod
    def find_base_model(self) -> str | None:
        """Return the Hub repository of the backbone's published weights, if there is one."""

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """Return what the output layer is given for a uint8 batch.

        A distilled model averages two output layers. Both get the same weights, so their inputs are averaged here.
        """
        inputs: list[Tensor] = []

        def record(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
            is_feature_map = isinstance(layer, nn.Conv2d)
            inputs.append(args[0].mean((2, 3)) if is_feature_map else args[0].flatten(1))

        with ExitStack() as hooks:
            for layer in self._output_layers:
                hooks.enter_context(layer.register_forward_pre_hook(record))
            self.net(self.model.normalize(images).contiguous())
        return torch.stack(inputs).mean(dim=0)

    @torch.no_grad()
    def find_columns(self) -> slice | None:
        """Return the columns of the run's own features that equal the stock features, or None if none do."""
        if self.size != self.model.image_size:
            return None
        images = make_trial_images(self.size)
        own = self.model.features(images)
        stock = self.features(images)
        head = self.model.fc
        width = stock.shape[1]
        # The last tap may hold a class token and then the mean of the patches, and a class may use either or both.
        for start in (head.in_features - head.taps[-1].width, max(0, head.in_features - width)):
            columns = slice(start, start + width)
            if are_close(stock, own[:, columns]):
                return columns
        return None

    @torch.no_grad()
    def set_output_layer(self, weight: Tensor, bias: Tensor) -> None:
        """Store the linear map from `features` to the outputs."""
        for layer in self._output_layers:
            assert layer.bias is not None
            if layer.weight.numel() == weight.numel():
                layer.weight.copy_(weight.view_as(layer.weight))
                layer.bias.copy_(bias)
            else:  # an auxiliary classifier, which only training would use
                layer.weight.zero_()
                layer.bias.zero_()

    def _find_output_layers(self, new_keys: Iterable[str]) -> list[nn.Linear | nn.Conv2d]:
        """Sort the layers that the backbone lacks. Any that would stay random rules the class out."""
        output_layers = []
        random_names = []
        for name in dict.fromkeys(key.rpartition(".")[0] for key in new_keys):
            layer = self.net.get_submodule(name)
            if isinstance(layer, nn.Linear | nn.Conv2d) and _is_output_layer(layer, len(self.model.classes)):
                output_layers.append(layer)
            elif isinstance(layer, _NORMS):
                layer.reset_parameters()  # it only normalises then, and the probe is fitted on its output
            else:
                random_names.append(name)
        if random_names:
            reason = f"{self.class_name} has layers that this model has no weights for ({join_names(random_names, 3)})"
            raise refuse(reason)
        if not output_layers:
            raise refuse(f"{self.class_name} does not end in a linear layer")
        return output_layers


def _is_output_layer(layer: nn.Linear | nn.Conv2d, output_count: int) -> bool:
    is_pointwise = layer.weight.shape[2:].numel() == 1
    return is_pointwise and len(layer.weight) == output_count and layer.bias is not None


def make_trial_images(size: Size) -> Tensor:
    """Return a batch of two noise images, one of them dark, so that their features differ."""
    noise = noise_images(1, size)
    return torch.cat([noise, noise.flip(-1) // 3])


def are_close(actual: Tensor, expected: Tensor) -> bool:
    """Tell whether two tensors differ by no more than the rounding in a forward pass."""
    return actual.shape == expected.shape and bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())


def refuse(reason: str) -> InputError:
    """Build the error for a model that the Hub's layout cannot express."""
    return InputError(f"--format hub: {reason}.\nUse --format onnx, which exports the model as it is.")
