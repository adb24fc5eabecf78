import copy

import lightning
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pbprior import PBPriorError, PosteriorModule, SGDModule, SplitDataModule
from pbprior.callbacks import SnapshotCallback
from tests.api.conftest import QUICK
from tests.support import same_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Mine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        x, y = batch
        self.total += x.sum(0)
        loss = nn.functional.cross_entropy(self(x), y)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters(), 0.01)


class Validates(SplitDataModule):
    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(8, 4)), 4)


def train(replace_bound_set=False, module=SplitDataModule, **options):
    torch.manual_seed(0)
    inputs = torch.randn(400, 4)
    labels = (inputs[:, 0] > 0).long()
    data = module.from_dataset((inputs, labels), batch_size=10)
    if replace_bound_set:
        inputs[data.order[200:]] *= -3
    model, callback = Mine(), SnapshotCallback([0.25, 0.5])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=[callback], **quiet, **options
    )
    trainer.fit(model, data)
    return model, data, callback


def test_snapshots_of_a_users_own_run_are_certified_without_a_leak(certify, tmp_path):
    for replaced in (False, True):
        model, data, callback = train(replaced, Validates)
        certificate = certify(model, data, snapshots=callback, run_dir=tmp_path / str(replaced))
        assert [row.n for row in certificate.rows] == [300, 200]
        assert (certificate.bound > 0.5) == replaced
        stored = load_file(tmp_path / str(replaced) / "k0.5/prior.safetensors")
        prior = {name.removeprefix("network."): value for name, value in stored.items()}
        assert same_tensors(prior, train()[2].snapshots[0.5].weights)


def test_validation_inside_the_first_epoch_is_refused():
    with pytest.raises(PBPriorError, match="Validate only at the end of an epoch"):
        train(module=Validates, val_check_interval=5)


def test_snapshots_need_their_own_split_and_their_own_ks(certify):
    model, data, callback = train()
    with pytest.raises(PBPriorError, match="the same SplitDataModule"):
        certify(model, train()[1], snapshots=callback)
    with pytest.raises(PBPriorError, match=r"snapshots at k = \[0.25, 0.5\]"):
        certify(model, data, [0.75], snapshots=callback)


def fit(model, callback, data=None):
    """On coin flips, which a network can learn by heart."""
    stream = torch.Generator().manual_seed(0)
    flips = torch.randn(100, 200, generator=stream), torch.randint(2, (100,), generator=stream)
    data = data or SplitDataModule.from_dataset(flips, batch_size=50)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=10, accelerator="cpu", callbacks=[callback], **options)
    trainer.fit(model, data)
    return {"model": model, "dataset": data, "snapshots": callback}


def learner(*layers):
    network = nn.Sequential(*layers, nn.Linear(200, 2))
    return SGDModule(network, config={"sgd": {"learning_rate": 0.05}})


def test_a_second_run_starts_from_new_weights_unless_they_are_declared(certify):
    first = fit(learner(), SnapshotCallback([0]))
    model, trained = first["model"], copy.deepcopy(first["model"].network.state_dict())
    declared = fit(copy.deepcopy(model), SnapshotCallback([0], pretrained=True))
    assert same_tensors(declared["snapshots"].snapshots[0].weights, trained)
    assert certify(**declared).pretrained
    with pytest.warns(UserWarning, match="drew the weights anew"):
        again = fit(model, SnapshotCallback([0]))
    assert same_tensors(*(run["snapshots"].snapshots[0].weights for run in (first, again)))
    assert (found := certify(**again)).bound > 0.5
    assert "drawn anew" in found.details()


def test_frozen_weights_are_kept_and_need_a_declaration(certify):
    model = learner(trunk := nn.Linear(200, 200).requires_grad_(False))
    before = trunk.weight.clone()
    run = fit(model, SnapshotCallback([0.5]))
    with pytest.raises(PBPriorError, match=r"network.0 \(Linear\): its weight is frozen"):
        certify(**run)
    assert certify(**run, pretrained=True).pretrained
    assert torch.equal(trunk.weight, before)


def test_code_that_has_seen_all_the_data_continues_no_prior(certify):
    config = QUICK | {"prior": QUICK["prior"] | {"kind": "continued"}}
    plain = fit(learner(), SnapshotCallback([0.5]))
    assert certify(**plain, config=config).prior == "continued"
    with pytest.raises(PBPriorError, match="cannot continue a prior"):
        certify(**plain, config=config, loss=lambda *batch: nn.functional.cross_entropy(*batch))
    _, data, callback = train()
    with pytest.raises(PBPriorError, match="cannot continue a prior"):
        PosteriorModule.from_snapshot(callback, data, 0.5, config=config)


class Converts(Mine):
    def training_step(self, batch, _):
        return super().training_step((batch[0].float().flatten(1), batch[1]), _)


def test_a_network_that_takes_other_inputs_is_watched_or_refused(certify):
    inputs, labels = torch.randint(99, (100, 4)), torch.arange(100) % 2
    run = fit(Converts(), SnapshotCallback([0.5]), SplitDataModule.from_dataset((inputs, labels)))
    assert run["snapshots"].witness and certify(**run).best.n == 50
    squares = SplitDataModule.from_dataset((inputs.view(100, 2, 2), labels))
    with pytest.raises(PBPriorError, match="does not run on the DataModule's inputs"):
        certify(**fit(Converts(), SnapshotCallback([0.5]), squares))
