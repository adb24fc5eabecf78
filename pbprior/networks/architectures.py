"""The small built-in networks, and what all built-in networks share."""

import inspect
import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.errors import require


class BuiltIn(nn.Module):
    """Remembers its arguments, so that a run that was given an instance can build it again."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        network = super().__new__(cls)
        vars(network)["_arguments"] = args, kwargs
        return network


def is_our_class(module: nn.Module) -> bool:
    """Is its class defined in this package? A user's subclass is not."""
    return type(module).__module__.startswith("pbprior.networks.")


def init_args(network: nn.Module) -> dict[str, Any] | None:
    """The arguments of a built-in network, as JSON values. None for any other module."""
    if not (isinstance(network, BuiltIn) and is_our_class(network)):
        return None
    args, kwargs = vars(network)["_arguments"]
    given = inspect.signature(network.__init__).bind(*args, **kwargs).arguments  # type: ignore[misc]
    return json.loads(json.dumps(given, default=lambda array: array.tolist()))


def is_built_in(network: nn.Module) -> bool:
    """Is it one of our networks, with no layer or hook of the user's added?"""
    return init_args(network) is not None and is_plain(network)


def is_plain(network: nn.Module) -> bool:
    """Does it run only torch's code and ours, also in a function that a layer holds?"""
    for module in network.modules():
        code = [type(module), *filter(callable, vars(module).values())]
        homes = [str(getattr(each, "__module__", "")) for each in code]
        if not all(home.startswith(("pbprior.", "torch.")) for home in homes):
            return False
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return False
    return True


def image_shape(input_shape: Sequence[int], smallest: int) -> tuple[int, int, int]:
    """The channels, the height and the width."""
    require(
        len(input_shape) == 3 and min(input_shape[1:]) >= smallest,
        f"This network takes images of at least {smallest}×{smallest} pixels, and the inputs "
        f"have the shape {tuple(input_shape)}. Try --network FullyConnected.",
    )
    return input_shape[0], input_shape[1], input_shape[2]


def _use_channels_last(network: nn.Module) -> None:
    """The layout in which convolutions and pooling are fastest."""
    network.to(memory_format=torch.channels_last)


class FullyConnected(BuiltIn):
    """Dense layers with ReLUs between them.

    Args:
        input_shape: Shape of one input.
        classes: Number of classes.
        hidden: Width of each hidden layer.
        dropout: Dropout after each hidden layer, in training.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        hidden: Sequence[int] = (600,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require(all(width > 0 for width in hidden), f"hidden is {hidden}. Give widths above 0.")
        widths = [math.prod(input_shape), *hidden]
        self.body = nn.Sequential(nn.Flatten())
        for fan_in, fan_out in pairwise(widths):
            self.body.extend([nn.Linear(fan_in, fan_out), nn.ReLU(), nn.Dropout(dropout)])
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.float()))


class LeNet5(BuiltIn):
    """LeCun's layer sizes, with ReLUs and max pooling.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
    """

    def __init__(self, input_shape: Sequence[int], classes: int) -> None:
        super().__init__()
        channels, height, width = image_shape(input_shape, smallest=12)
        self.body = nn.Sequential(
            nn.Conv2d(channels, 6, 5, padding=2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(6, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (height // 4 - 2) * (width // 4 - 2), 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
        )
        self.head = nn.Linear(84, classes)
        _use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


class ShallowCNN(BuiltIn):
    """Unpadded convolutions, each with 2×2 max pooling, and a linear layer. It has few weights.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
        layers: For each convolution, its channels and its side.
        centre: Subtracted from each pixel.
        gain: Multiplies each pixel after that.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        layers: Sequence[tuple[int, int]] = ((6, 5), (10, 3)),
        centre: float = 0.15,
        gain: float = 3.0,
    ) -> None:
        super().__init__()
        require(all(min(layer) > 0 for layer in layers), f"layers is {layers}. Give sizes above 0.")
        smallest = 1
        for _, side in reversed(layers):
            smallest = 2 * smallest + side - 1
        channels, height, width = image_shape(input_shape, smallest)
        self.centre = centre
        self.gain = gain
        self.body = nn.Sequential()
        for wider, side in layers:
            self.body.extend([nn.Conv2d(channels, wider, side), nn.MaxPool2d(2), nn.ReLU()])
            channels = wider
            height, width = (height - side + 1) // 2, (width - side + 1) // 2
        self.head = nn.Linear(channels * height * width, classes)
        _use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.gain * (images - self.centre)).flatten(1))


class SmallCNN(BuiltIn):
    """Stages of 3×3 convolutions with batch norm. Each stage halves the image.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
        stages: For each stage, the channels of its convolutions.
        dropout: Dropout before the last layer, in training.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        stages: Sequence[Sequence[int]] = ((32,), (32, 64), (64,)),
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        require(
            all(len(stage) > 0 and min(stage) > 0 for stage in stages),
            f"stages is {stages}. Give each stage at least one positive number of channels.",
        )
        shrink = 2 ** len(stages)
        channels, height, width = image_shape(input_shape, smallest=shrink)
        self.body = nn.Sequential()
        for stage in stages:
            for number, wider in enumerate(stage, start=1):
                self.body.append(nn.Conv2d(channels, wider, 3, padding=1, bias=False))
                if number == len(stage):  # Pooling first leaves a quarter of the work for the rest.
                    self.body.append(nn.MaxPool2d(2))
                self.body.extend([nn.BatchNorm2d(wider), nn.ReLU(inplace=True)])
                channels = wider
        self.body.extend([nn.Flatten(), nn.Dropout(dropout)])
        self.head = nn.Linear(channels * (height // shrink) * (width // shrink), classes)
        _use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


def _convolution(fan_in: int, fan_out: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(fan_in, fan_out, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(fan_out),
    )


class _Block(nn.Module):
    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        stride = fan_out // fan_in
        self.first = _convolution(fan_in, fan_out, 3, stride)
        self.second = _convolution(fan_out, fan_out, 3, 1)
        self.skip: nn.Module = nn.Identity()
        if stride > 1:
            # A strided 1×1 convolution in two steps. As one, with few channels, its gradient
            # crashes torch 2.14 on CPUs without AVX-512.
            self.skip = nn.Sequential(nn.MaxPool2d(1, stride), *_convolution(fan_in, fan_out, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (self.second(self.first(images).relu()) + self.skip(images)).relu()


class CifarResNet(BuiltIn):
    """He et al.'s residual network for small images. The defaults make ResNet-20.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
        blocks: Residual blocks in each of the three stages.
        width: Channels in the first stage. They double at each stage.
    """

    def __init__(
        self, input_shape: Sequence[int], classes: int, blocks: int = 3, width: int = 16
    ) -> None:
        super().__init__()
        require(min(blocks, width) >= 1, f"blocks is {blocks} and width {width}. Give at least 1.")
        channels, _, _ = image_shape(input_shape, smallest=8)
        self.body = nn.Sequential(_convolution(channels, width, 3, 1), nn.ReLU())
        channels = width
        for wider in (width, 2 * width, 4 * width):
            for _ in range(blocks):
                self.body.append(_Block(channels, wider))
                channels = wider
        self.head = nn.Linear(channels, classes)
        _use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images).mean(dim=(2, 3)))
