"""A linear layer on fixed features of a colour image, after Bruna and Mallat's scattering (2013).

Noise on a weight acts in proportion to its feature. So the features are turned into a basis in
which they are nearly uncorrelated, and a diagonal posterior can then be narrow only where it must.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbprior.base.errors import require
from pbprior.networks.convolutional import image_shape
from pbprior.networks.remembering import Remembering

_SCALES, _ANGLES = 3, 4
_WAVELENGTH, _ENVELOPE, _ELONGATION = 3.0, 0.3, 1.25
_POOLING_WIDTH, _FLOOR = 0.375, 0.003
# Each kind of feature's weight, where the edges of the brightness have 1.
_BRIGHTNESS, _COLOUR, _COLOUR_EDGES, _SECOND_ORDER = 0.5, 0.5, 5.5, 3.25


class ScatteringFilters(nn.Module):
    """Brightness, colour, their edges and the edges of edges. A mirror image gets the same."""

    kernels: Tensor
    mixing: Tensor
    symmetric: Tensor

    def __init__(self, height: int, width: int, cells: int) -> None:
        super().__init__()
        self.register_buffer("kernels", _gabor())
        for scale in range(_SCALES):
            self.register_buffer(f"rows_{scale}", _pooled_cosines(height >> scale, cells))
            self.register_buffer(f"columns_{scale}", _pooled_cosines(width >> scale, cells))
        mixing, is_odd = _mixing()
        # A mirror changes the sign of odd cosines across the image, and of odd maps.
        is_kept = (is_odd[:, None, None] + torch.arange(cells)).expand(-1, cells, -1) % 2 == 0
        self.register_buffer("mixing", mixing)
        self.register_buffer("symmetric", is_kept.flatten().nonzero()[:, 0])

    def forward(self, images: Tensor) -> Tensor:
        red, green, blue = images.unbind(1)
        planes = torch.stack([(red + green + blue) / 3, red - green, (red + green) / 2 - blue], 1)
        plain, first, coloured, second = self._pooled(planes, 0), [], [], []
        finer: list[Tensor] = []
        for scale in range(_SCALES):
            edges = self._edges(planes)
            bright = edges[:, 0] / (edges[:, 0].mean(1, keepdim=True) + _FLOOR).sqrt()
            first.append(self._pooled(bright, scale))
            coloured.append(self._pooled(edges[:, 1:].mean(2), scale))
            second += [self._pooled(self._edges(maps).flatten(1, 2), scale) for maps in finer]
            planes, *finer = (functional.avg_pool2d(x, 2) for x in (planes, *finer, bright))
        maps = torch.cat([plain, *coloured, *first, *second], 1).flatten(2)
        return (self.mixing @ maps).flatten(1).index_select(1, self.symmetric)

    def _edges(self, planes: Tensor) -> Tensor:
        """Examples × planes × angles × height × width."""
        padding = [self.kernels.size(2) // 2] * 4
        padded = functional.pad(planes.flatten(0, 1).unsqueeze(1), padding, mode="replicate")
        even, odd = functional.conv2d(padded, self.kernels).chunk(2, dim=1)
        return (even.square() + odd.square()).sqrt().unflatten(0, (-1, planes.size(1)))

    def _pooled(self, maps: Tensor, scale: int) -> Tensor:
        return self.get_buffer(f"rows_{scale}") @ maps @ self.get_buffer(f"columns_{scale}").T


def _gabor() -> Tensor:
    """The even wavelet at each angle, and then the odd ones."""
    sigma = _ENVELOPE * _WAVELENGTH
    radius = math.ceil(2 * sigma * _ELONGATION)
    x = torch.arange(-radius, radius + 1.0)
    angles = (torch.arange(_ANGLES) * math.pi / _ANGLES)[:, None, None]
    along = x * angles.cos() + x[:, None] * angles.sin()
    across = x[:, None] * angles.cos() - x * angles.sin()
    window = (-(along**2 + (across / _ELONGATION) ** 2) / (2 * sigma**2)).exp()
    window, phase = window / window.sum((1, 2), keepdim=True), 2 * math.pi * along / _WAVELENGTH
    even = phase.cos() - (phase.cos() * window).sum((1, 2), keepdim=True)
    return torch.cat([even * window, phase.sin() * window]).unsqueeze(1)


def _cosines(size: int) -> Tensor:
    phases = math.pi * torch.arange(size)[:, None] * (torch.arange(size) + 0.5) / size
    return functional.normalize(phases.cos())


def _pooled_cosines(size: int, cells: int) -> Tensor:
    """Along one axis: Gaussian means over the cells, and then their cosine transform."""
    places = (torch.arange(size) + 0.5) * cells / size - 0.5
    distances = (places - torch.arange(cells)[:, None]) / _POOLING_WIDTH
    return _cosines(cells) @ (-(distances**2) / 2).softmax(1)


def _mixing() -> tuple[Tensor, Tensor]:
    """Cosines over the scales and harmonics over the angles, and which a mirror negates."""
    waves = torch.tensor([[1.0, 1, 1, 1], [1, 0, -1, 0], [0, 1, 0, -1], [1, -1, 1, -1]])
    waves, is_odd = functional.normalize(waves), torch.tensor([0, 0, 1, 0])
    # The second angle is measured from the first.
    pairs = torch.stack([torch.kron(waves[:, [a]], waves.roll(a, 1)) for a in range(_ANGLES)], 1)
    blocks = [
        torch.tensor([_BRIGHTNESS, _COLOUR, _COLOUR]).diag(),
        _COLOUR_EDGES * torch.kron(_cosines(_SCALES), torch.eye(2)),
        torch.kron(_cosines(_SCALES), waves),
        _SECOND_ORDER * torch.kron(_cosines(math.comb(_SCALES, 2)), pairs.flatten(1)),
    ]
    signs = [torch.zeros(3 + 2 * _SCALES, dtype=torch.long), is_odd.repeat(_SCALES)]
    signs.append((is_odd[:, None] + is_odd).flatten().repeat(math.comb(_SCALES, 2)))
    return torch.block_diag(*blocks), torch.cat(signs)


class Scattering(Remembering, nn.Sequential):
    """Fixed colour and edge filters, and a linear layer.

    Args:
        input_shape: Channels, height and width of one RGB image.
        classes: Number of classes.
        cells: The filters are pooled over so many cells along each side.
    """

    def __init__(self, input_shape: Sequence[int], classes: int, cells: int = 4) -> None:
        super().__init__()
        channels, height, width = image_shape(input_shape, smallest=2**_SCALES)
        require(channels == 3, "Scattering takes RGB images. For grey ones, use OrientedCNN.")
        require(cells >= 1, f"cells is {cells}. Give at least 1.")
        self.filters = ScatteringFilters(height, width, cells)
        self.head = nn.Linear(len(self.filters.symmetric), classes)
