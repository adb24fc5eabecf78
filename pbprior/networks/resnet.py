from collections.abc import Sequence

from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.networks.convolutional import image_shape, use_channels_last
from pbprior.networks.remembering import Remembering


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


class CifarResNet(Remembering):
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
        use_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images).mean(dim=(2, 3)))
