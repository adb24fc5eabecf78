"""The user's own loss, optimiser, schedule and augmentation, and their own LightningModule."""

import functools

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.transforms import v2

import pbprior
from pbprior import PBPriorError
from pbprior.data.augmentation import Transform
from tests.api.conftest import QUICK
from tests.cli.conftest import cli  # noqa: F401

LONGER = QUICK | {"prior": {"epochs": 8, "min_steps": 0}, "data": {"batch_size": 32}}
audit = functools.partial(pbprior.audit, config=LONGER, progress=False)


def rare_positives(n=640, seed=0):
    """So rare and so overlapping that an unweighted loss never answers 1."""
    random = np.random.default_rng(seed)
    labels = (random.random(n) < 0.1).astype(int)
    return random.normal(size=(n, 2)).astype("f4") + 0.5 * labels[:, None].astype("f4"), labels


class Weighted(lightning.LightningModule):
    def __init__(self, weight=12.0):
        super().__init__()
        self.layer, self.weight = nn.Linear(2, 2), weight

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]), batch[1], torch.tensor([1, self.weight]))
        self.log("train_loss", loss, on_epoch=True)
        self.logger.experiment.add_scalar("mine", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        raise AssertionError("no validation may run")

    def val_dataloader(self):
        return [[torch.zeros(1, 2), torch.zeros(1)]]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def recall(folder, network):
    inputs, labels = rare_positives(2000, seed=1)
    return pbprior.load(folder, network).predict(inputs)[labels == 1].mean()


def test_a_lightning_modules_class_weights_reach_the_export(certify, tmp_path):
    for name, model in {"weighted": Weighted(), "plain": Weighted(1.0)}.items():
        certificate = certify(model, rare_positives(), config=LONGER, run_dir=tmp_path / name)
    pbprior.export(tmp_path / "weighted", tmp_path / "model", model=Weighted, progress=False)
    assert recall(tmp_path / "plain", Weighted) < 0.1 < 0.5 < recall(tmp_path / "model", Weighted)
    assert any("class weights" in sentence for sentence in certificate.assumptions)


class OldImport(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.weight = nn.Linear(2, 2), 12.0

    forward, training_step = Weighted.forward, Weighted.training_step
    configure_optimizers = Weighted.configure_optimizers


def test_a_module_of_pytorch_lightning_takes_its_own_steps_too(certify, tmp_path):
    certify(OldImport(), rare_positives(), config=LONGER, run_dir=tmp_path)
    assert recall(tmp_path, OldImport) > 0.5


def test_a_plain_module_takes_a_loss_an_optimizer_and_a_scheduler(certify, tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.05)
    scheduler = lr_scheduler.StepLR(optimizer, 4)
    loss, before = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(12.0)), model.weight.clone()
    parts = {"loss": loss, "optimizer": optimizer, "scheduler": scheduler}
    certify(model, rare_positives(), config=LONGER, run_dir=tmp_path, **parts)
    assert recall(tmp_path, model) > 0.5
    assert (torch.equal(model.weight, before), optimizer.state, scheduler.last_epoch) == (
        True,
        {},
        0,
    )


@pytest.mark.slow
def test_the_command_line_takes_the_parts_by_class_path(cli, tmp_path):  # noqa: F811
    inputs, labels = rare_positives()
    np.savez("data.npz", x=inputs, y=labels)
    (tmp_path / "recipe.yaml").write_text("""
network: {class_path: FullyConnected, init_args: {hidden: []}}
prior: {epochs: 20, min_steps: 0}
posterior: {steps: 0}
trainer: {max_epochs: 1}
sgd:
  loss: {class_path: torch.nn.CrossEntropyLoss, init_args: {weight: [1, 12]}}
  optimizer: torch.optim.Adam
  scheduler: {class_path: torch.optim.lr_scheduler.OneCycleLR, init_args: {max_lr: 0.2}}
  transform: torch.nn.Identity
""")
    code, _, err = cli(
        *[
            "fit",
            "-c",
            "general",
            "-c",
            "recipe.yaml",
            "--data.source",
            "data.npz",
            "--run_dir",
            "run",
        ]
    )
    assert code == 0, err
    assert recall(tmp_path / "run", None) > 0.5


class Keyed(Weighted):
    def forward(self, features):
        return self.layer(features)[:, 0]

    def training_step(self, batch):
        assert set(batch) == {"features", "target"}
        return functional.soft_margin_loss(self(batch["features"]), batch["target"])


class Picks(Weighted):
    def training_step(self, batch):
        inputs = batch["image"] if "image" in batch else batch["inputs"] * batch["scale"][:, None]
        return functional.cross_entropy(self(inputs), batch["label"])


@pytest.mark.slow
@pytest.mark.parametrize(("key", "more"), [("image", {}), ("inputs", {"scale": 1.0})])
def test_forward_may_take_only_a_part_of_a_dict(certify, key, more):
    items = [{key: x, "label": int(x[0] > 0), **more} for x in rare_positives()[0]]
    assert certify(Picks(), items, config=LONGER).bound < 0.15


def test_a_training_step_gets_batches_as_its_own_loader_gave_them(certify):
    items = [{"features": x, "target": 1.0 if x[0] > 0 else -1.0} for x in rare_positives()[0]]
    assert certify(Keyed(), items, config=LONGER).bound < 0.15


class Plateau(Weighted):
    monitor = "val_loss"

    def validation_step(self, batch, batch_idx):
        self.log("val_other", 0.0)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": self.monitor}
        return {"optimizer": optimizer, "lr_scheduler": plateau}


class PlateauInTraining(Plateau):
    monitor, validation_step = "train_loss", Weighted.validation_step


class Selects(Weighted):
    validation_step = Plateau.validation_step

    def configure_callbacks(self):
        return [lightning.pytorch.callbacks.EarlyStopping("val_loss")]


class RunningLoss:
    """It weights each batch by the labels that it has met."""

    def __init__(self):
        self.met = []

    def __call__(self, scores, labels):
        self.met += labels.tolist()
        weight = 1 + sum(self.met)
        return functional.cross_entropy(scores, labels, torch.tensor([1.0, weight]))


@pytest.mark.parametrize(
    ("model", "parts", "message"),
    [
        (Plateau, {}, "plateau scheduler follows val_loss, which neither"),
        (Selects, {}, "EarlyStopping follows val_loss, .* logged: train_loss"),
        (Weighted, {"loss": nn.CrossEntropyLoss()}, "would go unused"),
        (None, {"loss": nn.MSELoss()}, "recipe fails: RuntimeError"),
        (None, {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "not this model's"),
    ],
)
def test_an_unsound_recipe_is_refused_before_training(certify, tmp_path, model, parts, message):
    with pytest.raises(PBPriorError, match=message):
        certify(model, rare_positives(), run_dir=tmp_path / "run", **parts)
    assert not (tmp_path / "run").exists()


def test_the_audit_passes_sound_recipes():
    def noisy(x):
        return x + torch.randn(2) + float(np.random.normal())

    parts = {"loss": RunningLoss(), "optimizer": torch.optim.Adam, "augment": noisy}
    assert "No leak" in audit(nn.Linear(2, 2), rare_positives(200), **parts)
    assert "No leak" in audit(PlateauInTraining(), rare_positives(200))


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomCrop(8, padding=2),
        transforms.RandAugment(),
        transforms.Compose([transforms.RandomRotation(90), transforms.ToTensor()]),
        v2.RandomChoice([v2.CutMix(num_classes=2), v2.MixUp(num_classes=2)]),
    ],
)
def test_any_transform_changes_each_example_in_its_own_way(transform):
    images = torch.rand(1, 3, 8, 8).expand(32, -1, -1, -1) * torch.ones(32, 1, 1, 1)
    images[::2] *= 0.5
    changed, labels = Transform(transform)(images, torch.arange(32) % 2)
    assert (changed.shape, changed.dtype, 0.3 < changed.max() <= 1) == (
        images.shape,
        images.dtype,
        True,
    )
    assert labels.shape == (32, 2) or len(changed.unique(dim=0)) > 8


