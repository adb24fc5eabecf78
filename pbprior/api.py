"""The Python interface: arguments in, results out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pbprior import leak_audit as auditing
from pbprior.callbacks import SnapshotCallback
from pbprior.commands.arguments import job_for
from pbprior.commands.job import Model
from pbprior.fit import fit
from pbprior.leak_audit import Loop
from pbprior.report.certificate import Certificate


def certify(
    model: Model,
    dataset: Any,
    ks: Sequence[float] | None = None,
    delta: float | None = None,
    seed: int | None = None,
    *,
    label: str | list[str] | None = None,
    test: Any = None,
    group: Any = None,
    risk: Any = None,
    by: Any = None,
    target: Mapping[str, Any] | None = None,
    collate_fn: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    augment: Any = None,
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
        model: A network that returns class scores, or one logit for two classes, or what `risk`
            takes. Without `pretrained`, the copy's weights are drawn anew. Or a function, or a
            class, that builds one and keeps its own initialisation. It is called several times,
            under seeds, and may take `input_shape` and `classes`. With None, the preset's network
            is built.
        dataset: A DataFrame, a pair (inputs, labels) of arrays, a map-style Dataset, a DataLoader,
            a LightningDataModule, a path or a SplitDataModule.
        ks: The fractions of the data that the priors see. By default [0.5].
        delta: The probability that the guarantee fails. By default 0.05.
        seed: Drives the initial weights, training and the Monte Carlo. By default 0.
        label: The column of a table that holds the label. For the risk hamming, a list of them.
        test: Data in the same form, on which the error is reported but nothing is chosen.
        group: For each example, its patient, customer or speaker. A group counts as one example.
            For a table, it may be a column's name.
        risk: The loss whose mean is bounded, if not the error: a kind, such as "hamming", a dict
            such as {"kind": "absolute_error", "limit": 5000}, or an instance of your own `Risk`.
        by: For each example its subgroup, or a table's column. Each subgroup gets its own claims.
        target: Such as {"coverage": 0.9}, or {"positive": class, "recall": 0.8}.
        collate_fn: Makes a batch of a Dataset's items. Its padding must change no prediction.
        loss: Takes the model's scores and the labels. By default the cross-entropy.
        optimizer: A class, a function of the parameters, or a new optimizer of `model`.
        scheduler: A function of the optimizer, or a scheduler of `optimizer`.
        augment: A torchvision transform, or any function of one input. Only training sees it.
        pretrained: Keeps the weights of `model`, and declares that none of `dataset` shaped them.
        parameters: Patterns such as "head.*" that name the random parameters. By default, all.
        config: Changes to the default preset, as nested dicts or a YAML file with the keys of the
            command line. A preset's name, or a run's config.yaml, takes that preset's place.
        snapshots: The callback from your own training of `model` on the SplitDataModule
            `dataset`. Its snapshots are certified, and no SGD is run.
        run_dir: A new folder that keeps the weights and the certificate. Without it, only the
            returned certificate is kept.
        resume: Go on with the run in `run_dir`, if there is one.
        progress: Show progress bars.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    sgd = {"loss": loss, "optimizer": optimizer, "scheduler": scheduler, "transform": augment}
    given = {"ks": ks, "delta": delta, "seed_everything": seed, "pretrained": pretrained}
    sections = {"sgd": sgd, "posterior": {"parameters": parameters}, "risk": risk, "target": target}
    reading = {"label": label, "test": test, "group": group, "by": by, "collate_fn": collate_fn}
    job = job_for(model, dataset, reading, config, given | sections, progress, snapshots)
    return Certificate(**vars(fit(job, Path(run_dir).expanduser() if run_dir else None, resume)))


def audit(
    model: Model,
    dataset: Any,
    ks: Sequence[float] | None = None,
    seed: int | None = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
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
    return auditing.audit(job_for(model, dataset, reading, config, given, progress), train)
