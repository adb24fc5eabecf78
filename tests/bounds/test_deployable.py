import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import beta, entropy

from pbprior.bounds.binomial import clopper_pearson
from pbprior.bounds.deployable import DrawnUpper
from pbprior.bounds.ledger import DeployableAccountant
from pbprior.bounds.tally import Tally


def test_each_single_network_pays_its_part_of_one_delta():
    accountant = DeployableAccountant(0.06, ks=2)
    assert sum(entry.delta for entry in accountant.ledger) <= 0.06
    assert accountant.part() == pytest.approx(0.02 / 2)
    drawn = DrawnUpper(3.5, None)("error", Tally(2000, 40), accountant.part(0.25))
    nats = 3.5 + math.log(2 * math.sqrt(2000) / (0.02 / 2 * 0.25))
    assert entropy([0.02, 0.98], [drawn, 1 - drawn]) == pytest.approx(nats / 2000)


def test_disagreement_adds_to_the_reference_and_pays_for_choosing_it():
    references = [SimpleNamespace(bound=0.03), SimpleNamespace(bound=0.04)]
    best = DeployableAccountant(0.06, ks=1).through_disagreement(references, [90, 10], inputs=1000)
    assert best.reference is references[1]
    assert best.bound == pytest.approx(0.04 + beta.ppf(1 - 0.02 / 2, 11, 990))


def test_coverage_when_every_disagreement_is_an_error():
    rng, accountant = np.random.default_rng(0), DeployableAccountant(0.9, ks=1)
    violations = 0
    for _ in range(1000):
        prior = SimpleNamespace(
            bound=clopper_pearson(rng.binomial(500, 0.1), 500, accountant.part())
        )
        violations += accountant.disagreement(prior, rng.binomial(300, 0.05), 300).bound < 0.15
    assert 0 < violations < 400
