"""The worked extension of docs/architecture.md, and what a certificate says about outside code."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pbprior
from docs.examples.my_inequality import Thiemann
from docs.examples.my_prior import Midpoint
from pbprior import PBPriorError
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.inequalities.catoni import Catoni
from tests.api.conftest import QUICK
from tests.cli.conftest import cli  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def signal():
    inputs = torch.randn(400, 4)
    return inputs, inputs[:, 0] > 0


def config(inequality="kl", prior="snapshot"):
    return QUICK | {"bound": {"inequality": inequality}, "prior": QUICK["prior"] | {"kind": prior}}


def test_objects_plug_in_and_pay_for_their_grids(certify):
    found = certify(lambda: nn.Linear(4, 2), signal(), config=config(Thiemann(4), Midpoint()))
    row, rate = found.best, found.best.trade_off.value
    nats = row.kl + math.log(2 * math.sqrt(200) * 4 * 2 / 0.045)
    expected = (row.empirical_risk_upper + nats / (rate * 200)) / (1 - rate / 2)
    assert 1 > row.bound == pytest.approx(expected)
    assert row.prior_variance.value in (1e-8, 1e-4)
    for name in ("my_inequality.Thiemann", "my_prior.Midpoint"):
        assert f"{name}, which is code from outside pbprior" in found.details()
    assert "No leak" in pbprior.audit(nn.Linear(4, 2), signal(), config=config(prior=Midpoint()))


def test_class_paths_plug_in_and_no_stored_name_is_imported(cli, digits, tmp_path):  # noqa: F811
    for name in ("my_inequality.py", "my_prior.py"):
        assert len((EXAMPLES / name).read_text(encoding="utf-8").splitlines()) < 40
        shutil.copy(EXAMPLES / name, tmp_path)
    inequality = json.dumps({"class_path": "my_inequality.Thiemann", "init_args": {"values": 3}})
    fit = f"fit --config general --data.source {digits} --network.hidden [8] --prior.min_steps 0"
    fit += " --prior.epochs 3 --posterior.steps 2 --prior.kind my_prior.Midpoint --run_dir run"
    code, _, err = cli(*fit.split(), "--headline", "gibbs", "--bound.inequality", inequality)
    assert code == 0, err
    stored = json.loads((tmp_path / "run/certificate.json").read_text())
    assert len(stored["rows"][0]["budget"]["trade_offs"]["options"]) == 3

    del sys.modules["my_inequality"], sys.modules["my_prior"]
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    code, out, _ = cli("verify", "run", "--details", "true")
    assert (code, "the bound itself could not be checked" in out) == (0, True)
    assert "my_inequality.Thiemann" in out.split("Not checked:")[1].split("Taken on trust:")[0]
    for command in ("validate --run_dir run", "export --run_dir run", "compare run copy"):
        code, _, err = cli(*command.split())
        assert code == 0, err
    assert not {"my_inequality", "my_prior"} & set(sys.modules)
    with pytest.raises(PBPriorError, match="assumptions lacks this"):
        pbprior.Certificate.from_json(json.dumps(stored | {"assumptions": []}))


class Flatters(Catoni):
    def bound(self, *args):
        return super().bound(*args) / 2


class Overspends(Thiemann):
    def grid(self, n):
        return [(0.5, 0.6), (1.0, 0.6)]


class GivesNaN(Thiemann):
    def bound(self, *args):
        return math.nan


def test_a_subclass_cannot_pass_for_a_built_in_inequality(certify):
    found = certify(lambda: nn.Linear(4, 2), signal(), config=config(Flatters()))
    assert found.best.budget.inequality.endswith("test_extensions.Flatters")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"inequality": Overspends()}, "sum to at most 1"),
        ({"inequality": GivesNaN()}, "or NaN"),
        ({"inequality": Midpoint()}, "instance of pbprior.Inequality"),
        ({"inequality": "nowhere.Bound"}, "Cannot import nowhere.Bound"),
        ({"prior": "torch.nn.Linear"}, "not a subclass of PriorBuilder"),
        ({"prior": "continud"}, "Give one of continued, ensemble"),
    ],
)
def test_a_faulty_choice_is_refused(certify, choices, message):
    with pytest.raises(PBPriorError, match=message):
        certify(lambda: nn.Linear(4, 2), signal(), config=config(**choices))


@pytest.mark.parametrize("name", INEQUALITIES.built_in)
def test_the_default_slope_is_that_of_the_closed_forms(name):
    inequality, terms = INEQUALITIES.named(name), (0.05, 200.0, 20_000, 1e-4, 0.75)
    slope = pbprior.Inequality.slope(inequality, *terms)
    assert slope == pytest.approx(inequality.slope(*terms), rel=1e-3)
