"""`pbprior.certify` and `pbprior.audit`: your own model on your own data, in one call."""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from pbprior import pipeline, workflow
from pbprior.bounds.certificate import Certificate
from pbprior.callbacks import SnapshotCallback
from pbprior.checks.architecture import require_certifiable
from pbprior.checks.instances import Build
from pbprior.checks.leaks import Loop, loop_priors, own_priors, require_no_leak
from pbprior.claiming import claimed
from pbprior.configuration import configured
from pbprior.data.module import SplitDataModule
from pbprior.errors import PBPriorError, require
from pbprior.networks.building import spec_for
from pbprior.run_folder import RunFolder
from pbprior.seeds import seeded
from pbprior.settings import Settings, settings_from
from pbprior.streams import derive
from pbprior.training.stages import Stages

_GIVE_MODEL = "Give an nn.Module, or a function that returns one."
_OWN_LOOP = "in its first epoch, your training loop used no data but the batches that it was given."


def certify(
    model: nn.Module | Callable[[], nn.Module],
    dataset: Any,
    ks: Sequence[float] | None = None,
    delta: float | None = None,
    seed: int | None = None,
    *,
    test: Any = None,
    pretrained: bool | None = None,
    parameters: Sequence[str] | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    snapshots: SnapshotCallback | None = None,
    run_dir: str | Path | None = None,
    progress: bool = True,
) -> Certificate:
    """Train a copy of `model` on `dataset`, and bound its error on new data.

    `model` is left unchanged. An argument that is None comes from `config`.

    Args:
        model: An untrained classifier. It returns class scores, or one logit for two classes.
            Or a function, or a class, that builds one. It is called several times, under seeds.
        dataset: A map-style Dataset, a pair (inputs, labels) of arrays, or a SplitDataModule.
        ks: The fractions of the data that the priors see. By default [0.5].
        delta: The probability that the guarantee fails. By default 0.05.
        seed: Drives training and the Monte Carlo. By default 0.
        test: Data in the same form, on which the error is reported but nothing is chosen.
        pretrained: Declares that `model` was trained on other data, and on none of `dataset`.
        parameters: Patterns such as "head.*" that name the random parameters. By default, all.
        config: Settings that replace those of the preset "general": nested dicts with the keys
            of the command line, a YAML file, or another preset's name.
        snapshots: The callback from your own training of `model` on the SplitDataModule
            `dataset`. Its snapshots are certified, and no SGD is run.
        run_dir: A new folder that keeps the weights and the certificate. Without it, only the
            returned certificate is kept.
        progress: Show progress bars.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    given: dict[str, Any] = {
        "ks": ks,
        "delta": delta,
        "seed_everything": seed,
        "pretrained": pretrained,
    }
    given["posterior"] = None if parameters is None else {"parameters": parameters}
    own_loop = {"ks": snapshots.ks, "prior": {"kind": "snapshot"}} if snapshots else {}
    values = configured("general", own_loop, config or {}, given)
    settings = settings_from(values)
    model, build = _instance(model, settings.seed)
    data = _data_module(dataset, test, values["data"])

    with tempfile.TemporaryDirectory() as scratch:
        stages = _stages(values["trainer"], progress)
        require(
            snapshots is None or stages.ranks.size == 1,
            "Snapshots of your own loop are certified on one device. Set trainer.devices to 1.",
        )
        folder = RunFolder(Path(run_dir or scratch).expanduser(), stages.ranks)
        stages.ranks.on_first(lambda: folder.require_unused("run_dir"))
        stages.log_dir = folder.tensorboard if run_dir else None
        workflow.require_declared_backbone(data, settings)
        workflow.load(data, stages)
        untrained = _untrained(snapshots, model, data, settings) if snapshots else model
        conditions = workflow.check(untrained, data, settings, build)

        described = _describe(untrained, data, settings, values["trainer"])
        with claimed(folder, described, inputs={}, resume=False):
            if snapshots:
                run = _own_run(snapshots, untrained, folder)
                certificate = pipeline.certify_run(run, data, settings, stages, folder)
            else:
                certificate = pipeline.fit(_shared(model, stages), data, settings, stages, folder)
            certificate = workflow.assuming(
                certificate, conditions, *([_OWN_LOOP] if snapshots else [])
            )
            if run_dir:
                workflow.publish(certificate, folder)
    return certificate


def audit(
    model: nn.Module | Callable[[], nn.Module],
    dataset: Any,
    ks: Sequence[float] | None = None,
    seed: int | None = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    train: Loop | None = None,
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
    values = configured("general", config or {}, {"ks": ks, "seed_everything": seed})
    settings, stages = settings_from(values), _stages(values["trainer"], progress)
    data = _data_module(dataset, None, values["data"])
    workflow.load(data, stages)
    model, build = _instance(model, settings.seed)
    network = _shared(model, stages)
    if train is None:
        require_certifiable(model, data, build)
        return require_no_leak(own_priors(network, settings, stages), data, settings.ks)

    return require_no_leak(loop_priors(network, settings, train), data, settings.ks)


def _instance(model: Any, seed: int) -> tuple[nn.Module, Build | None]:
    if isinstance(model, nn.Module):
        return model, None
    require(callable(model), f"model is a {type(model).__name__}. {_GIVE_MODEL}")

    def build(seed: int) -> nn.Module:
        with seeded(derive(seed, "initial weights")):
            network = model()
        require(isinstance(network, nn.Module), f"model() is no nn.Module. {_GIVE_MODEL}")
        return network

    return build(seed), lambda other: build(seed + other)


def _shared(model: nn.Module, stages: Stages) -> nn.Module:
    """A copy of the first rank's model. Each rank ran the script, and initialised its own."""
    network = copy.deepcopy(model).cpu()
    stages.ranks.copy_from_first([*network.parameters(), *network.buffers()])
    return network


