"""From a request to a run: the data is read, the network is checked, and its weights are drawn."""

import copy
import glob
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError, collecting, note, require
from pbprior.base.generators import seeded
from pbprior.bounds.risks import Risk
from pbprior.bounds.rules import Target
from pbprior.callbacks import SnapshotCallback
from pbprior.data.examples import Examples, Subset, conform
from pbprior.data.module import SplitDataModule
from pbprior.data.readers.datasets import require_no_transfer_hooks
from pbprior.networks.architectures import is_built_in, is_plain
from pbprior.networks.checks import require_certifiable
from pbprior.networks.checks.behaviour import safely_random
from pbprior.networks.checks.copies import needs_unfused
from pbprior.networks.checks.probes import input_forms, outputs, probe, require_no_faults
from pbprior.networks.checks.weights import assign, drawn_anew, read_arrays
from pbprior.networks.factory import is_ours, signature, spec_for
from pbprior.networks.preparation import prepared
from pbprior.networks.tracing import Uses
from pbprior.settings import LAST_LAYER
from pbprior.training.recipe import has_own_steps
from pbprior.training.request import Request, read
from pbprior.training.run import Run, needs_validation
from pbprior.training.validation import OWN_SET, Validation

_MANY_RANDOM_WEIGHTS = 5_000_000
_PRETRAINED = "the pretrained weights{} were trained and chosen without any of these examples."
_CHOSEN = (
    "your model's architecture and constants, such as masks and the columns that it selects, were "
    "chosen without these examples."
)
_DRAWN = "your model's weights were drawn anew, since they were not declared pretrained."
_UNFUSED = "wherever you run your own class, torch.backends.mha.set_fastpath_enabled is False."
_SAME_CLASS = "you load the weights into the same class, built with the same arguments."
_OWN_LOOP = "in its first epoch, your training loop used no data but the batches that it was given."


def prepare(request: Request) -> Run:
    """Refuses what cannot be certified. The user's code gets only the smallest S_k here."""
    given, data = load(request)
    settings, permitted = request.settings, data.permitted(request.ks)
    settings.require_suited_to_groups(data.loaded.groups is not None)
    with collecting() as notes:
        rebuild = rebuilder(request, data)
        require_certifiable(given, permitted, data.loaded.classes, rebuild, data.risk)
        data.risk.require_bounded(permitted.labels.numpy())
        random = _random_parameters(settings.posterior.parameters, given, permitted)
        drawn = _drawn_weights(request, given, data)
        assumptions = _about_weights(request, given, drawn) + _about_code(request, given, data)
    settings = replace(
        settings,
        posterior=replace(settings.posterior, parameters=random),
        target=_with_named_positive(settings.target, data),
    )
    network = _copy_with(given, drawn, request)
    run = Run(request, settings, data, given, network, tuple(assumptions), tuple(notes))
    draws_often = settings.has_posterior and settings.monte_carlo.block_size == 1
    if draws_often and run.layout.size > _MANY_RANDOM_WEIGHTS:
        warnings.warn(
            f"Drawing {run.layout.size:,} weights for each prediction may take hours. To make only "
            "the last layer random, name it in posterior.parameters.",
            stacklevel=1,
        )
    _require_no_late_code(run)
    return run


def load(request: Request) -> tuple[nn.Module, SplitDataModule]:
    """The user's network and data, made to fit each other. Neither is checked yet."""
    settings, risk = request.settings, request.settings.built_risk()
    read(request.data, request.trainers)
    risk.require_plain(request.data.loaded.train.labels.numpy())
    if request.snapshots:
        model = _untrained(request.snapshots, request)
    else:
        model = request.network_for(request.data, settings.seed)
    require_no_transfer_hooks(model)
    require_no_transfer_hooks(request.data)
    require(
        not any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters()),
        "The network has half precision, which would round the certified weights when you "
        "load them. Call .float() on it.",
    )
    given, data = _adapted(model, request, risk)
    source, data = data.loaded, data.declared(settings.data.independent)
    require(
        source.classes != ("-100", *map(str, range(len(source.classes) - 1))),
        "Some labels are -100, which torch's losses ignore, and the certificate would count as "
        "a class. Remove those examples.",
    )
    if risk.labels == "number":
        preprocessing = source.preprocessing | {"outputs": request.outputs(data)}
        data = data.with_source(replace(source, preprocessing=preprocessing))
    leading = data.examples.labels[: source.set_aside].numpy()
    return given, data.with_risk(risk.fitted(source.classes, leading, _scales(request, given)))


