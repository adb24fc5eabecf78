"""Without `pretrained`, a run starts from no value that could have been learned."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pbprior.checks.holders import attributes
from pbprior.checks.probing import Fault, outputs
from pbprior.compute.generators import seeded
from pbprior.compute.inputs import Inputs
from pbprior.compute.origins import Origin, Origins
from pbprior.compute.uses import Uses, registered
from pbprior.networks.constants import is_constant, is_untouched
from pbprior.networks.initial import initial_values, remade
from pbprior.networks.preparing import copied

_DECLARE = "If none of these examples shaped it, declare that with pretrained=True."
_FROZEN = (
    "its {} is frozen, so it may be pretrained. "
    f"{_DECLARE} Otherwise unfreeze it, or make it a buffer."
)
_UNKNOWN = (
    "{} may have been learned or fitted, and cannot be drawn anew. If torch computes or draws it, "
    f"pass a function that builds the model. {_DECLARE}"
)
_UNSTORED = (
    "{} is not in the state_dict, so the stored weights may not give the certified network. Store "
    "it with register_buffer. If your arguments fix it, pass a function that builds the model."
)
_MOST_LISTED, _BY_CHANCE = 5, 4


def drawn_anew(
    network: nn.Module, read: set[str], seed: int, build: Callable[[], nn.Module] | None = None
) -> tuple[dict[str, Tensor], list[Fault]]:
    """New values by name, and the tensors that can be neither drawn anew nor kept.

    `read` is from `read_arrays`. What `build` makes by itself is kept. Without it, `network` is an
    instance of unknown history.
    """
    arrays = _arrays(network, read)
    frozen = [
        name
        for name, values in network.named_parameters()
        if not (values.requires_grad or is_untouched(values))
    ]
    if build:
        arrays = _taken_in(arrays, build)
    else:
        arrays |= _memories(network)
    values = initial_values(network, seed) if arrays else {}
    values = {name: new for name, new in values.items() if name in arrays}
    left = {
        name: array
        for name, array in arrays.items()
        if not (name in values or isinstance(array, nn.Parameter) or is_constant(array))
        if name in read or array.ndim > 1  # A vector that only training reads weights the classes.
    }
    values |= {} if build else remade(network, left, seed)
    unknown = [name for name in left if name not in values]
    return values, [*_faults(frozen, _FROZEN), *_faults(unknown, _UNKNOWN)]


def unstored(network: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """For an instance: the arrays outside its `state_dict` that a new instance may not have."""
    stored = {id(tensor) for tensor in network.state_dict(keep_vars=True).values()}
    read = read_arrays(network, inputs)
    left = {
        name: array
        for name, array in _arrays(network, read).items()
        if name in read and id(array) not in stored and not is_constant(array)
    }
    again = remade(network, left, 0) | initial_values(network, 0) if left else {}
    names = (n for n, x in left.items() if not (n in again and torch.equal(again[n], x.cpu())))
    return _faults(names, _UNSTORED)


def read_arrays(network: nn.Module, inputs: Inputs) -> set[str]:
    """The buffers, and the arrays in plain attributes, that a prediction may read."""
    if not (_plain(network) or list(network.buffers())):
        return set()
    trial = copied(network).cpu().eval()
    held = dict(trial.named_buffers()) | _plain(trial)
    watched = set(map(id, held.values()))
    try:
        with Uses(lambda tensor: id(tensor) in watched) as uses:
            outputs(trial, inputs)
    except Exception:  # Another check names a network that does not run.
        return set(held)
    return {n for n, x in held.items() if id(x) in uses.found or not isinstance(x, Tensor)}


def _arrays(network: nn.Module, read: set[str]) -> dict[str, Any]:
    """Parameters, buffers and those arrays, without our own filters."""
    found = registered(network) | {n: x for n, x in _plain(network).items() if n in read}

    def is_exempt(name: str) -> bool:
        owner = network.get_submodule(name.rpartition(".")[0])
        is_ours = type(owner).__module__.startswith("pbprior.networks.")
        is_filter = is_ours and not isinstance(found[name], nn.Parameter)
        return is_filter or nn.parameter.is_lazy(found[name])

    return {name: array for name, array in found.items() if not is_exempt(name)}


def _plain(network: nn.Module) -> dict[str, Any]:
    """The tensors and arrays in plain attributes. Those in a list or a dict are numbered."""
    known, found = set(map(id, registered(network).values())), {}
    for prefix, module in network.named_modules():
        for attribute, value in attributes(module).items():
            for place, leaf in enumerate(tree_leaves(value)):
                is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
                if is_numbers or (isinstance(leaf, Tensor) and id(leaf) not in known):
                    name = attribute if leaf is value else f"{attribute}[{place}]"
                    found[f"{prefix}.{name}".lstrip(".")] = leaf
    return found


def _memories(network: nn.Module) -> dict[str, Any]:
    """Batches or weights that a LightningModule may have collected in an earlier fit."""
    return {
        name: array
        for name, array in (_plain(network) if hasattr(network, "training_step") else {}).items()
        if name.endswith("]") and array.ndim > 1 and "." not in name
        if not name.startswith(("_example_input_array", "_hparams"))
    }


def _taken_in(arrays: dict[str, Any], build: Callable[[], nn.Module]) -> dict[str, Any]:
    """Those that `build` loads, copies or fits. It must use another seed than `arrays` had."""
    with seeded(0), Origins() as origins:
        twin = build()
    others = registered(twin) | _plain(twin)

    def is_made(array: Any, other: Any) -> bool:
        if other is None or origins.of(other) != Origin.LISTED:
            return other is not None and origins.of(other) == Origin.TORCH
        # NumPy may have drawn it. Then it changes with the seed.
        mine, theirs = (torch.as_tensor(x).detach().cpu().to_dense() for x in (array, other))
        if mine.shape != theirs.shape or torch.equal(mine, theirs) or mine.is_complex():
            return False
        return len(mine[mine == theirs].unique()) <= _BY_CHANCE

    return {name: x for name, x in arrays.items() if not is_made(x, others.get(name))}


def _faults(names: Iterable[str], problem: str) -> Iterator[Fault]:
    for name in list(names)[:_MOST_LISTED]:
        owner, _, own = name.rpartition(".")
        yield owner, problem.format(own)
