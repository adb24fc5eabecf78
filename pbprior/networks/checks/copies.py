"""Experiments which show that what is counted is what is stored.

Priors are deep copies of the network, errors are counted through `functional_call`, and a user
loads the stored tensors. All three must give the same function.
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
    device_of,
    load,
    outputs,
    perturbed,
    perturbed_copy,
    require_no_faults,
)
from pbprior.networks.layout import Layout
from pbprior.networks.preparation import copied
from pbprior.networks.tracing import Uses, attributes, holders, plain_arrays

_ELSEWHERE = "a global or class attribute"
_REACHES = (
    "through {}, a copy of the network still reaches the original, which is not what is stored. "
    "Replace the lambda, closure or hook with a method or a submodule."
)
_UNREGISTERED = (
    "{} holds weights that are used but not registered, so they would be neither trained nor "
    "stored. Put layers in nn.ModuleList or nn.ModuleDict, and weights in nn.ParameterList."
)
_ALIAS = (
    "{} keeps a second reference to a weight, or a value computed from it, so drawn weights and "
    "loaded weights give different outputs. Read each weight from its module in every forward "
    "pass, or use nn.ParameterList."
)
_SHARES_STATE = (
    "through {}, training one copy of the network changes another, so the bound set could reach "
    "the prior. Keep all state in buffers, and replace lambdas and closures with methods."
)
_EVAL_CHANGES = (
    "eval() changes its weights, so loading before eval() and after it give different networks. "
    "Merge weights inside forward(), or turn the merging off."
)


def faults(original: nn.Module, inputs: Inputs) -> list[Fault]:
    """The faults of the first experiment that fails. Only the last runs `original` itself."""
    experiments = (
        reaching_back,
        unregistered_weights,
        _aliases,
        _loading_order,
        _shared_state,
        _lost_views,
    )
    return next(filter(None, (list(run(original, inputs)) for run in experiments)), [])


def unregistered_weights(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    network = perturbed_copy(original)
    with Uses.foreign_to(network, original) as uses:
        outputs(network, inputs)
    if uses.found:
        yield from _blamed(network, uses.found, _UNREGISTERED)


def reaching_back(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    uses = Uses.of(original)
    with suppress(Exception):  # Another check names a network that cannot be copied or run.
        network = perturbed_copy(original)
        with uses:
            outputs(network, inputs)
    if uses.found:
        yield from _blamed(network, uses.found, _REACHES)


def _aliases(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    network, weights = copy.deepcopy(original).eval(), perturbed(original)
    outputs(network, inputs)  # Fills any cache.
    places = Layout({name: values.shape for name, values in weights.items()}).places(network)
    own = {id(parameter) for parameter in network.parameters()}
    with Uses(lambda tensor: id(tensor) in own) as missed:
        swapped = outputs(network, inputs, {place: weights[n] for place, n in places.items()})
    loaded = perturbed_copy(original)
    if missed.found or not close(outputs(loaded, inputs), swapped):
        yield from _blamed(network, missed.found or _differing_arrays(network, loaded), _ALIAS)


def _loading_order(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    loaded_first = load(copy.deepcopy(original).train(), perturbed(original)).eval()
    if not close(outputs(perturbed_copy(original), inputs), outputs(loaded_first, inputs)):
        overriding = [n for n, m in original.named_modules() if type(m).train != nn.Module.train]
        yield from ((name, _EVAL_CHANGES) for name in overriding or [""])


def _shared_state(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    witness, network = Witness(original).watching(inputs), copy.deepcopy(original).train()
    with torch.no_grad(), suppress(Exception):  # A Witness also watches the real training.
        forward.output(network, each(lambda t: t.to(device_of(network), copy=True), inputs))
    yield from witness.faults()


def _lost_views(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """A view of a weight follows it in the original, but `deepcopy` separates the two."""
    network = perturbed_copy(original)
    expected = outputs(network, inputs)
    with _briefly_loaded(original, perturbed(original)):
        same = close(expected, outputs(original, inputs))
        stale = set() if same else _differing_arrays(network, original)
    if not same:
        originals = {id(module) for module in original.modules()}
        yield from _blamed(network, stale or originals, _ALIAS if stale else _REACHES)


class Witness:
    """An idle copy of a network, whose outputs must not change while other copies train."""

    def __init__(self, original: nn.Module) -> None:
        self._original, self._copy = original, perturbed_copy(original)
        self._before: list[tuple[Inputs, Tensor]] = []

    def watching(self, inputs: Inputs) -> "Witness":
        """Records the outputs for these inputs. Call it before any copy trains on them."""
        self._before.append((inputs, outputs(self._copy, inputs)))
        return self

    def faults(self) -> Iterator[Fault]:
        if not all(close(was, outputs(self._copy, inputs), 1e-5) for inputs, was in self._before):
            originals = {id(module) for module in self._original.modules()}
            yield from _blamed(self._copy, originals, _SHARES_STATE)

    def require_unchanged(self) -> None:
        require_no_faults(self._copy, self.faults())


def _differing_arrays(network: nn.Module, other: nn.Module) -> set[int]:
    pairs = zip(*(plain_arrays(n).values() for n in (network, other)), strict=False)
    dense = (pair for pair in pairs if not any(getattr(x, "is_sparse", False) for x in pair))
    return {id(mine) for mine, theirs in dense if mine.tolist() != theirs.tolist()}


def _blamed(network: nn.Module, targets: Collection[int], problem: str) -> list[Fault]:
    found = [(name, problem.format(what)) for name, what in holders(network, targets)]
    return found or [("", problem.format(_ELSEWHERE))]


@contextmanager
def _briefly_loaded(network: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Loads the weights in eval mode, and then restores everything, plain attributes too."""
    kept = {name: tensor.detach().clone() for name, tensor in network.state_dict().items()}
    variables = [(module, vars(module).copy()) for module in network.modules()]
    try:
        load(network.eval(), weights)
        yield
    finally:
        for name, tensor in network.state_dict().items():
            tensor.data.copy_(kept[name])
        for module, before in variables:
            vars(module).clear()
            vars(module).update(before)


