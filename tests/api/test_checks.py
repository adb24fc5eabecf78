import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from pbprior import PBPriorError


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.detach().sum(0)
        return x


class ClosedGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + 10 * self.gate * x.mean(0)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x.unsqueeze(1))[0].squeeze(1)


def nan_layer():
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.bias, math.nan)
    return layer


def centre():
    return Applies(lambda x: x - x.mean(0))


def always_drops():
    return Applies(functional.dropout)


def data():
    return torch.randn(100, 4), torch.arange(100) % 3


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (centre, r"1 \(Applies\): a prediction depends on the rest of its batch"),
        (ClosedGate, r"1 \(ClosedGate\): a prediction depends"),
        (TimeFirst, r"1\.lstm \(LSTM\): .*batch_first=True"),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), r"1 \(BatchNorm1d\): .*stats=True"),
        (always_drops, r"1 \(Applies\): .*training=self\.training"),
        (Counts, r"1 \(Counts\): it changes its weights or buffers"),
        (nan_layer, r"1 \(Linear\): a weight is NaN"),
        (lambda: nn.Linear(5, 4), r"1 \(Linear\): it fails .*float32 \(4,\)"),
    ],
)
def test_a_fault_is_named_by_submodule_with_a_remedy(certify, middle, message):
    with pytest.raises(PBPriorError, match=message):
        certify(nn.Sequential(nn.Linear(4, 4), middle(), nn.Linear(4, 3)), data())


def test_all_faults_are_listed_at_once(certify):
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    network = nn.Sequential(centre(), norm, always_drops(), nn.Linear(4, 2))
    with pytest.raises(PBPriorError) as caught:
        certify(network, data())
    named = sorted(line.split()[1] for line in str(caught.value).splitlines()[1:])
    assert named == ["0", "1", "2", "the"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (nn.Linear(4, 2), "the labels need 3 classes"),
        (nn.Unflatten(1, (2, 2)), r"the shape \(7, 2, 2\)"),
        (Applies(lambda x: x.argmax(1)), "float tensor of class scores"),
        (Applies(lambda x: "scores"), "The output is a str"),
        (Applies(lambda x: x.detach()), "no gradient"),
        (Applies(lambda x: x[:, :1].sigmoid().squeeze(1)), "the labels need 3 classes"),
    ],
)
def test_a_wrong_output_is_named(certify, last, message):
    with pytest.raises(PBPriorError, match=message):
        certify(nn.Sequential(nn.Linear(4, 4), last), data())
