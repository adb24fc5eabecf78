"""Our networks remember their arguments, so that a run from Python can build them again."""

import inspect
import json
from typing import Any

from torch import nn


class Remembering(nn.Module):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        network = super().__new__(cls)
        vars(network)["_given"] = args, kwargs
        return network


def init_args(network: nn.Module) -> dict[str, Any] | None:
    """As JSON values. None unless the class is one of ours."""
    if not type(network).__module__.startswith("pbprior.networks."):
        return None
    args, kwargs = vars(network)["_given"]
    bound = inspect.signature(type(network).__init__).bind(None, *args, **kwargs)
    given = dict(list(bound.arguments.items())[1:])
    return json.loads(json.dumps(given, default=lambda array: array.tolist()))


def is_built_in(network: nn.Module) -> bool:
    """Is it one of our networks, with no layer or hook of the user's added?"""
    return init_args(network) is not None and is_plain(network)


def is_plain(network: nn.Module) -> bool:
    """Does it run only torch's code and ours?"""
    return all(
        type(module).__module__.startswith(("pbprior.", "torch.nn."))
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in network.modules()
    )
