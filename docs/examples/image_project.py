"""An ordinary image project, certified with no change to its module or its DataModule.

It has augmentation, early stopping, a plateau scheduler and a best checkpoint, and runs offline on
half of the sample of MNIST that pbprior ships.
"""

import gzip
from importlib.resources import files

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms

import pbprior


class Digits(Dataset):
    def __init__(self, part, transform):
        def read(name, header):
            content = gzip.decompress((files("pbprior.data.sample") / name).read_bytes())
            return np.frombuffer(content, np.uint8, offset=header)

        self.images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        self.labels = read(f"{part}-labels-idx1-ubyte.gz", 8)
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


class DigitData(lightning.LightningDataModule):
    def setup(self, stage):
        plain = transforms.ToTensor()
        augmented = transforms.Compose([transforms.RandomAffine(10, (0.07, 0.07)), plain])
        self.train = Subset(Digits("train", augmented), range(4500))
        self.val = Subset(Digits("train", plain), range(4500, 5000))
        self.test = Digits("t10k", plain)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=64)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=64)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 12, 5, stride=2), nn.BatchNorm2d(12), nn.ReLU()),
            *(nn.Conv2d(12, 24, 5, stride=2), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(24 * 4 * 4, 10)),
        )

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_loss", functional.cross_entropy(self(images), labels))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


def trainer_options():
    callbacks = [EarlyStopping("val_loss", patience=3), ModelCheckpoint(monitor="val_loss")]
    return {"max_epochs": 30, "callbacks": callbacks}


if __name__ == "__main__":
    # In place of: lightning.Trainer(**trainer_options()).fit(Classifier(), DigitData())
    certificate = pbprior.certify(Classifier, DigitData(), config={"trainer": trainer_options()})
    print(certificate)