def test_bytes_keep_their_range_and_clipping_is_pointed_out():
    images, labels = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8), torch.zeros(4)
    round_trip = transforms.Compose([transforms.ToPILImage(), transforms.ToTensor()])
    assert torch.equal(Transform(round_trip)(images, labels)[0], images)
    with pytest.warns(UserWarning, match="clips your inputs"):
        Transform(v2.ColorJitter(0.2))(images / 64 - 2, labels)


def test_only_training_is_augmented(certify):
    inputs = rare_positives()[0]
    flipped = certify(
        nn.Linear(2, 2),
        (inputs, inputs[:, 0] > 0),
        augment=torch.neg,
        optimizer=lambda p: torch.optim.SGD(p, 1.0),
    )
    assert flipped.best.holdout_errors > 0.9 * flipped.best.n


def easy(n=400, classes=2):
    labels = torch.arange(n) % classes
    return torch.randn(n, 4) / 4 + functional.one_hot(labels, 4), labels


FAST = LONGER | {"sgd": {"learning_rate": 0.05}}


def test_parts_that_name_the_users_instance_get_the_copy_that_trains(certify, tmp_path):
    model = nn.Linear(4, 2)
    before = model.weight.clone()

    def optimizer(_):
        return torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}], 0.05)

    def loss(scores, labels):
        return functional.cross_entropy(scores, labels) + 50 * model.weight[:, 3].square().sum()

    found = certify(model, easy(), config=FAST, optimizer=optimizer, loss=loss, run_dir=tmp_path)
    assert found.bound < 0.1
    assert pbprior.load(tmp_path, model).module.weight[:, 3].abs().max() < 0.03
    assert (torch.equal(model.weight, before), model.weight.grad) == (True, None)
    with pytest.raises(PBPriorError, match="parameters of the original"):
        certify(model, easy(), config=FAST, loss=lambda *batch: loss(*batch))


