"""A training set that mixes its items would show the bound set to the prior."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from pbprior import PBPriorError

POOL = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


def mixed(pool, x):
    return x + pool[random.randrange(60)]


def from_a_global(x):
    return x + POOL[random.randrange(60)]


class Mixer:
    def __call__(self, x):
        return x + POOL[random.randrange(60)]


class Items(Dataset):
    def __init__(self, make=lambda _: None, mixes=False):
        self.x, self.rng, self.mixes = POOL, np.random.default_rng(0), mixes
        self.transform = make(self)

    def mix(self, x):
        return mixed(self.x, x)

    def __len__(self):
        return 60

    def __getitem__(self, i):
        x = self.x[i]
        if self.transform:
            x = self.transform(x) + (self.x[self.rng.integers(60)] if self.mixes else 0)
        return x, i % 2


@pytest.mark.parametrize(
    "make",
    [
        lambda items: items.mix,
        lambda items: lambda x: mixed(items.x, x),
        lambda items: partial(mixed, items.x),
        lambda _: from_a_global,
        lambda _: Mixer(),
    ],
)
def test_a_transform_that_reaches_other_examples_is_refused(certify, make):
    with pytest.raises(PBPriorError, match="can reach its other examples"):
        certify(nn.Linear(4, 2), Items(make), test=Items())


def test_a_datasets_own_generator_is_seen(certify):
    with pytest.raises(PBPriorError, match="draws random numbers outside"):
        certify(nn.Linear(4, 2), Items(lambda _: torch.neg, mixes=True), test=Items())
