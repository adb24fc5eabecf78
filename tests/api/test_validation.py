"""Early stopping, plateau schedulers, best checkpoints and weight averaging, inside S_k."""

import copy

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import pbprior
from pbprior import PBPriorError, SplitDataModule
from tests.support import same_tensors, stored_weights

pytestmark = pytest.mark.slow

ROWS = 200


def examples(count=ROWS, first=0):
    """Noisy labels, so that a network soon overfits. The first feature numbers the example."""
    stream = torch.Generator().manual_seed(first)
    inputs = torch.randn(count, 40, generator=stream)
    inputs[:, 0] = torch.arange(first, first + count) / 1000
    return inputs, (inputs[:, 1] + torch.randn(count, generator=stream) > 0).long()


def numbers(inputs):
    return set((inputs[:, 0] * 1000).round().long().tolist())


def config(*given, epochs=8, **more):
    trainer = {"max_epochs": epochs, "accelerator": "cpu", "callbacks": list(given)}
    return {"ks": [0.5], "data": {"batch_size": 20}, "trainer": trainer} | more


def recording(plateau=False):
    """A module, and what each of its runs has met."""
    runs = []

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(40, 2)

        def forward(self, inputs):
            return self.layer(inputs)

        def on_train_start(self):
            runs.append({"train": set(), "val": set(), "epochs": []})

        def training_step(self, batch):
            runs[-1]["train"] |= numbers(batch[0])
            return functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            runs[-1]["val"] |= numbers(batch[0])
            self.log("val_loss", functional.cross_entropy(self(batch[0]), batch[1]))

        def on_validation_end(self):
            loss, rate = (
                self.trainer.callback_metrics["val_loss"],
                self.optimizers().param_groups[0]["lr"],
            )
            runs[-1]["epochs"].append((loss.item(), rate, copy.deepcopy(self.state_dict())))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            schedule = {
                "scheduler": ReduceLROnPlateau(optimizer, patience=0),
                "monitor": "val_loss",
            }
            return {"optimizer": optimizer} | ({"lr_scheduler": schedule} if plateau else {})

    return Net, runs


STEERING = {
    "early stopping": lambda: [callbacks.EarlyStopping("val_loss", patience=1)],
    "best checkpoint": lambda: [callbacks.ModelCheckpoint(monitor="val_loss")],
    "plateau": list,
    "averaging": lambda: [callbacks.WeightAveraging(), callbacks.EarlyStopping("val_loss")],
    "stochastic averaging": lambda: [callbacks.StochasticWeightAveraging(0.01)],
}


