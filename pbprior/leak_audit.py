"""`pbprior audit`: with the bound set replaced, the prior must stay the same bit for bit."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError, require
from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, each, tensors
from pbprior.callbacks import SnapshotCallback
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.fit import build_priors
from pbprior.networks.factory import signature, with_weights
from pbprior.presets import Given
from pbprior.training.preparation import initial_network, load, prepare, try_recipe
from pbprior.training.request import Model, Request, from_python
from pbprior.training.run import Run

Priors = dict[float, dict[str, Tensor]]
BuildPriors = Callable[[SplitDataModule, Sequence[float]], Priors]
Loop = Callable[[nn.Module, SplitDataModule, SnapshotCallback], object]


def audit(
    model: Model,
    dataset: Any,
    ks: Sequence[float] | None = None,
    seed: int | None = None,
    *,
    config: Given = None,
    train: Loop | None = None,
    label: str | list[str] | None = None,
    group: Any = None,
    risk: Any = None,
    collate_fn: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    augment: Any = None,
    pretrained: bool | None = None,
    progress: bool = True,
) -> str:
    """Build the priors again with the bound set replaced, and require that they stay the same.

    It trains once, and once more for each k. The other arguments are those of `certify`.

    Args:
        train: Your own loop. It must fit the model that it is given on that DataModule, with
            that callback in its Trainer. The snapshots are then compared.

    Returns:
        A sentence that says what was found.

    Raises:
        PBPriorError: If the bound set leaks into a prior, or training is not repeatable.
    """
    sgd = {"loss": loss, "optimizer": optimizer, "scheduler": scheduler, "transform": augment}
    given = {"ks": ks, "seed_everything": seed, "pretrained": pretrained, "sgd": sgd, "risk": risk}
    reading = {"label": label, "group": group, "collate_fn": collate_fn}
    return audit_request(from_python(model, dataset, reading, config, given, progress), train)


def audit_request(request: Request, train: Loop | None = None) -> str:
    """`train` is the user's own loop, whose snapshots are then compared."""
    if train is None:
        run = try_recipe(prepare(request))
        return require_no_leak(partial(_priors_of_fit, run), run.data, run.ks)
    given, data = load(request)
    build = partial(_priors_of_loop, initial_network(request, given, data), request, train)
    return require_no_leak(build, data, request.ks)


def _priors_of_fit(run: Run, data: SplitDataModule, ks: Sequence[float]) -> Priors:
    # The full run ends after its first epoch, which takes every snapshot. Later epochs on the
    # replaced examples could diverge, or miss the target error.
    settings = replace(run.settings, sgd=replace(run.settings.sgd, target_error=1 - 1e-9))
    priors, _ = build_priors(replace(run, data=data, settings=settings), ks, save=lambda *_: None)
    return {k: prior.tensors() for k, prior in priors.items()}


def _priors_of_loop(
    network: nn.Module, request: Request, train: Loop, data: SplitDataModule, ks: Sequence[float]
) -> Priors:
    """The snapshots of a user's own loop, with the state that a `state_dict` leaves out."""
    settings = request.settings
    callback, priors = SnapshotCallback(request.ks, pretrained=settings.pretrained), {}
    with seeded(settings.seed):
        train(copy.deepcopy(network), data, callback)
    if callback.untrained is None:
        raise PBPriorError("train took no snapshot. Give its Trainer the callback.")
    for k in ks:
        prior = with_weights(copy.deepcopy(callback.untrained), callback.snapshots[k].weights)
        outputs = {"the outputs": torch.tensor(signature(prior, data.input_spec))}
        priors[k] = callback.snapshots[k].weights | dict(prior.named_buffers()) | outputs
    return priors


def require_no_leak(build: BuildPriors, data: SplitDataModule, ks: Sequence[float]) -> str:
    real = build(data, ks)
    for k in ks:
        changed = _changed(real[k], build(with_other_bound_set(data, data.prior_size(k)), [k])[k])
        if not changed:
            continue
        require(
            not _changed(real[k], build(data, [k])[k]),
            f"The audit cannot decide: at k = {k:.15g}, the same data gave two different priors. "
            "Make training repeatable: on a GPU set trainer.deterministic, and seed any generator "
            "that is not torch's.",
        )
        raise PBPriorError(
            f"The bound set leaks into the prior at k = {k:.15g}, so a certificate would be false. "
            f"Replacing it changed {len(changed)} of {len(real[k])} tensors, first {changed[0]}. "
            "Look for code that reads the data outside the batches of the first epoch."
        )
    listed = ", ".join(f"{k:.15g}" for k in ks)
    return (
        f"No leak found. At k = {listed}, the prior stays the same bit for bit when the bound set "
        "is replaced. This does not cover the initial weights, or anything done to the inputs "
        "before the split."
    )


def with_other_bound_set(data: SplitDataModule, size: int) -> SplitDataModule:
    """All but the first `size` examples are replaced."""
    train = data.loaded.train
    order = data.order
    sources, stretches = torch.arange(len(train)), torch.zeros(len(train))
    # Examples of S_k stand in, so that the full run can still reach its target error.
    sources[order[size:]] = order[torch.arange(len(order) - size) % max(size, 1)]
    # Some leave the range of S_k, or a minimum or maximum over all of S might not move.
    stretches[order[size::20]], stretches[order[size + 10 :: 20]] = 1, -1
    return data.with_source(replace(data.loaded, train=_Replaced(train, sources, stretches)))


class _Replaced(Examples):
    """Example i is `examples[sources[i]]`. A stretch of ±1 takes each float out of range."""

    def __init__(self, examples: Examples, sources: Tensor, stretches: Tensor) -> None:
        self._examples, self._sources, self._stretches = examples, sources, stretches
        self.labels = examples.labels[sources]
        self.lengths = None if examples.lengths is None else examples.lengths[sources]
        self.augmented = examples.augmented and _Replaced(examples.augmented, sources, stretches)
        floats = (t for x, _ in examples.in_order() for t in tensors(x) if t.is_floating_point())
        self._beyond = 1 + max((float(tensor.abs().max()) for tensor in floats), default=0)

    def inputs(self, positions: Tensor) -> Inputs:
        def stretched(tensor: Tensor) -> Tensor:
            signs = self._stretches[positions].view(-1, *[1] * (tensor.dim() - 1))
            if not tensor.is_floating_point():
                return tensor
            return torch.where(signs == 0, tensor, signs * (tensor.abs() + self._beyond))

        return each(stretched, self._examples.inputs(self._sources[positions]))


def _changed(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    return [
        name
        for name in first | second
        if not (name in first and name in second and torch.equal(first[name], second[name]))
    ]
