"""The two LightningModules, each in its Trainer and with its log, against a plain loop."""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from benchmarks.speed.measures import (
    Bench,
    Measure,
    dense_network,
    momentum_sgd,
    plain_epoch,
    plain_errors,
)
from pbprior.bounds.grids import PAPER_GRID
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.ledger import Accountant
from pbprior.gaussian.distributions import GaussianPrior
from pbprior.gaussian.layout import Layout
from pbprior.gaussian.prior import Prior
from pbprior.method.certifier import RowCertifier
from pbprior.method.stages import Stages
from pbprior.settings.sections import MonteCarloSettings, PosteriorSettings, Settings, SGDSettings
from pbprior.storage.checkpoints import Checkpoints
from pbprior.storage.resuming import ResumingTrainers
from pbprior.training.trainers import Trainers

_DEEP, _EPOCHS = (600, 600, 600), 2


def posterior_step(bench: Bench) -> Iterator[Measure]:
    network, data = dense_network(*_DEEP), bench.mnist()
    layout = Layout.of(network)
    mean = layout.flatten(network.state_dict())
    prior = Prior(network, layout, GaussianPrior.isotropic(mean), PAPER_GRID)
    bounder = Accountant(0.05, 0.1, [0]).bounder(data.m, KL(), PAPER_GRID)
    one_epoch = PosteriorSettings(steps=data.m // 250, batch_size=250)

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainers = _trainers(Path(folder))
            certifier = RowCertifier(
                0, prior, data.examples, None, MonteCarloSettings(), trainers, 0
            )
            certifier.train(bounder, one_epoch, mean)

    def plain() -> None:
        plain_epoch(dense_network(*_DEEP), *bench.tensors, 250)

    plain()
    yield bench.ratio("Posterior step ÷ plain SGD step", ours, plain)
    if find_spec("bayesian_torch"):
        name = "bayesian-torch's step ÷ plain SGD step"
        yield bench.ratio(name, lambda: _bayesian_torch_epoch(bench), plain)


def _bayesian_torch_epoch(bench: Bench) -> None:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss

    network = dense_network(*_DEEP)
    options = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0}
    options |= {"posterior_rho_init": -5.0, "moped_enable": False}
    dnn_to_bnn(network, options | {"type": "Reparameterization"})
    plain_epoch(network, *bench.tensors, 250, penalty=lambda: get_kl_loss(network) / 250)


def sgd_stage(bench: Bench) -> Iterator[Measure]:
    yield _sgd_stage(bench, "784-600-600-600-10, batch 250", _DEEP, 250)
    yield _sgd_stage(bench, "784-600-10, batch 100", (600,), 100)


def _sgd_stage(bench: Bench, name: str, hidden: tuple[int, ...], batch_size: int) -> Measure:
    """Both measure the training error after each epoch, as the stopping rule needs."""
    data, settings = bench.mnist(batch_size), Settings(sgd=SGDSettings(target_error=0))

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            Stages(dense_network(*hidden), data, settings, _trainers(Path(folder))).train_sgd()

    def plain() -> None:
        network: nn.Module = dense_network(*hidden)
        optimizer: torch.optim.Optimizer = momentum_sgd(network.parameters())
        for _ in range(_EPOCHS):
            plain_epoch(network, *bench.tensors, batch_size, optimizer)
            plain_errors(network, *bench.tensors)

    plain_errors(dense_network(*hidden), *bench.tensors)
    return bench.ratio(f"SGD stage ÷ plain loop: {name}", ours, plain)


def _trainers(folder: Path) -> Trainers:
    trainers = ResumingTrainers({"accelerator": "cpu", "max_epochs": _EPOCHS})
    trainers.log_dir, trainers.checkpoints = folder, Checkpoints(folder)
    return trainers
