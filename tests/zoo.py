"""Networks of every kind that must be certifiable. Each goes through the same tests."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from pbprior.networks import CifarResNet, FullyConnected, LeNet5, OrientedCNN, ShallowCNN, SmallCNN


class Reuses(nn.Module):
    """A dense layer whose weights serve one example more than once."""

    def __init__(self, how):
        super().__init__()
        self.how, self.layer = how, nn.Linear(4, 4)

    def forward(self, x):
        if self.how == "twice":
            return self.layer(self.layer(x).tanh())
        if self.how == "transposed":
            return self.layer(x).tanh() @ self.layer.weight
        return self.layer(torch.cat([x, x])).view(2, len(x), 4).mean(0)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.layers = kind(4, 5, num_layers=2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(5), nn.Linear(5, 3)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding(tokens))[0][:, -1]))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.offset = nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        return x * self.gain + self.offset


class TiedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1))


class TwoNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 3)
        self.register_buffer("mask", torch.randn(5, 5))

    def forward(self, x):
        return self.head(self.encoder(x, self.mask).mean(1))


class TakesDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(2, 3)

    def forward(self, batch):
        return self.left(batch["a"]) + self.right(batch["b"])


class TakesKeywords(TakesDict):
    def forward(self, a, b):
        return {"logits": self.left(a) + self.right(b) * self.left.bias}


class OneLogit(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class Branches(nn.Linear):
    def forward(self, x):
        return torch.stack([row if row.sum() > 0 else -row for row in x @ self.weight.T])


def frozen_trunk():
    trunk = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Flatten())
    return nn.Sequential(trunk.requires_grad_(False), nn.Linear(9, 3))


def floats(*shape):
    return lambda rows: torch.randn(rows, *shape)


def tokens(rows):
    return torch.randint(7, (rows, 5))


def dicts(rows):
    return {"a": torch.randn(rows, 4), "b": torch.randn(rows, 2)}


@dataclass
class Case:
    network: Callable
    inputs: Callable
    dense: bool = False
    random: list | None = None
    noise: float = 0.4
    pretrained: bool = False


def layers(*modules):
    return nn.Sequential(*modules, nn.Flatten())


NETWORKS = {
    "mlp": Case(lambda: FullyConnected((6,), 3, [8, 8], dropout=0.5), floats(6), dense=True),
    "no bias": Case(lambda: nn.Linear(5, 3, bias=False), floats(5), dense=True),
    "biases only": Case(lambda: FullyConnected((6,), 3, [8]), floats(6), True, ["*.bias"]),
    "cnn head": Case(lambda: SmallCNN((1, 6, 6), 3, [[4]]), floats(1, 6, 6), True, ["head.*"]),
    "cnn": Case(lambda: SmallCNN((1, 6, 6), 3, [[3], [4]]), floats(1, 6, 6)),
    "lenet": Case(lambda: LeNet5((1, 12, 12), 3), floats(1, 12, 12), random=["body.0.*", "head.*"]),
    "resnet": Case(lambda: CifarResNet((3, 8, 8), 3, blocks=1, width=2), floats(3, 8, 8)),
    "oriented": Case(
        lambda: OrientedCNN((2, 6, 6), 3, 2, cell=3, bars=True, deskew=True), floats(2, 6, 6)
    ),
    "shallow": Case(lambda: ShallowCNN((1, 6, 6), 3, [(2, 3)]), floats(1, 6, 6)),
    "used twice": Case(lambda: Reuses("twice"), floats(4)),
    "used outside its layer": Case(lambda: Reuses("transposed"), floats(4)),
    "two rows an example": Case(lambda: Reuses("rows"), floats(4)),
    "oblong kernel": Case(lambda: layers(nn.Conv2d(1, 2, (3, 1))), floats(1, 3, 2)),
    "conv1d": Case(lambda: layers(nn.Conv1d(2, 2, 3, bias=False)), floats(2, 4)),
    "lstm": Case(lambda: Recurrent(nn.LSTM), tokens),
    "gru": Case(lambda: Recurrent(nn.GRU), tokens),
    "bare parameter": Case(lambda: layers(nn.Sequential(Gate()), nn.Linear(4, 3)), floats(4)),
    "batch norm": Case(lambda: layers(nn.Linear(4, 3), nn.BatchNorm1d(3)), floats(4)),
    "tied embedding": Case(TiedEmbedding, tokens),
    "two names": Case(TwoNames, floats(4)),
    "attention with a float mask": Case(Attention, floats(5, 4)),
    "frozen trunk": Case(frozen_trunk, floats(2, 5), dense=True, pretrained=True),
    "dict input": Case(TakesDict, dicts, dense=True),
    "keyword inputs": Case(TakesKeywords, dicts),
    "one logit": Case(lambda: OneLogit(4, 1), floats(4), dense=True),
    "branches on its data": Case(lambda: Branches(4, 3, bias=False), floats(4)),
    "weight norm": Case(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), floats(4)),
}
