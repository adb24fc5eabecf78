"""The same seeds must give the stored figures."""

import pytest

from pbprior import Certificate
from tests.reference.runs import HERE, RUNS, certificate_of


def figures(certificate):
    rows = [(row.n, row.bound, row.holdout_bound) for row in certificate.rows]
    claims = [claim for network in certificate.deployable.candidates for claim in network.claims]
    return [value for row in rows for value in row] + [
        claim.get("at_most", claim.get("at_least")) for claim in claims
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_reference_run_comes_out_the_same(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = certificate_of(name), HERE / f"{name}.json"
    now, then = (Certificate.from_json(file.read_text()) for file in files)
    assert now.data["sha256"] == then.data["sha256"]
    # Another processor rounds differently, which moves a few answers.
    assert figures(now) == pytest.approx(figures(then), rel=0.05, abs=0.02)
