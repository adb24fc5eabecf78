"""Is a rebuilt network the one that was certified?

A `state_dict` leaves out a class's arguments, its code and its non-persistent buffers. So a few
outputs on made-up inputs are stored with the weights, and compared after loading.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.devices import full_precision
from pbprior.base.errors import require
from pbprior.base.tensors import Inputs, each, example_like, same_signature
from pbprior.networks import forward


def signature(network: nn.Module, inputs: dict[str, Any]) -> list[float]:
    """A few outputs on the CPU in eval mode, or none if the network rejects made-up inputs."""
    found = accepted(network, inputs, rows=4)
    return found[1][:, :4].nan_to_num(0, 0, 0).flatten().tolist() if found else []


def accepted(network: nn.Module, inputs: dict[str, Any], rows: int) -> tuple[Inputs, Tensor] | None:
    """Made-up inputs that the network takes, and its scores for them."""
    made_up = example_like(inputs, rows)
    # One whole number for an example may be a length, which must not be 0.
    for batch in (made_up, *(each(partial(_with_length, n), made_up) for n in (2, 1))):
        # It is the user's own code, so anything can be raised.
        with suppress(Exception), full_precision(torch.device("cpu")):
            return batch, forward.logits(network.eval(), each(Tensor.clone, batch))
    return None


def _with_length(length: int, tensor: Tensor) -> Tensor:
    is_count = tensor.dim() == 1 and not tensor.is_floating_point()
    return torch.full_like(tensor, length) if is_count else tensor


def has_signature(network: nn.Module, inputs: dict[str, Any], stored: Sequence[float]) -> bool:
    return not stored or same_signature(signature(network, inputs), stored)


def require_signature(network: nn.Module, inputs: dict[str, Any], stored: Sequence[float]) -> None:
    require(
        has_signature(network, inputs, stored),
        f"With the stored weights, this {type(network).__name__} does not compute what the "
        "certified network did. Use the same code and arguments (for predict, in "
        "--init_args), and keep all random or learned state in parameters or persistent buffers.",
    )
