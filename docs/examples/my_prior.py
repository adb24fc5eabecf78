"""A prior from outside pbprior: the midpoint of two runs on S_k, with a narrow or a wide λ."""

import torch

import pbprior


class Midpoint(pbprior.PriorBuilder):
    def build(self, start):
        first, second = start.continued(runs=2)
        with torch.no_grad():
            for mine, other in zip(first.parameters(), second.parameters(), strict=True):
                mine.lerp_(other, 0.5)
        return start.prior(first, variances=[1e-8, 1e-4])
