"""From each command's parsed arguments to its flow, and from the result to the terminal."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser, Namespace
from rich.console import Console

from pbprior import compare, fit, leak_audit, validate
from pbprior.base.errors import one_line, require
from pbprior.deploy.export import export_from_files
from pbprior.report import comparison, text
from pbprior.report.certificate import shown
from pbprior.resuming import default_folder, stored_config
from pbprior.settings import Settings
from pbprior.training.request import Request
from pbprior.training.trainers import Trainers


def run_fit(config: Namespace, parser: ArgumentParser) -> None:
    require(
        not (config.resume and isinstance(config.seed_everything, bool)),
        "A run with a random seed resumes from its own settings: add --config RUN/config.yaml.",
    )
    request = _request(config, parser)
    ranks = request.trainers.ranks
    if config.run_dir:
        run_dir = _path(config.run_dir)
    else:
        run_dir = ranks.on_first(lambda: default_folder(stored_config(request), config.resume))

    def say(message: str) -> None:
        if ranks.is_first:
            print(one_line(message), file=sys.stderr)

    record = fit.fit(request, run_dir, config.resume, say)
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
    request = _request(config, parser)
    found = leak_audit.audit_request(request)
    if request.trainers.ranks.is_first:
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


def _request(config: Namespace, parser: ArgumentParser) -> Request:
    settings = Settings.of(yaml.safe_load(parser.dump(config, skip_none=False)))
    request = Request.of(settings, trainer=vars(parser.instantiate_classes(config).trainer))
    if isinstance(config.seed_everything, bool):
        seed = request.trainers.ranks.first(secrets.randbelow(2**32))
        return replace(request, settings=replace(settings, seed=seed))
    return request


def _path(given: str) -> Path:
    return Path(given).expanduser()
