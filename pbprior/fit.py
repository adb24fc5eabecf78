"""`pbprior fit` and `pbprior.certify`. `method` is docs/method.md, from top to bottom."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from pbprior import resuming
from pbprior.base import files
from pbprior.base.errors import TUNING, PBPriorError, collecting, require
from pbprior.bounds.deployable import Candidate, Deployable
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.ledger import Accountant, DeployableAccountant
from pbprior.bounds.monte_carlo import Plan
from pbprior.callbacks import Snapshot, SnapshotCallback
from pbprior.certificate.issuing import promise, run_certificate, target_message
from pbprior.certificate.records import Evidence, Row, RunRecord
from pbprior.networks.factory import outline
from pbprior.posterior import single_networks
from pbprior.posterior.certifier import RowTerms
from pbprior.posterior.fast import FastPosteriorModule
from pbprior.presets import Given
from pbprior.priors.builder import PRIORS, build_prior
from pbprior.priors.checks import check_priors
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.report import page, tensorboard
from pbprior.report.certificate import Certificate
from pbprior.run_folder import RunFolder
from pbprior.training.facts import data_files, facts_of
from pbprior.training.loggers import StageLogger
from pbprior.training.preparation import prepare, try_recipe
from pbprior.training.request import Model, Request, from_python
from pbprior.training.run import Run, train_on_all, train_to, untrained, watch
from pbprior.training.sgd_run import Trained

Save = Callable[[str, Mapping[str, Tensor]], object]


def method(run: Run, folder: RunFolder, on_row: Callable[[Row], None]) -> RunRecord:
    """Trains, counts the errors, and issues the certificate. The weights go into `folder`."""
    settings, data = run.settings, run.data

    # δ is divided before the bound set is used.
    gibbs = Accountant(settings.delta, settings.monte_carlo.share, run.ks, settings.family_size)
    singles = single_networks.accountant(run)

    rows: list[Row] = []
    networks: list[Candidate] = []
    with collecting() as notes:
        # Each prior depends on S_k alone. From here on, the bound set may be looked at.
        priors, sgd = build_priors(run, run.ks, folder.save_tensors)
        check_priors(run, list(priors.values()))
        if settings.has_posterior and not sgd:
            sgd = _full_run(run, folder.save_tensors)

        for k, prior in priors.items():
            if sgd:
                # The posterior may depend on everything. Its errors are counted with new draws.
                bounder = gibbs.bounder(
                    len(data.bound_set(k)),
                    settings.bound.formula,
                    prior.variances,
                    settings.bound.trade_offs,
                    data.distinct(k),
                )
                module = FastPosteriorModule.of(run, RowTerms.of(run, k, prior, sgd), bounder)
                _train_posterior(run, module, folder)
                rows.append(_count_errors(run, module, folder))
                on_row(rows[-1])
                networks += _draw(run, module, rows[-1], singles, folder)

            # The prior's own network gets a hold-out bound.
            if "prior" in singles.origins:
                sha256 = folder.hashes[files.weights_at(k, "prior")]
                networks.append(single_networks.of_prior(run, k, prior, singles.part(), sha256))

    stored = data_files(data)
    for name, content in stored.items():
        folder.write(name, content)
    facts = facts_of(run, PRIORS.name_of(PRIORS.chosen(settings.prior.kind)), sgd, stored, notes)
    deployable = Deployable(settings.delta, singles.ledger, tuple(networks), settings.named)
    return run_certificate(facts, gibbs.ledger if rows else (), rows, deployable)


def build_priors(
    run: Run, ks: Sequence[float], save: Save
) -> tuple[dict[float, Prior], Trained | None]:
    """The prior at each of `ks`, and the run on all of S if that has been made for them.

    `ks` are all those of the run, or only one in an audit.

    There are two routes to w_k. Our own code, or the user's finished loop, has taken every
    snapshot in one run on all of S. But the user's code could remember what it is shown, so it
    trains on S_k alone, and each prior is finished before that code gets a later example.
    Without a posterior there is no full run to stay close to, so a prior starts from w_0.
    """
    is_coupled = run.settings.has_posterior
    in_one_run = is_coupled and (run.request.snapshots or not run.has_users_code)
    sgd = _full_run(run, save) if in_one_run else None
    snapshots: dict[float, Snapshot] = {}
    chosen_epochs: dict[float, int] = {}
    priors = {}
    for k in (k for k in run.ks if k <= max(ks)):
        if is_coupled:
            snapshots[k] = sgd.snapshots[k] if sgd else train_to(run, k)
            save(files.weights_at(k, "snapshot"), snapshots[k].weights)
        else:
            snapshots[k] = untrained(run)
            watch(run, run.data.prior_set(k))
        if k in ks:
            priors[k] = build_prior(run, k, snapshots, chosen_epochs)
            save(files.weights_at(k, "prior"), priors[k].tensors())
    if run.has_users_code and not is_coupled:
        run.witness.require_unchanged()
    return priors, sgd


def _full_run(run: Run, save: Save) -> Trained:
    sgd = train_on_all(run)
    save(files.SGD, sgd.weights)
    sgd.require_error_at_most(run.settings.sgd.target_error, "SGD", "sgd")
    return sgd


def _train_posterior(run: Run, module: FastPosteriorModule, folder: RunFolder) -> None:
    k = module.terms.k
    module.posterior, module.plan = run.trainers.checkpoints.once(
        f"posterior {module.certifier.name}",
        tuple[Posterior, Plan],
        lambda: module.trained(run.trainers),
        inputs=folder.hashes[files.weights_at(k, "prior")] + repr(module.bounder.budget),
    )
    folder.save_tensors(files.weights_at(k, "posterior"), module.posterior.tensors(run.layout))


def _count_errors(run: Run, module: FastPosteriorModule, folder: RunFolder) -> Row:
    assert module.posterior is not None
    k = module.terms.k
    hashes: Any = {
        name: folder.hashes[files.weights_at(k, name)] for name in ("prior", "posterior")
    }
    # The outputs too, since the network's code may have changed before a resumption.
    outputs = module.certifier.probe_outputs(module.posterior).numpy().tobytes()
    evidence = run.trainers.checkpoints.once(
        f"row {module.certifier.name}",
        Evidence,
        lambda: module.counted(run.trainers),
        inputs="".join([*hashes.values(), hashlib.sha256(outputs).hexdigest()]),
    )
    row = replace(module.row(evidence), sha256=hashes)
    folder.write(f"{files.folder_at(k)}/row.json", json.dumps(asdict(row), indent=2).encode())
    return row


def _draw(
    run: Run,
    module: FastPosteriorModule,
    row: Row,
    singles: DeployableAccountant,
    folder: RunFolder,
) -> list[Candidate]:
    """One network from the posterior. Even if it gets no claim, it tests the Monte Carlo."""
    assert module.posterior is not None
    weights, log_ratio = module.certifier.draw(module.posterior)
    module.certifier.require_as_loaded(weights)
    network = module.terms.prior.network_with(weights)
    sha256 = folder.save_tensors(files.weights_at(row.k, "drawn"), network.state_dict())
    if "drawn" not in singles.origins:
        return []
    delta = singles.part(row.prior_variance.weight)
    return [single_networks.of_draw(run, row, network, log_ratio, delta, sha256)]


def fit(
    request: Request,
    run_dir: Path | None,
    resume: bool,
    say: Callable[[str], None] = lambda _: None,
) -> RunRecord:
    """The method, in its folder. With no `run_dir`, nothing is kept.

    `say` gets remarks on the run's course.
    """
    trainers, ranks = request.trainers, request.trainers.ranks
    require(run_dir is not None or not resume, "resume needs the run's folder. Give run_dir.")
    # A wrong name is refused before any data is read.
    PRIORS.chosen(request.settings.prior.kind)
    INEQUALITIES.chosen(request.settings.bound.inequality)
    with ExitStack() as held:
        folder = RunFolder(run_dir or Path(held.enter_context(TemporaryDirectory())), ranks)
        if record := resuming.finished_run(folder, request, resume):
            say("This run had already finished.")
            return _meeting_target(record, run_dir)

        run = prepare(request)
        run.data.require_independent()
        single_networks.require_provable(run)
        run = try_recipe(run)
        config = resuming.stored_config(request, run.given)
        checkpoints = held.enter_context(resuming.reserved(folder, run, config, resume))
        writer = None
        if run_dir:
            trainers.checkpoints, trainers.log_dir = checkpoints, folder.tensorboard
        if run_dir and ranks.is_first:
            writer = held.enter_context(SummaryWriter(str(folder.tensorboard / "certificate")))

        def on_row(row: Row) -> None:
            if writer:
                tensorboard.write_row(row, run.ks, run.data.risk.limit, writer)

        say(f"{_outline(run)} Writing to {folder.path}.")
        try:
            record = method(run, folder, on_row)
            _log(record, run, config)
            if writer:
                publish(record, run, config, folder, writer)
        except BaseException as error:
            # Bad settings would only fail again.
            hint = "" if isinstance(error, PBPriorError) else " To go on, add --resume."
            say(f"No certificate was written. Finished work is in {folder.path}.{hint}")
            raise
    return _meeting_target(record, run_dir)


def _outline(run: Run) -> str:
    source, device, ranks = run.data.loaded, run.trainers.device, run.trainers.ranks.size
    count = len(source.classes)
    labels = {"class": f"{count} classes", "flags": f"{count} labels", "number": "a regression"}
    where = device if ranks == 1 else f"{ranks} × {device.type}"
    return (
        f"{source.name}: {len(run.data.examples):,} examples, {labels[run.data.risk.labels]}. "
        f"{type(run.network).__name__} on {where}."
    )


def _log(record: RunRecord, run: Run, config: dict[str, Any]) -> None:
    """To the user's own loggers."""
    rows = [tensorboard.by_k(row, run.ks, run.data.risk.limit) for row in record.rows]
    for logger in run.trainers.loggers:
        StageLogger(logger, None).finish(resuming.flat_settings(config), rows)


