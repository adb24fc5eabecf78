"""Builds the network that a configuration names."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from pbprior import networks
from pbprior.base.plugins import class_path, import_class
from pbprior.base.seeds import derive
from pbprior.compute.generators import seeded
from pbprior.compute.inputs import example_like, tensors
from pbprior.errors import PBPriorError, require

FROM_DATA = ("input_shape", "classes")


def build_network(
    spec: Mapping[str, Any], input_shape: Sequence[int], classes: int, seed: int = 0
) -> nn.Module:
    """`spec` has `class_path` and `init_args`. Arguments named in FROM_DATA are filled in."""
    path = spec["class_path"]
    network_class = import_class(path, nn.Module)
    known = dict(zip(FROM_DATA, (tuple(input_shape), classes), strict=True))
    accepted = inspect.signature(network_class).parameters
    arguments = {key: value for key, value in known.items() if key in accepted}
    arguments |= (spec.get("init_args") or {}) | (spec.get("dict_kwargs") or {})
    try:
        with seeded(derive(seed, "initial weights")):
            return network_class(**arguments)
    except (TypeError, ValueError) as error:
        raise PBPriorError(f"Cannot build the network {path}: {error}") from error


def stored_network(
    spec: Mapping[str, Any], preprocessing: Mapping[str, Any], named_by_user: str | None = None
) -> nn.Module:
    """Importing a class runs its module, so a folder alone may name only a built-in network."""
    path = str(spec.get("class_path"))
    name = path.rpartition(".")[2]
    require(
        bool(named_by_user) or (path.startswith("pbprior.networks.") and name in networks.__all__),
        f"The stored network is {path}, and a stored file is never allowed to import code. If you "
        f"trust that class and its stored arguments, add --network {path}, or in Python pass an "
        "instance as model.",
    )
    trusted = {**spec, "class_path": named_by_user or f"pbprior.networks.{name}"}
    input_shape = tensors(example_like(preprocessing["inputs"], rows=1))[0].shape[1:]
    return build_network(trusted, input_shape, len(preprocessing["classes"]))


def with_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    try:
        network.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise PBPriorError(
            f"The stored weights do not fit this network. Give its class the same arguments (for "
            f"predict, as init_args in network.json). {error}"
        ) from error
    return network.eval()


def spec_for(network: nn.Module) -> dict[str, Any]:
    """An instance does not tell its arguments, so only its class is recorded."""
    return {"class_path": class_path(network)}
