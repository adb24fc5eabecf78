"""A CNN whose first layer is written down, and so costs no KL and needs no data."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbprior.base.errors import require
from pbprior.networks.convolutional import image_shape
from pbprior.networks.remembering import Remembering

_ORIENTATIONS = 4
# Responses are divided by their mean plus this, so that faint and strong edges count alike.
_FLOOR = 0.01
# The part of its neighbours' mean that each cell loses. Adjacent cells are strongly correlated.
_SURROUND = 0.7


class OrientedFilters(nn.Module):
    """Derivatives of a Gaussian in four directions, rectified and pooled, as in SIFT and HOG."""

    kernels: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(
        self, height: int, width: int, cell: int, bars: bool, deskew: bool, sharpen: float
    ) -> None:
        super().__init__()
        self.bars, self.deskew, self.sharpen = bars, deskew, sharpen
        self.register_buffer("kernels", _kernels(0.5 if bars else 0.6, bars))
        for name, size in (("rows", height), ("columns", width)):
            self.register_buffer(name, _pooling(size, cell, cell / 2))
            self.register_buffer(f"near_{name}", _pooling(size // cell, 1, 1.0))
        self.maps = 2 * len(self.kernels) + bars

    def forward(self, images: Tensor) -> Tensor:
        planes = _deskewed(images) if self.deskew else images
        planes = planes.flatten(0, 1).unsqueeze(1)
        signed = functional.conv2d(planes, self.kernels, padding="same")
        maps = torch.cat([signed, -signed], 1).relu()
        maps = maps / (maps.mean(1, keepdim=True) + _FLOOR)
        if self.sharpen:
            maps = (maps - self.sharpen * maps.mean(1, keepdim=True)).relu()
        if self.bars:
            maps = torch.cat([maps, planes.relu()], 1)
        cells = (self.rows @ maps @ self.columns.T + 1e-6).sqrt()
        near = self.get_buffer("near_rows") @ cells @ self.get_buffer("near_columns").T
        cells = cells - _SURROUND * near
        # What all the maps share carries little signal, but noise on the weights would multiply it.
        cells = (
            (cells - cells.mean(1, keepdim=True)).unflatten(0, (-1, images.size(1))).flatten(1, 2)
        )
        return cells / (cells.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-6)


def _kernels(sigma: float, bars: bool) -> Tensor:
    """First derivatives, which find edges, and with `bars` second ones, which find lines."""
    radius = math.ceil(2 * sigma)
    steps = torch.arange(-radius, radius + 1.0) / sigma
    window = (-(steps[:, None] ** 2 + steps**2) / 2).exp()
    window, kernels = window / window.sum(), []
    for angle in torch.arange(_ORIENTATIONS) * math.pi / _ORIENTATIONS:
        along = steps * angle.cos() + steps[:, None] * angle.sin()
        for profile in (along, along**2 - 1)[: 1 + bars]:
            kernel = (profile - (profile * window).sum()) * window
            kernels.append(kernel / kernel.abs().sum())
    return torch.stack(kernels).unsqueeze(1)


def _pooling(size: int, stride: int, sigma: float) -> Tensor:
    """Each row averages over a Gaussian window, along one axis."""
    cells = size // stride
    centres = (torch.arange(cells) - (cells - 1) / 2) * stride + (size - 1) / 2
    return (-(((torch.arange(size) - centres[:, None]) / sigma) ** 2) / 2).softmax(1)


def _deskewed(images: Tensor) -> Tensor:
    """Each image is centred on its own ink, and sheared until that is upright."""
    height, width = images.shape[2:]
    ink = images.abs().sum(1)
    ink = ink / (ink.sum((1, 2), keepdim=True) + 1e-6)
    y, x = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in (height, width))
    centre_y, centre_x = ink.sum(2) @ y, ink.sum(1) @ x
    down, right = (y - centre_y[:, None])[:, :, None], (x - centre_x[:, None])[:, None]
    slant = (ink * down * right).sum((1, 2)) / ((ink * down**2).sum((1, 2)) + 1e-6)
    to_x = x + slant[:, None, None] * y[:, None] + centre_x[:, None, None]
    to_y = (y[:, None] + centre_y[:, None, None]).expand_as(to_x)
    return functional.grid_sample(images, torch.stack([to_x, to_y], 3), align_corners=False)


class OrientedCNN(Remembering, nn.Sequential):
    """Fixed edge filters, one learned convolution, and a linear layer.

    Args:
        input_shape: Channels, height and width of one image.
        classes: Number of classes.
        channels: Channels of the learned convolution.
        kernel: Its side, in cells.
        cell: Side of the cells over which the filters are pooled, in pixels.
        bars: Also find thin lines, and keep the brightness. For textures.
        deskew: Centre each image and shear it upright. For handwriting, light on dark.
        sharpen: Keep only what exceeds this multiple of a pixel's mean response.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        channels: int = 8,
        kernel: int = 1,
        cell: int = 4,
        bars: bool = False,
        deskew: bool = False,
        sharpen: float = 0.0,
    ) -> None:
        super().__init__()
        require(min(channels, kernel, cell) >= 1, "Give channels, kernel and cell of at least 1.")
        planes, height, width = image_shape(input_shape, smallest=cell * kernel)
        self.filters = OrientedFilters(height, width, cell, bars, deskew, sharpen)
        self.mix = nn.Conv2d(planes * self.filters.maps, channels, kernel)
        self.rectify, self.flatten = nn.ReLU(), nn.Flatten()
        places = (height // cell - kernel + 1) * (width // cell - kernel + 1)
        self.head = nn.Linear(channels * places, classes)
