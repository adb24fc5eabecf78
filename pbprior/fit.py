"""`pbprior fit` and `pbprior.certify`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pbprior.base.errors import TUNING, PBPriorError, require
from pbprior.base.files import CERTIFICATE, CONFIG, REPORT
from pbprior.certificate.issuing import promise, target_message
from pbprior.certificate.records import RunRecord
from pbprior.certificate.verification import verify
from pbprior.commands.job import Job
from pbprior.commands.preflight import Preflight
from pbprior.networks.factory import outline
from pbprior.report import figures, page, tensorboard
from pbprior.run_folder import RunFolder
from pbprior.storage import reserving
from pbprior.storage.retuned import restore_preset
from pbprior.storage.stages import StoredStages

Say = Callable[[str], None]


def fit(job: Job, run_dir: Path | None, resume: bool, say: Say = lambda _: None) -> RunRecord:
    """With no `run_dir`, nothing is kept. `say` gets remarks on the run's course."""
    trainers, ranks = job.trainers, job.trainers.ranks
    require(run_dir is not None or not resume, "resume needs the run's folder. Give run_dir.")
    with ExitStack() as held:
        folder = RunFolder(run_dir or Path(held.enter_context(TemporaryDirectory())), ranks)
        ranks.on_first(lambda: reserving.require_available(folder, resume))
        if resume and ranks.first((folder.path / CONFIG).exists()):
            stored = ranks.on_first(folder.config)
            job.data.default_to_order(stored["data"].get("split_order"))
            restore_preset(job.config, stored)
            trainers.options["max_epochs"] = job.config.trainer["max_epochs"]
        if is_finished := resume and ranks.first(folder.is_finished):
            job.data.read_as(ranks.on_first(folder.preprocessing))
        job.load()
        data, config, checks = job.data, job.stored_config(), Preflight(job)
        if is_finished:
            checks.name_random_parameters()
            stages = job.stages(folder, checks.check_again)
            record = ranks.on_first(lambda: _finished(stages, config))
            say("This run had already finished.")
            return _meeting_target(record, run_dir)

        assumed, warned = checks.check()
        stages, writer = job.stages(folder, checks.check_again), None
        checks.try_recipe(stages)
        checkpoints = held.enter_context(reserving.reserved(stages, config, resume))
        if run_dir:
            stages.checkpoints = trainers.checkpoints = checkpoints
            trainers.log_dir = folder.tensorboard
        if run_dir and ranks.is_first:
            writer = held.enter_context(SummaryWriter(str(folder.tensorboard / "certificate")))
            stages.on_row = lambda row: tensorboard.write_row(
                row, job.settings.ks, data.risk.limit, writer
            )
        where = trainers.device if ranks.size == 1 else f"{ranks.size} × {trainers.device.type}"
        count, kind = len(data.loaded.classes), data.risk.labels
        labels = {"class": f"{count} classes", "flags": f"{count} labels"}.get(kind, "a regression")
        say(
            f"{data.loaded.name}: {len(data.examples):,} examples, {labels}. "
            f"{type(stages.network).__name__} on {where}. Writing to {folder.path}."
        )
        try:
            record = stages.certify(assumed, warned)
            for logger in trainers.loggers:
                logger.log_hyperparams(reserving.flat_settings(config))
                for row in record.rows:
                    logger.log_metrics(*tensorboard.by_k(row, job.settings.ks, data.risk.limit))
                logger.finalize("success")
            if writer:
                publish(record, config, stages, writer)
        except BaseException as error:
            # Bad settings would only fail again.
            hint = "" if isinstance(error, PBPriorError) else " To go on, add --resume."
            say(f"No certificate was written. Finished work is in {folder.path}.{hint}")
            raise
    return _meeting_target(record, run_dir)


def _meeting_target(record: RunRecord, run_dir: Path | None) -> RunRecord:
    if (found := promise(record).assessment) and not found.meets_target:
        kept = f" The trained run is kept in {run_dir}, with that best rule." if run_dir else ""
        raise PBPriorError(f"{target_message(found)}{kept} {TUNING}")
    return record


def publish(
    record: RunRecord, config: dict[str, Any], stages: StoredStages, writer: SummaryWriter
) -> None:
    folder, plot = stages.folder, figures.bound_versus_k(record)
    figures.save(plot, folder.path / "figure")
    preprocessing = {"inputs": stages.data.input_spec, **stages.data.loaded.preprocessing}
    folder.write(REPORT, page.report(record, plot, preprocessing, outline(stages.network)))
    tensorboard.write(record, plot, writer)
    tensorboard.write_settings(
        record, reserving.flat_settings(config) | {"data": record.data["name"]}, writer
    )
    writer.flush()
    folder.write(CERTIFICATE, record.to_json().encode())  # Last, so that it marks a whole run.


def _finished(stages: StoredStages, config: dict[str, Any]) -> RunRecord:
    folder = stages.folder
    reserving.require_same_settings(folder, config)
    verify(folder.path)
    record = folder.certificate()
    require(
        record.data["sha256"] == stages.data.sha256,
        f"{folder.path} certified other data. Give a new --run_dir.",
    )
    reserving.require_same_network(stages)
    return record
