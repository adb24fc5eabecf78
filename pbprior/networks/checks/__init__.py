"""Can this network be certified? Every fault is reported at once, by submodule, with a remedy."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError
from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, count, split, tensors
from pbprior.bounds.risks import Risk
from pbprior.data.examples import Examples
from pbprior.networks import forward
from pbprior.networks.checks import behaviour, copies, weights
from pbprior.networks.checks import behaviour as padding
from pbprior.networks.checks import copies as instances
from pbprior.networks.checks.probes import Fault, outputs, probe, require_no_faults
from pbprior.networks.preparation import ends_in
from pbprior.networks.tracing import registered

_PROBE_SIZE = 7
_BATCH_STATISTICS = (
    "it normalises by the batch even in eval mode, so a prediction depends on the rest of its "
    "batch. Set track_running_stats=True, or use LayerNorm."
)


def require_certifiable(
    network: nn.Module,
    examples: Examples,
    classes: Sequence[str],
    build: instances.Build | None = None,
) -> None:
    """Checks an untrained network. `build` makes new instances of it, if that is possible."""
    require_no_faults(network, _structure(network))
    with seeded(0):
        # First, since a copy that runs the original's layers also fails the other checks.
        require_no_faults(network, copies.reaching_back(network, probe(examples, _PROBE_SIZE)))
        require_no_faults(network, _when_run(network, examples, classes, will_train=True))
    require_storable(network, probe(examples), build)
    _require_same_elsewhere(network, probe(examples), build)


def require_suited_outputs(network: nn.Module, examples: Examples, risk: Risk) -> None:
    if risk.labels == "class":
        return
    width = outputs(copy.deepcopy(network).eval(), probe(examples, 2)).size(1)
    needed, words = len(risk.classes), f"a logit for each of the {len(risk.classes)} labels"
    if risk.labels == "number":
        needed, words = 2, "one number, or that and the log of its interval's relative width"
    if width != needed:
        require_no_faults(
            network, [("", f"it has {width} outputs. For this risk, return {words}.")]
        )


def require_storable(
    network: nn.Module, inputs: Inputs, build: instances.Build | None = None, fixed: bool = False
) -> None:
    """The class and the `state_dict` must define the network.

    A `fixed` network gets no other weights, so it may keep second references to its own.
    """
    find = copies.unregistered_weights if fixed else copies.faults
    try:
        with seeded(0):
            require_no_faults(network, find(network, inputs))
            require_no_faults(network, instances.differing_instances(network, inputs, build))
            if fixed:
                _require_same_elsewhere(network, inputs, build)
    except PBPriorError:
        raise
    except Exception as error:  # The user's own code, so anything can be raised.
        problem = f"it fails once other weights are loaded into it ({error!r}). Mend that."
        require_no_faults(network, [("", problem)])


def _require_same_elsewhere(
    network: nn.Module, inputs: Inputs, build: instances.Build | None
) -> None:
    with seeded(0):
        require_no_faults(network, () if build else weights.unstored(network, inputs))
        require_no_faults(network, instances.switches(network, inputs))


def require_deterministic(network: nn.Module, examples: Examples, classes: Sequence[str]) -> None:
    """Checks a network that is already trained, and only has to predict."""
    with seeded(0):
        require_no_faults(network, _when_run(network, examples, classes, will_train=False))
        if examples.lengths is not None:
            padding.require_padding_free(network, examples)


def _structure(network: nn.Module) -> Iterator[Fault]:
    """Faults that `prepared` cannot mend, and that would stop the network from running."""
    for name, module in network.named_modules():
        own = list(module.parameters(recurse=False))
        if isinstance(module, torch.jit.ScriptModule):
            yield name, "TorchScript hides its weights' uses. Pass the module before scripting."
        elif any(nn.parameter.is_lazy(p) for p in own):
            yield name, "its lazy weights have no shape yet. Run one forward pass on zeros first."
        elif any(p.dtype != torch.float32 for p in own):
            yield name, "its weights are not float32. Call .float() on the network."
        elif not all(p.isfinite().all() for p in own):
            yield name, "a weight is NaN or infinite. Initialise it again."
    if not any(p.requires_grad for p in network.parameters()):
        yield "", "it has no trainable parameters. Unfreeze some, or make its layers in __init__."


def _when_run(
    original: nn.Module, examples: Examples, classes: Sequence[str], will_train: bool
) -> Iterator[Fault]:
    try:
        network = copy.deepcopy(original).cpu().eval()
    except Exception as error:
        yield "", f"it cannot be copied ({error}). Keep files and locks out of the module."
        return
    if not all(isinstance(value, Tensor) for value in network.state_dict().values()):
        yield "", "its state_dict holds more than tensors. Keep such state in buffers."
        return
    inputs = probe(examples, _PROBE_SIZE)
    # A gate that starts at zero would hide a fault until training opens it.
    with torch.no_grad():
        for parameter in network.parameters():
            if will_train:
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
    yield from _static_batch_norm(network)
    before = {name: tensor.clone() for name, tensor in registered(network).items()}
    try:
        yield from _output(network, inputs, classes, will_train)
        with torch.no_grad():
            yield from behaviour.faults(network, inputs, before)
    except PBPriorError as error:
        yield "", str(error)
    except Exception as error:  # The user's own code, so anything can be raised.
        given = ", ".join(f"{t.dtype} {tuple(t.shape[1:])}" for t in tensors(inputs))
        problem = (
            f"it fails on a batch of {_PROBE_SIZE} or of one ({error!r}). "
            f"Each example is {given}. Make the network and the inputs fit."
        )
        yield behaviour.failing_submodule(network, error), problem


def _static_batch_norm(network: nn.Module) -> Iterator[Fault]:
    """Reports each such layer, and mends it in this copy so that the other checks can run."""
    for name, module in network.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            yield name, _BATCH_STATISTICS
            module.running_mean = torch.zeros(module.num_features)
            module.running_var = torch.ones(module.num_features)


def _output(
    network: nn.Module, inputs: Inputs, classes: Sequence[str], will_train: bool
) -> Iterator[Fault]:
    with torch.enable_grad():
        whole = forward.output(network, inputs)
        output, logits = forward.scores_in(whole), forward.as_logits(whole, count(inputs), network)
    others = [t.shape for t in tensors(whole[1:])] if isinstance(whole, tuple | list) else []
    if logits.size(1) != len(classes) and (len(logits), len(classes)) in others:
        yield "", "its first output has another width than the classes. Return the scores first."
    forward.logits(network, split(inputs, 1)[0])
    if logits.size(1) < len(classes):
        listed = ", ".join(classes if len(classes) <= 6 else [*classes[:3], "…", classes[-1]])
        problem = (
            f"its output has the shape {tuple(output.shape)}, and the labels need "
            f"{len(classes)} classes ({listed}). Give the last layer {len(classes)} outputs, "
            "or remove the examples whose label only means unlabelled."
        )
        yield "", problem
    if logits.isnan().any():
        yield "", "its output is NaN on the first examples. Look for a division or a root."
    if will_train and not logits.requires_grad:
        yield "", "its output has no gradient. Return the scores, not a detached copy."
    elif (
        output.numel() == count(inputs)
        and not vars(network).get(forward.ENDING)
        and ends_in(output, "Sigmoid")
    ):
        yield "", "its one output is a probability. Remove the final sigmoid, and return the logit."
