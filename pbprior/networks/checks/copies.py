"""Experiments which show that what is counted is what is stored.

Priors are deep copies of the network, errors are counted through `functional_call`, and a user
loads the stored tensors into a new instance. All of those must give the same function.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, each, split
from pbprior.networks import forward
from pbprior.networks.checks.probes import (
    Fault,
    close,
    load,
    outputs,
    perturbed,
    perturbed_copy,
    require_no_faults,
)
from pbprior.networks.layout import Layout
from pbprior.networks.preparation import copied
from pbprior.networks.tracing import Uses, attributes, holders, plain_arrays

Build = Callable[[int], nn.Module]
"""Builds a new instance from a seed."""

_REACHES = (
    "through {}, a copy of the network still reaches the original, which is not what is stored. "
    "Replace the lambda, closure or hook with a method or a submodule."
)
_UNREGISTERED = (
    "{} holds weights that are used but not registered, so they would be neither trained nor "
    "stored. Put layers in nn.ModuleList or nn.ModuleDict, and weights in nn.ParameterList."
)
_SHARES_STATE = (
    "through {}, training one copy of the network changes another, so the bound set could reach "
    "the prior. Keep all state in buffers, and replace lambdas and closures with methods."
)
_ALIAS = (
    "{} keeps a second reference to a weight, or a value computed from it, so drawn weights and "
    "loaded weights give different outputs. Read each weight from its module in every forward "
    "pass, or use nn.ParameterList."
)
_EVAL_CHANGES = (
    "eval() changes its weights, so loading before eval() and after it give different networks. "
    "Merge weights inside forward(), or turn the merging off."
)
_DIFFERS = (
    "{} differs from one instance to the next and is not in the state_dict, so the stored "
    "weights would not give the certified network. Store it with register_buffer. If "
    "your arguments fix it, pass a function that builds the model."
)
_FUSED = (
    "in eval mode, torch's fused attention changes the outputs. Give a TransformerEncoder "
    "enable_nested_tensor=False, and masks as booleans. Or call "
    "torch.backends.mha.set_fastpath_enabled(False), now and wherever you predict."
)
_GRADIENTS = "its outputs change when gradients are enabled. Branch on self.training instead."


# Copies of one instance


def faults(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """The faults of the first experiment that fails, since one cause often fails later ones too."""
    return (
        weights_of_original(original, inputs)
        or unregistered_weights(original, inputs)
        or _loading_faults(original, inputs)
        or _shared_state(original, inputs)
        or _lost_views(original, inputs)
    )


def weights_of_original(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """`deepcopy` shares functions, so a copy's closure still calls the original's layers."""
    uses = Uses.of(original)
    with suppress(Exception):  # Another check names a network that cannot be copied or run.
        network = perturbed_copy(original)
        with uses:
            outputs(network, inputs)
    return _blamed(network, uses.found, _REACHES) if uses.found else []


def unregistered_weights(original: nn.Module, inputs: Inputs) -> list[Fault]:
    network = perturbed_copy(original)
    with Uses.foreign_to(network, original) as uses:
        outputs(network, inputs)
    return _blamed(network, uses.found, _UNREGISTERED) if uses.found else []


def _loading_faults(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """Weights that are swapped in, or loaded before eval(), must act as those loaded after it."""
    weights = perturbed(original)
    network = copy.deepcopy(original).eval()
    outputs(network, inputs)  # Fills any cache.
    places = Layout({name: values.shape for name, values in weights.items()}).places(network)
    with Uses.among(network.parameters()) as not_swapped:
        swapped = outputs(network, inputs, {place: weights[name] for place, name in places.items()})

    loaded = load(copy.deepcopy(original).eval(), weights)
    expected = outputs(loaded, inputs)
    if not_swapped.found or not close(expected, swapped):
        return _blamed(network, not_swapped.found or _differing_arrays(network, loaded), _ALIAS)

    loaded_before_eval = load(copy.deepcopy(original).train(), weights).eval()
    if not close(expected, outputs(loaded_before_eval, inputs)):
        overriding = [n for n, m in original.named_modules() if type(m).train != nn.Module.train]
        return [(name, _EVAL_CHANGES) for name in overriding or [""]]
    return []


def _shared_state(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """One forward pass in training mode must leave another copy unchanged."""
    witness = Witness(original).watching(inputs)
    network = copy.deepcopy(original).train()
    device = forward.device_of(network)
    with torch.no_grad(), suppress(Exception):  # A Witness also watches the real training.
        forward.output(network, each(lambda tensor: tensor.to(device, copy=True), inputs))
    return witness.faults()


def _lost_views(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """A view of a weight follows it in the original, but `deepcopy` separates the two.

    This is the only experiment that runs the user's own instance, so it comes last.
    """
    network = perturbed_copy(original)
    expected = outputs(network, inputs)
    with _briefly_loaded(original, perturbed(original)):
        if close(expected, outputs(original, inputs)):
            return []
        stale = _differing_arrays(network, original)
    if stale:
        return _blamed(network, stale, _ALIAS)
    return _blamed(network, _module_ids(original), _REACHES)


class Witness:
    """An idle copy of a network, whose outputs must not change while other copies train."""

    def __init__(self, original: nn.Module) -> None:
        self._original = original
        self._copy = perturbed_copy(original)
        self._recorded: list[tuple[Inputs, Tensor]] = []

    def watching(self, inputs: Inputs) -> "Witness":
        """Records the outputs for these inputs. Call it before any copy trains on them."""
        self._recorded.append((inputs, outputs(self._copy, inputs)))
        return self

    def faults(self) -> list[Fault]:
        for inputs, before in self._recorded:
            if not close(before, outputs(self._copy, inputs), 1e-5):
                return _blamed(self._copy, _module_ids(self._original), _SHARES_STATE)
        return []

    def require_unchanged(self) -> None:
        require_no_faults(self._copy, self.faults())


def _blamed(network: nn.Module, culprits: Collection[int], problem: str) -> list[Fault]:
    """A fault for each attribute that leads to one of the objects with these ids."""
    found = [(name, problem.format(attribute)) for name, attribute in holders(network, culprits)]
    return found or [("", problem.format("a global or class attribute"))]


def _module_ids(network: nn.Module) -> set[int]:
    return {id(module) for module in network.modules()}


def _differing_arrays(network: nn.Module, other: nn.Module) -> set[int]:
    """The ids of the arrays in plain attributes of `network` that have other values in `other`."""
    differing = set()
    pairs = zip(plain_arrays(network).values(), plain_arrays(other).values(), strict=False)
    for mine, theirs in pairs:
        is_sparse = getattr(mine, "is_sparse", False) or getattr(theirs, "is_sparse", False)
        if not is_sparse and mine.tolist() != theirs.tolist():
            differing.add(id(mine))
    return differing


@contextmanager
def _briefly_loaded(network: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Loads the weights in eval mode, and then restores everything, plain attributes too."""
    state = {name: tensor.detach().clone() for name, tensor in network.state_dict().items()}
    variables = [(module, vars(module).copy()) for module in network.modules()]
    try:
        load(network.eval(), weights)
        yield
    finally:
        for name, tensor in network.state_dict().items():
            tensor.data.copy_(state[name])
        for module, before in variables:
            vars(module).clear()
            vars(module).update(before)


