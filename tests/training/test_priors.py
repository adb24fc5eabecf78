"""The leak test: replace the bound set, and the stored prior stays the same bit for bit."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pbprior.data import orders
from pbprior.data.module import SplitDataModule
from pbprior.data.split import Shuffle
from pbprior.networks import FullyConnected, SmallCNN
from tests.support import (
    same_tensors,
    sample_arrays,
    slow_except,
    stored_run,
    stored_weights,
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
    data = SplitDataModule(str(write_idx_folder(folder / "data", (images, labels))), batch_size=32)
    torch.manual_seed(0)
    network = SmallCNN(data.input_shape, 10, [[6]], dropout=0.1)
    sgd = {"target_error": 0.25, "augment": AUGMENT, "learning_rate": 0.02}
    sections = {
        "sgd": sgd,
        "prior": prior,
        "posterior": {"steps": 2},
        "trainer": {"max_epochs": 40},
    }
    certificate = stored_run(network, data, folder / "run", ks=[0.2, K], **sections)
    return certificate, load_file(folder / f"run/k{K}/prior.safetensors")


@pytest.mark.parametrize("name", slow_except(PRIORS, "snapshot", "continued", "stopping rule"))
def test_the_prior_ignores_the_bound_set(tmp_path, name):
    real, prior = fit_with(tmp_path / "real", slice(0), PRIORS[name])
    other, other_prior = fit_with(tmp_path / "other", slice(220, M), PRIORS[name])
    assert same_tensors(prior, other_prior)
    drawn = load_file(tmp_path / f"other/run/k{K}/drawn.safetensors")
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


def three_epochs(data, k, folder, schedule="constant", **prior):
    """Returns the initial weights."""
    network = FullyConnected(data.input_shape, 10, [16], dropout=0.2)
    sgd = {"schedule": schedule, "augment": AUGMENT}
    sections = {"prior": prior | {"epochs": 3}, "posterior": {"steps": 0}, "sgd": sgd}
    stored_run(
        network,
        data,
        folder,
        ks=[k],
        trainer={"max_epochs": 3},
        data={"independent": True},
        **sections,
    )
    return network.state_dict()


@pytest.mark.parametrize("kind", ["snapshot", "continued", "ensemble"])
def test_at_k_zero_every_prior_is_the_initial_weights(digits, tmp_path, kind):
    initial = three_epochs(SplitDataModule(str(digits)), 0.0, tmp_path, kind=kind)
    assert same_tensors(stored_weights(tmp_path, "k0.0/prior"), initial)


@pytest.mark.parametrize("schedule", ["constant", "one-cycle"])
def test_the_coupling_is_exact(tmp_path, monkeypatch, schedule):
    """If the stand-ins equal the examples they replace, a mirrored run retraces the full one."""
    images, labels = sample_arrays(200)
    order = Shuffle().order(200).numpy()
    images[order[100:]], labels[order[100:]] = images[order[0]], labels[order[0]]
    monkeypatch.setattr(
        orders, "repeated", lambda _, length, __: lambda _: torch.zeros(length).long()
    )
    data = SplitDataModule(
        str(write_idx_folder(tmp_path, (images, labels))), batch_size=30, independent=True
    )
    run = tmp_path / "run"
    three_epochs(data, 0.5, run, schedule, kind="continued", order="mirrored")
    assert same_tensors(stored_weights(run, "k0.5/prior"), stored_weights(run, "sgd"))


@pytest.mark.parametrize(("noisy", "chosen"), [(True, 1), (False, 30)])
def test_the_budget_is_short_for_noise_and_long_for_signal(tmp_path, noisy, chosen):
    inputs = torch.randn(600, 10)
    labels = torch.randint(2, (600,)) if noisy else (inputs[:, 0] > 0).long()
    data = SplitDataModule.from_dataset((inputs, labels), batch_size=40)
    network = FullyConnected((10,), 2, [64])
    for name, epochs in (("tried", [1, 30]), ("given", chosen)):
        prior = {"kind": "continued", "epochs": epochs}
        stored_run(network, data, tmp_path / name, prior=prior, posterior={"steps": 0})
    tried, given = (stored_weights(tmp_path / name, "k0.5/prior") for name in ("tried", "given"))
    assert same_tensors(tried, given)
