"""The leak test: replace the bound set, and the stored prior stays the same bit for bit."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pbprior.callbacks.snapshot import Snapshot, copy_weights
from pbprior.data import orders
from pbprior.data.examples import Tensors
from pbprior.data.module import SplitDataModule
from pbprior.data.split import Shuffle
from pbprior.method.stages import Stages
from pbprior.networks import FullyConnected, SmallCNN
from pbprior.training.continuation import Continuation
from pbprior.training.recipe import Recipe
from tests.support import (
    quick_settings,
    quiet_trainers,
    same_tensors,
    sample_arrays,
    slow_except,
    stored_run,
    write_idx_folder,
)

K, M = 0.55, 400
AUGMENT = {"shift": 1, "rotate": 10, "scale": 0.1}
PRIORS = {
    "snapshot": {"kind": "snapshot"},
    "zero": {"kind": "zero", "grid": "short", "per_tensor": True},
    "continued": {"kind": "continued", "epochs": 2, "schedule": "one-cycle"},
    "stopping rule": {"kind": "continued", "epochs": 40, "target_error": 0.3},
    "mirrored": {"kind": "continued", "epochs": 40, "target_error": 0.3, "order": "mirrored"},
    "chosen budget": {"kind": "continued", "epochs": [1, 2, 3], "min_steps": 10},
    "ensemble": {"kind": "ensemble", "epochs": 2, "members": 2},
    "low rank": {"kind": "ensemble", "epochs": 2, "members": 3, "rank": 1, "order": "mirrored"},
}


def fit_with(folder, replaced, prior):
    """Fit on real digits, with the examples at the `replaced` positions of S turned to noise."""
    images, labels = sample_arrays(M)
    rows = Shuffle().order(M).numpy()[replaced]
    images[rows] = np.random.default_rng(0).integers(0, 256, images[rows].shape)
    labels[rows] = 0
    data = SplitDataModule(str(write_idx_folder(folder, (images, labels))), batch_size=32)
    torch.manual_seed(0)
    network = SmallCNN(data.input_shape, 10, [[6]], dropout=0.1)
    sgd = {"target_error": 0.25, "augment": AUGMENT, "learning_rate": 0.02}
    settings = quick_settings(ks=[0.2, K], sgd=sgd, prior=prior, posterior={"steps": 2})
    certificate = stored_run(network, data, settings, quiet_trainers(max_epochs=40), folder)
    return certificate, load_file(folder / f"k{K}" / "prior.safetensors")


@pytest.mark.parametrize("name", slow_except(PRIORS, "snapshot", "continued", "stopping rule"))
def test_the_prior_ignores_the_bound_set(tmp_path, name):
    real, prior = fit_with(tmp_path / "real", slice(0), PRIORS[name])
    other, other_prior = fit_with(tmp_path / "other", slice(220, M), PRIORS[name])
    assert same_tensors(prior, other_prior)
    drawn = load_file(tmp_path / f"other/k{K}/drawn.safetensors")
    statistic = next(key for key in drawn if "running_mean" in key)
    assert torch.equal(drawn[statistic], prior[f"network.{statistic}"])
    assert real.rows[1].budget == other.rows[1].budget
    # The full run did see the change, down to its number of steps.
    assert real.sgd["epochs"] != other.sgd["epochs"]
    assert real.rows[1].n == 180


@pytest.mark.slow
def test_the_leak_test_notices_the_last_example_of_s_k(tmp_path):
    _, prior = fit_with(tmp_path / "real", slice(0), PRIORS["continued"])
    _, other = fit_with(tmp_path / "other", slice(219, 220), PRIORS["continued"])
    assert not same_tensors(prior, other)


def build_prior(data, k, epochs=3, schedule="constant", **prior):
    settings = quick_settings(
        ks=[k], prior=prior | {"epochs": epochs}, sgd={"schedule": schedule, "augment": AUGMENT}
    )
    network, trainers = (
        FullyConnected(data.input_shape, 10, [16], dropout=0.2),
        quiet_trainers(max_epochs=epochs),
    )
    stages = Stages(network, data, settings, trainers)
    sgd = stages.full_run
    return (
        stages.build_prior(k, stages.snapshot(k), data.prior_set(k)),
        sgd.trained,
        network.state_dict(),
    )


@pytest.mark.parametrize("kind", ["snapshot", "continued", "ensemble"])
def test_at_k_zero_every_prior_is_the_initial_weights(digits, kind):
    prior, _, initial = build_prior(SplitDataModule(str(digits)), 0.0, kind=kind)
    assert same_tensors(prior.network.state_dict(), initial)
    assert prior.gaussian.scale.eq(1).all()


@pytest.mark.parametrize("schedule", ["constant", "one-cycle"])
def test_the_coupling_is_exact(tmp_path, monkeypatch, schedule):
    """If the stand-ins equal the examples they replace, a mirrored run retraces the full one."""
    images, labels = sample_arrays(200)
    order = Shuffle().order(200).numpy()
    images[order[100:]], labels[order[100:]] = images[order[0]], labels[order[0]]
    monkeypatch.setattr(
        orders, "repeated", lambda _, length, __: lambda _: torch.zeros(length).long()
    )
    data = SplitDataModule(str(write_idx_folder(tmp_path, (images, labels))), batch_size=30)
    prior, full, _ = build_prior(data, 0.5, schedule=schedule, kind="continued", order="mirrored")
    assert same_tensors(prior.network.state_dict(), full.state_dict())


@pytest.mark.parametrize(("noisy", "chosen"), [(True, 1), (False, 30)])
def test_the_budget_is_short_for_noise_and_long_for_signal(noisy, chosen):
    inputs = torch.randn(300, 10)
    labels = torch.randint(2, (300,)) if noisy else (inputs[:, 0] > 0).long()
    network = FullyConnected((10,), 2, [64])
    snapshot = Snapshot(copy_weights(network), {}, torch.get_rng_state(), seen=0)
    settings = quick_settings(prior={"epochs": [1, 30]})
    continuation = Continuation(
        "prior",
        network,
        snapshot,
        Recipe(settings.sgd),
        settings.prior,
        quiet_trainers(),
        None,
        40,
        0,
    )
    assert continuation.choose_epochs(Tensors(inputs, labels)) == chosen