def publish(
    record: RunRecord, run: Run, config: dict[str, Any], folder: RunFolder, writer: SummaryWriter
) -> None:
    """The figure, the report and TensorBoard's page. The certificate, last, marks a whole run."""
    plot = None
    if record.gibbs_rows or len(record.rows) > 1:
        from pbprior.report import figures  # It imports Matplotlib.

        plot = figures.bound_versus_k(record)
        figures.save(plot, folder.path / "figure")
    preprocessing = {"inputs": run.data.input_spec, **run.data.loaded.preprocessing}
    folder.write(files.REPORT, page.report(record, plot, preprocessing, outline(run.network)))
    if not record.gibbs_rows:  # Those were written as each was finished.
        for row in record.rows:
            tensorboard.write_row(row, run.ks, run.data.risk.limit, writer)
    tensorboard.write(record, folder.path / "figure.png" if plot else None, writer)
    settings = resuming.flat_settings(config) | {"data": record.data["name"]}
    tensorboard.write_settings(record, settings, writer)
    writer.flush()
    folder.write(files.CERTIFICATE, record.to_json().encode())


def _meeting_target(record: RunRecord, run_dir: Path | None) -> RunRecord:
    assessment = promise(record).assessment
    if assessment and not assessment.meets_target:
        kept = f" The trained run is kept in {run_dir}, with that best rule." if run_dir else ""
        raise PBPriorError(f"{target_message(assessment)}{kept} {TUNING}")
    return record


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
    config: Given = None,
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
        ks: The fractions of the data that the priors see. By default one, which follows from
            the number of examples.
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
    request = from_python(model, dataset, reading, config, given | sections, progress, snapshots)
    record = fit(request, Path(run_dir).expanduser() if run_dir else None, resume)
    return Certificate(**vars(record))
