"""pbprior fit"""

import secrets
import sys
from datetime import datetime
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace
from torch import nn

from pbprior import claiming, pipeline, workflow
from pbprior.bounds.certificate import Certificate
from pbprior.checks.instances import Build
from pbprior.data.module import SplitDataModule
from pbprior.data.sources import absolute_paths
from pbprior.errors import PBPriorError, require
from pbprior.files import CONFIG
from pbprior.networks.building import build_network
from pbprior.run_folder import RunFolder
from pbprior.settings import Settings, settings_from
from pbprior.training.stages import Stages
from pbprior.verification import verify

_RUNS = Path("runs")


def run(config: Namespace, parser: ArgumentParser) -> None:
    run_dir, resume = config.run_dir, config.resume
    require(
        not (resume and isinstance(config.seed_everything, bool)),
        "A run with a random seed resumes from its own settings: add --config RUN/config.yaml.",
    )
    settings, stages = settings_and_stages(config, parser)
    ranks = stages.ranks
    stored_config = _stored(config, parser)
    folder = RunFolder(ranks.on_first(lambda: _path(run_dir, resume, stored_config)), ranks)
    ranks.on_first(lambda: claiming.require_available(folder, resume))
    if resume and config.data.split_order is None:
        config.data.split_order = ranks.on_first(lambda: _stored_order(folder))
    network, build, data = network_and_data(config, settings, stages)
    config.data.split_order = data.split_order
    stored_config = _stored(config, parser)
    if resume and ranks.first(folder.is_finished):
        ranks.on_first(lambda: _show_finished(folder, stored_config, data))
        return
    conditions = workflow.check(network, data, settings, build)

    inputs = claiming.inputs_of(network, data, stages.device)
    with claiming.claimed(folder, stored_config, inputs, resume) as checkpoints:
        claiming.require_same_code(network, data, checkpoints)
        stages.checkpoints, stages.log_dir = checkpoints, folder.tensorboard
        where = stages.device if ranks.size == 1 else f"{ranks.size} × {stages.device.type}"
        _say(
            folder,
            f"{data.loaded.name}: {len(data.examples):,} examples, {len(data.loaded.classes)} "
            f"classes. {type(network).__name__} on {where}. Writing to {folder.path}.",
        )
        try:
            certificate = pipeline.fit(network, data, settings, stages, folder)
            certificate = workflow.assuming(certificate, conditions)
            workflow.publish(certificate, folder)
        except BaseException as error:
            # Bad settings would only fail again.
            hint = "" if isinstance(error, PBPriorError) else " To go on, add --resume."
            _say(folder, f"No certificate was written. Finished work is in {folder.path}.{hint}")
            raise
    if ranks.is_first:
        _show(certificate, folder)


def settings_and_stages(config: Namespace, parser: ArgumentParser) -> tuple[Settings, Stages]:
    settings = settings_from(config.as_dict())
    stages = Stages(vars(parser.instantiate_classes(config).trainer))
    if isinstance(config.seed_everything, bool):
        settings.seed = config.seed_everything = stages.ranks.first(secrets.randbelow(2**32))
    return settings, stages


def network_and_data(
    config: Namespace, settings: Settings, stages: Stages
) -> tuple[nn.Module, Build, SplitDataModule]:
    data = SplitDataModule(**config.data.as_dict())
    workflow.require_declared_backbone(data, settings)
    workflow.load(data, stages)

    def build(other: int) -> nn.Module:
        spec, classes = config.network.as_dict(), len(data.loaded.classes)
        return build_network(spec, data.input_shape, classes, settings.seed + other)

    return build(0), build, data


def _stored_order(folder: RunFolder) -> str | None:
    return folder.config()["data"].get("split_order") if (folder.path / CONFIG).exists() else None


def _stored(config: Namespace, parser: ArgumentParser) -> str:
    """The configuration in a form that can start another run, from any folder."""
    config = config.clone()
    config.run_dir, config.resume = None, False
    config.data.update(Namespace(**absolute_paths(config.data.source, config.data.root)))
    return parser.dump(config, skip_none=False)


def _path(run_dir: str | None, resume: bool, config: str) -> Path:
    if run_dir:
        return Path(run_dir).expanduser()
    if resume and (earlier := list(_RUNS.glob(f"*/{CONFIG}"))):
        for path in sorted(earlier, key=lambda path: path.stat().st_mtime, reverse=True):
            if _has_settings(RunFolder(path.parent), config):
                return path.parent
        raise PBPriorError(f"No run in {_RUNS} has these settings. Name one with --run_dir.")
    stem = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    return _RUNS / (f"{stem}_{secrets.token_hex(2)}" if (_RUNS / stem).exists() else stem)


def _has_settings(folder: RunFolder, config: str) -> bool:
    try:
        return not claiming.changed_settings(folder, config)
    except PBPriorError:  # Some other run is damaged.
        return False


def _show_finished(folder: RunFolder, config: str, data: SplitDataModule) -> None:
    claiming.require_same_settings(folder, config)
    verify(folder.path)
    certificate = folder.certificate()
    require(
        certificate.data["sha256"] == data.sha256,
        f"{folder.path} certified other data. Give a new --run_dir.",
    )
    _say(folder, "This run had already finished.")
    _show(certificate, folder)


def _say(folder: RunFolder, message: str) -> None:
    if folder.ranks.is_first:
        print(message, file=sys.stderr)


def _show(certificate: Certificate, folder: RunFolder) -> None:
    print(f"{certificate}\nThe certificate, the weights and report.html are in {folder.path}.")