class MadeInHooks(lightning.LightningModule):
    def setup(self, stage):
        self.layer = nn.Linear(4, 2)
        self.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        assert len(batch[1]) % 2 == 0, "pairs are needed"
        return self.criterion(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_layers_and_losses_may_be_made_in_setup_and_drop_last_is_kept(certify, tmp_path):
    loader = DataLoader(TensorDataset(*easy(403)), 32, drop_last=True)
    assert certify(MadeInHooks(), loader, config=FAST, run_dir=tmp_path).bound < 0.1
    inputs, labels = easy()
    assert (pbprior.load(tmp_path, MadeInHooks).predict(inputs) == labels.numpy()).mean() > 0.95
    with pytest.raises(
        PBPriorError, match=r"fails in training_step \(.*test_recipes.py, line.*pairs"
    ):
        certify(MadeInHooks(), easy(403), config=FAST)


def warming_up(optimizer, num_training_steps):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 9) / num_training_steps * 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signs", "parts"),
    [
        (False, {"loss": nn.BCEWithLogitsLoss(), "augment": v2.MixUp(num_classes=2)}),
        (True, {"loss": nn.SoftMarginLoss()}),
        (True, {"loss": nn.BCEWithLogitsLoss()}),
        (False, {"scheduler": warming_up}),
        (False, {"scheduler": functools.partial(CosineLRScheduler, t_initial=8)}),
    ],
)
def test_other_conventions_train_one_logit(certify, signs, parts):
    inputs, labels = easy()
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    data = inputs.view(-1, 1, 2, 2), 2 * labels - 1 if signs else labels
    assert certify(model, data, config=FAST, **parts).bound < 0.2


class Clamped(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).sigmoid().clamp(1e-6, 1 - 1e-6)


def test_a_clamped_sigmoid_is_a_probability(certify):
    assert certify(Clamped(4, 1), easy(), config=FAST).bound < 0.1


class Positive(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).exp()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "parts", "cause"),
    [
        (nn.Linear(4, 2), {"optimizer": lambda p: torch.optim.SGD(p, 0.0)}, "changed no weight"),
        (nn.Linear(4, 2), {"augment": torch.neg}, "after the augmentation"),
        (Positive(4, 1), {}, "It gives one answer"),
    ],
)
def test_training_that_taught_the_counted_network_nothing_is_explained(
    certify, model, parts, cause
):
    found = certify(lambda: model, easy(), config=FAST, pretrained=True, **parts)
    assert any(cause in warning for warning in found.warnings)


def test_an_ignored_label_and_a_lambda_over_batch_norm_are_named(certify):
    inputs, labels = easy()
    with pytest.raises(PBPriorError, match="-100"):
        certify(
            nn.Linear(4, 3),
            (inputs, labels.index_fill(0, torch.arange(40), -100)),
            loss=nn.CrossEntropyLoss(),
        )

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.block = nn.BatchNorm1d(4), lambda x: self.norm(x)

        def forward(self, x):
            return self.block(x)

    with pytest.raises(PBPriorError, match="its attribute block"):
        certify(Net(), easy())


def test_beside_mixup_each_image_is_flipped_on_its_own_and_normalising_is_pointed_out():
    images = torch.tensor([0.0, 1.0]).expand(64, 1, 1, 2)
    mixed = v2.Compose([v2.RandomHorizontalFlip(), v2.MixUp(alpha=1e-4, num_classes=2)])
    assert 10 < (Transform(mixed)(images, torch.arange(64) % 2)[0][..., 0] > 0.5).sum() < 54
    with pytest.warns(UserWarning, match="normalises"):
        Transform(v2.Compose([v2.RandomErasing(), v2.Normalize([0.5], [0.1])]))
