"""Certify your own network on a pair of arrays."""

import numpy as np
import torch
from torch import nn

import pbprior

points = np.random.default_rng(0).normal(size=(4000, 2))
labels = np.where(np.hypot(*points.T) < 1.2, "inside", "outside")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))

certificate = pbprior.certify(model, (points, labels), ks=[0.5], delta=0.05, seed=0)
print(certificate)
