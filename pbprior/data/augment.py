"""Random affine changes to images. torchvision's transforms share one change across a batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pbprior.base.errors import require
from pbprior.settings import AugmentSettings


def augment(images: Tensor, settings: AugmentSettings) -> Tensor:
    if settings == AugmentSettings():
        return images
    require(
        isinstance(images, Tensor) and images.dim() == 4,
        "sgd.augment needs images of shape (channels, height, width). Turn it off for this data.",
    )
    count, _, height, width = images.shape
    device = images.device
    with torch.autocast(device.type, enabled=False):  # Half precision would blur the grid.
        turn, zoom, coin = torch.rand(3, count, device=device) * 2 - 1
        # Whole pixels, so that a shift alone does not blur.
        right, down = torch.randint(-settings.shift, settings.shift + 1, (2, count), device=device)
        angle, size = turn * math.radians(settings.rotate), 1 + zoom * settings.scale
        cos, sin = size * angle.cos(), size * angle.sin()
        mirror = torch.where((coin < 0) & settings.flip, -1.0, 1.0)
        x_row = (cos * mirror, -sin * height / width, right * 2 / width)
        y_row = (sin * mirror * width / height, cos, down * 2 / height)
        matrices = torch.stack(x_row + y_row, dim=1).view(count, 2, 3)
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False)