def _stages(trainer: dict[str, Any], progress: bool) -> Stages:
    return Stages(trainer | ({} if progress else {"enable_progress_bar": False}))


def _data_module(dataset: Any, test: Any, options: dict[str, Any]) -> SplitDataModule:
    if isinstance(dataset, SplitDataModule):
        require(test is None, "Give the test set to SplitDataModule.from_dataset, not to certify.")
        return dataset
    return SplitDataModule.from_dataset(dataset, test, **options)


def _untrained(
    callback: SnapshotCallback, model: nn.Module, data: SplitDataModule, settings: Settings
) -> nn.Module:
    if callback.untrained is None or not set(settings.ks) <= set(callback.snapshots):
        raise PBPriorError(
            f"The callback has snapshots at k = {list(callback.snapshots)}, and {settings.ks} are "
            "needed. Pass it to your Trainer with those ks, and fit for at least one epoch."
        )
    require(
        callback.data is data,
        "The snapshots belong to the split that they were trained on. "
        "Pass the same SplitDataModule to Trainer.fit and to certify.",
    )
    require(
        any(module is callback.network for module in model.modules()),
        "The snapshots are of another model. Pass the one that your Trainer fitted.",
    )
    if callback.witness:
        callback.witness.require_unchanged()
    return callback.untrained


def _own_run(callback: SnapshotCallback, untrained: nn.Module, run: RunFolder) -> pipeline.FullRun:
    trained = copy.deepcopy(untrained if callback.network is None else callback.network).cpu()
    # A continued prior uses our optimiser, which cannot take up the state of theirs.
    snapshots = {k: replace(s, optimizer_state={}) for k, s in callback.snapshots.items()}
    facts = {"epochs": None, "training_error": None, "sha256": run.save_sgd(trained, snapshots)}
    return pipeline.FullRun(untrained, trained, snapshots, facts)


def _describe(
    network: nn.Module, data: SplitDataModule, settings: Settings, trainer: dict[str, Any]
) -> str:
    """The run folder's config.yaml."""
    record = asdict(settings)
    record["seed_everything"] = record.pop("seed")
    record["network"] = spec_for(network)
    return yaml.safe_dump(record | {"data": data.options, "trainer": trainer})