@pytest.mark.parametrize("name", STEERING)
def test_the_prior_ignores_the_bound_set(name, tmp_path):
    inputs, labels = examples()
    bound_set = SplitDataModule.from_dataset((inputs, labels)).order[ROWS // 2 :]
    other = inputs.clone(), labels.clone()
    # Labels that every network gets wrong, or right, would stop it at once, or never.
    labels[bound_set] = (inputs[bound_set, 1] < 0).long()
    other[0][bound_set, 1] *= -9
    other[1][bound_set] = (other[0][bound_set, 1] > 0).long()
    priors = []
    for number, data in enumerate([(inputs, labels), other]):
        folder, model = tmp_path / str(number), recording(plateau=name == "plateau")[0]
        pbprior.certify(
            model, data, config=config(*STEERING[name]()), run_dir=folder, progress=False
        )
        priors.append(stored_weights(folder, "k0.5/prior"))
    assert same_tensors(*priors)


def test_a_plain_module_is_validated_and_audited(certify):
    given = config(
        *STEERING["averaging"](), *STEERING["best checkpoint"](), epochs=3, certify="all"
    )
    given |= {"posterior": {"steps": 2}, "monte_carlo": {"max_trials": 100}}
    parts = {"scheduler": lambda optimizer: ReduceLROnPlateau(optimizer, "max", patience=0)}
    found = pbprior.audit(nn.Linear(40, 2), examples(), config=given, progress=False, **parts)
    assert "No leak" in found


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_the_prior_is_the_best_checkpoint_and_the_users_folder_is_untouched(
    certify, tmp_path, package
):
    (theirs := tmp_path / "checkpoints").mkdir()
    (theirs / "best.ckpt").write_text("mine")
    best = package.callbacks.ModelCheckpoint(theirs, "best", "val_loss", save_last=True)
    stop = package.callbacks.EarlyStopping("val_loss", patience=2)
    model, runs = recording(plateau=True)
    certify(model, examples(), config=config(best, stop, epochs=30), run_dir=tmp_path / "run")
    losses, rates, weights = zip(*runs[-1]["epochs"], strict=True)
    lowest = losses.index(min(losses))
    assert len(losses) == lowest + 3
    assert rates[-1] < rates[0]
    assert same_tensors(stored_weights(tmp_path / "run", "k0.5/prior"), weights[lowest])
    assert {path.name: path.read_text() for path in theirs.iterdir()} == {"best.ckpt": "mine"}


def test_whole_groups_at_the_end_of_each_run_are_held_out(certify, tmp_path):
    data, group = examples(), [row // 4 for row in range(ROWS)]
    split = SplitDataModule.from_dataset(data, group=group)
    order, (model, runs) = split.order.tolist(), recording()
    given = config(*STEERING["best checkpoint"](), epochs=4, certify="all")
    given |= {"posterior": {"steps": 2}, "monte_carlo": {"max_trials": 100}}
    found = certify(model, data, group=group, config=given, run_dir=tmp_path)
    prior, full = runs[-2:]
    assert (prior["train"], prior["val"]) == (set(order[:88]), set(order[88:100]))
    assert (full["train"], full["val"]) == (set(order[:180]), set(order[180:]))
    best = min(full["epochs"], key=lambda epoch: epoch[0])[2]
    assert same_tensors(stored_weights(tmp_path, "sgd"), best)
    wrong = functional.linear(data[0], *best.values()).argmax(1) != data[1]
    assert found.sgd["training_error"] == pytest.approx(wrong.sum().item() / ROWS)


def datamodule(validation):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(*examples()), 20)

        def val_dataloader(self):
            return DataLoader(TensorDataset(*validation))

    return Data()


@pytest.mark.parametrize("kind", ["disjoint", "overlapping", "with groups"])
def test_an_own_set_is_taken_only_if_it_shares_nothing(certify, kind):
    held = [part[:30] for part in examples()] if kind == "overlapping" else examples(30, 500)
    group = [row // 2 for row in range(ROWS)] if kind == "with groups" else None
    order = SplitDataModule.from_dataset(examples(), group=group).order.tolist()
    model, runs = recording(plateau=True)
    found = certify(model, datamodule(held), group=group, config=config(epochs=2))
    expected = set(order[:90]), set(order[90:100])
    if kind == "disjoint":
        expected = set(order[:100]), set(range(500, 530))
    assert (runs[-1]["train"], runs[-1]["val"]) == expected
    assert any("validation set" in line for line in found.assumptions) == (kind == "disjoint")


def test_an_own_set_that_holds_only_examples_of_the_bound_set_is_refused(certify):
    rows = SplitDataModule.from_dataset(examples()).order[-3:]
    data = datamodule([part[rows] for part in examples()])
    with pytest.raises(PBPriorError, match="holds 3 of the training examples"):
        certify(recording(plateau=True)[0], data, config=config())


def test_a_plateau_that_is_stepped_by_hand_gets_its_metric(certify):
    base, runs = recording()

    class ByHand(base):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

        def on_train_epoch_end(self):
            self.lr_schedulers().step(self.trainer.callback_metrics["val_loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            return [optimizer], [ReduceLROnPlateau(optimizer, patience=0)]

    certify(ByHand, examples(), config=config())
    assert runs[-1]["epochs"][-1][1] < 0.05


@pytest.mark.parametrize(
    ("epochs", "more", "checks"), [(3, {}, 3), (23, {}, 23), (2, {"val_check_interval": 2}, 4)]
)
def test_the_trainers_budget_is_the_priors(certify, epochs, more, checks):
    model, runs = recording(plateau=True)
    given = config(epochs=epochs, prior={"min_steps": 0})
    certify(model, examples(), config=given | {"trainer": given["trainer"] | more})
    assert len(runs[-1]["epochs"]) == checks


def test_a_module_with_its_own_budget_tries_no_other(certify):
    model, runs = recording(plateau=True)
    certify(model, examples(), config=config(prior={"epochs": [1, 3], "max_epochs": 5}))
    assert [len(run["epochs"]) for run in runs[2:]] == [5]  # The first two try the recipe.
