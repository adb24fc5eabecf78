"""A check that cannot decide says so in the certificate."""

import pytest
import torch
from lightning import LightningModule, Trainer
from torch import nn

import pbprior
from pbprior.base.notes import collecting
from pbprior.callbacks import SnapshotCallback
from pbprior.checks.architecture import require_storable

pytestmark = pytest.mark.filterwarnings("ignore")


class Reshapes(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.width, self.head = width, nn.Linear(2, 2)

    def forward(self, inputs):
        return self.head(inputs.view(len(inputs), self.width, 2).mean(1))


@pytest.mark.parametrize("width", [2, 5])
def test_a_new_instance_that_cannot_run_is_a_caveat(width):
    with collecting() as found:
        require_storable(Reshapes(width), torch.randn(8, 2 * width))
    assert ["A new instance" in message for message in found] == [True] * (width != 5)


class ConvertsInItsStep(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, inputs):
        return self.head(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0].float()), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_loop_that_could_not_be_watched_is_a_caveat():
    data = pbprior.SplitDataModule.from_dataset((torch.randint(9, (200, 3)), torch.arange(200) % 2))
    model, snapshots = ConvertsInItsStep(), SnapshotCallback([0.5])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=1, callbacks=[snapshots], **quiet).fit(model, data)
    config = {"posterior": {"steps": 0}, "monte_carlo": {"max_trials": 100}}
    found = pbprior.certify(model, data, snapshots=snapshots, config=config, progress=False)
    assert any("share no state" in warning for warning in found.warnings)
