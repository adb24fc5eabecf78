"""Train in your own LightningModule and Trainer, and certify the snapshots afterwards."""

from typing import Any

import lightning
import torch
from torch import Tensor, nn

import pbprior
from pbprior.callbacks import SnapshotCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def training_step(self, batch: Any) -> Tensor:
        inputs, labels = batch
        return nn.functional.cross_entropy(self(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


torch.manual_seed(0)
inputs = torch.randn(6000, 10)
data = pbprior.SplitDataModule.from_dataset((inputs, inputs[:, :3].argmax(1)), batch_size=32)

model, snapshots = Classifier(), SnapshotCallback(ks=[0.5, 0.75])
trainer = lightning.Trainer(max_epochs=2, devices=1, callbacks=[snapshots], logger=False)
trainer.fit(model, data)

certificate = pbprior.certify(model, data, snapshots=snapshots)
print(certificate)