def initial_network(request: Request, given: nn.Module, data: SplitDataModule) -> nn.Module:
    """The network that `prepare` would start from, without its checks."""
    return _copy_with(given, _drawn_weights(request, given, data), request)


def rebuilder(request: Request, data: SplitDataModule) -> "partial[nn.Module] | None":
    """Builds the network again under another seed. None if the user gave an instance."""
    return None if isinstance(request.model, nn.Module) else partial(_rebuilt, request, data)


def last_layer(network: nn.Module, examples: Examples) -> nn.Module | None:
    """The last module to run that has trainable weights."""
    trial, ran = copy.deepcopy(network).eval(), []
    for name, module in trial.named_modules():
        if any(p.requires_grad for p in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
    outputs(trial, probe(examples, 2))
    return network.get_submodule(ran[-1]) if ran else None


def _rebuilt(request: Request, data: SplitDataModule, number: int) -> nn.Module:
    seed = request.settings.seed + number
    with seeded(seed):
        return prepared(request.network_for(data, seed), data.input_spec, data.risk.facts)


def _untrained(callback: SnapshotCallback, request: Request) -> nn.Module:
    """The network with which the user's own loop began."""
    ks, model = request.ks, request.model
    require(
        request.trainers.ranks.size == 1,
        "Snapshots of your own loop are certified on one device. Set trainer.devices to 1.",
    )
    if callback.untrained is None or not set(ks) <= set(callback.snapshots):
        raise PBPriorError(
            f"The callback has snapshots at k = {list(callback.snapshots)}, and {ks} are needed. "
            "Pass it to your Trainer with those ks, and fit for at least one epoch."
        )
    require(
        callback.data is request.data,
        "The snapshots belong to the split that they were trained on. "
        "Pass the same SplitDataModule to Trainer.fit and to certify.",
    )
    require(
        isinstance(model, nn.Module) and callback.network in set(model.modules()),
        "The snapshots are of another model. Pass the one that your Trainer fitted.",
    )
    if callback.witness is None:
        raise PBPriorError(
            "Your network does not run on the DataModule's inputs, so nothing shows that its "
            "snapshots share no state with your later training. Make forward take those inputs, "
            "or give SnapshotCallback the submodule that does."
        )
    callback.witness.require_unchanged()
    return callback.untrained


def _adapted(model: nn.Module, request: Request, risk: Risk) -> tuple[nn.Module, SplitDataModule]:
    """If no form of the inputs runs, model and data stay as they are, and the checks say why."""
    data, networks = request.data, []
    inputs = probe(data.permitted(request.ks), 2)
    for spec in input_forms(data.input_spec, model):
        with seeded(request.settings.seed):
            networks.append(prepared(model, spec, risk.facts))
            try:
                width = outputs(copy.deepcopy(networks[-1]).eval(), conform(inputs, spec)).size(1)
            except Exception:  # The user's own code, so anything can be raised.
                continue
        return networks[-1], data.conformed_to(spec, _classes(data, width))
    return networks[0], data


def _classes(data: SplitDataModule, outputs: int) -> list[str]:
    """The labels 1, 2 and 3 are class numbers, unless the model has only three outputs."""
    classes = data.loaded.classes
    if data.reading.labels != "class":
        return list(classes)
    present = [classes[number] for number in data.loaded.train.labels.unique().tolist()]
    return present if len(present) <= outputs < len(classes) else list(classes)


def _scales(request: Request, given: nn.Module) -> bool:
    """Whether to standardise labels. A user's own loss or weights expect them unscaled."""
    sgd = request.settings.sgd
    is_trained = request.snapshots or (request.settings.pretrained and request.model)
    return not (is_trained or sgd.loss is not None or (sgd.own_steps and has_own_steps(given)))


def _with_named_positive(target: Target, data: SplitDataModule) -> Target:
    """Where a Dataset names its classes, the target may give the label's number."""
    names = data.loaded.preprocessing.get("class_names", ())
    if target.positive is not None and target.positive not in names:
        with suppress(PBPriorError):  # A later check reports an unknown class.
            number = target.positive_among([str(number) for number in range(len(names))])
            return replace(target, positive=names[number])
    return target


def _random_parameters(
    patterns: list[str] | None, network: nn.Module, examples: Examples
) -> list[str] | None:
    if patterns and LAST_LAYER in patterns:
        layer = last_layer(network, examples)
        last = set(map(id, layer.parameters(recurse=False))) if layer is not None else set()
        names = [n for n, p in network.named_parameters() if id(p) in last and p.requires_grad]
        patterns = [p for p in patterns if p != LAST_LAYER] + list(map(glob.escape, names))
    return safely_random(network, patterns, examples)


def _drawn_weights(request: Request, given: nn.Module, data: SplitDataModule) -> dict[str, Tensor]:
    """The values that replace those of `given`, which may have been learned."""
    is_ours_and_new = request.model is None and is_ours(spec_for(given)["class_path"])
    if request.keeps_weights or request.snapshots or is_ours_and_new:
        return {}
    rebuild = rebuilder(request, data)
    arrays = read_arrays(given, probe(data.permitted(request.ks)))
    values, faults = drawn_anew(
        given, arrays, request.settings.seed, rebuild and partial(rebuild, 1)
    )
    require_no_faults(given, faults)
    return values


def _copy_with(given: nn.Module, weights: dict[str, Tensor], request: Request) -> nn.Module:
    """Every rank gets the first rank's copy."""
    network = assign(copy.deepcopy(given).cpu(), weights)
    request.trainers.ranks.copy_from_first([*network.parameters(), *network.buffers()])
    return network


def _about_weights(request: Request, given: nn.Module, drawn: dict[str, Tensor]) -> list[str]:
    """What is assumed of the initial weights."""
    theirs, backbone = request.snapshots, request.data.reading.backbone
    if request.keeps_weights:
        if theirs and not (theirs.pretrained or theirs.undrawn):
            note("The weights were drawn anew, since SnapshotCallback lacked pretrained=True.")
        return [_PRETRAINED.format("")]
    assumed = [_PRETRAINED.format(f" of {backbone}")] if backbone else []
    if theirs and theirs.pretrained:
        return [*assumed, _PRETRAINED.format("")]
    if theirs:
        require(not theirs.undrawn, theirs.undrawn)
    if drawn and not isinstance(request.model, nn.Module):
        note(
            f"The model's code loads or copies {len(drawn)} tensors, first {next(iter(drawn))}. "
            "They were drawn anew, or shuffled if NumPy may have drawn them. If none of these "
            "examples shaped them, keep them with pretrained=True (--pretrained true)."
        )
    if request.model is not None or not is_built_in(given):
        assumed.append(_CHOSEN)
    if theirs or drawn:
        assumed.append(_DRAWN)
    return assumed


def _about_code(request: Request, given: nn.Module, data: SplitDataModule) -> list[str]:
    assumed = []
    if needs_unfused(given, probe(data.permitted(request.ks))):
        assumed.append(_UNFUSED)
    if not signature(copy.deepcopy(given).cpu(), data.input_spec):
        assumed.append(_SAME_CLASS)  # It rejects the made-up inputs that loading tests it on.
    if request.snapshots:
        assumed.append(_OWN_LOOP)
    return assumed


def _require_no_late_code(run: Run) -> None:
    is_ours = is_plain(run.given) and not run.recipe.is_own
    require(
        not run.request.snapshots or is_ours or run.settings.prior.kind in ("snapshot", "zero"),
        "Your own loop has shown your code all the data, so that code cannot continue a prior: it "
        "may have kept examples. Leave prior.kind at snapshot, or give certify the model and no "
        "snapshots.",
    )


def try_recipe(run: Run) -> Run:
    """Runs the first steps of a user's recipe, so that a broken one fails before a run begins.

    If they show that it needs validation, the run that is returned has it.
    """
    if run.request.snapshots or not run.recipe.is_own:
        return run
    permitted = run.data.permitted(run.ks)
    rows = torch.arange(min(len(permitted), 3 * run.data.batch_size))
    with nullcontext() if run.original is None else Uses.of(run.original) as uses:
        validates = needs_validation(run, Subset(permitted, rows))
    require(
        not (uses and uses.found),
        "pbprior trains a copy of your model, and your recipe still computes with the "
        "parameters of the original. Replace its lambdas and closures with methods or objects, "
        "which are copied with the model.",
    )
    if not validates:
        return run
    validation = Validation.of(run.data, len(permitted))
    assumed = () if validation.own is None else (OWN_SET,)
    return replace(run, validation=validation, assumptions=run.assumptions + assumed)
