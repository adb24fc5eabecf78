"""Nothing reaches a prior from another stage or run, and no certificate outlives its posterior."""

import copy

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pbprior import PBPriorError, PosteriorModule, SGDModule, SplitDataModule
from pbprior.callbacks import SnapshotCallback
from tests.api.conftest import QUICK
from tests.api.test_lightning import SMALL, arrays, snapshots_of, trainer
from tests.api.test_weights import flips, trained
from tests.support import write_image_folder

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(200, 2)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*flips(200)), 10)


def test_a_callback_that_brings_an_earlier_run_is_refused(certify, tmp_path):
    used = WeightAveraging()
    trainer(max_epochs=1, callbacks=[used]).fit(Module(), Data())
    for callback, cause in (
        (OnExceptionCheckpoint(tmp_path), "checkpoint"),
        (used, "new one"),
    ):
        config = QUICK | {"trainer": QUICK["trainer"] | {"callbacks": [callback]}}
        with pytest.raises(PBPriorError, match=f"{type(callback).__name__}.*{cause}"):
            certify(Module, flips(200), config=config)


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_weights_that_a_hook_loads_reach_no_prior(certify, hook):
    data = flips(200)
    weights = trained(Module(), *data).state_dict()
    loads = type("Loads", (Module,), {hook: lambda self, **_: self.load_state_dict(weights)})
    assert certify(loads, data).best.holdout_errors > 15
    assert certify(loads, data, pretrained=True).best.holdout_errors == 0
    own = trainer(max_epochs=1, callbacks=[SnapshotCallback([0.5])])
    if hook == "on_train_start":
        with pytest.raises(PBPriorError, match="changed the weights"):
            own.fit(loads(), SplitDataModule.from_dataset(data))


class Average(lightning.Callback):
    def __init__(self, model):
        self.weights = copy.deepcopy(model.state_dict())

    def on_train_batch_end(self, trainer, module, *_):
        module.load_state_dict(self.weights)


def test_a_callbacks_copy_of_the_trained_weights_reaches_no_prior(certify):
    data = flips(200)
    model = trained(Module(), *data)
    config = QUICK | {"trainer": QUICK["trainer"] | {"callbacks": [Average(model)]}}
    assert certify(model, data, config=config).best.holdout_errors > 15
    assert certify(model, data, config=config, pretrained=True).best.holdout_errors == 0


def test_a_module_that_kept_the_batches_of_an_earlier_fit_is_refused(certify):
    model, data = Module(), flips(200)
    model.memory = [data]
    with pytest.raises(PBPriorError, match=r"memory\[0\] may have been learned"):
        certify(model, data)


def test_variables_set_no_trainer_option(certify, monkeypatch):
    data = flips(200)
    expected = certify(Module, data).rows
    for name in ("LIMIT_TRAIN_BATCHES", "LIMIT_VAL_BATCHES", "MAX_STEPS", "FAST_DEV_RUN"):
        monkeypatch.setenv(f"PL_TRAINER_{name}", "1")
    assert certify(Module, data).rows == expected


@pytest.mark.parametrize(
    "hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
def test_a_batch_transfer_hook_is_refused(certify, hook):
    def hooked(base):
        return type("Hooked", (base,), {hook: lambda self, batch, *_: batch})

    split = SplitDataModule.from_dataset(flips(200))
    for call in (
        lambda: certify(Module, hooked(Data)()),
        lambda: certify(hooked(Module), Data()),
        lambda: certify(Module, hooked(SplitDataModule).from_dataset(flips(200))),
        lambda: trainer(max_epochs=1, callbacks=[SnapshotCallback([0.5])]).fit(
            hooked(SGDModule)(nn.Linear(200, 2)), split
        ),
    ):
        with pytest.raises(PBPriorError, match=f"Hooked has the batch transfer hook {hook}"):
            call()


def test_any_change_withdraws_a_posteriors_certificate():
    snapshots, data = snapshots_of(nn.Linear(4, 3))
    posterior = PosteriorModule.from_snapshot(snapshots, data, 0.5, config=SMALL)
    for change in (
        lambda: trainer(max_steps=1).fit(posterior, data),
        lambda: posterior.q.shift.data.add_(1),
        lambda: setattr(posterior, "posterior", posterior.q.candidates()[0]),
    ):
        posterior.posterior = None
        trainer().validate(posterior, data, verbose=False)
        posterior(arrays(5)[0])
        assert posterior.certificate is not None
        change()
        assert posterior.certificate is None


def test_a_damaged_cache_of_features_is_computed_again(tmp_path, backbone):
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), dtype=np.uint8)
    photos = write_image_folder(tmp_path / "photos", images, np.arange(40) % 2)
    options = {"backbone": backbone, "image_size": 32, "cache": str(tmp_path / "cache")}

    def features():
        return SplitDataModule(str(photos), **options).examples.inputs(torch.arange(40))

    whole = features()
    (file,) = (tmp_path / "cache").glob("*.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:1000] + bytes(1000) + content[2000:])
    assert torch.equal(features(), whole)
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    "options",
    [
        {"target": {"coverage": 0.99}},
        {"target": {"positive": 1, "recall": 0.97}},
        {"target": {"answered_error": 0.02}},
        {"target": {"coverage": 0.9}, "group": np.arange(400) // 10},
        {"target": {"coverage": 0.9}, "by": np.arange(400) < 20},
    ],
)
def test_a_target_that_no_model_could_prove_is_refused_untrained(certify, monkeypatch, options):
    monkeypatch.setattr(lightning.Trainer, "fit", lambda *_, **__: pytest.fail("training began"))
    with pytest.raises(PBPriorError, match=r"held-out .* it needs about .* any model"):
        certify(Module, flips(200, rows=400), **options)
