"""The cache of frozen features: the layers before the first random one run once per example."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pbprior.base.devices import full_precision
from pbprior.base.tensors import Inputs, each
from pbprior.data.examples import Examples, Tensors
from pbprior.networks import forward
from pbprior.networks.layout import Layout
from pbprior.networks.tracing import Uses, registered

_MOST_BYTES = 2**30


def on_cached_features(
    network: nn.Module, layout: Layout, sets: Sequence[Examples], device: torch.device
) -> tuple[nn.Module, Sequence[Examples]]:
    """A copy of `network` that takes features as its inputs, and the features of each set.

    It returns both arguments unchanged, unless the cache saves work, fits in memory, and gives
    exactly the same output for every example.
    """
    whole = copy.deepcopy(network).to(device).eval()
    for name in layout.shapes:  # A weight of zero would hide a path around the features.
        whole.get_parameter(name).detach().mul_(0.5).add_(0.01)
    try:
        with full_precision(device):
            head, entry = _head(whole, layout, next(sets[0].in_order(1)).to(device).inputs)
            cached = [_features(whole, head, entry, layout, part, device) for part in sets]
    except Exception:  # Whatever the cause, the whole network is exact.
        return network, sets
    return layout.load(head, layout.flatten(dict(network.named_parameters()))), cached


def _head(network: nn.Module, layout: Layout, example: Inputs) -> tuple[nn.Module, str]:
    """The copy that takes features, and the name of the first random module, which gets them.

    Python cannot start in the middle of `forward`. So the copy starts from this one example, for
    which each frozen module returns its stored output, and the features then take its place.
    """
    random = {id(network.get_parameter(name)) for name in layout.shapes}
    names = {module: name for name, module in network.named_modules() if name}
    calls: Counter[nn.Module] = Counter()
    outputs: dict[nn.Module, Any] = {}  # Of the outermost modules that end before the first entry.
    entries: list[tuple[str, int]] = []  # Each call of a random module: its name, and its rows.

    def before(module: nn.Module, args: tuple) -> None:
        calls[module] += 1
        held = set(map(id, module.parameters()))
        own = set(map(id, module.parameters(recurse=False)))
        if (held and held <= random) or own & random:
            entries.append((names[module], len(args[0]) if args else 0))

    def after(module: nn.Module, _: Any, output: Any) -> None:
        if not entries:
            for inner in module.modules():
                outputs.pop(inner, None)
            outputs[module] = _cloned(output)

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        forward.output(network, _cloned(example))
    entry, rows = entries[0]
    if rows != 1 or not any(map(registered, outputs)):
        raise ValueError("There is nothing to cache.")
    head = copy.deepcopy(network)
    for module, output in outputs.items():
        if calls[module] == 1:
            head.get_submodule(names[module]).forward = partial(_stored_output, output)
    swap = _Swap(forward.arguments(network, example))
    head.register_forward_pre_hook(swap.take, prepend=True, with_kwargs=True)
    head.get_submodule(entry).register_forward_pre_hook(swap.give, prepend=True)
    return head, entry


class _Swap:
    """Carries a batch of features from the network's input to its first random module."""

    def __init__(self, arguments: tuple[tuple, dict[str, Any]]) -> None:
        self.arguments = arguments
        self.features: tuple = ()

    def take(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """Keeps the features, and hands the network its one example."""
        self.features = args
        args, kwargs = self.arguments
        return tuple(map(_cloned, args)), {name: _cloned(value) for name, value in kwargs.items()}

    def give(self, _: nn.Module, args: tuple) -> tuple:
        """Hands the first random module the features."""
        features = self.features
        self.features = ()
        return features + args[len(features) :]


def _stored_output(output: Any, /, *_: Any, **__: Any) -> Any:
    """Takes the place of a frozen module's `forward`."""
    return _cloned(output)


def _cloned(value: Any) -> Any:
    """The next layer may work in place."""
    return value.clone() if isinstance(value, Tensor) else tree_map_only(Tensor, _cloned, value)


def _features(
    whole: nn.Module, head: nn.Module, entry: str, layout: Layout, examples: Examples, device: Any
) -> Examples:
    """The inputs of the module `entry`. It raises unless `head` then gives the same outputs."""
    random = [whole.get_parameter(name) for name in layout.shapes]
    features = torch.empty(0)
    done = 0
    seen: list[Tensor] = []

    def keep(_: nn.Module, args: tuple) -> None:
        if not uses.found:  # No random weight has been used yet.
            seen.append(args[0].clone())

    with whole.get_submodule(entry).register_forward_pre_hook(keep, prepend=True):
        for batch in examples.in_order(100):
            with Uses.among(random) as uses:
                expected = forward.logits(whole, each(Tensor.clone, batch.to(device).inputs))
            part = seen[0]
            if not done:  # Allocated once, since a part from each batch would fragment the heap.
                if part[0].nbytes * len(examples) > _MOST_BYTES:
                    raise MemoryError
                features = part.new_empty(len(examples), *part.shape[1:], device="cpu")
            rows = features[done : done + len(batch.labels)]
            if rows.shape != part.shape:
                raise ValueError("The features have no fixed shape.")
            rows.copy_(part)
            done += len(part)
            found = forward.logits(head, part)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            seen.clear()
    return Tensors(features, examples.labels)
