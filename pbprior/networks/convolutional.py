from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.networks.remembering import Remembering


def image_shape(input_shape: Sequence[int], smallest: int) -> tuple[int, int, int]:
    require(
        len(input_shape) == 3 and min(input_shape[1:]) >= smallest,
        f"This network takes images of at least {smallest}×{smallest} pixels, and the inputs "
        f"have the shape {tuple(input_shape)}. Try --network FullyConnected.",
    )
    return input_shape[0], input_shape[1], input_shape[2]


def use_channels_last(network: nn.Module) -> None:
    """The layout in which convolutions and pooling are fastest."""
    network.to(memory_format=torch.channels_last)


class LeNet5(Remembering):
    """LeCun's layer sizes, with ReLUs and max pooling.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
    """

    def __init__(self, input_shape: Sequence[int], classes: int) -> None:
        super().__init__()
        channels, height, width = image_shape(input_shape, smallest=12)
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, 6, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * (height // 4 - 2) * (width // 4 - 2), 120), nn.ReLU()),
            *(nn.Linear(120, 84), nn.ReLU()),
        )
        self.head = nn.Linear(84, classes)
        use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


class ShallowCNN(Remembering):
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
        self.centre, self.gain, self.body = centre, gain, nn.Sequential()
        for wider, side in layers:
            self.body.extend([nn.Conv2d(channels, wider, side), nn.MaxPool2d(2), nn.ReLU()])
            channels, height, width = wider, (height - side + 1) // 2, (width - side + 1) // 2
        self.head = nn.Linear(channels * height * width, classes)
        use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.gain * (images - self.centre)).flatten(1))


class SmallCNN(Remembering):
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
        use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))
