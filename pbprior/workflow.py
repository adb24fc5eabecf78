"""What the command line and `certify` both do before and after the pipeline."""

import warnings
from dataclasses import dataclass, replace

from torch import nn

from pbprior.bounds.certificate import Certificate, repeat_warnings
from pbprior.caveats import caveat, collecting
from pbprior.checks.architecture import require_certifiable
from pbprior.checks.instances import Build
from pbprior.checks.untrained import builds_fresh, require_untrained
from pbprior.data.fingerprints import repeated_share
from pbprior.data.module import SplitDataModule
from pbprior.data.sources import download
from pbprior.errors import require
from pbprior.files import REPORT
from pbprior.gaussian.layout import Layout
from pbprior.report import board, figure, page
from pbprior.run_folder import RunFolder
from pbprior.settings import Settings
from pbprior.training.stages import Stages

_MANY_RANDOM_WEIGHTS = 5_000_000


@dataclass(frozen=True)
class Conditions:
    """What the checks before training could not settle."""

    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]


def check(
    network: nn.Module, data: SplitDataModule, settings: Settings, build: Build | None
) -> Conditions:
    """Refuse what is plainly wrong. `build` is the function that made the network, if any."""
    with collecting() as found:
        require_certifiable(network, data, build)
        for warning in repeat_warnings(repeated_share(data.fingerprints["exact"])):
            caveat(warning)
    size = Layout.of(network, settings.posterior.parameters).size
    if size > _MANY_RANDOM_WEIGHTS and settings.monte_carlo.block_size == 1:
        warnings.warn(
            f"Drawing {size:,} weights for each prediction may take hours. To make only the last "
            "layer random, name it in posterior.parameters.",
            stacklevel=1,
        )
    assumed: tuple[str, ...] = ()
    if settings.pretrained:
        assumed = ("the pretrained weights were trained and chosen without any of these examples.",)
    elif not (build and builds_fresh(network, build)):
        require_untrained(network, data.examples)
        assumed = ("no part of the initial weights was trained on these examples.",)
    return Conditions(assumed, tuple(found))


def require_declared_backbone(data: SplitDataModule, settings: Settings) -> None:
    require(
        settings.pretrained or data.reading.backbone is None,
        f"The bound holds only if {data.reading.backbone} was trained without your images. "
        "Declare that with --pretrained true, or pretrained=True.",
    )


def load(data: SplitDataModule, stages: Stages) -> None:
    """One rank downloads. Then all read at once, so that none times out waiting for another."""
    if stages.ranks.size == 1:
        data.load(stages.device, stages.show_progress)
        return

    def read() -> str:
        data.load(stages.device, stages.show_progress)
        return data.sha256

    stages.ranks.on_first(lambda: download(data.source, data.reading))
    require(
        len(set(stages.ranks.on_each(read))) == 1,
        "The ranks read different data. Give every node the same files.",
    )


def assuming(certificate: Certificate, conditions: Conditions, *more: str) -> Certificate:
    assumptions = certificate.assumptions + conditions.assumptions + more
    warned = certificate.warnings + conditions.warnings
    return replace(certificate, assumptions=assumptions, warnings=warned)


def publish(certificate: Certificate, folder: RunFolder) -> None:
    if not folder.ranks.is_first:
        return
    plot = figure.bound_versus_k(certificate)
    figure.save(plot, folder.path / "figure")
    folder.write(REPORT, page.for_run(certificate, plot).encode())
    board.write(certificate, plot, folder.tensorboard)
    folder.save_certificate(certificate)  # Last, so that it marks a whole run.
