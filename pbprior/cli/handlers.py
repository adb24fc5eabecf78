"""From each command's parsed arguments to its flow, and from the result to the terminal."""

import pickle
import secrets
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from rich.console import Console
from safetensors import SafetensorError

from pbprior import compare, fit, leak_audit, validate
from pbprior.base.errors import PBPriorError, one_line, require
from pbprior.commands.job import Job
from pbprior.config import Config
from pbprior.data.reading import Reading
from pbprior.deploy import export
from pbprior.networks.building import stored_network, with_weights
from pbprior.report import comparison_tables, text
from pbprior.report.certificate import shown
from pbprior.run_folder import RunFolder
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
    run, fixed = RunFolder(_path(config.run_dir)), config.fixed
    preprocessing, spec = run.preprocessing(), run.config()["network"]
    architecture = stored_network(spec, preprocessing, config.network)
    classifier = name = config.classifier
    if fixed.weights:
        require(classifier == "best", "Give either --classifier or --fixed.weights, not both.")
        if fixed.network:
            spec = {"class_path": fixed.network, "init_args": fixed.init_args}
        network = stored_network(spec, preprocessing, fixed.network or config.network)
        classifier, name = with_weights(network, _read_weights(_path(fixed.weights))), "own"
    else:
        require(not fixed.network, "--fixed.network needs its weights, in --fixed.weights.")
    name += "" if config.format == "torch" else f"-{config.format}"
    output = _path(config.output) if config.output else run.path / f"export-{name}"
    options = config.data.as_dict()
    moved = {n: value for n in ("source", "root") if (value := options.pop(n)) is not None}
    reading = Reading(**options, show_progress=config.progress)
    terms = classifier, architecture, spec, config.unlabelled, reading, config.format, moved
    record = export.export(run, output, *terms)
    print(f"The network, its certificate and its report are in {output}.\n{shown(record)}")


def run_compare(config: Namespace, _: ArgumentParser) -> None:
    output = _path(config.output)
    tasks, notes = compare.compare([_path(run) for run in config.runs], output)
    Console(width=160).print(text.terminal_table(*comparison_tables.plain(tasks)))
    print(*notes, f"The figure and the tables are in {output}.", sep="\n")


def _job(config: Namespace, parser: ArgumentParser) -> Job:
    values = yaml.safe_load(parser.dump(config, skip_none=False))
    job = Job(Config.of(values), trainer=vars(parser.instantiate_classes(config).trainer))
    if isinstance(config.seed_everything, bool):
        job.settings.seed = job.trainers.ranks.first(secrets.randbelow(2**32))
    return job


def _path(given: str) -> Path:
    return Path(given).expanduser()


def _read_weights(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise PBPriorError(
            f"Cannot read {path} as weights. Save the network's state_dict, with safetensors or "
            "with torch.save."
        ) from error
