"""Plain `nn.Module` classifiers. The command line fills in `input_shape` and `classes`."""

from pbprior.networks.architectures import CifarResNet, FullyConnected, LeNet5, ShallowCNN, SmallCNN
from pbprior.networks.filters import OrientedCNN, Scattering
from pbprior.networks.tabular import Tabular

__all__ = [
    "CifarResNet",
    "FullyConnected",
    "LeNet5",
    "OrientedCNN",
    "Scattering",
    "ShallowCNN",
    "SmallCNN",
    "Tabular",
]
