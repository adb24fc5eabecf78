import math

import numpy as np
import pytest
from scipy.stats import beta, entropy

from pbprior.bounds.deployable import Deployable, DeployableAccountant
from pbprior.bounds.grids import PAPER_GRID
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.ledger import Accountant


def budget(inequality, values=()):
    return Accountant(0.05, 0.1, [0.5]).bounder(2000, inequality, PAPER_GRID, values).budget


def candidates(accountant):
    return accountant.drawn(0.5, budget(KL()), 40, 3.5, 0.25, None), accountant.prior(
        0.5, 2000, 60, None
    )


def test_each_single_network_pays_its_part_of_one_delta():
    accountant = DeployableAccountant(0.06, ks=2)
    drawn, prior = candidates(accountant)
    assert sum(entry.delta for entry in accountant.ledger) <= 0.06
    nats = 3.5 + math.log(2 * math.sqrt(2000) / (0.02 / 2 * 0.25))
    assert entropy([0.02, 0.98], [drawn.bound, 1 - drawn.bound]) == pytest.approx(nats / 2000)
    assert prior.bound == pytest.approx(beta.ppf(1 - 0.02 / 2, 61, 1940))


def test_disagreement_adds_to_the_reference_and_pays_for_choosing_it():
    accountant = DeployableAccountant(0.06, ks=1)
    deployable = Deployable(0.06, accountant.ledger, candidates(accountant))
    best = deployable.through_disagreement([90, 10], inputs=1000)
    assert best.reference.origin == "prior"
    assert best.bound == pytest.approx(best.reference.bound + beta.ppf(1 - 0.02 / 2, 11, 990))


def test_coverage_when_every_disagreement_is_an_error():
    rng, accountant = np.random.default_rng(0), DeployableAccountant(0.6, ks=1)
    violations = 0
    for _ in range(1000):
        prior = accountant.prior(0.5, 500, rng.binomial(500, 0.1), None)
        deployable = Deployable(0.6, accountant.ledger, (prior,))
        violations += deployable.through_disagreement([rng.binomial(300, 0.05)], 300).bound < 0.15
    assert 0 < violations < 400