# New instances


def differing_instances(original: nn.Module, inputs: Inputs, build: Build | None) -> list[Fault]:
    """Two new instances with the same `state_dict` must agree.

    Without `build`, only modules whose constructors need no arguments can be made again.
    """
    state = perturbed_copy(original).cpu().state_dict()
    first = _new_instance(original, build, state, seed=1)
    second = _new_instance(original, build, state, seed=2)
    try:
        first_outputs, second_outputs = outputs(first, inputs), outputs(second, inputs)
    except Exception:
        if build:
            raise
        return []  # The default arguments do not suit these inputs, so the original had others.
    if close(first_outputs, second_outputs, 1e-5):
        return []
    found = []
    for (name, one), other in zip(first.named_modules(), second.modules(), strict=False):
        for attribute, _ in sorted(_printed_state(one).items() - _printed_state(other).items()):
            found.append((name, _DIFFERS.format(f"its attribute {attribute}")))
    return found or [("", _DIFFERS.format("some of its state"))]


def _new_instance(
    original: nn.Module, build: Build | None, state: Mapping[str, Tensor], seed: int
) -> nn.Module:
    with seeded(seed):
        instance = build(seed) if build else original
        if instance is original:  # `build` too may return the same model each time.
            instance = _rebuilt(copy.deepcopy(original))
    # A copy, since a constructor may take in a module that the user still holds.
    instance = copy.deepcopy(instance).cpu().eval()
    instance.load_state_dict(state)
    return instance


def _rebuilt(module: nn.Module) -> nn.Module:
    """Replaces each outermost module of the user's that its constructor can make unaided."""
    kind = type(module)
    if not kind.__module__.startswith("torch."):
        with suppress(Exception):  # It needs arguments, or other ones than the defaults.
            inspect.signature(kind).bind()
            new = copied(kind())
            forward.copy_marks(module, new)
            new.load_state_dict(module.state_dict())
            # Other layers show that the original had arguments, unless the layers are random.
            if repr(new) == repr(module) or any(repr(kind()) != repr(new) for _ in range(8)):
                return new
    for name, child in list(module.named_children()):
        module.add_module(name, _rebuilt(child))
    return module


def _printed_state(module: nn.Module) -> dict[str, str]:
    """Its own attributes and buffers as text, without those that print only an address."""
    state = attributes(module) | dict(module.named_buffers(recurse=False))
    texts = {n: repr(v.tolist() if isinstance(v, Tensor) else v) for n, v in state.items()}
    return {name: text for name, text in texts.items() if " at 0x" not in text}


# Plain calls. pbprior counts errors with gradients and fused attention off, and a user may not.


def plain_call_faults(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """A plain call in eval mode, under torch's present options, must give what is certified."""
    if torch.backends.mha.get_fastpath_enabled() and needs_unfused(original, inputs):
        layers = nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention
        yield next(n for n, m in original.named_modules() if isinstance(m, layers)), _FUSED
    if _outputs_change(original, inputs, fused=False, gradients=True):
        yield "", _GRADIENTS


def needs_unfused(network: nn.Module, inputs: Inputs) -> bool:
    """Does torch's fused attention change its outputs?"""
    has_attention = any(isinstance(module, nn.MultiheadAttention) for module in network.modules())
    return has_attention and _outputs_change(network, inputs, fused=True, gradients=False)


def _outputs_change(original: nn.Module, inputs: Inputs, fused: bool, gradients: bool) -> bool:
    network = perturbed_copy(original).cpu()
    for batch in (inputs, *split(inputs, 1)[:3]):
        try:
            with torch.set_grad_enabled(gradients):
                found = forward.logits(network, each(Tensor.clone, batch), fused=fused)
        except Exception:  # The fused kernels reject some inputs, and then give no wrong answer.
            continue
        if not close(outputs(network, batch), found):
            return True
    return False
