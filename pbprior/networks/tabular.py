"""A small ensemble for tables, after RealMLP (Holzmüller et al. 2024) and TabM (Gorishniy et al.
2025): periodic embeddings of the columns, and members that share their hidden layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.networks.architectures import BuiltIn

# Each column is embedded through so many cosines, which are mixed into so many features.
_WAVES = 8
_FEATURES = 3
# A table with more columns than this gets fewer cosines, and a projection to a fixed width.
_WIDE = 1000
_WIDE_WAVES = 4
_PROJECTED = 128
_MOST_UNCENTRED = 128  # With more columns, each embedding is shifted so that 0 maps to 0.
_FREQUENCY = 0.4  # The standard deviation of the initial frequencies.
_SPARSITY = 1e-3  # The L1 penalty on the columns' scales.
_DROPOUT = 0.15
_PACE = 3.0  # The scales and the frequencies learn this many times faster than the other weights.


class Tabular(BuiltIn):
    """For columns that are standardised, as a table's are.

    With more than 1,000 inputs, as from many categories, each gets a smaller embedding, and they
    are projected to 128 before the members part. That is faster, and the bound can be looser.

    Args:
        input_shape: Shape of one input.
        classes: Number of outputs.
        hidden: Width of each shared hidden layer.
        dropout: Dropout after each hidden layer, in training. With null, 0.15, and none for a
            regression, whose intervals would follow its noise.
        members: Each has its own signs for the inputs, and its own part of the head. With null,
            8 for a small table, and down to 1 for a large one, which gains more from further steps.
        examples: How many there are in the data.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        hidden: Sequence[int] = (128, 128),
        dropout: float | None = None,
        members: int | None = 4,
        examples: int = 1,
    ) -> None:
        super().__init__()
        require(all(width > 0 for width in hidden), f"hidden is {hidden}. Give widths above 0.")
        if members is None:
            members = min(8, max(1, 60_000 // examples))
        require(members > 0, f"members is {members}. Give at least 1.")
        require(0 <= (dropout or 0) < 1, f"dropout is {dropout}. Give a number in [0, 1).")
        columns = math.prod(input_shape)
        is_wide = columns > _WIDE
        waves, features = (_WIDE_WAVES, 1) if is_wide else (_WAVES, _FEATURES)
        widths = [_PROJECTED if is_wide else columns * (1 + features), *hidden]
        self.gains = nn.Parameter(torch.zeros(columns, 1))
        self.frequencies = nn.Parameter(_FREQUENCY / _PACE * torch.randn(columns, waves))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(columns, waves))
        self.mixing = nn.Parameter(torch.randn(columns, waves, features) / waves)
        self.projection = nn.Linear(columns, _PROJECTED) if is_wide else None
        self.signs = nn.Parameter(torch.randn(members, widths[0]).sign())
        self.body = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = dropout
        self.head = nn.Linear(members * widths[-1], classes)

    def forward(self, inputs: Tensor) -> Tensor:
        """The mean of the members' outputs."""
        return self.head(self._features(inputs, regression=False).flatten(1))

    def member_outputs(self, inputs: Tensor, regression: bool) -> Tensor:
        """Examples × members × outputs. pbprior's recipe trains each member by its own loss."""
        members = len(self.signs)
        weights = members * self.head.weight.unflatten(1, (members, -1))
        features = self._features(inputs, regression)
        return torch.einsum("bmh,cmh->bmc", features, weights) + self.head.bias

    def penalty(self) -> Tensor:
        """Drives the scales of useless columns to 0."""
        return _SPARSITY * self._scales().abs().sum()

    def _scales(self) -> Tensor:
        return 1 + _PACE * self.gains

    def _embedded(self, inputs: Tensor) -> Tensor:
        columns = inputs.float().flatten(1).unsqueeze(2)
        waves = torch.addcmul(self.phases, columns, _PACE * self.frequencies).cos()
        if columns.size(1) > _MOST_UNCENTRED:
            # Otherwise the weights of many constant inputs move together, and kill the ReLUs.
            waves = waves - self.phases.cos()
        if self.projection is not None:
            embedded = columns + (waves * self.mixing[..., 0]).sum(2, keepdim=True)
            return self.projection((self._scales() * embedded).flatten(1))
        embedded = torch.cat([columns, torch.einsum("bcw,cwf->bcf", waves, self.mixing)], dim=2)
        return (self._scales() * embedded).flatten(1)

    def _first_layer(self, embedded: Tensor) -> Tensor:
        layer: Any = self.body[0]
        if not self.training:
            return layer(embedded.unsqueeze(1) * self.signs)
        # The same, but signing the weights saves a copy of the batch for each member.
        weights = (self.signs.unsqueeze(1) * layer.weight).flatten(0, 1)
        return (embedded @ weights.T).unflatten(1, (len(self.signs), -1)) + layer.bias

    def _features(self, inputs: Tensor, regression: bool) -> Tensor:
        embedded = self._embedded(inputs)
        if not self.body:
            return embedded.unsqueeze(1) * self.signs
        rate = self.dropout
        if rate is None:
            rate = 0.0 if regression else _DROPOUT
        hidden = self._first_layer(embedded)
        for place, layer in enumerate(self.body):
            hidden = (layer(hidden) if place else hidden).relu()
            if self.training and rate:  # One mask for an example's members, since drawing is slow.
                hidden = hidden * nn.functional.dropout(torch.ones_like(hidden[:, :1]), rate)
        return hidden
