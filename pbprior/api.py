"""The Python interface: arguments in, results out."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pbprior.base.seeds import derive
from pbprior.callbacks import SnapshotCallback
from pbprior.commands import audit as auditing
from pbprior.commands import export as exporting
from pbprior.commands.fit import fit
from pbprior.commands.job import Job
from pbprior.compute.generators import seeded
from pbprior.data.module import SplitDataModule
from pbprior.data.reading import Reading
from pbprior.errors import require
from pbprior.method.leaks import Loop
from pbprior.networks.building import spec_for, stored_network
from pbprior.report.certificate import Certificate, NetworkCertificate
from pbprior.settings.merging import Layer, merged
from pbprior.settings.sections import settings_from
from pbprior.storage.resuming import ResumingTrainers
from pbprior.storage.run_folder import RunFolder

Model = nn.Module | Callable[[], nn.Module]
_GIVE_MODEL = "Give an nn.Module, or a function that returns one."


def certify(
    model: Model,
    dataset: Any,
    ks: Sequence[float] | None = None,
    delta: float | None = None,
    seed: int | None = None,
    *,
    test: Any = None,
    group: Any = None,
    pretrained: bool | None = None,
    parameters: Sequence[str] | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    snapshots: SnapshotCallback | None = None,
    run_dir: str | Path | None = None,
    resume: bool = False,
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
        group: For each example, its patient, customer or speaker. A group counts as one example.
        pretrained: Declares that `model` was trained on other data, and on none of `dataset`.
        parameters: Patterns such as "head.*" that name the random parameters. By default, all.
        config: Settings that replace those of the preset "general": nested dicts with the keys
            of the command line, a YAML file, or another preset's name.
        snapshots: The callback from your own training of `model` on the SplitDataModule
            `dataset`. Its snapshots are certified, and no SGD is run.
        run_dir: A new folder that keeps the weights and the certificate. Without it, only the
            returned certificate is kept.
        resume: Go on with the run in `run_dir`, if there is one.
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
    job = _job(model, dataset, test, [own_loop, config or {}, given], progress, snapshots, group)
    return Certificate(**vars(fit(job, Path(run_dir).expanduser() if run_dir else None, resume)))


def audit(
    model: Model,
    dataset: Any,
    ks: Sequence[float] | None = None,
    seed: int | None = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    train: Loop | None = None,
    group: Any = None,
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
    layers = [config or {}, {"ks": ks, "seed_everything": seed}]
    return auditing.audit(_job(model, dataset, None, layers, progress, group=group), train)


def export(
    run_dir: str | Path,
    output: str | Path,
    classifier: exporting.Choice | nn.Module = "best",
    *,
    model: nn.Module | None = None,
    unlabelled: Any = None,
    progress: bool = True,
) -> NetworkCertificate:
    """Write one network, and its certificate, to the new folder `output`.

    Args:
        run_dir: A finished run.
        output: A new folder.
        classifier: "drawn" is the run's one draw from the posterior, "prior" the prior's mean,
            and "best" whichever of those has the lower bound. "sgd" is w_T. Your own trained
            network may stand here too, if it takes the same inputs as the run's.
        model: An instance of the run's network class, if that is your own. It is left unchanged.
        unlabelled: For "sgd" or your own network, new inputs from the same distribution: a file,
            a folder, an array, or "test" for the inputs of the run's test split.
        progress: Show progress bars.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    run, reading = RunFolder(Path(run_dir).expanduser()), Reading(show_progress=progress)
    spec = run.config()["network"]
    network = stored_network(spec, run.preprocessing()) if model is None else model
    spec = spec_for(classifier) if isinstance(classifier, nn.Module) else spec
    destination = Path(output).expanduser()
    record = exporting.export(run, destination, classifier, network, spec, unlabelled, reading)
    return NetworkCertificate.of(record)


def _job(
    model: Model,
    dataset: Any,
    test: Any,
    layers: Sequence[Layer],
    progress: bool,
    own_loop: SnapshotCallback | None = None,
    group: Any = None,
) -> Job:
    require(callable(model), f"model is a {type(model).__name__}. {_GIVE_MODEL}")
    values = merged("general", *layers)
    settings = settings_from(values)
    if isinstance(dataset, SplitDataModule):
        require(
            test is None and group is None,
            "Give test and group to SplitDataModule.from_dataset, not to certify.",
        )
        for name in ("split_seed", "split_order", "limit"):
            require(
                values["data"].get(name) in (None, dataset.options[name]),
                f"data.{name} differs from your SplitDataModule's. Give it to the DataModule.",
            )
    else:
        dataset = SplitDataModule.from_dataset(dataset, test, group=group, **values["data"])
    trainers = ResumingTrainers(
        values["trainer"] | ({} if progress else {"enable_progress_bar": False})
    )

    def build(seed: int) -> nn.Module:
        with seeded(derive(seed, "initial weights")):
            network = model()
        require(isinstance(network, nn.Module), f"model() is no nn.Module. {_GIVE_MODEL}")
        return network

    config = settings.as_config() | {"data": dataset.options, "trainer": values["trainer"]}
    given = model if isinstance(model, nn.Module) else build
    return Job(config, settings, trainers, dataset, given, own_loop)
