"""The fine-tuned prior: what it fits, what it chooses, and that the bound set plays no part."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

import pbprior
from pbprior.data.examples import Tensors
from pbprior.data.module import SplitDataModule
from pbprior.data.split import Shuffle
from pbprior.priors import fine_tuning
from pbprior.priors.continuation import chosen_budget
from pbprior.priors.fine_tuning import _chosen_rate
from pbprior.settings import SGDSettings
from pbprior.training.checkpoints import Checkpoints
from pbprior.training.recipe import Recipe
from tests.support import (
    CPU,
    same_tensors,
    stored_run,
    stored_weights,
)

M = 120
PRIOR = {"kind": "fine-tuned", "epochs": [1, 2]}
SGD = {"optimizer": "adamw", "learning_rate": 0.01}


def pretrained(outputs=3):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, outputs))
    network(torch.randn(50, 4) + 1)  # Gives the batch norm statistics of other data.
    return network


def examples():
    inputs = torch.randn(M, 4, generator=torch.Generator().manual_seed(1))
    return inputs, inputs[:, :3].argmax(1)


def prior_with(replaced=slice(0), **prior):
    (inputs, labels), rows = examples(), Shuffle().order(M)[replaced]
    inputs[rows], labels[rows] = 9.0, 0
    data = SplitDataModule.from_dataset((inputs, labels), batch_size=8)
    with TemporaryDirectory() as folder:
        sections = {"prior": PRIOR | prior, "sgd": SGD, "posterior": {"steps": 0}}
        stored_run(pretrained(), data, Path(folder), data={"independent": True}, **sections)
        return stored_weights(Path(folder), "k0.5/prior")


def test_the_prior_depends_on_s_k_to_its_last_example_and_on_nothing_later():
    prior = prior_with()
    assert same_tensors(prior, prior_with(slice(M // 2, M)))
    assert not same_tensors(prior, prior_with(slice(M // 2 - 1, M // 2)))


def test_all_layers_train_and_the_pretrained_statistics_stay():
    prior, initial = prior_with(epochs=1, learning_rate=0.01), pretrained()
    assert all(torch.equal(prior[name], value) for name, value in initial.named_buffers())
    assert not any(torch.equal(prior[name], value) for name, value in initial.named_parameters())


def test_where_training_does_harm_only_the_head_is_fitted():
    prior, initial = prior_with(learning_rate=30.0), pretrained().state_dict()
    assert [n for n in initial if not torch.equal(prior[n], initial[n])] == ["3.weight", "3.bias"]


def test_the_head_minimises_the_penalised_cross_entropy(monkeypatch):
    monkeypatch.setattr(fine_tuning, "_SPREADS", (3.0,))
    network, (inputs, labels) = pretrained().eval(), examples()
    recipe = Recipe(SGDSettings())
    weights = fine_tuning.fitted_heads(network, Tensors(inputs, labels), recipe, CPU)[1]
    network.load_state_dict(weights, strict=False)
    penalty = network[:3](inputs).var(0, correction=0).sum().item() / (2 * 3.0**2)
    loss = nn.functional.cross_entropy(network(inputs), labels, reduction="sum")
    (loss + penalty * network[3].weight.square().sum()).backward()
    assert max(p.grad.abs().max() for p in network[3].parameters()) < 0.05


@pytest.mark.slow
def test_the_head_of_a_regression_is_fitted_in_the_labels_units():
    network, (inputs, _) = pretrained(1).eval(), examples()
    labels = 5000 + 1000 * network[:3](inputs)[:, 0].detach().double()
    options = {"config": {"prior": PRIOR, "posterior": {"steps": 0}}, "progress": False}
    risk = {"kind": "absolute_error", "limit": 1000}
    found = pbprior.certify(network, (inputs, labels), risk=risk, pretrained=True, **options)
    assert found.deployable.best("prior").assessment.tallies["risk"].mean < 0.05


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [({9: 4, 27: 3, 81: 3.5}, 27), ({9: 4, 27: 3.9}, 9), ({9: 6, 3: 4}, 3), ({9: 6, 3: 7}, 9)],
)
def test_the_search_for_a_rate_rises_only_for_a_clear_gain(scores, chosen):
    assert _chosen_rate(9, 5, scores.__getitem__) == chosen


@pytest.mark.parametrize(
    ("scores", "chosen"), [({0: 5, 1: 6}, 0), ({0: 5, 1: 4.9, 3: 5}, 1), ({0: 5, 1: 4}, 3)]
)
def test_the_search_for_a_length_skips_what_cannot_change_it(scores, chosen):
    assert chosen_budget([0, 1, 3], scores.__getitem__) == chosen


@pytest.mark.parametrize(("after_one", "chosen"), [(5.5, 3), (6.5, 0)])
def test_noise_in_a_short_trial_does_not_end_the_training(after_one, chosen):
    assert chosen_budget([0, 1, 3], {0: 5, 1: after_one, 3: 5.2}.__getitem__, 0.2) == chosen


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts", [{}, {"optimizer": torch.optim.Adam, "loss": nn.CrossEntropyLoss(), "augment": abs}]
)
def test_the_audit_passes(parts):
    options = {"config": "fine-tune", "pretrained": True, "progress": False}
    assert "No leak found" in pbprior.audit(pretrained(), examples(), **options, **parts)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_stopping_after_every_checkpoint_changes_nothing(monkeypatch, tmp_path):
    config = {"prior": PRIOR, "sgd": SGD, "posterior": {"steps": 0}, "trainer": {"max_epochs": 1}}
    options = {"config": config, "pretrained": True, "resume": True, "progress": False}
    unbroken = pbprior.certify(pretrained(), examples(), run_dir=tmp_path / "unbroken", **options)
    save, names, found = Checkpoints.save_checkpoint, [], None

    def save_and_stop(checkpoints, record, path, **_):
        save(checkpoints, record, path)
        names.append(path.name)
        raise InterruptedError

    monkeypatch.setattr(Checkpoints, "save_checkpoint", save_and_stop)
    while found is None and len(names) < 30:
        with suppress(InterruptedError):
            found = pbprior.certify(pretrained(), examples(), run_dir=tmp_path / "run", **options)
    assert found.rows == unbroken.rows
    assert sum("try" in name for name in set(names)) >= 2


def test_a_trained_head_is_kept_and_a_new_one_is_not(monkeypatch):
    monkeypatch.setattr(fine_tuning, "_SPREADS", (1.0,))
    network, inputs, recipe = pretrained().eval(), examples()[0], Recipe(SGDSettings())
    labels = network(inputs).argmax(1)
    for scale, given, is_fitted in ((100, labels, False), (0, torch.arange(M) % 3, True)):
        for parameter in network[3].parameters():
            parameter.data *= scale
        assert (
            bool(fine_tuning.fitted_heads(network, Tensors(inputs, given), recipe, CPU)[1])
            == is_fitted
        )
