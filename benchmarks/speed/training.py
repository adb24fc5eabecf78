"""The two LightningModules, each in its Trainer and with its log, against a plain loop."""

import copy
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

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
from pbprior.networks import SmallCNN
from pbprior.networks.layout import Layout
from pbprior.posterior.certifier import RowTerms
from pbprior.posterior.fast import FastPosteriorModule
from pbprior.priors.gaussian import GaussianPrior, Prior
from pbprior.settings import PosteriorSettings, Settings, SGDSettings
from pbprior.training.checkpoints import Checkpoints
from pbprior.training.recipe import Recipe
from pbprior.training.sgd_run import SGDRun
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
            trainers = _trainers(Path(folder), bench.device)
            settings = Settings(posterior=one_epoch)
            module = FastPosteriorModule(
                RowTerms(0, prior, settings, {}, data.identity), bounder, mean
            )
            module.open(data, trainers.device, trainers.ranks)
            module.take_steps(trainers)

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
    yield from _sgd_stage(bench, "784-600-600-600-10, batch 250", dense_network(*_DEEP), 250)
    yield from _sgd_stage(bench, "784-600-10, batch 100", dense_network(600), 100)
    if bench.device.type == "cuda":
        network = SmallCNN((1, 28, 28), 10)
        yield from _sgd_stage(bench, "SmallCNN, batch 128, bfloat16", network, 128, bfloat16=True)


def _sgd_stage(
    bench: Bench, name: str, untrained: nn.Module, batch_size: int, bfloat16: bool = False
) -> Iterator[Measure]:
    """All measure the training error after each epoch, as the stopping rule needs."""
    data, (inputs, labels) = bench.mnist(batch_size), bench.tensors
    precision = "bf16-mixed" if bfloat16 else "32-true"

    def ours() -> None:
        # The target is never reached, so that each epoch measures the error.
        recipe = Recipe(SGDSettings(target_error=0))
        with tempfile.TemporaryDirectory() as folder:
            trainers = _trainers(Path(folder), bench.device, precision)
            SGDRun(untrained, recipe, data, [0.25, 0.5, 0.75]).train(trainers, "SGD", seed=0)

    def plain() -> None:
        network = copy.deepcopy(untrained).to(bench.device)
        optimizer = momentum_sgd(network.parameters())

        def step(rows: Tensor) -> None:
            with torch.autocast(bench.device.type, torch.bfloat16, bfloat16, cache_enabled=False):
                loss = functional.cross_entropy(network(inputs[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        for _ in range(_EPOCHS):
            network.train()
            for rows in torch.randperm(len(labels), device=bench.device).split(batch_size):
                step(rows)
            plain_errors(network.eval(), inputs, labels)

    plain()
    yield bench.ratio(f"SGD stage ÷ plain loop: {name}", ours, plain)


def _trainers(folder: Path, device: torch.device, precision: str = "32-true") -> Trainers:
    options = {"accelerator": device.type, "devices": 1, "precision": precision}
    trainers = Trainers(options | {"max_epochs": _EPOCHS})
    trainers.log_dir, trainers.checkpoints = folder, Checkpoints(folder)
    return trainers
