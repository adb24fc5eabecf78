"""From each command's parsed arguments to its flow, and from the result to the terminal."""

import secrets
import sys
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser, Namespace
from rich.console import Console

from pbprior import compare, fit, leak_audit, validate
from pbprior.base.errors import one_line, require
from pbprior.commands.job import Job
from pbprior.config import Config
from pbprior.deploy.export import export_from_files
from pbprior.report import comparison, text
from pbprior.report.certificate import shown
from pbprior.storage.reserving import default_folder
from pbprior.training.trainers import Trainers


def run_fit(config: Namespace, parser: ArgumentParser) -> None:
    require(
        not (config.resume and isinstance(config.seed_everything, bool)),
        "A run with a random seed resumes from its own settings: add --config RUN/config.yaml.",
    )
    job = _job(config, parser)
    ranks = job.trainers.ranks
    if config.run_dir:
        run_dir = _path(config.run_dir)
    else:
        run_dir = ranks.on_first(lambda: default_folder(job.stored_config(), config.resume))

    def say(message: str) -> None:
        if ranks.is_first:
            print(one_line(message), file=sys.stderr)

    record = fit.fit(job, run_dir, config.resume, say)
    if ranks.is_first:
        print(f"The certificate, the weights and report.html are in {run_dir}.\n{shown(record)}")


def run_validate(config: Namespace, _: ArgumentParser) -> None:
    moved = {name: value for name, value in config.data.items() if value is not None}
    trainers = Trainers(config.trainer.as_dict())
    stored, fresh = validate.validate(
        _path(config.run_dir), moved, config.network, config.seed_everything, trainers
    )
    if trainers.ranks.is_first:
        print(text.revalidation(stored, fresh))


def run_audit(config: Namespace, parser: ArgumentParser) -> None:
    job = _job(config, parser)
    found = leak_audit.audit(job)
    if job.trainers.ranks.is_first:
        print(found)


def run_export(config: Namespace, _: ArgumentParser) -> None:
    output, record = export_from_files(
        run_dir=config.run_dir,
        output=config.output,
        classifier=config.classifier,
        format=config.format,
        unlabelled=config.unlabelled,
        network=config.network,
        fixed=config.fixed.as_dict(),
        data=config.data.as_dict(),
        progress=config.progress,
    )
    print(f"The network, its certificate and its report are in {output}.\n{shown(record)}")


def run_compare(config: Namespace, _: ArgumentParser) -> None:
    output = _path(config.output)
    tasks, notes = compare.compare([_path(run) for run in config.runs], output)
    Console(width=160).print(text.terminal_table(*comparison.plain(tasks)))
    print(*notes, f"The figure and the tables are in {output}.", sep="\n")


def _job(config: Namespace, parser: ArgumentParser) -> Job:
    values = yaml.safe_load(parser.dump(config, skip_none=False))
    job = Job(Config.of(values), trainer=vars(parser.instantiate_classes(config).trainer))
    if isinstance(config.seed_everything, bool):
        job.settings.seed = job.trainers.ranks.first(secrets.randbelow(2**32))
    return job


def _path(given: str) -> Path:
    return Path(given).expanduser()