Build = Callable[[int], nn.Module]
"""Builds a new instance from a seed."""


def differing_instances(
    original: nn.Module, inputs: Inputs, build: Build | None
) -> Iterator[Fault]:
    """Two new instances with the same `state_dict` must agree.

    Without `build`, only modules whose constructors need no arguments can be made again.
    """
    loaded = perturbed_copy(original).cpu()
    twins = []
    for seed in (1, 2):
        with seeded(seed):
            twin = build(seed) if build else original
            if twin is original:  # `build` may return the same model each time.
                twin = _renewed(copy.deepcopy(original))
        # A copy, since a constructor may take in a module that the user still holds.
        twins.append(copy.deepcopy(twin).cpu().eval())
        twins[-1].load_state_dict(loaded.state_dict())
    try:
        first, second = (outputs(twin, inputs) for twin in twins)
    except Exception:
        if build:
            raise
        return  # Its default arguments do not suit these inputs, so it had others.
    if not close(first, second, 1e-5):
        problem = (
            "{} differs from one instance to the next and is not in the state_dict, so the stored "
            "weights would not give the certified network. Store it with register_buffer. If "
            "your arguments fix it, pass a function that builds the model."
        )
        yield from ((name, problem.format(what)) for name, what in _differences(*twins))


def _renewed(module: nn.Module) -> nn.Module:
    """Rebuilds each module that needs no arguments."""
    if not type(module).__module__.startswith("torch."):
        try:
            inspect.signature(type(module)).bind()
            new = copied(type(module)())
            vars(new).update({k: v for k, v in vars(module).items() if k.startswith("_pbprior")})
            new.load_state_dict(module.state_dict())
            # Defaults that always give other layers show that the original had arguments.
            if repr(new) == repr(module) or any(
                repr(type(module)()) != repr(new) for _ in range(8)
            ):
                return new
        except Exception:  # It needs arguments, or other ones than the defaults.
            pass
    for key, child in list(module.named_children()):
        module.add_module(key, _renewed(child))
    return module


def _differences(first: nn.Module, second: nn.Module) -> list[tuple[str, str]]:
    def values(module: nn.Module) -> dict[str, str]:
        both = attributes(module) | dict(module.named_buffers(recurse=False))
        texts = {n: repr(v.tolist() if isinstance(v, Tensor) else v) for n, v in both.items()}
        return {name: text for name, text in texts.items() if " at 0x" not in text}

    found = [
        (name, f"its attribute {attribute}")
        for (name, one), other in zip(first.named_modules(), second.modules(), strict=False)
        for attribute, _ in sorted(values(one).items() - values(other).items())
    ]
    return found or [("", "some of its state")]


def switches(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """A plain call in eval mode, under torch's present options, must give what is certified."""
    if torch.backends.mha.get_fastpath_enabled() and needs_unfused(original, inputs):
        problem = (
            "in eval mode, torch's fused attention changes the outputs. Give a TransformerEncoder "
            "enable_nested_tensor=False, and masks as booleans. Or call "
            "torch.backends.mha.set_fastpath_enabled(False), now and wherever you predict."
        )
        layers = nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention
        yield next(n for n, m in original.named_modules() if isinstance(m, layers)), problem
    if not _is_same(original, inputs, fused=False, gradients=True):
        yield "", "its outputs change when gradients are enabled. Branch on self.training instead."


def needs_unfused(network: nn.Module, inputs: Inputs) -> bool:
    attends = any(isinstance(module, nn.MultiheadAttention) for module in network.modules())
    return attends and not _is_same(network, inputs, fused=True, gradients=False)


def _is_same(original: nn.Module, inputs: Inputs, fused: bool, gradients: bool) -> bool:
    network = perturbed_copy(original).cpu()
    for batch in (inputs, *split(inputs, 1)[:3]):
        try:
            with torch.set_grad_enabled(gradients):
                found = forward.logits(network, each(Tensor.clone, batch), fused=fused)
        except Exception:  # The fused kernels reject some inputs, and then give no wrong answer.
            continue
        if not close(outputs(network, batch), found):
            return False
    return True
