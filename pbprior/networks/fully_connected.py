import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.networks.remembering import Remembering


class FullyConnected(Remembering):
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
