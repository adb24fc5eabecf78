"""Is a rebuilt network the one that was certified?

A `state_dict` leaves out a class's arguments, its code and its non-persistent buffers. So a few
outputs on made-up inputs are stored with the weights, and compared after loading.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pbprior.compute import forward
from pbprior.compute.inputs import example_like
from pbprior.compute.precision import full_precision
from pbprior.errors import require


def signature(network: nn.Module, inputs: dict[str, Any]) -> list[float]:
    """Of a network on the CPU, which is put in eval mode. Empty if it rejects made-up inputs."""
    try:
        with full_precision(torch.device("cpu")):
            logits = forward.logits(network.eval(), example_like(inputs, rows=4))
    except Exception:  # The user's own code, so anything can be raised.
        return []
    return logits[:, :4].nan_to_num(0, 0, 0).flatten().tolist()


def has_signature(network: nn.Module, inputs: dict[str, Any], stored: Sequence[float]) -> bool:
    return not stored or same_signature(signature(network, inputs), stored)


def same_signature(found: Sequence[float], stored: Sequence[float]) -> bool:
    tolerance = 1e-3 * max(map(abs, stored), default=0.0)
    return len(found) == len(stored) and all(
        abs(a - b) <= tolerance for a, b in zip(found, stored, strict=True)
    )


def require_signature(network: nn.Module, inputs: dict[str, Any], stored: Sequence[float]) -> None:
    require(
        has_signature(network, inputs, stored),
        f"With the stored weights, this {type(network).__name__} does not compute what the "
        "certified network did. Use the same code and arguments (for predict, in "
        "--init_args), and keep all random or learned state in parameters or persistent buffers.",
    )
